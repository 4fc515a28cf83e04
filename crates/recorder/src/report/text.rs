//! The report as an operator reads it.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::time::Duration;

use ib2roce_core::Side;
use ib2roce_settings::units::{self, count, span};

use super::context::{Config, Step, Traffic};
use super::feeds::{Accuracy, Counts, FeedLoss};
use super::finding::Verdict;
use super::incident::Incident;
use super::{Report, Timestamp};
use crate::State;

/// What the text shows of each list. The JSON has more.
const INCIDENTS: usize = 40;
const EVENTS: usize = 15;
const STREAMS: usize = 8;
const GROUPS: usize = 4;
const RANGES: usize = 4;
const STALLS: usize = 3;

const WIDTH: usize = 100;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        self.write(&mut text)?;
        // The file may come from anywhere, and must not drive the terminal.
        f.write_str(&text.replace(|c: char| c.is_control() && c != '\n', "?"))
    }
}

impl Report {
    fn write(&self, out: &mut String) -> fmt::Result {
        let (started, ended) = (self.started.dated(), self.ended.dated());
        writeln!(out, "Process {}, from {started} to {ended} UTC", self.pid)?;
        out.push_str(match self.state {
            State::Running => "It is still running.\n",
            State::Stopped => "It stopped in good order.\n",
            State::Interrupted => {
                "The recording breaks off there: it was killed, crashed or could not write.\n"
            }
        });
        if let Some(subject) = self.subject() {
            writeln!(out, "The incidents and their counts are those of {subject}.")?;
        }
        match self.at {
            Some(at) if !self.recorded => writeln!(out, "\n{} is not in this file.", at.dated())?,
            Some(at) => self.write_moment(at, out)?,
            None => self.write_list(out)?,
        }
        if !self.caveats.is_empty() {
            writeln!(out, "\n{}", self.caveats.join("\n"))?;
        }
        Ok(())
    }

    fn subject(&self) -> Option<String> {
        let feed = self.feed.as_ref().map(|name| format!("feed {name}"));
        feed.or(self.group.map(|address| format!("group {address}")))
    }

    fn write_list(&self, out: &mut String) -> fmt::Result {
        let Some(last) = self.incidents.last() else {
            return writeln!(out, "\nNo loss is recorded since {}.", self.from.dated());
        };
        writeln!(
            out,
            "\n{:<23}  {:>8}  {:<10}  {:>11}  Verdict",
            "Began", "Lasted", "Direction", "Packets"
        )?;
        let left_out = self.incidents.len().saturating_sub(INCIDENTS);
        if left_out > 0 {
            writeln!(out, "({left_out} earlier ones are left out: see --json)")?;
        }
        for it in &self.incidents[left_out..] {
            let began = it.from.dated();
            let lasted = span(it.to.0.since(it.from.0));
            let packets = it.packets(self.subject().is_none());
            writeln!(
                out,
                "{began}  {lasted:>8}  {}  {packets:>11}  {}",
                direction(it.side),
                it.verdict()
            )?;
            it.feeds.iter().try_for_each(|feed| wrap(out, "  ", &feed.to_string()))?;
        }
        writeln!(
            out,
            "\nFor groups, ranges and evidence, add a time, such as --at {}",
            last.from.clock()
        )
    }

