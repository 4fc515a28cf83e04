//! What the contract suite has no way to cause: failed sends, failed QPs and a stalled adapter.
//!
//! Each test runs through the provider too, which shows that it asks for nothing else.

use ib2roce_backend_verbs::Rdma;
use ib2roce_core::Side;
use ib2roce_core::verbs::{
    Cq, Event, Feature, Fired, GroupId, Outgoing, Path, Queue, QueueFault, QueueSpec, QueueState,
    Sent, Status, Verbs,
};
use ib2roce_tests::contract::{Host, Node, Station};
use ib2roce_tests::mlx5::{Mlx5, Model, on_model};

const GROUP: GroupId = GroupId(0);
const DEPTH: u32 = 16;

/// A station of the host and one of the peer, which hear each other.
struct Pair<'a> {
    model: &'a Model,
    host: Host<Rdma>,
    station: Station<Rdma>,
    path: Path,
    peer: Station<Rdma>,
}

fn spec() -> QueueSpec {
    let mut spec = QueueSpec::new(DEPTH, DEPTH, 1);
    spec.features = spec.features.with(Feature::Inline).with(Feature::BlockLoopback);
    spec
}

fn with_each_pair(case: impl Fn(Pair)) {
    on_model(|model| {
        for (rig, side) in Mlx5::BOTH.into_iter().flat_map(|rig| Side::BOTH.map(|it| (rig, it))) {
            println!("{rig:?}, on the {side} side");
            let [(host, station, path), (_peer, peer, _)] = [Node::Host, Node::Peer].map(|node| {
                let mut host = rig.open(node, side);
                let (mut station, path) = host.listening(&spec());
                host.route(&mut station, GROUP, &path);
                (host, station, path)
            });
            case(Pair { model, host, station, path, peer });
        }
    });
}

impl Pair<'_> {
    /// Gives the model a command for the host's port.
    fn order(&self, command: &str, value: u32) {
        let port = Mlx5::number(Node::Host, self.host.side);
        self.model.ask(&format!("{command} {port} {value}"));
    }

    /// Posts unsignaled sends, whose WQEs have from one block to four. Gives their slots.
    fn post_unsignaled(&mut self) -> Vec<usize> {
        let send = |size| Outgoing { signaled: false, ..self.station.outgoing(&vec![7; size]) };
        let mut sends = Vec::from([188, 0, 1000, 61, 4].map(send));
        let slots = sends.iter().map(|send| send.buffer.index()).collect();
        self.station.queue.post_sends(&mut sends, 5).unwrap();
        slots
    }

    /// Waits for the sends from `slots`, and says how each ended.
    fn outcomes(&mut self, slots: &[usize]) -> Vec<Status> {
        let mut sent: Vec<Sent> = Vec::new();
        self.host.clock.until("the sends", || {
            self.station.queue.poll_sends(&mut sent).unwrap();
            (sent.len() >= slots.len()).then_some(())
        });
        assert_eq!(Vec::from_iter(sent.iter().map(|sent| sent.buffer.index())), slots);
        let statuses = sent.iter().map(|sent| sent.status).collect();
        self.station.free.extend(sent.into_iter().map(|sent| sent.buffer));
        statuses
    }

    fn await_event(&mut self) -> Fired {
        let mut fired = || Some(self.station.queue.take_events().unwrap());
        self.host.clock.until("a CQ event", || fired().filter(|it| *it != Fired::default()))
    }

    fn state(&mut self) -> QueueState {
        self.host.verbs.queue_state(&self.station.control).unwrap()
    }
}

#[test]
fn a_failed_send_flushes_those_behind_it_until_sends_are_resumed() {
    with_each_pair(|mut pair| {
        // Past the ends of the ring and the CQ, and of the arm requests' sequence numbers.
        for _ in 0..12 {
            let mut slots = pair.post_unsignaled();
            assert_eq!(pair.peer.receive(5).len(), 5);
            pair.station.queue.arm(Cq::Send).unwrap();
            pair.order("fail-sends", 1);
            slots.extend(pair.post_unsignaled());
            assert_eq!(pair.await_event(), Fired { receive: false, send: true });
            let expected =
                [&[Status::SUCCESS; 5][..], &[Status::OPERATION_ERROR], &[Status::FLUSHED; 4]];
            assert_eq!(pair.outcomes(&slots), expected.concat());
            assert_eq!(pair.state(), QueueState::SendError);

            let slots = pair.post_unsignaled();
            assert_eq!(pair.outcomes(&slots), [Status::FLUSHED; 5]);
            pair.peer.send(b"receives go on");
            pair.station.expect(b"receives go on");

            pair.host.verbs.resume_sends(&mut pair.station.control).unwrap();
            assert_eq!(pair.state(), QueueState::Ready);
            pair.station.send(b"resumed");
            pair.peer.expect(b"resumed");
        }
    });
}

#[test]
fn a_failed_qp_flushes_all_that_it_holds() {
    with_each_pair(|mut pair| {
        pair.peer.send(b"in time");
        pair.order("stall", 1);
        let slots = pair.post_unsignaled();
        pair.station.queue.arm(Cq::Send).unwrap();
        pair.order("fail-qps", 0);
        pair.order("stall", 0);

        let number = pair.station.queue.number();
        assert_eq!(pair.host.event(), Event::QueueFailed(number, QueueFault::QueuePair));
        assert_eq!(pair.state(), QueueState::Failed);
        assert_eq!(pair.await_event(), Fired { receive: false, send: true });
        assert_eq!(pair.outcomes(&slots), [Status::FLUSHED; 5]);
        let received = pair.station.completions(DEPTH as usize);
        assert_eq!(pair.station.read(&received[0]).payload, b"in time");
        assert!(received[1..].iter().all(|received| received.status == Status::FLUSHED));

        pair.host.verbs.detach(&mut pair.station.control, &pair.path).unwrap();
        let remains = pair.host.destroy(pair.station);
        assert_eq!((remains.receives.len(), remains.sends.len()), (0, 0));
    });
}

/// Destroying a QP, the provider rewrites its CQs from its own consumer index. The direct path has
/// left that behind, by a part of a lap or by several.
#[test]
fn a_queue_is_destroyed_with_completions_and_events_untaken() {
    with_each_pair(|mut pair| {
        for polled in [0, 3, 2 * DEPTH, 4 * DEPTH + 5] {
            for _ in 0..polled {
                pair.peer.send(b"polled");
                pair.station.expect(b"polled");
                pair.station.send(b"polled");
                pair.peer.expect(b"polled");
            }
            for cq in [Cq::Receive, Cq::Send] {
                pair.station.queue.arm(cq).unwrap();
            }
            for _ in 0..DEPTH {
                pair.peer.send(b"unpolled");
                let send = pair.station.outgoing(b"unpolled");
                pair.station.queue.post_sends(&mut vec![send], 1).unwrap();
                pair.peer.expect(b"unpolled");
            }
            pair.host.verbs.detach(&mut pair.station.control, &pair.path).unwrap();
            let remains = pair.host.destroy(pair.station);
            assert_eq!([remains.receives.len(), remains.sends.len()], [DEPTH as usize; 2]);

            pair.station = pair.host.listener(&spec(), &pair.path);
            pair.host.route(&mut pair.station, GROUP, &pair.path);
        }
    });
}
