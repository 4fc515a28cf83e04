//! The feeds of a soak's scenario, and the reloads that rename and change them.

use std::num::NonZeroU64;
use std::time::Duration;

use ib2roce_core::{Feed, FeedName, Group, Protocol, RateLimit};
use ipnet::Ipv4Net;

use super::draw::Generator;
use super::{Payload, Scenario, SecondBridge};

const PROTOCOLS: [&str; 7] =
    ["pgm", "moldudp64", "mdp3", "none", "seq:0:1:be", "seq:3:4:le", "seq:16:8:be"];

/// The least limits that pass the probes of a healed fabric, which come 2,000 a second.
const LEAST_PACKETS: u64 = 4000;
const LEAST_BITS: u64 = 4_000_000;

/// A feed, with the protocol of its groups.
#[derive(Clone)]
struct Drawn {
    feed: Feed,
    protocol: Option<Protocol>,
}

impl Generator<'_> {
    /// Deals the groups out to a few feeds, by their addresses.
    pub(super) fn add_feeds(&mut self, scenario: &mut Scenario) {
        let count = self.spread(1..=4);
        let own_lanes = self.spread(1..=count + 1) as usize - 1;
        let config = &mut scenario.config;
        let ring = config.buffers.map(|all| all / config.lanes as u32);
        config.lanes = config.lanes.max(own_lanes + 1);
        config.buffers = ring.map(|ring| ring * config.lanes as u32);

        let mut feeds: Vec<_> =
            (0..count as usize).map(|at| self.feed(scenario, name(at), at < own_lanes)).collect();
        scenario.config.feeds = deal(&feeds, &mut scenario.config.groups);
        for turn in 0..scenario.reconfigurations.len() {
            let at = self.spread(1..=count) as usize - 1;
            let other = self.feed(scenario, feeds[at].feed.name, at < own_lanes);
            match self.pick(&[0, 1, 2, 3, 4]) {
                0 => feeds[at].feed.name = name(feeds.len() + turn),
                1 => feeds[at].feed.rate_limit = other.feed.rate_limit,
                2 => feeds[at].protocol = other.protocol,
                3 => feeds[at] = other,
                _ => {}
            }
            scenario.reloaded_feeds.push(deal(&feeds, &mut scenario.reconfigurations[turn].1));
        }
        for load in scenario.loads.0.iter_mut().flatten() {
            if let Some(protocol) = feeds[0].protocol.filter(|_| self.one_in(2)) {
                load.payload = Payload::Numbered(protocol);
            }
        }
    }

    fn feed(&mut self, scenario: &Scenario, name: FeedName, may_have_own_lane: bool) -> Drawn {
        let mut feed = Feed::new(name);
        if may_have_own_lane {
            let offered = scenario.loads.0.iter().flatten().map(|load| load.rate.bits()).max();
            let bits = offered.unwrap_or(0) / self.spread(1..=64);
            let limits = [
                NonZeroU64::new(bits.max(LEAST_BITS)).map(RateLimit::Bits),
                NonZeroU64::new((bits / 4000).max(LEAST_PACKETS)).map(RateLimit::Packets),
                None,
            ];
            (feed.rate_limit, feed.own_lane) = (self.pick(&limits), self.one_in(2));
        }
        feed.max_age = self.one_in(3).then(|| Duration::from_micros(self.spread(1000..=20_000)));
        feed.sources
            .extend(self.one_in(4).then_some(Ipv4Net::new_assert([203, 0, 113, 0].into(), 24)));
        // Only PGM tells where a packet comes from.
        let is_free = scenario.second_bridge != Some(SecondBridge::PgmOrigin) && !self.one_in(4);
        Drawn { feed, protocol: self.pick(&PROTOCOLS).parse().ok().filter(|_| is_free) }
    }
}

fn name(number: usize) -> FeedName {
    format!("feed-{number}").parse().expect("it is a plain name")
}

/// Puts `groups` in `feeds` or in the default one, and returns the feeds' settings.
fn deal(feeds: &[Drawn], groups: &mut [Group]) -> Vec<Feed> {
    for group in groups {
        if let Some(drawn) = feeds.get(usize::from(group.address().octets()[3]) % (feeds.len() + 1))
        {
            (group.feed, group.protocol) = (drawn.feed.name, drawn.protocol);
        }
    }
    feeds.iter().map(|drawn| drawn.feed.clone()).collect()
}
