//! The real core on the simulator. Every run also has to satisfy all of the simulator's checkers:
//! one outcome for each packet, order, intact payloads, no loop, no lost buffer, no missed wake-up,
//! a fabric that heals and a clean stop.

mod adapters;
mod capture;
mod console;
mod console_feeds;
mod contract;
mod control;
mod election;
mod failover;
mod feeds;
mod forwarding;
mod impairment;
mod infiniband;
mod latency;
mod line_rate;
mod live;
mod meter;
mod overrun;
mod pacing;
mod pgm;
mod polling;
mod random;
mod recorder;
mod recovery;
mod reload;
mod repair;
mod start;
mod wire;

use std::time::Duration;

use ib2roce_backend_sim::{
    DirectionOutcome, Fault, FeedLoad, Load, Observation, Outcome, Pattern, Rate, Scenario,
};
use ib2roce_core::{Feed, FeedView, PerSide, PollMode, Side, Time};

fn us(count: u64) -> Duration {
    Duration::from_micros(count)
}

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Small packets at about `per_second`.
fn packets(per_second: u64) -> Option<Load> {
    Some(Load::new(Rate::new(per_second * 8 * (100 + 74)), Pattern::Steady(100)))
}

/// A thousand packets each way over `duration`, to four groups, through a sleeping bridge with rings of 256.
fn gentle(duration: Duration) -> Scenario {
    let mut scenario = Scenario::default();
    (scenario.config.groups, scenario.config.buffers, scenario.config.poll) =
        (Scenario::groups(4), Some(512), PollMode::Event);
    (scenario.duration, scenario.loads) =
        (duration, PerSide([packets((1000.0 / duration.as_secs_f64()) as u64); 2]));
    scenario
}

/// [`gentle`], with `fault` a tenth of the way in.
fn struck(duration: Duration, fault: Fault) -> Scenario {
    let mut scenario = gentle(duration);
    scenario.faults.push((duration / 10, fault));
    scenario
}

/// Gives `scenario` these feeds, each with one group, to which its load is sent on `side`.
fn with_feeds(mut scenario: Scenario, side: Side, feeds: &[(Feed, Load)]) -> Scenario {
    (scenario.loads, scenario.config.groups) =
        (PerSide([None; 2]), Scenario::groups(feeds.len() as u16));
    for (group, (feed, load)) in scenario.config.groups.iter_mut().zip(feeds) {
        group.feed = feed.name;
        scenario.config.feeds.push(feed.clone());
        scenario.feed_loads.push(FeedLoad::new(side, feed.name, *load));
    }
    scenario
}

fn feed(name: &str) -> Feed {
    Feed::new(name.parse().unwrap())
}

/// A run that passed, with its log.
struct Run {
    outcome: Outcome,
    log: Vec<(Time, String)>,
}

#[track_caller]
fn run(scenario: &Scenario) -> Run {
    let mut log = Vec::new();
    let result = scenario.run_observed(&mut |observation| {
        if let Observation::Line(at, line) = observation {
            println!("{at} {line}");
            log.push((at, line.to_owned()));
        }
    });
    Run { outcome: result.unwrap_or_else(|failure| panic!("{failure}")), log }
}

impl std::ops::Deref for Run {
    type Target = Outcome;

    fn deref(&self) -> &Outcome {
        &self.outcome
    }
}

impl Run {
    fn from(&self, side: Side) -> &DirectionOutcome {
        &self.directions[side]
    }

    fn feed(&self, name: &str) -> &FeedView {
        self.feeds.iter().find(|it| it.feed.name.as_str() == name).unwrap()
    }

    /// The packets of each direction that did not reach the listener.
    fn lost(&self) -> [u64; 2] {
        Side::BOTH.map(|side| self.from(side).offered - self.from(side).delivered)
    }

    /// When each line that contains `words` was logged.
    fn times(&self, words: &str) -> Vec<Time> {
        self.log.iter().filter(|(_, line)| line.contains(words)).map(|&(at, _)| at).collect()
    }

    fn count(&self, words: &str) -> usize {
        self.times(words).len()
    }
}
