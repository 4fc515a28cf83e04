//! Every metric: its name, its meaning and where its value comes from.

mod feeds;

use std::time::{Duration, SystemTime};

use ib2roce_core::meter::{Headroom, Reading};
use ib2roce_core::pgm::Counts;
use ib2roce_core::stats::{BacklogAge, Counter, DropReason, Outcomes, Polling, PortStats};
use ib2roce_core::{LeaseState, Side, Time};

use crate::page::{Labels, Page, alone};
use crate::state::{Port, Published};

/// A family's name, its help, and how its value is read from a `T`.
type Family<T, Value = u64> = (&'static str, &'static str, fn(&T) -> Value);

/// Each has a series from the start, so an alert sees it rise from 0. Alerts take all but
/// `not_joined` for critical, so `limited_member` and `pkey_violations` are not among them.
const HEALTH_ISSUES: [&str; 7] = [
    "adapter_refuses",
    "port_down",
    "worker_hung",
    "egress_blocked",
    "not_joined",
    "interface_down",
    "partition_missing",
];

#[rustfmt::skip]
const FORWARDED: [Family<Outcomes>; 2] = [
    ("forwarded_packets", "Packets from this side that were sent on the other.", Outcomes::forwarded),
    ("forwarded_bytes", "The payload of the forwarded packets.", Outcomes::forwarded_bytes),
];

#[rustfmt::skip]
const PORTS: [Family<PortStats>; 11] = [
    ("join_attempts", "Joins started.", |it| it.joins.get()),
    ("join_successes", "Joins that succeeded.", |it| it.join_successes.get()),
    ("join_failures", "Joins that failed, or that the fabric forgot.", |it| it.join_failures.get()),
    ("leaves", "Memberships that were ended.", |it| it.leaves.get()),
    ("queue_failures", "Queues replaced after a fault.", |it| it.queue_failures.get()),
    ("send_resumes", "Send errors after which the queue was resumed.", |it| it.send_resumes.get()),
    ("port_resets", "Times that the port was closed to be opened again.", |it| it.resets.get()),
    ("overrun_alarms", "Times that a CQ was suspected of an overrun.", |it| it.overrun_alarms.get()),
    ("pkey_violations", "Packets that the whole port discarded for their P_Key.",
        |it| it.pkey_violations.get()),
    ("nak_received_packets", "Unicast datagrams that arrived.", |it| it.unicast.received.get()),
    ("nak_sent_packets", "NAKs that were sent on this side.", |it| it.unicast.sent.get()),
];

#[rustfmt::skip]
const PGM: [Family<Counts>; 5] = [
    ("pgm_gaps", "Jumps in the sequence of original data.", |it| it.gaps),
    ("pgm_skipped_packets", "The sequence numbers that those jumps passed over.", |it| it.skipped),
    ("pgm_reordered_packets", "Of those, the ones that were not lost.", |it| it.reordered + it.retracted),
    ("pgm_duplicate_packets", "Original data that had come before.", |it| it.duplicates),
    ("pgm_spm_errors", "SPMs that were stale, or not for IPv4.", |it| it.spm_errors),
];

#[rustfmt::skip]
const POLLING: [Family<Polling>; 4] = [
    ("polls", "Polls of the lane's CQs.", |it| it.polls.get()),
    ("empty_polls", "Polls that found nothing.", |it| it.empty_polls.get()),
    ("cq_events", "Completion events, each of which cost an interrupt.", |it| it.events.get()),
    ("spent_budgets", "Turns that ended on their budget.", |it| it.spent_budgets.get()),
];

#[rustfmt::skip]
const HEADROOM: [Family<Headroom, Option<f64>>; 3] = [
    ("headroom_ratio", "The stall tolerance over the worst stall, since the last zap.",
        Headroom::ratio),
    ("stall_tolerance_seconds", "The longest stall that the ring holds at the peak rate.",
        |it| it.tolerance().map(|span| span.as_secs_f64())),
    ("peak_packets_per_second", "The rate in the busiest millisecond, since the last zap.",
        |it| Some(it.peak_rate)),
];

#[rustfmt::skip]
const TIMES: [Family<Reading, Duration>; 2] = [
    ("stolen_seconds", "Time that stalls took from the worker.", |it| it.stolen),
    ("working_seconds", "Time that the worker spent on packets.", |it| it.working),
];