    fn write_moment(&self, at: Timestamp, out: &mut String) -> fmt::Result {
        let window = span(self.to.0.since(at.0));
        if self.incidents.is_empty() {
            writeln!(out, "\nNo loss is recorded within {window} of {}.", at.dated())?;
            writeln!(
                out,
                "The bridge cannot see a loss downstream, or one upstream without a sequence gap."
            )?;
            for (which, at) in [
                ("previous loss ended", self.previous_incident),
                ("next loss began", self.next_incident),
            ] {
                at.map_or(Ok(()), |at| writeln!(out, "The {which} at {}.", at.dated()))?;
            }
        } else {
            writeln!(out, "\nWithin {window} of {}:", at.dated())?;
        }
        self.incidents.iter().take(INCIDENTS).try_for_each(|incident| incident.write(out))?;
        if self.incidents.len() > INCIDENTS {
            writeln!(
                out,
                "\n{} more are left out: narrow --window",
                self.incidents.len() - INCIDENTS
            )?;
        }
        for traffic in &self.traffic {
            let hit = |it: &Incident| it.side == traffic.side && it.lanes.contains(&traffic.lane);
            if self.incidents.iter().any(hit) {
                traffic.write_steps(out)?;
            }
        }
        writeln!(out, "\nAround that time")?;
        self.traffic.iter().try_for_each(|traffic| traffic.write_sum(out))?;
        if self.traffic.is_empty() {
            writeln!(out, "  no traffic is recorded")?;
        }
        self.port_counters.iter().try_for_each(|it| wrap(out, "  ", &it.to_string()))?;
        for it in self.stalls.iter().take(STALLS) {
            let length = span(Duration::from_nanos(it.length_ns));
            let backlog = count(it.backlog);
            writeln!(
                out,
                "  {}  worker {} stalled for {length}, backlog {backlog}",
                it.at.clock(),
                it.worker
            )?;
        }
        if !self.events.is_empty() {
            writeln!(out, "\nEvents")?;
        }
        for event in self.events.iter().take(EVENTS) {
            wrap(out, &format!("  {}  ", event.at.clock()), &event.text)?;
        }
        if self.events.len() > EVENTS {
            writeln!(out, "  and {} more: see --json", self.events.len() - EVENTS)?;
        }
        self.config.iter().try_for_each(|config| config.write(out))
    }
}

impl Incident {
    /// The counts overlap, so this is the most exact one. The adapter's is of the `whole` port.
    fn packets(&self, whole: bool) -> String {
        let own = [
            Verdict::Stall,
            Verdict::Overload,
            Verdict::BlockedEgress,
            Verdict::RateLimit,
            Verdict::Undecided,
        ];
        let adapter = self.out_of_buffer.filter(|_| whole && own.contains(&self.verdict));
        let packets = self.missing.saturating_sub(self.messages);
        let missing = if self.messages == 0 { packets } else { 0 };
        match [missing, self.dropped, adapter.unwrap_or(0)].into_iter().find(|&count| count > 0) {
            Some(packets) => count(packets),
            // How many packets the messages were in is not known.
            None if packets > 0 => format!("over {}", count(packets)),
            None => "unknown".to_owned(),
        }
    }

    fn verdict(&self) -> String {
        let words = match self.verdict {
            Verdict::Upstream => "lost upstream",
            Verdict::Port => "lost at the bridge's own port",
            Verdict::RateLimit if self.reason.is_some() => "over its rate limit, shed by max-age",
            Verdict::RateLimit => "over its rate limit, and its ring overflowed",
            Verdict::Stall => "ring overflow after a stall",
            Verdict::Overload => "ring overflow from overload",
            Verdict::BlockedEgress => "ring overflow behind a blocked egress",
            Verdict::Down => "a port, queue or join was down",
            Verdict::Reordered => "reordered upstream, and not lost",
            Verdict::Undecided => return "the evidence does not decide".to_owned(),
            Verdict::Dropped => {
                return format!(
                    "dropped by the bridge: {}",
                    self.reason.as_deref().unwrap_or("unknown")
                );
            }
        };
        format!("{}{words}", if self.certain { "" } else { "probably " })
    }

