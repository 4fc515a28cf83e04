//! The exact calls that a worker makes around arming.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use mockall::predicate::{always, eq};
use mockall::{Sequence, mock};

use super::*;
use crate::forward::Fault;
use crate::stats::{BacklogAge, DropReason};
use crate::verbs::{Cq, Errno, Fired, Outgoing, QueueError, Sent, Withdrawal};
use crate::{Next, PollMode};

mock! {
    Queue {}
    impl Queue for Queue {
        type Address = ();
        fn number(&self) -> Qpn;
        fn post_receives(&mut self, buffers: &mut Vec<Buffer>) -> Result<(), QueueError>;
        fn poll_receives(&mut self, limit: usize, out: &mut Vec<Received>) -> Result<(), QueueError>;
        fn post_sends(&mut self, sends: &mut Vec<Outgoing>, count: usize) -> Result<(), QueueError>;
        fn poll_sends(&mut self, out: &mut Vec<Sent>) -> Result<(), QueueError>;
        fn install_address(&mut self, group: GroupId, address: ()) -> Result<(), ()>;
        fn withdraw_address(&mut self, group: GroupId) -> Withdrawal<()>;
        fn arm(&mut self, cq: Cq) -> Result<(), QueueError>;
        fn take_events(&mut self) -> Result<Fired, QueueError>;
    }
}

/// The calls that the direction from InfiniBand to RoCE must make, in this order and no others.
/// The other direction is idle, and may do as it likes.
struct Script {
    ingress: MockQueue,
    egress: MockQueue,
    order: Sequence,
    ring: Arc<Mutex<VecDeque<Buffer>>>,
    sends: Arc<Mutex<VecDeque<Outgoing>>>,
}

impl Script {
    /// Begins with the first step's filling of the ring.
    fn new() -> Script {
        let [ingress, mut egress] = [(); 2].map(|()| {
            let mut queue = MockQueue::new();
            queue.expect_number().return_const(Qpn(17));
            queue.expect_install_address().return_const(Ok(()));
            queue
        });
        egress.expect_post_receives().returning(|buffers| {
            buffers.clear();
            Ok(())
        });
        egress.expect_poll_receives().return_const(Ok(()));
        egress.expect_arm().with(eq(Cq::Receive)).return_const(Ok(()));
        egress.expect_take_events().return_const(Ok(Fired { receive: false, send: true }));
        Script {
            ingress,
            egress,
            order: Sequence::new(),
            ring: Arc::default(),
            sends: Arc::default(),
        }
        .repost(RING)
    }

    fn repost(mut self, count: usize) -> Script {
        let ring = self.ring.clone();
        let call = self.ingress.expect_post_receives().withf(move |buffers| buffers.len() == count);
        call.once().in_sequence(&mut self.order).returning(move |buffers| {
            ring.lock().unwrap().extend(buffers.drain(..));
            Ok(())
        });
        self
    }

    fn poll(mut self, limit: usize, finds: usize) -> Script {
        let ring = self.ring.clone();
        let call = self
            .ingress
            .expect_poll_receives()
            .with(eq(limit), always())
            .once()
            .in_sequence(&mut self.order);
        call.returning(move |_, out| {
            out.extend(ring.lock().unwrap().drain(..finds).map(arrival));
            Ok(())
        });
        self
    }

    /// One chain, of which only the last is signaled, and of which the first `accepted` get through.
    fn send_some(mut self, count: usize, accepted: usize, error: QueueError) -> Script {
        let posted = self.sends.clone();
        let is_chain = move |sends: &Vec<Outgoing>, given: &usize| {
            *given == count && (0..count).all(|at| sends[at].signaled == (at + 1 == count))
        };
        self.egress
            .expect_post_sends()
            .withf(is_chain)
            .once()
            .in_sequence(&mut self.order)
            .returning(move |sends, _| {
                posted.lock().unwrap().extend(sends.drain(..accepted));
                if accepted == count { Ok(()) } else { Err(error) }
            });
        self
    }

    fn send(self, count: usize) -> Script {
        self.send_some(count, count, QueueError::Full)
    }

    fn reap(self, finds: usize) -> Script {
        self.reap_as(finds, Status::SUCCESS)
    }

