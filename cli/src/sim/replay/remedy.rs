//! The change of config that stops a replay's loss. Each is tried on the stretch that lost most.

use std::cmp::Reverse;

use anyhow::Result;
use ib2roce_backend_sim::replay::{Outcome, Replay};
use ib2roce_core::stats::DropReason;
use ib2roce_core::{Config, FeedName, Group, Ring};
use serde::Serialize;

use super::pass::Pass;
use super::verdict::trial;

/// The busiest groups, which are pinned where more lanes alone do not do.
const MOST_PINS: usize = 8;

#[derive(Default, Serialize)]
pub(super) struct Remedy {
    /// Whether a trial with all the changes lost nothing.
    pub(super) works: bool,
    /// Limits to raise, in words.
    pub(super) limits: Vec<String>,
    /// Config lines.
    pub(super) settings: Vec<String>,
    pub(super) pins: Vec<Pin>,
    /// If nothing works, the group that has most packets, and its share of them.
    pub(super) busiest_group: Option<(String, f64)>,
}

#[derive(Serialize)]
pub(super) struct Pin {
    pub(super) group: String,
    pub(super) lane: u8,
}

pub(super) fn find(
    Pass { scenario: base, outcome, ring, excerpts, stalls, .. }: &Pass,
) -> Result<Remedy> {
    let stretch = &excerpts.lossiest;
    let holds = |config: &Config| -> Result<bool> {
        let mut scenario = base.clone();
        scenario.config = config.clone();
        let passes = |stretch| trial(&scenario, stretch, 1.0, stalls).map(|it| it.is_some());
        // A trial begins with empty rings, which the whole capture would not leave it.
        Ok(*config != base.config
            && config.validate().is_ok()
            && (excerpts.is_whole
                || !stretch.outruns(&scenario, Replay::start(&scenario)?.lanes()))
            && passes(stretch)?
            && (excerpts.is_whole || passes(&excerpts.busiest)?))
    };
    let mut config = base.config.clone();
    let mut remedy = Remedy { works: true, ..Remedy::default() };
    let overflowed = outcome.feeds.iter().any(|(_, figures)| figures.ring_full > 0);
    let deepest = Ring::DEFAULT.buffers().min(base.profile.work_requests);
    let depth = if overflowed { deepest.max(*ring) } else { *ring };
    let rings = |config: &Config| 2 * config.lanes as u32;

    // Deeper rings come first, since they cost no more than memory.
    for lifts in [false, true] {
        remedy.limits = if lifts { lift_limits(&mut config, outcome) } else { Vec::new() };
        let deeper = |&it: &u32| (it < depth).then(|| (it + 1).next_power_of_two().min(depth));
        for tried in std::iter::successors(Some(*ring), deeper) {
            let buffers = (tried > *ring).then(|| tried * rings(&config));
            config.buffers = buffers.or(base.config.buffers);
            if lifts != remedy.limits.is_empty() && holds(&config)? {
                remedy.settings.extend(buffers.map(|all| format!("enable buffers={all}")));
                return Ok(remedy);
            }
        }
    }

    let mut loads = vec![0_usize; config.groups.len()];
    stretch.packets().for_each(|(_, it)| loads[usize::from(it.group)] += 1);
    let own = config.own_lanes();
    let in_use = loads.iter().filter(|&&it| it > 0).count();
    let most = (own + in_use).min(Config::MAX_LANES).max(config.lanes);
    let more = |&lanes: &usize| (lanes < most).then(|| (lanes + lanes.div_ceil(2)).min(most));
    for lanes in std::iter::successors(Some(config.lanes), more) {
        let mut workers = vec![config.workers, lanes];
        workers.dedup();
        for (workers, pinned) in workers.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let mut tried = config.clone();
            tried.lanes = lanes;
            tried.workers = workers;
            tried.buffers = config.buffers.map(|_| depth * rings(&tried));
            let pins = if pinned { pin_busiest(&mut tried, &loads) } else { Vec::new() };
            if tried != config && pinned != pins.is_empty() && holds(&tried)? {
                let changed = |name, old, new| (old != new).then(|| format!("{name} {new}"));
                let buffers = tried.buffers.filter(|_| tried.buffers != base.config.buffers);
                let settings = [
                    changed("cores", config.workers, workers),
                    changed("lanes", config.lanes, lanes),
                    buffers.map(|all| format!("enable buffers={all}")),
                ];
                return Ok(Remedy {
                    settings: settings.into_iter().flatten().collect(),
                    pins,
                    ..remedy
                });
            }
        }
    }
    let busiest = loads.iter().zip(&config.groups).max_by_key(|&(load, _)| load);
    let share = |load: usize| load as f64 / stretch.len() as f64;
    let busiest_group = busiest.map(|(&load, group)| (group.address().to_string(), share(load)));
    Ok(Remedy { busiest_group, ..Remedy::default() })
}

/// Takes away the limits that the feeds lost packets to, and says which they are.
fn lift_limits(config: &mut Config, outcome: &Outcome) -> Vec<String> {
    let mut lifted = Vec::new();
    for (view, figures) in &outcome.feeds {
        let too_old = view.counts.0.iter().any(|it| it.outcomes.dropped(DropReason::TooOld) > 0);
        let name = view.feed.name;
        let feed = config.feeds.iter_mut().find(|it| it.name == name);
        match feed {
            Some(feed) if feed.rate_limit.is_some() && (too_old || figures.ring_full > 0) => {
                lifted.push(format!("the rate-limit of feed {name}"));
                feed.rate_limit = None;
                feed.own_lane = true;
            }
            Some(feed) if too_old && feed.max_age.is_some() && config.max_age.is_none() => {
                lifted.push(format!("the max-age of feed {name}"));
                feed.max_age = None;
            }
            feed if too_old => {
                let own = feed.and_then(|it| it.max_age.take());
                lifted.extend(own.map(|_| format!("the max-age of feed {name}")));
                lifted.extend(config.max_age.take().map(|_| "max-age".to_owned()));
            }
            _ => {}
        }
    }
    lifted
}

/// Deals the busiest groups out to the shared lanes, each to the one that has least so far.
fn pin_busiest(config: &mut Config, loads: &[usize]) -> Vec<Pin> {
    let alone: Vec<FeedName> =
        config.feeds.iter().filter(|it| it.has_own_lane()).map(|it| it.name).collect();
    let mut lanes = vec![0; config.lanes - config.own_lanes()];
    let groups = loads.iter().zip(&mut config.groups);
    let mut groups: Vec<_> =
        groups.filter(|(load, it)| **load > 0 && !alone.contains(&it.feed)).collect();
    groups.sort_by_key(|&(load, _)| Reverse(load));
    groups.truncate(if lanes.len() > 1 { MOST_PINS } else { 0 });
    let pin = |(load, group): (&usize, &mut Group)| {
        let lane = (0..lanes.len()).min_by_key(|&it| lanes[it]).unwrap_or(0);
        lanes[lane] += load;
        group.lane = Some(lane as u8);
        Pin { group: group.address().to_string(), lane: lane as u8 }
    };
    groups.into_iter().map(pin).collect()
}