    fn write(&self, out: &mut String) -> fmt::Result {
        let lanes: Vec<_> = self.lanes.iter().map(u16::to_string).collect();
        let lanes =
            if lanes.is_empty() { String::new() } else { format!(", lane {}", lanes.join(", ")) };
        let (from, to) = (self.from.clock(), self.to.clock());
        writeln!(out, "\n{from} to {to}, {}{lanes}: {}", direction(self.side), self.verdict())?;
        for (at, feed) in self.feeds.iter().enumerate() {
            wrap(out, if at == 0 { "  Feeds     " } else { "            " }, &feed.to_string())?;
            feed.write_groups(out)?;
        }
        if self.dropped > 0 {
            writeln!(out, "  Dropped   {} packets", count(self.dropped))?;
        }
        if self.missing > 0 {
            writeln!(out, "  Missing   {}", numbers(self.missing, self.messages))?;
            self.write_ranges(out)?;
        }
        for (at, line) in self.evidence.iter().enumerate() {
            wrap(out, if at == 0 { "  Evidence  - " } else { "            - " }, line)?;
        }
        Ok(())
    }

    fn write_ranges(&self, out: &mut String) -> fmt::Result {
        let mut streams = BTreeMap::<_, Vec<_>>::new();
        self.ranges.iter().for_each(|it| streams.entry((it.group, &it.tsi)).or_default().push(it));
        for ((group, tsi), ranges) in streams.iter().take(STREAMS) {
            let named = ranges.iter().take(RANGES).map(|it| match it.count {
                1 => it.first.to_string(),
                _ => format!("{}-{}", it.first, it.last),
            });
            let more = ranges.len().checked_sub(RANGES).filter(|&more| more > 0);
            let named: Vec<_> = named.chain(more.map(|more| format!("and {more} more"))).collect();
            let tsi = tsi.as_ref().map_or(String::new(), |tsi| format!(" TSI {tsi}"));
            wrap(out, &format!("            {group}{tsi}: "), &named.join(", "))?;
        }
        if streams.len() > STREAMS {
            writeln!(out, "            and {} more streams: see --json", streams.len() - STREAMS)?;
        }
        match self.missing.saturating_sub(self.ranges.iter().map(|it| u64::from(it.count)).sum()) {
            0 => Ok(()),
            rest => writeln!(out, "            {} are counted, and not itemised", count(rest)),
        }
    }
}