/// The text of `/metrics`.
pub(crate) fn write(state: &Published, started_at: SystemTime, now: Time) -> String {
    let scrape = Scrape { state, now };
    let mut page = Page::default();
    let build = Labels::default().and("version", env!("CARGO_PKG_VERSION"));
    page.gauge("build_info", "Always 1. The label has the version.", [(build, true)]);
    let started_at = started_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    page.gauge("start_time_seconds", "When the bridge started, in Unix time.", alone(started_at));
    scrape.health(&mut page);
    scrape.traffic(&mut page);
    scrape.membership(&mut page);
    scrape.pgm(&mut page);
    scrape.lanes(&mut page);
    if state.snapshot.metered {
        scrape.stalls(&mut page);
        scrape.latency(&mut page);
    }
    scrape.feeds(&mut page);
    scrape.groups(&mut page);
    page.0
}

struct Scrape<'a> {
    state: &'a Published,
    now: Time,
}

impl Scrape<'_> {
    /// What `read` gives for each port.
    fn ports<T>(&self, read: impl Fn(&Port) -> T) -> impl Iterator<Item = (Labels, T)> {
        self.state.snapshot.ports.iter().map(move |port| {
            let side = if port.side == Side::Ib { "ib" } else { "roce" };
            let labels = Labels::default().and("side", side).and("device", &port.name.device);
            (labels.and("port", port.name.number), read(port))
        })
    }

    /// A series for each pair that `read` gives for each port. The first half is the `label`.
    fn ports_by<L: ToString, T, I: IntoIterator<Item = (L, T)>>(
        &self,
        label: &str,
        read: impl Fn(Side) -> I,
    ) -> impl Iterator<Item = (Labels, T)> {
        self.ports(move |port| read(port.side)).flat_map(move |(labels, pairs)| {
            pairs.into_iter().map(move |(name, value)| (labels.and(label, name), value))
        })
    }

    /// What `read` gives, if anything, for each direction of each lane.
    fn directions<T>(
        &self,
        read: impl Fn(usize, Side) -> Option<T> + Copy,
    ) -> impl Iterator<Item = (Labels, T)> {
        let lanes = self.state.stats.lanes().len();
        self.ports_by("lane", move |side| {
            (0..lanes).filter_map(move |lane| Some((lane, read(lane, side)?)))
        })
    }

    fn health(&self, page: &mut Page) {
        let Scrape { state, now } = *self;
        let help = "1 unless this host has a health issue, as for /healthz.";
        page.gauge("healthy", help, alone(state.is_healthy(now)));
        let count = |name| state.snapshot.issues.iter().filter(|it| it.name() == name).count();
        let hung = ("control_hung", state.hung_for(now).is_some().into());
        let issues = HEALTH_ISSUES.map(|name| (name, count(name))).into_iter().chain([hung]);
        let issues = issues.map(|(name, count)| (Labels::default().and("ailment", name), count));
        page.gauge("ailments", "What keeps the bridge from forwarding.", issues);
        page.gauge(
            "ready",
            "1 if every group is joined on every side.",
            alone(state.snapshot.ready),
        );
        let lease = state.lease_state(now);
        let active = lease != LeaseState::Standby;
        page.gauge("active", "1 if the bridge sends, 0 on standby.", alone(active));
        if let LeaseState::Leased(until) = lease {
            page.gauge("lease_seconds", "What is left of the lease.", alone(until.since(now)));
        }
        page.counter("activations", "Changes from standby to active.", alone(state.activations));
    }

    fn traffic(&self, page: &mut Page) {
        let stats = &self.state.stats;
        let lanes = |side: Side| stats.lanes().iter().map(move |lane| &lane.directions[side]);
        let received = self.ports(|it| lanes(it.side).map(|it| it.received()).sum::<u64>());
        page.counter("received_packets", "Packets taken from this side's adapter.", received);
        for (name, help, read) in FORWARDED {
            page.counter(name, help, self.ports(|port| read(&stats.direction(port.side))));
        }
        let drops = self.ports_by("reason", |side| {
            let outcomes = stats.direction(side);
            DropReason::ALL.iter().map(move |&it| (it, (it.is_intended(), outcomes.dropped(it))))
        });
        let drops =
            drops.map(|(labels, (intended, count))| (labels.and("intended", intended), count));
        page.counter("dropped_packets", "Packets from this side that were not forwarded.", drops);
        page.counter(
            "out_of_buffer_packets",
            "Packets that the adapter dropped for a full ring, on the whole port.",
            self.ports(|port| stats.port(port.side).out_of_buffer())
                .filter_map(|(labels, count)| Some((labels, count?))),
        );
        page.counter(
            "active_peer_packets",
            "Packets that came from a listed peer while this bridge was active too.",
            self.ports(|it| lanes(it.side).map(|it| it.from_active_peer()).sum::<u64>()),
        );
    }

    fn membership(&self, page: &mut Page) {
        let stats = &self.state.stats;
        page.gauge("port_up", "1 if the port is usable.", self.ports(|port| port.up));
        page.gauge("joined_groups", "Groups in service on this side.", self.ports(|it| it.joined));
        for (name, help, read) in PORTS {
            page.counter(name, help, self.ports(|port| read(stats.port(port.side))));
        }
        let drops = self.ports_by("reason", |side| stats.port(side).unicast.drops());
        page.counter("nak_dropped_packets", "Unicast datagrams that were not relayed.", drops);
    }

    fn pgm(&self, page: &mut Page) {
        let stats = &self.state.stats;
        let types = self.ports_by("type", |side| {
            let Counts { odata, rdata, spm, ncf, ack, .. } = stats.pgm(side);
            let lanes = || stats.lanes().iter().map(|lane| lane.directions[side].pgm());
            let other = lanes().map(|it| &it.other).map(Counter::get).sum();
            let malformed = lanes().map(|it| &it.malformed).map(Counter::get).sum();
            let names = ["odata", "rdata", "spm", "ncf", "ack", "other", "malformed"];
            names.into_iter().zip([odata, rdata, spm, ncf, ack, other, malformed])
        });
        page.counter("pgm_packets", "Packets by their PGM type.", types);
        for (name, help, read) in PGM {
            page.counter(name, help, self.ports(|port| read(&stats.pgm(port.side))));
        }
        let evictions = stats.lanes().iter().map(|lane| lane.streams.evictions()).sum::<u64>();
        let help = "Streams that lost their place in a full table.";
        page.counter("pgm_stream_evictions", help, alone(evictions));
    }

    fn lanes(&self, page: &mut Page) {
        let lanes = self.state.stats.lanes();
        let ages = self.directions(|lane, side| {
            let age = lanes[lane].directions[side].backlog_age(self.now);
            Some(age.map_or(Duration::ZERO, BacklogAge::span))
        });
        page.gauge("backlog_age_seconds", "How long the oldest unsent packet has waited.", ages);
        let paced = self.directions(|lane, side| Some(lanes[lane].directions[side].is_paced()));
        page.gauge(
            "paced",
            "1 if the lane has a rate limit, so that its backlog is intended.",
            paced,
        );
        let rings = self.directions(|lane, side| Some(lanes[lane].directions[side].ring().into()));
        page.gauge::<u64>("ring_buffers", "The buffers of the lane's ring.", rings);
        for (name, help, read) in POLLING {
            page.counter(name, help, numbered("lane", lanes, |lane| read(&lane.polling)));
        }
    }

    fn stalls(&self, page: &mut Page) {
        let stats = &self.state.stats;
        for (name, help, read) in HEADROOM {
            page.gauge(name, help, self.directions(|lane, side| read(&stats.headroom(lane, side))));
        }
        let meters: Vec<_> = stats.workers().iter().map(|worker| worker.meter.read()).collect();
        let help = "Times that the worker was kept from running for over --stall-threshold.";
        page.counter("stalls", help, numbered("worker", &meters, |it| it.stalls));
        for (name, help, read) in TIMES {
            page.counter(name, help, numbered("worker", &meters, read));
        }
        let worst = numbered("worker", &meters, |it| it.worst_stall);
        page.gauge("worst_stall_seconds", "The longest stall since the last zap.", worst);
        let help = "The turns of the worker's loop. Sleep is left out.";
        page.turns("turn_duration_seconds", help, numbered("worker", &meters, |it| it));
    }

    fn latency(&self, page: &mut Page) {
        let lanes = &self.state.snapshot.latencies;
        let sampled =
            || self.directions(|lane, side| Some(&lanes[lane][side]).filter(|it| it.total.0 > 0));
        let help =
            "From a packet's arrival until its send is posted. Quantiles are of the last minute.";
        page.latencies("latency_seconds", help, sampled());
        let longest = sampled().filter_map(|(labels, it)| Some((labels, it.window.max()?)));
        page.gauge("latency_max_seconds", "The longest of those in the last minute.", longest);
        let help = "1 if those times begin at the adapter's timestamps, 0 if they leave out the wait in the ring.";
        page.gauge(
            "latency_timestamps",
            help,
            sampled().map(|(labels, it)| (labels, it.window.has_timestamps())),
        );
    }
}

/// What `read` gives for each of `items`, with its number as the `label`.
fn numbered<'a, I, T>(
    label: &str,
    items: &'a [I],
    read: impl Fn(&'a I) -> T,
) -> impl Iterator<Item = (Labels, T)> {
    items.iter().enumerate().map(move |(at, item)| (Labels::default().and(label, at), read(item)))
}
