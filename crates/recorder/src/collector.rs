//! The control thread's part: from the workers' timeline and the bridge's state to entries.

use std::cmp::Ordering;
use std::time::{Duration, SystemTime};

use ib2roce_core::stats::SequenceCounts;
use ib2roce_core::timeline::{self, TimelineEvent};
use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, JoinState, PerSide, Side, Time};
use ib2roce_settings::{Settings, units};

use crate::entry::{
    ByGroup, Entry, Gap, Increase, Link, MILLISECOND, NAMED_GROUPS, Note, Numbers, SECOND, Sample,
    Setup, Stall, Unjoined, Utc,
};
use crate::setup;
use crate::tally::{self, Tallies};

/// The time between batches while there is traffic, and while there is none.
const BUSY_PERIOD: Duration = Duration::from_millis(20);
const IDLE_PERIOD: Duration = Duration::from_millis(100);

/// Shorter stalls come by the thousand, and fill no ring. `cores` counts them.
const SHORTEST_STALL: Duration = Duration::from_micros(50);

/// The wall clock is followed once it is this far from where it was expected.
const DRIFT_NS: u128 = 100_000;

/// An outage is recorded again this often, since the ring overwrites old entries.
const REPEAT_PERIOD: Duration = Duration::from_secs(60);

/// A ring that overflows behind a rate limit makes gaps without end. One is itemised this often.
const PACED_GAP_PERIOD: Duration = Duration::from_millis(100);

const LONGEST_NOTE: usize = 500;

/// Entries on their way to a [`Writer`](crate::Writer).
#[derive(Debug)]
pub struct Batch {
    pub(crate) at: Utc,
    pub(crate) entries: Vec<Entry>,
}

/// One direction, as of its last sample.
#[derive(Clone, Copy, Debug, Default)]
struct Direction {
    ended: Option<Time>,
    sending: u32,
    /// Whether its rate limit was holding packets back.
    limited: bool,
    next_paced_gap: Time,
}

/// One side, as of the last collection.
#[derive(Debug, Default)]
struct SideState {
    link: Option<Link>,
    late: u64,
    queue_failures: u64,
    /// The bits of the count of unparsed packets.
    unparsed_bits: u32,
    /// When the groups that are not joined were last listed, and how many they were.
    listed: Option<(Time, u32)>,
}

/// Gathers what is to be recorded. The bridge must have been started with `Config::timeline`.
#[derive(Debug)]
pub struct Collector {
    /// What turns a [`Time`] into UTC.
    offset: i128,
    entries: Vec<Entry>,
    directions: Vec<PerSide<Direction>>,
    sides: PerSide<SideState>,
    tallies: Tallies,
    setup: Setup,
    /// Since when the setup may have been out of date, and when it may next be rebuilt.
    changed_at: Option<Time>,
    next_setup: Time,
    unreported: u64,
    /// Since when batches have been lost.
    missed_from: Option<Utc>,
    collected_at: Time,
    sent_at: Time,
    due: Time,
    stopping: bool,
}

impl Collector {
    /// One for a bridge that starts `now`, when the wall clock shows `wall`.
    pub fn new(now: Time, wall: SystemTime) -> Collector {
        Collector {
            offset: offset(now, wall),
            entries: Vec::new(),
            directions: Vec::new(),
            sides: PerSide::default(),
            tallies: Tallies::default(),
            setup: Setup::default(),
            changed_at: Some(now),
            next_setup: now,
            unreported: 0,
            missed_from: None,
            collected_at: now,
            sent_at: now,
            due: now,
            stopping: false,
        }
    }

    /// What the wall clock shows `at` some time.
    pub fn utc(&self, at: Time) -> Utc {
        Utc((i128::from(at.as_nanos()) + self.offset).clamp(0, u64::MAX.into()) as u64)
    }

    /// Follows the wall clock, and notes it if that has been set.
    pub fn set_wall_clock(&mut self, now: Time, wall: SystemTime) {
        let step = offset(now, wall) - self.offset;
        if step.unsigned_abs() > DRIFT_NS {
            self.offset += step;
        }
        if step.unsigned_abs() > 100 * DRIFT_NS {
            let text = format!("the wall clock was set by {:+.3} s", step as f64 / 1e9);
            self.note(now, true, &text);
        }
    }

    /// Records a change of state or a command. Either may have changed the config.
    pub fn note(&mut self, now: Time, warning: bool, text: &str) {
        let text = text.chars().take(LONGEST_NOTE).collect();
        self.entries.push(Entry::Note(Note { at: self.utc(now), warning, text }));
        self.changed_at.get_or_insert(now);
        self.due = now;
    }

