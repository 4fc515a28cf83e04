//! The provider is the reference for the direct path: the same sends give the same WQEs.

use std::cell::RefCell;

use ib2roce_backend_verbs::Rdma;
use ib2roce_core::Side;
use ib2roce_core::verbs::{
    Buffer, Feature, GroupId, Immediate, Membership, Outgoing, Pool, Queue, QueueSpec, Status,
    Verbs,
};
use ib2roce_core::wire::MAX_PAYLOAD;
use ib2roce_tests::contract::{Host, Node, Rig};
use ib2roce_tests::mlx5::{Mlx5, Model, on_model};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};

/// So few that a case goes round the ring several times.
const DEPTH: usize = 8;
const GROUPS: u16 = 3;

#[derive(Clone, Debug)]
struct Send {
    length: u16,
    group: u16,
    immediate: Option<[u8; 4]>,
    signaled: bool,
    /// Whether it is the last of its chain.
    posted: bool,
}

fn send() -> impl Strategy<Value = Send> {
    let most = MAX_PAYLOAD as u16;
    // Where an inline WQE grows by a segment or a block, or stops being inline.
    let edges = proptest::sample::select(vec![0, 1, 12, 13, 60, 61, 124, 125, 188, 189, most]);
    let length = prop_oneof![edges, 0..=200_u16, 0..=most];
    (length, 0..GROUPS, any::<(Option<[u8; 4]>, bool, bool)>()).prop_map(
        |(length, group, (immediate, signaled, posted))| Send {
            length,
            group,
            immediate,
            signaled,
            posted,
        },
    )
}

/// What both paths send from and to, so that their keys, pointers and address vectors are equal.
struct Sender {
    host: Host<Rdma>,
    pool: <Rdma as Verbs>::Pool,
    buffers: Vec<Buffer>,
    addresses: Vec<(GroupId, <Rdma as Verbs>::Address)>,
}

impl Sender {
    fn new(side: Side) -> Sender {
        let mut host = Mlx5::Verbs.open(Node::Host, side);
        let (pool, mut buffers) = host.verbs.allocate(DEPTH as u32).unwrap();
        for (number, buffer) in buffers.iter_mut().enumerate() {
            let byte = |at| (1 + (at + 31 * number) % 251) as u8;
            pool.write(buffer, |bytes| (0..).zip(bytes).for_each(|(at, it)| *it = byte(at)));
        }
        let address = |group: u16| {
            let mut path = host.join(GroupId(group), Membership::SendOnly);
            (path.hop_limit, path.traffic_class) = (1 + group as u8, 32 * group as u8);
            (GroupId(group), host.verbs.create_address(side, &path).unwrap())
        };
        let addresses = (0..GROUPS).map(address).collect();
        Sender { host, pool, buffers, addresses }
    }

    /// The WQEs that the adapter gets from a new queue.
    fn wqes(&mut self, model: &Model, path: Mlx5, inline: bool, runs: &[Vec<Send>]) -> Vec<String> {
        let mut spec = QueueSpec::new(1, DEPTH as u32, GROUPS);
        for &feature in path.features().iter().chain(inline.then_some(&Feature::Inline)) {
            spec.features = spec.features.with(feature);
        }
        let (mut queue, control) = self.host.create_queue(&self.pool, &spec).unwrap();
        for (group, address) in self.addresses.drain(..) {
            assert!(queue.install_address(group, address).is_ok());
        }
        model.ask("wqes");
        runs.iter().for_each(|run| self.send(&mut queue, run));
        self.addresses = self.host.verbs.destroy_queue(queue, control).unwrap().addresses;
        serde_json::from_value(model.ask("wqes")).unwrap()
    }

    /// Posts `run` in its chains, and waits for all of it.
    fn send(&mut self, queue: &mut impl Queue, run: &[Send]) {
        self.buffers.sort_by_key(Buffer::index);
        let mut chain = Vec::new();
        for (at, send) in run.iter().enumerate() {
            let last = at + 1 == run.len();
            chain.push(Outgoing {
                buffer: self.buffers.pop().unwrap(),
                length: send.length,
                group: GroupId(send.group),
                immediate: send.immediate.map(Immediate),
                signaled: send.signaled || last,
            });
            if send.posted || last {
                let count = chain.len();
                queue.post_sends(&mut chain, count).unwrap();
            }
        }
        let mut sent = Vec::new();
        self.host.clock.until("the sends", || {
            queue.poll_sends(&mut sent).unwrap();
            (sent.len() == run.len()).then_some(())
        });
        assert!(sent.iter().all(|sent| sent.status == Status::SUCCESS), "{sent:?}");
        self.buffers.extend(sent.into_iter().map(|sent| sent.buffer));
    }
}

#[test]
fn both_paths_write_the_same() {
    on_model(|model| {
        for side in Side::BOTH {
            let sender = RefCell::new(Sender::new(side));
            let cases = (prop::bool::weighted(0.75), vec(vec(send(), 1..=DEPTH), 1..12));
            let config = Config { cases: 64, failure_persistence: None, ..Config::default() };
            let outcome = TestRunner::new(config).run(&cases, |(inline, runs)| {
                let [verbs, direct] =
                    Mlx5::BOTH.map(|path| sender.borrow_mut().wqes(model, path, inline, &runs));
                prop_assert_eq!(verbs.len(), runs.iter().map(Vec::len).sum::<usize>());
                prop_assert_eq!(verbs, direct);
                Ok(())
            });
            outcome.unwrap_or_else(|failure| panic!("on the {side} side: {failure}"));
        }
        // Far more than the self-tests make.
        for counter in ["inline_sends", "wrapped_sends"] {
            assert!(model.counter(counter) > 50, "too few {counter}");
        }
    });
}
