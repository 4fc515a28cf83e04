//! The highest speed and the longest stall that lose nothing, found by trial runs.

use std::time::Duration;

use anyhow::Result;
use ib2roce_backend_sim::Scenario;
use ib2roce_backend_sim::replay::Outcome;

use super::excerpt::{Excerpts, Stretch};
use super::source::scale;
use super::stalls::{Player, Stalls};
use super::{FASTEST, SLOWEST};
use crate::units::nanos;

/// A search ends when its bounds are this close.
const PRECISION: f64 = 1.01;
/// About the longest turn of a worker.
const TURN: Duration = Duration::from_micros(50);

/// The outcome of `stretch` at `factor` times its speed, or `None` once it has lost a packet.
pub(super) fn trial(
    scenario: &Scenario,
    stretch: &Stretch,
    factor: f64,
    stalls: &Stalls,
) -> Result<Option<Outcome>> {
    let origin = stretch.ends().0;
    let mut player = Player::start(scenario, stalls, origin)?;
    for (index, (at, packet)) in stretch.packets().enumerate() {
        let at = origin.saturating_add(nanos(scale(Duration::from_nanos(at - origin), factor)));
        player.offer(at, &packet)?;
        if index % 1024 == 0 && player.replay.lost() > 0 {
            return Ok(None);
        }
    }
    let outcome = player.finish()?;
    Ok((player.replay.lost() == 0).then_some(outcome))
}

/// The highest value from `least` to `most` that `holds`, to three digits, if there is any.
fn highest(
    (least, most): (f64, f64),
    guess: f64,
    mut holds: impl FnMut(f64) -> Result<bool>,
) -> Result<Option<f64>> {
    let mut good = None;
    let mut bad = None;
    let mut step = PRECISION.powi(3);
    loop {
        let next = match (good, bad) {
            (None, None) => guess,
            (Some(good), None) => good * step,
            (None, Some(bad)) => bad / step,
            (Some(good), Some(bad)) => f64::sqrt(good * bad),
        };
        let next = three_digits(next.clamp(least, most));
        let is_new = good.is_none_or(|it| next > it) && bad.is_none_or(|it| next < it);
        if !is_new || good.zip(bad).is_some_and(|(good, bad)| bad <= good * PRECISION) {
            return Ok(good);
        }
        *if holds(next)? { &mut good } else { &mut bad } = Some(next);
        step *= step;
    }
}

/// Rounded down, so that a figure that is printed is one that was tried.
fn three_digits(value: f64) -> f64 {
    let exponent = (value.log10() + 1e-9).floor() as i32 - 2;
    let digits = (value / 10_f64.powi(exponent) + 1e-6).floor();
    if exponent < 0 { digits / 10_f64.powi(-exponent) } else { digits * 10_f64.powi(exponent) }
}

/// Of a capture that was replayed at `speed`, and without stalls. It is infinite if the links fill
/// before the bridge does, and 0 if no speed will do.
pub(super) fn highest_speed(scenario: &Scenario, excerpts: &Excerpts, speed: f64) -> Result<f64> {
    // A ring cannot absorb an excess that goes on, and a trial cannot show how long one does.
    let most = if excerpts.is_whole { FASTEST } else { speed * excerpts.sustained / PRECISION };
    let holds = |tried: f64| {
        Ok(trial(scenario, &excerpts.busiest, tried / speed, &Stalls::default())?.is_some())
    };
    let found = highest((SLOWEST, most.clamp(SLOWEST, FASTEST)), speed * excerpts.estimate, holds)?;
    Ok(found.map_or(0.0, |it| if it == FASTEST { f64::INFINITY } else { it }))
}

/// The longest stall that loses nothing, and the moment at which one does most harm. `None` if the
/// rings hold the whole capture. `unstalled` is a run without loss or stalls that covers the busiest
/// stretch.
pub(super) fn longest_stall(
    scenario: &Scenario,
    Excerpts { busiest: stretch, is_whole, .. }: &Excerpts,
    unstalled: &Outcome,
) -> Result<Option<(Duration, Duration)>> {
    // A stall begins before the packet in question came, or else before the turn that sent it.
    let latency = unstalled.feeds.iter().map(|(_, it)| it.latency.max).max().unwrap_or_default();
    let before = |at: Duration| {
        Duration::from_micros(at.saturating_sub(TURN.min(2 * latency)).as_micros() as u64)
    };
    // After a stall the first repost waits for a whole batch. Only a trial shows that, and the
    // worst moment may lie outside the stretch.
    let unseen = if *is_whole { Duration::ZERO } else { TURN };
    let of_ring = unstalled.slack.map(|it| (it.length.saturating_sub(unseen), before(it.at)));
    // The bridge samples a backlog's age once a turn, and takes it to grow meanwhile.
    let feeds = unstalled.feeds.iter().filter(|(_, figures)| !figures.latency.max.is_zero());
    let of_age = feeds.filter_map(|(view, figures)| {
        let limit = view.feed.max_age.or(scenario.config.max_age)?;
        Some((limit.saturating_sub(figures.latency.max + 2 * TURN), before(figures.slowest_at)))
    });
    let mut bounds: Vec<_> = of_ring.into_iter().chain(of_age.min()).collect();
    bounds.sort_unstable();
    let Some(mut worst) = bounds.first().copied() else { return Ok(None) };
    for (_, at) in bounds {
        let holds = |nanos: f64| {
            let stall = Stalls::one(at, Duration::from_nanos(nanos as u64));
            Ok(trial(scenario, stretch, 1.0, &stall)?.is_some())
        };
        let most = three_digits((worst.0.as_nanos() as f64).max(1e3));
        let found = Duration::from_nanos(highest((1e3, most), most, holds)?.unwrap_or(0.0) as u64);
        worst = if found < worst.0 { (found, at) } else { worst };
    }
    Ok(Some(worst))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_search_ends_just_below_the_limit_from_any_guess(limit in -4.0..7.0_f64, guess in -5.0..9.0_f64) {
            let [limit, guess] = [limit, guess].map(|it| 10_f64.powf(it));
            let mut trials = 0;
            let holds = |value| Ok((trials += 1, value <= limit).1);
            match highest((SLOWEST, FASTEST), guess, holds).unwrap() {
                Some(found) => prop_assert!(found <= limit && found * 1.021 >= limit.min(FASTEST)),
                None => prop_assert!(limit < SLOWEST),
            }
            prop_assert!(trials <= 24);
        }
    }
}