    /// From now on the groups are left on purpose, which is no outage.
    pub fn stopping(&mut self) {
        self.stopping = true;
        // The groups' counts go with them.
        self.tallies.hurry();
        self.due = self.collected_at;
    }

    /// When to [`collect`](Self::collect) again.
    pub fn due(&self) -> Time {
        self.due
    }

    /// Takes what has happened since the last call. An idle bridge has a batch once a second.
    pub fn collect<V: Verbs>(
        &mut self,
        control: &mut Control<V>,
        settings: &Settings,
        now: Time,
    ) -> Option<Batch> {
        if now >= self.next_setup
            && let Some(at) = self.changed_at.take()
        {
            // With thousands of groups it is large, and a script may add them one by one.
            self.next_setup = now + SECOND;
            let setup = setup::describe(control, settings, &self.setup);
            if setup != self.setup {
                let dated = Setup { at: self.utc(at), ..setup.clone() };
                self.entries.insert(0, Entry::Setup(Box::new(dated)));
                self.setup = setup;
            }
        }
        control.collect_history();
        while let Some(event) = control.poll_timeline() {
            let entry = self.translate(event);
            self.entries.extend(entry);
        }
        Side::BOTH.into_iter().for_each(|side| self.record_side(control, side, now));
        let (from, to) = (self.utc(self.collected_at), self.utc(now));
        let tallies = self.tallies.read(control, now, (from, to));
        self.entries.extend(tallies.into_iter().map(Entry::Tally));
        self.record_missed(control, now);

        self.collected_at = now;
        self.due = now + if self.entries.is_empty() { IDLE_PERIOD } else { BUSY_PERIOD };
        (!self.entries.is_empty() || now >= self.sent_at + SECOND).then(|| {
            self.sent_at = now;
            Batch { at: self.utc(now), entries: std::mem::take(&mut self.entries) }
        })
    }

    /// The last batch, of a bridge that has stopped cleanly.
    pub fn finish<V: Verbs>(
        mut self,
        control: &mut Control<V>,
        settings: &Settings,
        now: Time,
    ) -> Batch {
        self.next_setup = now;
        self.stopping = true;
        self.tallies.hurry();
        let mut entries = self.collect(control, settings, now).map_or(Vec::new(), |it| it.entries);
        entries.push(Entry::Stopped);
        Batch { at: self.utc(now), entries }
    }

    /// Takes back a batch that the writer had no room for. The file will say that it is missing.
    pub fn lose(&mut self, batch: Batch) {
        let earlier = batch.entries.iter().filter_map(|entry| match entry {
            Entry::Missed(from, _) => Some(*from),
            _ => None,
        });
        self.missed_from = Some(earlier.fold(batch.at - IDLE_PERIOD, Utc::min));
        if batch.entries.iter().any(|entry| matches!(entry, Entry::Setup(_))) {
            self.setup.lanes = 0;
            self.changed_at = Some(self.collected_at);
        }
        if batch.entries.iter().any(|entry| matches!(entry, Entry::Link(_))) {
            self.sides.0.iter_mut().for_each(|seen| (seen.link, seen.listed) = (None, None));
        }
    }

    fn translate(&mut self, event: TimelineEvent) -> Option<Entry> {
        Some(match event {
            TimelineEvent::Sample(sample) => Entry::Millisecond(self.sample(&sample)),
            TimelineEvent::Stall(worker, stall) if stall.length >= SHORTEST_STALL => {
                Entry::Stall(Stall {
                    at: self.utc(stall.at),
                    worker: worker as u16,
                    length_ns: units::nanos(stall.length),
                    backlog: stall.backlog,
                })
            }
            TimelineEvent::Gap(gap) if self.itemises(&gap) => Entry::Gap(Gap {
                at: self.utc(gap.at),
                after: self.utc(gap.after),
                lane: gap.lane,
                side: gap.stream.side,
                group: gap.stream.group,
                tsi: gap.stream.tsi.0,
                first: gap.first,
                count: gap.count,
                numbers: setup::numbers(gap.protocol).unwrap_or(Numbers::Packets),
            }),
            TimelineEvent::OutOfBuffer(side, count, from, to) => {
                Entry::OutOfBuffer(Increase { from: self.utc(from), to: self.utc(to), side, count })
            }
            _ => return None,
        })
    }

    fn direction(&mut self, lane: u16, side: Side) -> &mut Direction {
        let index = usize::from(lane);
        self.directions.resize(self.directions.len().max(index + 1), PerSide::default());
        &mut self.directions[index][side]
    }

    fn itemises(&mut self, gap: &timeline::Gap) -> bool {
        let direction = self.direction(gap.lane, gap.stream.side);
        let is_due = gap.at >= direction.next_paced_gap;
        if is_due {
            direction.next_paced_gap = gap.at + PACED_GAP_PERIOD;
        }
        is_due || !direction.limited
    }