    fn reap_as(mut self, finds: usize, status: Status) -> Script {
        let posted = self.sends.clone();
        let done =
            move |Outgoing { buffer, length, group, .. }| Sent { buffer, length, group, status };
        let call = self.egress.expect_poll_sends().once().in_sequence(&mut self.order);
        call.returning(move |out| {
            out.extend(posted.lock().unwrap().drain(..finds).map(done));
            Ok(())
        });
        self
    }

    fn arm(mut self, cq: Cq) -> Script {
        let queue = if cq == Cq::Receive { &mut self.ingress } else { &mut self.egress };
        queue.expect_arm().with(eq(cq)).once().in_sequence(&mut self.order).return_const(Ok(()));
        self
    }

    fn event(mut self) -> Script {
        let call = self.ingress.expect_take_events().once().in_sequence(&mut self.order);
        call.return_const(Ok(Fired { receive: true, send: false }));
        self
    }

    fn rig(self, credits: usize, change: impl FnOnce(&mut Config)) -> Rig<MockQueue> {
        let mut config = Config { batch: 3, ..Config::default() };
        change(&mut config);
        Rig::new(config, credits, [self.ingress, self.egress])
    }
}

impl Rig<MockQueue> {
    fn settle_at(&mut self, micros: u64) -> Next {
        let now = Time::from_nanos(1000 * micros);
        (0..50)
            .map(|_| self.worker.step(now))
            .find(|next| *next != Next::Work)
            .expect("it never rests")
    }

    fn retired(&mut self) -> Option<(Side, Fault)> {
        let mut reports = std::iter::from_fn(|| self.control.inbox.pop().ok());
        reports.find_map(|report| {
            if let Report::Retired(side, _, fault) = report { Some((side, fault)) } else { None }
        })
    }
}

#[test]
fn a_sleep_comes_only_after_poll_arm_poll_and_again_after_an_empty_event() {
    let script = Script::new().poll(3, 0).poll(3, 0).arm(Cq::Receive).poll(3, 0);
    let mut rig = script.event().reap(0).poll(3, 0).arm(Cq::Receive).poll(3, 0).rig(2, |_| {});
    assert_eq!(rig.settle_at(0), Next::Sleep(None));
    assert!(
        rig.worker.take_signal() && !rig.worker.take_signal(),
        "the old rules were reported, once"
    );
    rig.worker.take_events(|_| true);
    assert_eq!(rig.settle_at(1), Next::Sleep(None));

    assert!(!rig.worker.take_signal());

    let it = &rig.stats.lanes()[0].polling;
    let counts = [&it.polls, &it.empty_polls, &it.arms, &it.events, &it.empty_events]
        .map(|count| count.get());
    assert_eq!(counts, [11, 11, 3, 2, 2]);
}

#[test]
fn a_packet_that_came_just_before_the_arming_is_forwarded_without_an_event() {
    let script = Script::new().poll(3, 0).poll(3, 0).arm(Cq::Receive).poll(3, 1).send(1);
    // The send completes just before its CQ is armed, too.
    let script = script.reap(0).poll(3, 0).arm(Cq::Send).reap(1).repost(1).poll(3, 0).poll(3, 0);
    let mut rig = script.rig(2, |_| {});
    assert_eq!(rig.settle_at(0), Next::Sleep(None));
    let (outcomes, it) = (rig.stats.direction(Side::Ib), &rig.stats.lanes()[0].polling);
    assert_eq!((outcomes.forwarded(), outcomes.forwarded_bytes()), (1, 4));
    assert_eq!((it.found_after_arming.get(), it.polls.get() - it.empty_polls.get()), (2, 2));
}

#[test]
fn a_spent_budget_ends_the_turn_and_the_next_follows_without_arming() {
    let script = Script::new().poll(2, 2).send(2).poll(1, 1).send(1);
    let mut rig = script
        .reap(3)
        .repost(3)
        .poll(2, 1)
        .send(1)
        .poll(2, 0)
        .rig(4, |config| (config.batch, config.budget) = (2, 3));
    assert_eq!([(); 2].map(|()| rig.worker.step(Time::ZERO)), [Next::Work; 2]);
    assert_eq!(rig.stats.polling(|it| &it.spent_budgets), 1);
}

