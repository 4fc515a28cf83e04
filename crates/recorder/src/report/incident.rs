//! Findings that belong together, and the evidence for them in words.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use ib2roce_core::Side;
use ib2roce_core::pgm::Tsi;
use ib2roce_core::stats::DropReason;
use ib2roce_settings::units::{count, span as length};
use serde::Serialize;

use super::episode::{Cause, Episode};
use super::feeds::{FeedLoss, Touched};
use super::finding::{Adapter, Finding, TIME_MARGIN, Verdict, key, worst};
use super::index::{Index, total};
use super::spans::Span;
use super::{Subject, Timestamp, context};
use crate::entry::{Feed, Link, MILLISECOND, Numbers, SECOND, SideName};
use crate::format::Ring;

/// The ranges, backlogs and senders that one incident names.
const MAX_RANGES: usize = 1000;
const MAX_EPISODES: usize = 3;
const MAX_SENDERS: usize = 3;

/// How long the control thread may take to see that a packet came late.
pub(super) const LATE_MARGIN: Duration = Duration::from_millis(250);

/// A feed that is a little over its limit sheds every few seconds, and must not fill the list.
const LIMIT_PAUSE: Duration = Duration::from_secs(10);

/// Losses of one direction that have the same verdict, and lie close to each other.
#[derive(Debug, Serialize)]
pub(super) struct Incident {
    pub(super) from: Timestamp,
    pub(super) to: Timestamp,
    #[serde(with = "SideName")]
    pub(super) side: Side,
    pub(super) lanes: BTreeSet<u16>,
    pub(super) verdict: Verdict,
    pub(super) certain: bool,
    pub(super) reason: Option<String>,
    /// Sequence numbers, and those of them that are of messages and not of packets.
    pub(super) missing: u64,
    pub(super) messages: u64,
    pub(super) dropped: u64,
    pub(super) out_of_buffer: Option<u64>,
    pub(super) feeds: Vec<FeedLoss>,
    pub(super) ranges: Vec<Range>,
    pub(super) evidence: Vec<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Range {
    pub(super) group: Ipv4Addr,
    feed: Option<String>,
    pub(super) tsi: Option<String>,
    unit: &'static str,
    pub(super) first: u32,
    pub(super) last: u32,
    pub(super) count: u32,
    pub(super) seen_at: Timestamp,
}

/// `findings` are in the order of their times.
pub(super) fn group<'a>(
    findings: impl Iterator<Item = Finding<'a>>,
) -> Vec<(Span, Vec<Finding<'a>>)> {
    let mut groups = Vec::<(Span, Vec<_>)>::new();
    let mut open = BTreeMap::new();
    for finding in findings {
        let at = open.entry((finding.side, finding.verdict, finding.reason)).or_insert(usize::MAX);
        let pause = if finding.verdict == Verdict::RateLimit { LIMIT_PAUSE } else { SECOND };
        match groups.get_mut(*at).filter(|(span, _)| finding.span.from <= span.to + pause) {
            Some((span, members)) => {
                *span = span.with(finding.span);
                members.push(finding);
            }
            None => {
                *at = groups.len();
                groups.push((finding.span, vec![finding]));
            }
        }
    }
    groups
}

