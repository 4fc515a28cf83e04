//! The data half of a simulated queue: the real ledgers, over the model of an adapter.

use std::time::Duration;

use ib2roce_core::verbs::{
    Buffer, Cq, Fired, GroupId, Outgoing, Qpn, Queue, QueueError, QueueSpec, ReceiveLedger,
    Received, Remains, SendLedger, Sent, Withdrawal,
};

use crate::world::{Instant, QueueId, ReceiveRequest, SendRequest};
use crate::{Fabric, SimAddress, SimPool};

/// The simulator's [`Queue`]. Each call costs virtual time, in which packets may arrive.
pub struct SimQueue {
    pub(crate) fabric: Fabric,
    pub(crate) id: QueueId,
    /// The opening of its port, whose addresses alone it takes.
    opening: u64,
    receives: ReceiveLedger,
    sends: SendLedger<SimAddress>,
    timestamps: bool,
    first_polled: Option<Instant>,
    /// When the last poll began and ended, if it stopped at its limit.
    cut_short: Option<(Instant, Instant)>,
}

impl SimQueue {
    pub(crate) fn new(pool: &SimPool, id: QueueId, opening: u64, spec: &QueueSpec) -> SimQueue {
        SimQueue {
            fabric: pool.fabric.clone(),
            id,
            opening,
            receives: ReceiveLedger::new(pool.id, spec),
            sends: SendLedger::new(pool.id, spec),
            timestamps: spec.features.has(ib2roce_core::verbs::Feature::Timestamps),
            first_polled: None,
            cut_short: None,
        }
    }

    /// Whether an event waits to be taken, which on an adapter makes a descriptor readable.
    pub fn has_event(&self) -> bool {
        self.fabric.world().has_event(self.id)
    }

    pub(crate) fn remains(&mut self) -> Remains<SimAddress> {
        self.sends.remains(&mut self.receives)
    }
}

/// The QP is destroyed before the ledger drops its address handles.
impl Drop for SimQueue {
    fn drop(&mut self) {
        self.fabric.world().remove_queue(self.id);
    }
}

impl Queue for SimQueue {
    type Address = SimAddress;

    fn number(&self) -> Qpn {
        self.id.number
    }

    fn post_receives(&mut self, buffers: &mut Vec<Buffer>) -> Result<(), QueueError> {
        let mut world = self.fabric.world();
        let (limit, mut result) = world.begin_post(self.id, Cq::Receive, buffers.len());
        let mut posted = 0;
        for buffer in &buffers[..limit] {
            match self.receives.admit(posted, buffer) {
                Ok(id) => world.post_receive(self.id, ReceiveRequest { id, slot: buffer.index() }),
                Err(error) => {
                    result = Err(error);
                    break;
                }
            }
            posted += 1;
        }
        self.receives.record(buffers.drain(..posted));
        world.spend(self.id, |costs| costs.call);
        result
    }

    fn poll_receives(&mut self, limit: usize, out: &mut Vec<Received>) -> Result<(), QueueError> {
        let mut world = self.fabric.world();
        let began = world.now;
        // A packet's cost stands for work that follows the whole batch, so a poll that completes a
        // batch finds only what its first part could have found.
        let first_part = self.cut_short.filter(|&(_, ended)| ended == began && !out.is_empty());
        let until = first_part.map_or(Instant::NEVER, |(began, _)| began);
        let mut found = 0;
        let mut result = Ok(());
        while found < limit
            && result.is_ok()
            && let Some(entry) = world.poll_receive(self.id, until)
        {
            if found == 0 {
                self.first_polled = Some(entry.at);
            }
            found += 1;
            result =
                self.receives.complete(entry.id).map(|buffer| out.push(entry.received(buffer)));
        }
        world.spend(self.id, |costs| costs.call + costs.packet * found as u64);
        self.cut_short = (found == limit && found == out.len()).then_some((began, world.now));
        result
    }

    fn post_sends(&mut self, sends: &mut Vec<Outgoing>, count: usize) -> Result<(), QueueError> {
        let mut world = self.fabric.world();
        let (limit, mut result) = world.begin_post(self.id, Cq::Send, count.min(sends.len()));
        let now = world.now;
        let mut posted = 0;
        for send in &sends[..limit] {
            match self.sends.admit(posted, send) {
                Ok((id, address)) => {
                    world.post_send(self.id, SendRequest::new(id, send, address.id, now))
                }
                Err(error) => {
                    result = Err(error);
                    break;
                }
            }
            posted += 1;
        }
        self.sends.record(sends.drain(..posted));
        world.spend(self.id, |costs| costs.doorbell);
        world.end_post(self.id);
        result
    }

    fn poll_sends(&mut self, out: &mut Vec<Sent>) -> Result<(), QueueError> {
        let mut world = self.fabric.world();
        let mut result = Ok(());
        while result.is_ok()
            && let Some(entry) = world.poll_send(self.id)
        {
            result = self.sends.complete(entry.id, entry.status, out);
        }
        world.spend(self.id, |costs| costs.call);
        result
    }

    fn install_address(&mut self, group: GroupId, address: SimAddress) -> Result<(), SimAddress> {
        if address.opening != self.opening || !address.fabric.is(&self.fabric) {
            return Err(address);
        }
        self.sends.install(group, address)
    }

    fn withdraw_address(&mut self, group: GroupId) -> Withdrawal<SimAddress> {
        self.sends.withdraw(group)
    }

    fn arm(&mut self, cq: Cq) -> Result<(), QueueError> {
        let mut world = self.fabric.world();
        // The write takes effect when it reaches the adapter.
        world.spend(self.id, |costs| costs.doorbell);
        world.check_channel(self.id)?;
        world.arm(self.id, cq);
        Ok(())
    }

    fn take_events(&mut self) -> Result<Fired, QueueError> {
        let mut world = self.fabric.world();
        world.check_channel(self.id)?;
        Ok(world.take_events(self.id))
    }

    fn receive_age(&mut self) -> Option<Duration> {
        let at = self.first_polled.filter(|_| self.timestamps)?;
        Some(self.fabric.world().now.since(at))
    }
}