#[test]
fn packets_that_follow_closely_share_a_turn_and_a_lone_one_costs_no_extra_poll() {
    let lone = Script::new().poll(3, 1).send(1).reap(1).repost(1);
    let close = lone.poll(3, 1).send(1).poll(3, 1).send(1).poll(3, 0).reap(2).repost(2);
    let mut rig = close.poll(3, 0).poll(3, 0).rig(4, |config| config.poll = PollMode::Busy);
    assert_eq!(rig.settle_at(0), Next::Spin(None));
}

#[test]
fn a_blocked_direction_waits_on_the_send_cq_alone() {
    let script = Script::new().poll(2, 2).send(1).poll(1, 1).reap(0).arm(Cq::Send).reap(0);
    let mut rig = script.rig(1, |config| config.batch = 2);
    assert_eq!(rig.settle_at(0), Next::Sleep(None));
}

#[test]
fn busy_polling_never_arms() {
    let mut rig = Script::new()
        .poll(3, 0)
        .poll(3, 0)
        .poll(3, 0)
        .rig(2, |config| config.poll = PollMode::Busy);
    assert_eq!([0, 1_000_000_000].map(|micros| rig.settle_at(micros)), [Next::Spin(None); 2]);
}

#[test]
fn adaptive_polling_arms_once_it_has_spun_for_long_enough() {
    let script =
        Script::new().poll(3, 0).poll(3, 0).poll(3, 0).poll(3, 0).arm(Cq::Receive).poll(3, 0);
    let mut rig = script.rig(2, |config| {
        (config.poll, config.spin) = (PollMode::Adaptive, Duration::from_micros(50))
    });
    let spin = Next::Spin(Some(Time::from_nanos(60_000)));
    assert_eq!([10, 59, 60].map(|micros| rig.settle_at(micros)), [spin, spin, Next::Sleep(None)]);
}

#[test]
fn a_signaled_send_follows_a_chain_that_lost_its_tail() {
    let script = Script::new().poll(3, 2).send_some(2, 1, QueueError::Full);
    let script =
        script.reap(0).poll(2, 1).send(2).poll(3, 0).reap(3).repost(3).poll(3, 0).poll(3, 0);
    let mut rig = script.rig(4, |config| config.poll = PollMode::Busy);
    assert_eq!(rig.settle_at(0), Next::Spin(None));
    assert_eq!((rig.stats.direction(Side::Ib).forwarded(), rig.retired()), (3, None));
}

#[test]
fn a_provider_that_is_full_is_waited_for_if_a_completion_is_to_come() {
    let script =
        Script::new().poll(3, 1).send(1).reap(0).poll(3, 1).send_some(1, 0, QueueError::Full);
    let script = script.reap(0).poll(2, 0).reap(1).repost(1).poll(2, 0).send(1).reap(0).poll(3, 0);
    let mut rig = script.rig(4, |config| config.poll = PollMode::Busy);
    assert_eq!([0, 1].map(|micros| rig.settle_at(micros)), [Next::Spin(None); 2]);
}

#[test]
fn a_queue_that_refuses_eight_posts_in_a_row_is_given_up() {
    let error = QueueError::Os(Errno::INVALID);
    let script = Script::new().poll(3, 1).send_some(1, 0, error);
    let script = (0..7).fold(script, |script, _| script.poll(2, 0).send_some(1, 0, error));
    let mut rig = script.repost(1).poll(3, 0).rig(4, |config| config.poll = PollMode::Busy);
    assert_eq!(rig.settle_at(0), Next::Spin(None));
    assert_eq!(rig.retired(), Some((Side::Roce, Fault::Call("posting sends", error))));
    assert_eq!(rig.stats.direction(Side::Ib).dropped(DropReason::QueueDown), 1);
}

#[test]
fn sends_that_nothing_signaled_will_follow_cost_the_queue() {
    let mut script = Script::new().poll(3, 2).send_some(2, 1, QueueError::Full);
    script.egress.expect_withdraw_address().returning(|_| Withdrawal::InUse);
    let mut rig = script
        .reap(0)
        .repost(1)
        .poll(3, 0)
        .reap(0)
        .poll(3, 0)
        .rig(4, |config| config.poll = PollMode::Busy);
    assert_eq!(rig.worker.step(Time::ZERO), Next::Work);
    rig.order(Command::Withdraw(Side::Roce, GroupId(0)));
    assert_eq!(rig.settle_at(0), Next::Spin(None));
    assert_eq!(rig.retired(), Some((Side::Roce, Fault::UnsignaledTail)));
}