impl Incident {
    /// There is at least one finding. The counts are those of `subject`, and the evidence is of all.
    pub(super) fn new(
        index: &Index<'_>,
        span: Span,
        findings: &[Finding<'_>],
        touched: &Touched<'_>,
        subject: Option<&Subject>,
    ) -> Incident {
        let Finding { side, verdict, reason, .. } = findings[0];
        let sum =
            |of: fn(&Finding<'_>) -> u64| findings.iter().map(of).fold(0, u64::saturating_add);
        let adapter = index.adapter(side, span);
        let missing = sum(|it| it.missing);
        let mut gaps: Vec<_> = findings.iter().filter_map(|it| it.gap).collect();
        gaps.sort_by_key(|gap| gap.at);
        let gaps =
            gaps.iter().map(|gap| (gap, index.roster.find(gap.group, gap.at).map(|it| it.0)));
        let gaps = gaps.filter(|(gap, feed)| {
            subject.is_none_or(|it| it.includes(feed.unwrap_or_default(), gap.group))
        });
        let ranges = gaps.take(MAX_RANGES).map(|(gap, feed)| Range {
            group: gap.group,
            feed: feed.map(str::to_owned),
            tsi: (gap.numbers == Numbers::Pgm).then(|| Tsi(gap.tsi).to_string()),
            unit: if gap.numbers == Numbers::Messages { "messages" } else { "packets" },
            first: gap.first,
            last: gap.first.wrapping_add(gap.count).wrapping_sub(1),
            count: gap.count,
            seen_at: Timestamp(gap.at),
        });
        let late = total(&index.sides[side].late, Span::new(span.from, span.to + LATE_MARGIN));
        let reordered = verdict == Verdict::Upstream && late >= missing;
        let feeds = touched.feeds(None);
        let messages = saturating_sum(&feeds, |it| it.messages).min(missing);
        let discards = total(&index.sides[side].discards, span.widened(TIME_MARGIN));
        let verdict = match verdict {
            Verdict::Port if discards < (missing - messages) / 2 => Verdict::Undecided,
            _ => verdict,
        };
        let mut incident = Incident {
            from: Timestamp(span.from),
            to: Timestamp(span.to),
            side,
            lanes: findings.iter().filter_map(|it| it.lane).collect(),
            verdict: if reordered { Verdict::Reordered } else { verdict },
            // The count of late packets is the whole side's.
            certain: !reordered && findings.iter().all(|it| it.certain),
            reason: reason.map(str::to_owned),
            missing,
            messages,
            feeds,
            dropped: sum(|it| it.dropped),
            out_of_buffer: match adapter {
                Adapter::Dropped(count) => Some(count),
                Adapter::NoDrops => Some(0),
                _ => None,
            },
            ranges: ranges.collect(),
            evidence: Vec::new(),
        };
        incident.evidence = incident.gather_evidence(index, span, findings, adapter);
        if late > 0 && verdict == Verdict::Upstream {
            incident.evidence.insert(
                0,
                format!(
                    "{} sequence numbers came late, or only seemed missing after a stray sequence number",
                    count(late)
                ),
            );
        }
        if findings[0].verdict == Verdict::Port {
            let discards = count(discards);
            let line = format!(
                "the {side} port discarded at least {discards} arriving packets in those seconds, \
                 of all its traffic"
            );
            incident.evidence.insert(0, line);
        }
        let others = touched.other_reasons.iter();
        incident.evidence.extend(others.map(|it| format!("the count includes drops as {it}")));
        if subject.is_some() {
            incident.feeds = touched.feeds(subject);
            incident.missing = saturating_sum(&incident.feeds, |it| it.counts.missing);
            incident.messages = saturating_sum(&incident.feeds, |it| it.messages);
            incident.dropped = saturating_sum(&incident.feeds, |it| it.counts.dropped);
        }
        incident
    }

    fn gather_evidence(
        &self,
        index: &Index<'_>,
        span: Span,
        findings: &[Finding<'_>],
        adapter: Adapter,
    ) -> Vec<String> {
        let side = self.side;
        let mut lines = Vec::new();
        if self.verdict == Verdict::RateLimit {
            let feeds = self.lanes.iter().filter_map(|&lane| index.roster.limited(lane, span.to));
            lines.extend(feeds.map(limit));
            if self.reason.is_some() {
                return lines;
            }
        }
        let episodes: BTreeMap<_, _> =
            findings.iter().filter_map(|it| it.episode).map(|it| (key(it), it)).collect();
        lines.extend(episodes.values().take(MAX_EPISODES).flat_map(|it| backlog(it, side)));
        if episodes.len() > MAX_EPISODES {
            lines.push(format!("there were {} such backlogs in all", episodes.len()));
        }
        match self.verdict {
            Verdict::Dropped => {
                let known =
                    DropReason::ALL.iter().find(|it| Some(it.name()) == self.reason.as_deref());
                lines.extend(known.map(|it| format!("{it}: {}", it.meaning())));
                if let Some(reason) =
                    known.filter(|it| DropReason::FROM_UNLISTED_SENDER.contains(it))
                {
                    lines.extend(unlisted_senders(index, span, side, *reason));
                }
                if matches!(known, Some(DropReason::QueueDown | DropReason::NotJoined)) {
                    let links = index.sides[side.other()].links.meeting(span.widened(TIME_MARGIN));
                    let down = worst(links.map(|(_, link)| *link).filter(|link| link.down > 0));
                    lines.extend(down.map(|link| outage(Some(link), side.other())));
                }
                return lines;
            }
            Verdict::Down => {
                lines.push(outage(worst(findings.iter().filter_map(|it| it.link)), side));
            }
            _ if episodes.is_empty() => lines.extend(self.ring_evidence(index, span)),
            _ => {}
        }
        if self.verdict != Verdict::Down {
            lines.extend(self.adapter_evidence(adapter, episodes.is_empty()));
        }
        let port = if self.verdict == Verdict::BlockedEgress { side.other() } else { side };
        lines.push(context::counters(index, port, span.widened(TIME_MARGIN)).to_string());
        lines
    }

    /// What is known of the rings, where none is to blame.
    fn ring_evidence(&self, index: &Index<'_>, span: Span) -> Vec<String> {
        let port = index.port(self.side).filter(|_| index.has_all(Ring::Backlogs, span));
        let Some(port) = port else {
            return vec!["the file no longer has the backlog of that time".to_owned()];
        };
        let ours = |lane| self.lanes.is_empty() || self.lanes.contains(&lane);
        let mut full = index.sides[self.side].episodes.meeting(span);
        let mut lines = vec![match full.find(|(_, it)| ours(it.lane) && it.full_at.is_some()) {
            Some((_, it)) if self.verdict == Verdict::Undecided => {
                format!(
                    "lane {} took a ring's worth of packets at once, which may have filled it",
                    it.lane
                )
            }
            Some((_, it)) if self.out_of_buffer == Some(0) => {
                format!("the ring of lane {} came close to being full", it.lane)
            }
            Some((_, it)) => {
                format!(
                    "these gaps came before any that the backlog of lane {} could have made",
                    it.lane
                )
            }
            None => format!("no backlog came near the {} buffers of the ring", count(port.ring)),
        }];
        let stalls = self.lanes.iter().filter_map(|&lane| index.stalls_of(lane));
        let longest =
            stalls.flat_map(|it| it.meeting(span)).map(|(span, _)| span.to.since(span.from));
        if let Some(stall) =
            longest.max().filter(|it| *it >= MILLISECOND && self.verdict == Verdict::Upstream)
        {
            lines.push(format!(
                "a stall of {} fell in that time, and did not cause this",
                length(stall)
            ));
        }
        lines
    }

    fn adapter_evidence(&self, adapter: Adapter, unexplained: bool) -> Vec<String> {
        let name = format!("the {} adapter", self.side);
        let mut lines = vec![match adapter {
            Adapter::Dropped(dropped) => {
                format!(
                    "{name} dropped {} packets that found a ring full (out_of_buffer)",
                    count(dropped)
                )
            }
            Adapter::NoDrops => format!("{name} found no ring full (out_of_buffer stood still)"),
            Adapter::NoCounter => format!("{name} has no out_of_buffer counter to settle it"),
            Adapter::NotYetRead => format!("the file ends before the next out_of_buffer of {name}"),
            Adapter::Overwritten => format!("the file no longer has the out_of_buffer of {name}"),
        }];
        let packets = self.missing - self.messages;
        match adapter {
            Adapter::Dropped(_) if unexplained => lines.push(
                "that count is the whole port's, by the second: it may be another lane's or \
                 program's"
                    .to_owned(),
            ),
            Adapter::Dropped(dropped) if dropped < packets => lines.push(format!(
                "{} more are missing: lost upstream as well, or not yet counted",
                count(packets - dropped)
            )),
            _ => {}
        }
        lines
    }
}

/// The log names each sender once a minute, up to a second after its packet.
fn unlisted_senders(index: &Index<'_>, span: Span, side: Side, reason: DropReason) -> Vec<String> {
    let logged = Span::new(span.from - 60 * SECOND, span.to + 2 * SECOND);
    let words = format!("dropped as {reason}");
    let notes = index.notes.meeting(logged).map(|(_, note)| &note.text);
    let notes = notes.filter(|text| text.starts_with(&side.to_string()) && text.contains(&words));
    let first = "the sender is no listed peer: nothing is lost only if it is another bridge";
    let notes = notes.take(MAX_SENDERS).map(|text| format!("the log says: {text}"));
    [first.to_owned()].into_iter().chain(notes).collect()
}

fn saturating_sum(feeds: &[FeedLoss], of: fn(&FeedLoss) -> u64) -> u64 {
    feeds.iter().map(of).fold(0, u64::saturating_add)
}

fn limit(feed: &Feed) -> String {
    let rate = feed.rate_limit.as_deref().unwrap_or_default();
    let max_age = feed.max_age_ns.map_or("no max-age".to_owned(), |age| {
        format!("a max-age of {}", length(Duration::from_nanos(age)))
    });
    format!("feed {} exceeded its rate-limit of {rate}, and has {max_age}", feed.name)
}

fn backlog(episode: &Episode, side: Side) -> Vec<String> {
    let Episode { lane, packets, ring, .. } = *episode;
    let cause = match episode.cause {
        Cause::Stall(stall, all) => {
            let longest = Duration::from_nanos(stall.length_ns);
            let more = if all > longest * 11 / 10 {
                format!(" ({} in all)", length(all))
            } else {
                String::new()
            };
            let worker = stall.worker;
            let at = Timestamp(stall.at).clock();
            format!("worker {worker} was stalled for {} at {at}{more}", length(longest))
        }
        Cause::Silence(quiet) => format!(
            "lane {lane} took nothing for {}: a stall that sleep hid from the meter, \
             or a lull and a burst",
            length(quiet)
        ),
        Cause::Blocked(blocked, stuck) => {
            let flow = match stuck {
                _ if stuck < blocked / 10 => ": that link is too slow for the load".to_owned(),
                _ if stuck > blocked * 9 / 10 => {
                    ", with nothing sent: flow control, as a rule".to_owned()
                }
                _ => format!(", with nothing sent for {}", length(stuck)),
            };
            format!(
                "the {} send queue of lane {lane} was full for {}{flow}",
                side.other(),
                length(blocked)
            )
        }
        Cause::Overload(_) => {
            format!("lane {lane} was neither stalled nor blocked for long, and could not keep up")
        }
        Cause::Limit => {
            let (ring, oldest) = (count(ring), length(episode.oldest));
            return vec![format!(
                "the excess filled the {ring} buffers of lane {lane}, which hold {oldest}"
            )];
        }
    };
    let packets = count(packets);
    let ring = count(ring);
    let outcome = if episode.unfinished {
        format!("it is still behind where the file ends, by up to {}", length(episode.oldest))
    } else {
        format!("it took {packets} packets before it had caught up, and its ring holds {ring}")
    };
    vec![cause, outcome]
}

fn outage(link: Option<&Link>, side: Side) -> String {
    let Some(link) = link else { return format!("a queue on {side} failed, and was replaced") };
    if !link.open {
        return format!("the {side} port was down, or closed to be opened again");
    }
    let named: Vec<_> = link.named.iter().take(4).map(Ipv4Addr::to_string).collect();
    let more = if link.down as usize > named.len() { ", ..." } else { "" };
    format!(
        "{} of {} groups were not joined on {side}: {}{more}",
        link.down,
        link.groups,
        named.join(", ")
    )
}
