//! The checkers that run when a worker is idle, and when a bridge has stopped.

use ib2roce_core::Side;
use ib2roce_core::stats::{DropReason, Stats};
use ib2roce_core::verbs::{Cq, QueueState};

use super::audit::PREDICTED;
use super::queue_pair::QueuePair;
use super::{AdapterId, QueueId, World};
use crate::Hazard;

impl World {
    /// Checks one queue of a worker that has found nothing to do and has no commands coming.
    ///
    /// A sleeping worker must be woken by whatever it waits for. Any idle worker must have posted
    /// every buffer, unless it is waiting for a send. One that `is_paced` on this queue waits for
    /// its deadline, and not for packets.
    pub(crate) fn check_idle(&mut self, queue: QueueId, asleep: bool, is_paced: bool) {
        let Some(qp) = self.adapters[queue.adapter]
            .qp(queue.number)
            .filter(|qp| qp.state != QueueState::Failed)
        else {
            return;
        };
        let egress = self.adapters[queue.adapter.other_side()]
            .qps
            .iter()
            .find(|other| other.pool == qp.pool);
        let on_egress = egress.map_or(0, QueuePair::sends_outstanding);
        let will_wake = |which: Cq| {
            let cq = &qp.cqs[which as usize];
            cq.dead || cq.raised || cq.held.is_some() || cq.armed && cq.entries.is_empty()
        };
        let held = qp.spec.receives as usize - qp.ring.len() - qp.filled.len() - on_egress;
        let completion_to_come = || {
            qp.unsent.back().is_some()
                || !qp.cqs[Cq::Send as usize].entries.is_empty()
                || qp.cqs[Cq::Send as usize].dead
        };
        let is_deaf = asleep && held == 0 && !will_wake(Cq::Receive);
        if is_deaf && is_paced {
            self.journal.hazards.note(Hazard::Paced);
        }
        let violation = if held > 0 && on_egress == 0 {
            "holds buffers that it neither posts nor sends"
        } else if qp.sends_outstanding() > 0 && !completion_to_come() {
            "has left sends without a signaled one after them"
        } else if is_deaf && !is_paced {
            "sleeps, and no packet would wake it"
        } else if asleep && qp.sends_outstanding() > 0 && !will_wake(Cq::Send) {
            "sleeps, and no send completion would wake it"
        } else {
            return;
        };
        self.journal.violation(format!(
            "an idle worker {violation} (queue {} on {})",
            queue.number,
            queue.adapter.side()
        ));
    }

    /// Checks that a bridge that has stopped gave every packet one outcome, and the right one.
    pub(crate) fn check_outcomes(&mut self, host: usize, stats: &Stats) {
        let mut violations = Vec::new();
        let [mtu_changed, started_down] = [Hazard::MtuChange, Hazard::PortDownAtStart]
            .map(|hazard| self.journal.hazards.count(hazard) > 0);
        for side in Side::BOTH {
            let counters = self.counters(host, side);
            let egress = self.counters(host, side.other());
            let outcomes = stats.direction(side);
            let received = stats.lanes().iter().map(|lane| lane.directions[side].received()).sum();
            let by_group =
                (0..).map_while(|group| stats.group(ib2roce_core::verbs::GroupId(group), side));
            let mut compare = |what: &str, counted: u64, real: std::ops::RangeInclusive<u64>| {
                if !real.contains(&counted) {
                    violations.push(format!("{what} on {side}: {counted}, and should be {real:?}"));
                }
            };
            let accounted = counters.unreached
                + counters.ring_full
                + counters.lost_with_queue
                + counters.polled_from_senders;
            compare(
                "packets accounted for by the adapter",
                accounted,
                counters.offered..=counters.offered,
            );
            compare("packets counted as received", received, counters.polled..=counters.polled);
            compare(
                "packets given an outcome",
                outcomes.total(),
                counters.polled..=counters.polled,
            );
            let unknown = outcomes.dropped(DropReason::UnknownGroup);
            let groupless = counters
                .polled
                .saturating_sub(outcomes.dropped(DropReason::ReceiveFailed) + unknown);
            compare(
                "packets given an outcome in their group",
                by_group.map(|group| group.total()).sum(),
                groupless..=groupless,
            );
            let unsure = outcomes.dropped(DropReason::SendFailed);
            compare(
                "packets counted as forwarded",
                outcomes.forwarded(),
                egress.sent.saturating_sub(unsure)..=egress.sent,
            );
            if !mtu_changed {
                compare("sends over the MTU", egress.oversize_sends, 0..=0);
            }
            for (at, reason) in PREDICTED.into_iter().enumerate() {
                let mut expected = counters.expected_drops[at];
                let most = expected + counters.possible_drops[at];
                // Until the subnet administrator has answered, a group's MTU is not known.
                if reason == DropReason::TooBig && self.networks[side.other()].group_mtu.is_some() {
                    let unsent = outcomes.drops().filter(|(it, _)| !PREDICTED.contains(it));
                    let unsent: u64 = unsent.map(|(_, count)| count).sum();
                    expected = expected.saturating_sub(egress.over_group_mtu + unsent);
                }
                let allowed = match reason {
                    DropReason::TooBig if mtu_changed => continue,
                    // Until the other port has been up, its MTU and subnets are not known.
                    DropReason::TooBig | DropReason::BridgedOrigin if started_down => {
                        expected.saturating_sub(outcomes.dropped(DropReason::QueueDown))..=most
                    }
                    DropReason::UnknownGroup | DropReason::WrongDirection => 0..=counters.touched,
                    _ => expected..=most,
                };
                compare(&format!("drops as {reason}"), outcomes.dropped(reason), allowed);
            }
        }
        violations.into_iter().for_each(|violation| self.journal.violation(violation));
    }

    /// Checks that a bridge has left its groups and holds nothing of its devices.
    pub(crate) fn check_released(&mut self, host: usize) {
        for side in Side::BOTH {
            let adapter = &self.adapters[AdapterId::new(host, side)];
            if adapter.is_in_use() || adapter.counters.abandoned_joins > 0 {
                let open = adapter.opening.is_some();
                let queues = adapter.qps.len();
                let joins = adapter.counters.abandoned_joins;
                let left = format!(
                    "open: {open}, queues: {queues}, addresses: {}, joins: {joins}, \
                     unicast endpoints: {:?}",
                    adapter.live_addresses,
                    self.endpoints(adapter.id)
                );
                self.journal.violation(format!("something is left on {side} at shutdown ({left})"));
            }
        }
    }
}