#[test]
fn a_queue_that_cannot_be_armed_is_given_up_and_not_slept_on() {
    let mut script = Script::new().poll(3, 0).poll(3, 0);
    let error = QueueError::Os(Errno::IO);
    script.ingress.expect_arm().once().return_const(Err(error));
    let mut rig = script.poll(3, 0).rig(2, |_| {});
    assert_eq!(rig.settle_at(0), Next::Sleep(None));
    assert_eq!(rig.retired(), Some((Side::Ib, Fault::Call("arming a CQ", error))));
}

#[test]
fn a_suspected_queue_is_given_up_only_if_it_is_still_silent() {
    let script =
        Script::new().poll(3, 1).send(1).reap(1).repost(1).poll(3, 0).poll(3, 0).poll(3, 0);
    let mut rig = script.rig(2, |config| config.poll = PollMode::Busy);
    rig.order(Command::RetireIfSilent(Side::Ib, 0));
    assert_eq!((rig.settle_at(0), rig.retired()), (Next::Spin(None), None));
    rig.order(Command::RetireIfSilent(Side::Ib, 1));
    assert_eq!(
        (rig.settle_at(0), rig.retired()),
        (Next::Spin(None), Some((Side::Ib, Fault::SuspectedOverrun)))
    );
}

#[test]
fn a_flushed_receive_gives_the_queue_up_and_is_no_packet() {
    let mut script = Script::new();
    let ring = script.ring.clone();
    script.ingress.expect_poll_receives().once().returning(move |_, out| {
        out.push(Received::failed(ring.lock().unwrap().pop_front().unwrap(), Status::FLUSHED));
        Ok(())
    });
    let mut rig = script.rig(2, |_| {});
    assert_eq!(
        (rig.settle_at(0), rig.retired()),
        (Next::Sleep(None), Some((Side::Ib, Fault::Flushed)))
    );
    assert_eq!(rig.stats.direction(Side::Ib).total(), 0);
}

#[test]
fn a_sleep_is_no_part_of_a_backlogs_age() {
    let script = Script::new().poll(1, 0).poll(1, 0).arm(Cq::Receive).poll(1, 0);
    let mut rig = script.poll(1, 1).send(1).poll(1, 1).rig(1, |config| config.batch = 1);
    assert_eq!(rig.settle_at(0), Next::Sleep(None));
    assert_eq!(rig.worker.step(Time::from_nanos(5000)), Next::Work);
    let age = rig.stats.lanes()[0].directions[Side::Ib].backlog_age(Time::from_nanos(5007));
    assert_eq!(age, Some(BacklogAge::AtMost(Duration::from_nanos(7))));
}

#[test]
fn a_lane_has_a_slot_for_all_that_it_can_report() {
    let (_, lane) = mailboxes::<MockQueue>(3);
    let (addresses, rules_routes_taps_drain_and_sync, of_each_side) = (2 * 3, 5, 3);
    assert_eq!(
        lane.outbox.slots(),
        addresses + rules_routes_taps_drain_and_sync + 2 * of_each_side
    );
}

#[test]
fn a_send_that_fails_just_after_the_queue_was_resumed_is_reported_again() {
    for (second, reports) in [(Status::OPERATION_ERROR, 2), (Status::FLUSHED, 1)] {
        let script = Script::new()
            .poll(3, 2)
            .send(2)
            .reap_as(1, Status::OPERATION_ERROR)
            .repost(1)
            .poll(3, 0);
        let script =
            script.reap_as(1, second).repost(1).poll(3, 0).poll(3, 0).poll(3, 0).poll(3, 0);
        let mut rig = script.rig(2, |config| config.poll = PollMode::Busy);
        assert_eq!(rig.settle_at(0), Next::Spin(None));
        rig.order(Command::Resume(Side::Roce));
        assert_eq!(rig.settle_at(0), Next::Spin(None));
        let all = std::iter::from_fn(|| rig.control.inbox.pop().ok());
        assert_eq!(
            all.filter(|report| matches!(report, Report::SendError(Side::Roce, _))).count(),
            reports
        );
    }
}