    fn sample(&mut self, sample: &timeline::Sample) -> Sample {
        let &timeline::Sample { lane, side, received, forwarded, filtered, lost, skipped, .. } =
            sample;
        let at = self.utc(sample.at);
        let direction = self.direction(lane, side);
        direction.limited = sample.paced && sample.backlog_age >= MILLISECOND;
        let finished = forwarded.saturating_add(filtered).saturating_add(lost);
        direction.sending = direction.sending.saturating_add(received).saturating_sub(finished);
        let ended = direction.ended.replace(sample.at + MILLISECOND);
        let micros = |span: Duration| u32::try_from(span.as_micros()).unwrap_or(u32::MAX);
        Sample {
            at,
            lane,
            side,
            received,
            forwarded,
            filtered,
            lost,
            reason: sample.reason.map(|reason| reason.name().into()),
            skipped,
            backlog_age_us: micros(sample.backlog_age),
            blocked: sample.blocked,
            sending: direction.sending,
            quiet_us: ended.map_or(0, |ended| micros(sample.at.since(ended))),
            paced: sample.paced,
        }
    }

    /// Records what the workers' timeline does not tell of one side.
    fn record_side<V: Verbs>(&mut self, control: &Control<V>, side: Side, now: Time) {
        let Some(port) = control.port(side) else { return };
        let from = self.utc(self.collected_at);
        let to = self.utc(now);
        let stats = control.stats();
        let seen = &mut self.sides[side];
        let increase = |last: &mut u64, total: u64| {
            let count = total.saturating_sub(std::mem::replace(last, total));
            (count > 0).then_some(Increase { from, to, side, count })
        };
        let sequence: SequenceCounts =
            stats.lanes().iter().map(|lane| lane.directions[side].sequence()).sum();
        self.entries.extend(increase(&mut seen.late, sequence.recovered).map(Entry::Late));
        // The setup says which groups do not parse. Looking at each doubling costs little.
        let bits = u64::BITS - sequence.unparsed.leading_zeros();
        if std::mem::replace(&mut seen.unparsed_bits, bits) != bits {
            self.changed_at.get_or_insert(now);
        }
        let failed = increase(&mut seen.queue_failures, stats.port(side).queue_failures.get());
        self.entries.extend(failed.map(Entry::QueueFailed));

        let open = port.mtu > 0;
        let groups = control.config().groups.len() as u32;
        let down = groups.saturating_sub(control.joined(side) as u32);
        let is_known = |link: &Link| {
            (link.open, link.groups, link.down) == (open, groups, down)
                && (down == 0 || to < link.at + REPEAT_PERIOD)
        };
        let unjoined = || {
            let groups = control.groups().filter(|it| it.joins[side] != Some(JoinState::Joined));
            groups.map(|it| it.group.address())
        };
        let is_due = |(at, listed): (Time, u32)| {
            let period = match down.cmp(&listed) {
                Ordering::Greater => tally::walk_period(groups as usize),
                Ordering::Less => SECOND,
                Ordering::Equal => REPEAT_PERIOD,
            };
            now >= at + period
        };
        if self.stopping || down as usize <= NAMED_GROUPS || down == groups {
            seen.listed = None;
        } else if seen.listed.is_none_or(is_due) {
            seen.listed = Some((now, down));
            let groups = ByGroup::new(unjoined().map(|address| (address, ())).collect());
            self.entries.push(Entry::Unjoined(Unjoined { at: to, side, groups }));
        }
        if !self.stopping && !seen.link.as_ref().is_some_and(is_known) {
            let named = unjoined().take(NAMED_GROUPS.min(down as usize));
            let link = Link { at: to, side, open, groups, down, named: named.collect() };
            self.entries.push(Entry::Link(seen.link.insert(link).clone()));
        }
    }

    /// Records that entries were lost, by a worker or on the way to the writer.
    fn record_missed<V: Verbs>(&mut self, control: &Control<V>, now: Time) {
        let stats = control.stats();
        let unreported = stats.workers().iter().map(|worker| worker.unreported.get()).sum();
        if std::mem::replace(&mut self.unreported, unreported) != unreported {
            self.missed_from.get_or_insert(self.utc(self.collected_at));
            for (directions, lane) in self.directions.iter_mut().zip(stats.lanes()) {
                for side in Side::BOTH {
                    directions[side].sending = lane.directions[side].unfinished() as u32;
                }
            }
        }
        let missed = self.missed_from.take().map(|from| Entry::Missed(from, self.utc(now)));
        self.entries.extend(missed);
    }
}

fn offset(now: Time, wall: SystemTime) -> i128 {
    i128::from(Utc::from(wall).0) - i128::from(now.as_nanos())
}
