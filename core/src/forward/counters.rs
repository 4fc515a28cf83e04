//! Where one direction of one lane counts its packets.

use super::capture::Tap;
use crate::Side;
use crate::drop_reason::DropReason;
use crate::protocol::SequenceCounters;
use crate::telemetry::stats::{DirectionStats, LaneStats, Stats};
use crate::verbs::{Buffer, GroupId, Sent, Status};

#[derive(Clone, Copy)]
pub(super) struct Counters<'a> {
    stats: &'a Stats,
    side: Side,
    pub(super) lane: &'a LaneStats,
    pub(super) direction: &'a DirectionStats,
}

impl<'a> Counters<'a> {
    /// Those of the packets that arrive on `side`.
    #[inline]
    pub(super) fn new(stats: &'a Stats, lane: usize, side: Side) -> Self {
        let lane = &stats.lanes[lane];
        Counters { stats, side, lane, direction: &lane.directions[side] }
    }

    #[inline]
    pub(super) fn dropped(self, group: Option<GroupId>, reason: DropReason) {
        self.direction.dropped.add(reason);
        if let Some(group) = group.and_then(|group| self.stats.group_counters(group, self.side)) {
            group.dropped.add(reason);
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn ecn_marked(&self, group: GroupId) {
        self.stats.group_counters(group, self.side).inspect(|group| group.ecn_marked.add(1));
    }

    /// Where the sequence numbers of `group` count.
    pub(super) fn sequence(self, group: GroupId) -> [Option<&'a SequenceCounters>; 2] {
        let group = self.stats.group_counters(group, self.side);
        [group.map(|it| &it.sequence), Some(&self.direction.sequence)]
    }

    /// Counts each of `sent` as forwarded or failed, and frees its buffer. Returns the first failure.
    #[inline]
    pub(super) fn finish(
        self,
        sent: &mut Vec<Sent>,
        free: &mut Vec<Buffer>,
        tap: &Option<Box<Tap>>,
    ) -> Option<Status> {
        let groups = &*self.direction.groups;
        let mut bytes = 0;
        let mut failures = 0;
        for &Sent { length, group, status, .. } in &*sent {
            match groups.get(group.index()) {
                Some(counts) if status == Status::SUCCESS => {
                    counts.add(1, length.into());
                    bytes += u64::from(length);
                }
                _ => failures += 1,
            }
        }
        self.direction.forwarded.add(sent.len() as u64 - failures, bytes);
        let failure = if failures > 0 { self.failed(sent, tap.as_deref()) } else { None };
        free.extend(sent.drain(..).map(|sent| sent.buffer));
        failure
    }

    #[cold]
    fn failed(self, sent: &[Sent], tap: Option<&Tap>) -> Option<Status> {
        let mut failed = sent.iter().filter(|sent| sent.status != Status::SUCCESS).peekable();
        let first = failed.peek().map(|sent| sent.status);
        for sent in failed {
            self.dropped(Some(sent.group), DropReason::SendFailed);
            tap.inspect(|tap| tap.dropped(&sent.buffer, DropReason::SendFailed));
        }
        first
    }
}
