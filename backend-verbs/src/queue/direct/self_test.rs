//! Before a port uses the direct path, a scratch QP sends packets to itself through it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ib2roce_core::verbs::{
    Buffer, Cq, Feature, GroupId, Immediate, Lid, Outgoing, Path, Pool as _, Queue as _,
    QueueError, QueueSpec, Status, VerbsError,
};
use ib2roce_core::wire::PREFIX_LEN;

use super::rings::Mlx5;
use super::unusable;
use crate::device::domain::{Address, Domain, Registration};
use crate::device::inventory::own_gid;
use crate::device::pool::Pool;
use crate::queue::Queue;

/// The depth of both work queues, and so the longest chain.
const DEPTH: usize = 8;

/// Each kind of WQE, and each number of blocks. The last two fit the smallest MTU.
const LENGTHS: [u16; 9] = [0, 1, 60, 61, 124, 125, 188, 189, 256];

/// The length of each chain. Only a single send goes through the BlueFlame register, so singles
/// come first: four of each length, with and without immediate data.
fn chains() -> impl Iterator<Item = usize> {
    let singles = std::iter::repeat_n(1, 4 * LENGTHS.len());
    singles.chain((2..=DEPTH).cycle().take(4 * DEPTH))
}

/// An adapter takes microseconds. The side does not forward yet, so the wait costs nothing.
const TIMEOUT: Duration = Duration::from_secs(1);

/// Fails with [`VerbsError::Unusable`] unless queues like those of `spec` can use the direct path.
pub(crate) fn run(domain: &Arc<Domain>, spec: &QueueSpec) -> Result<(), VerbsError> {
    Mlx5::of(domain).map_err(unusable)?;
    let (pool, mut for_sends) = Pool::allocate(2 * DEPTH as u32)?;
    let for_receives = for_sends.split_off(DEPTH);
    let relaxed = spec.features.has(Feature::RelaxedOrdering);
    let registration = Arc::new(Registration::new(domain, &pool, relaxed)?);
    let mut scratch = QueueSpec::new(DEPTH as u32, DEPTH as u32, 1);
    scratch.features = spec.features.without(Feature::Moderation);
    let (queue, _control) = Queue::new(registration, &scratch)?;
    let deadline = Instant::now() + TIMEOUT;
    let mut test = Test { queue, pool, for_sends, for_receives, sent: 0, deadline };
    test.run(domain).map_err(|cause| unusable(format_args!("its self-test failed: {cause}")))
}

type Outcome = Result<(), Box<dyn std::error::Error>>;

struct Test {
    queue: Queue,
    pool: Pool,
    for_sends: Vec<Buffer>,
    for_receives: Vec<Buffer>,
    sent: usize,
    deadline: Instant,
}

/// The payload and the immediate data of the packet with this `number`.
fn packet(number: usize) -> (Vec<u8>, Option<Immediate>) {
    let length = usize::from(LENGTHS[number % LENGTHS.len()]);
    let payload = (0..length).map(|at| (31 * number + 7 * at + 1) as u8).collect();
    (payload, (number % 2 == 1).then_some(Immediate((number as u32 | 1 << 24).to_be_bytes())))
}

impl Test {
    fn run(&mut self, domain: &Arc<Domain>) -> Outcome {
        let own = own_gid(domain).ok_or("the port has no GID")?;
        let mut path = Path::default();
        path.gid = own.gid;
        path.gid_index = own.index.try_into()?;
        path.lid = Lid(domain.query_port()?.lid);
        path.hop_limit = 1;
        path.qpn = self.queue.number();
        path.qkey = domain.initial_attributes()?.0.qkey;
        let address = Address::new(domain, &path)?;
        self.queue.install_address(GroupId(0), address).map_err(|_| "an AH has no vector")?;
        for count in chains() {
            self.queue.post_receives(&mut self.for_receives)?;
            self.queue.arm(Cq::Receive)?;
            self.send(count)?;
            self.check(count)?;
            self.until("no CQ event came", |queue| Ok(queue.take_events()?.receive))?;
            self.sent += count;
        }
        Ok(())
    }

    fn send(&mut self, count: usize) -> Outcome {
        let mut sends = Vec::new();
        for (at, mut buffer) in self.for_sends.drain(..count).enumerate() {
            let (payload, immediate) = packet(self.sent + at);
            self.pool.write(&mut buffer, |slot| {
                slot[PREFIX_LEN..][..payload.len()].copy_from_slice(&payload);
            });
            let length = payload.len() as u16;
            let signaled = at + 1 == count;
            sends.push(Outgoing { buffer, length, group: GroupId(0), immediate, signaled });
        }
        Ok(self.queue.post_sends(&mut sends, count)?)
    }

    fn check(&mut self, count: usize) -> Outcome {
        let mut sent = Vec::new();
        self.until("a send did not complete", |queue| {
            queue.poll_sends(&mut sent).map(|()| sent.len() >= count)
        })?;
        if let Some(failed) = sent.iter().find(|it| it.status != Status::SUCCESS) {
            return Err(format!("a send ended with {}", failed.status).into());
        }
        self.for_sends.extend(sent.into_iter().map(|it| it.buffer));

        let mut received = Vec::new();
        self.until(
            "a packet did not come back, as for a limited member of a partition",
            |queue| queue.poll_receives(DEPTH, &mut received).map(|()| received.len() >= count),
        )?;
        for (number, it) in (self.sent..).zip(received) {
            let (payload, immediate) = packet(number);
            let is_intact =
                |slot: &[u8]| slot.get(PREFIX_LEN..it.length as usize) == Some(&payload);
            let is_right = it.status == Status::SUCCESS
                && it.has_prefix
                && it.source == self.queue.number()
                && it.immediate == immediate
                && self.pool.read(&it.buffer, is_intact);
            if !is_right {
                return Err(format!("a packet of {} bytes came back changed", payload.len()).into());
            }
            self.for_receives.push(it.buffer);
        }
        Ok(())
    }

    fn until(
        &mut self,
        failure: &'static str,
        mut is_done: impl FnMut(&mut Queue) -> Result<bool, QueueError>,
    ) -> Outcome {
        loop {
            // Read first, so that a thread that was off its CPU looks once more.
            let is_late = Instant::now() >= self.deadline;
            if is_done(&mut self.queue)? {
                return Ok(());
            } else if is_late {
                return Err(failure.into());
            }
            std::thread::yield_now();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::super::{blocks, segments};
    use super::*;

    #[test]
    fn singles_and_chains_have_every_kind_of_wqe_and_cross_the_end_of_the_ring() {
        // Inline sends take up to four blocks.
        const RING: u32 = 4 * DEPTH as u32;
        let mut numbers = 0..;
        let mut position = 0;
        let mut kinds = BTreeSet::new();
        let mut crossings = BTreeSet::new();
        for count in chains() {
            for (payload, immediate) in numbers.by_ref().take(count).map(packet) {
                let blocks = blocks(segments(payload.len() as u16, 188));
                kinds.insert((count == 1, payload.len(), immediate.is_some()));
                crossings.extend((position % RING + blocks > RING).then_some(count == 1));
                position += blocks;
            }
        }
        assert_eq!((kinds.len(), crossings.len()), (2 * LENGTHS.len() * 2, 2));
    }
}