/// Such as `prices: 120 packets missing in 40 groups`.
impl fmt::Display for FeedLoss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let about = match self.accuracy {
            Accuracy::Exact => "",
            Accuracy::AtLeast => "at least ",
            Accuracy::AtMost => "at most ",
            Accuracy::Approximate => "about ",
        };
        let Counts { missing, late, dropped } = self.counts;
        let within = |of: fn(&Counts) -> u64| {
            let counts = self.groups.iter().map(|it| of(&it.counts)).filter(|&count| count > 0);
            let is_all = counts.clone().fold(0, u64::saturating_add) >= of(&self.counts);
            let groups = plural(counts.count() as u64, "group");
            if is_all { format!(" in {groups}") } else { String::new() }
        };
        let (gaps, drops) = (numbers(missing, self.messages), plural(dropped, "packet"));
        let parts = [
            (self.down_groups > 0).then(|| format!("{} down", plural(self.down_groups, "group"))),
            (missing > 0).then(|| format!("{about}{gaps} missing{}", within(|it| it.missing))),
            (late > 0).then(|| format!("of which {} came late", count(late))),
            (dropped > 0).then(|| format!("{about}{drops} dropped{}", within(|it| it.dropped))),
            (missing == 0 && dropped == 0 && !about.is_empty())
                .then(|| "may have lost packets that no count shows".to_owned()),
        ];
        write!(f, "{}: {}", self.name, parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

impl FeedLoss {
    /// Those that lost the most.
    fn write_groups(&self, out: &mut String) -> fmt::Result {
        let lost = |it: &Counts| it.missing.max(it.dropped);
        let mut groups: Vec<_> = self.groups.iter().collect();
        groups.sort_by_key(|it| std::cmp::Reverse(lost(&it.counts)));
        let named = groups.iter().take(GROUPS);
        let named = named.map(|it| format!("{} ({})", it.address, count(lost(&it.counts))));
        let more = (groups.len() > GROUPS).then(|| "...".to_owned());
        let named: Vec<_> = named.chain(more).collect();
        if named.is_empty() { Ok(()) } else { wrap(out, "              ", &named.join(", ")) }
    }
}

impl Traffic {
    fn write_steps(&self, out: &mut String) -> fmt::Result {
        let step = span(Duration::from_nanos(self.step_ns));
        writeln!(out, "\n{}, lane {}, in steps of {step}", direction(self.side), self.lane)?;
        let [a, b, c, d, e, f] =
            ["Received", "Forwarded", "Filtered", "Dropped", "Missing", "Backlog"];
        writeln!(out, "  {:<12}{a:>12}{b:>12}{c:>11}{d:>11}{e:>11}{f:>10}", "Time")?;
        for it in &self.steps {
            let [a, b, c, d, e] =
                [it.received, it.forwarded, it.filtered, it.dropped, it.missing].map(count);
            let age = if it.backlog_age_ns == 0 {
                "-".to_owned()
            } else {
                span(Duration::from_nanos(it.backlog_age_ns))
            };
            let blocked = if it.blocked { "  send queue full" } else { "" };
            writeln!(
                out,
                "  {}{a:>12}{b:>12}{c:>11}{d:>11}{e:>11}{age:>10}{blocked}",
                it.at.clock()
            )?;
        }
        Ok(())
    }

    fn write_sum(&self, out: &mut String) -> fmt::Result {
        let sum = |of: fn(&Step) -> u64| count(self.steps.iter().map(of).sum::<u64>());
        let received = sum(|it| it.received);
        let forwarded = sum(|it| it.forwarded);
        let side = direction(self.side);
        let lane = self.lane;
        let filtered = sum(|it| it.filtered);
        writeln!(
            out,
            "  {side}, lane {lane}: received {received}, forwarded {forwarded}, filtered {filtered}"
        )
    }
}

impl Config {
    fn write(&self, out: &mut String) -> fmt::Result {
        writeln!(out, "\nConfig, as of {}", self.since.dated())?;
        for port in &self.ports {
            let interface = port.interface.as_deref().unwrap_or("closed");
            let ring = count(port.ring_buffers);
            writeln!(
                out,
                "  {}: {} ({interface}), MTU {}, {ring} buffers a lane",
                port.side, port.name, port.mtu
            )?;
        }
        let named: Vec<_> = self.groups.iter().take(4).map(|it| it.address.to_string()).collect();
        let more = if self.groups.len() > named.len() { ", ..." } else { "" };
        writeln!(out, "  groups: {} ({}{more})", self.groups.len(), named.join(", "))?;
        let named: Vec<_> = self.feeds.iter().take(4).map(|it| it.name.as_str()).collect();
        let more = if self.feeds.len() > named.len() { ", ..." } else { "" };
        writeln!(out, "  feeds: {} ({}{more})", self.feeds.len(), named.join(", "))?;
        let settings =
            self.settings.iter().map(|(name, value)| format!("{name}={}", value.replace(' ', "")));
        let settings: Vec<_> = settings.collect();
        wrap(
            out,
            "  ",
            &format!("lanes={} cores={} {}", self.lanes, self.workers, settings.join(" ")),
        )
    }
}

/// So many sequence numbers, of which some are of `messages`.
fn numbers(all: u64, messages: u64) -> String {
    match (all.saturating_sub(messages), messages) {
        (packets, 0) => plural(packets, "packet"),
        (0, _) => plural(messages, "message"),
        (packets, _) => {
            format!("{} and {}", plural(packets, "packet"), plural(messages, "message"))
        }
    }
}

fn plural(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

fn direction(side: Side) -> &'static str {
    match side {
        Side::Ib => "IB to RoCE",
        Side::Roce => "RoCE to IB",
    }
}

fn wrap(out: &mut String, lead: &str, text: &str) -> fmt::Result {
    out.write_str(&units::wrap(lead, text, WIDTH))
}
