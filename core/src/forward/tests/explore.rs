//! Every interleaving of poll, arm, poll and sleep with a few packets, completions and commands.
//!
//! A depth-first search replays the real worker once for each sequence of choices. What happens to
//! a CQ can be seen only by a call on that CQ or by a sleep, so only those are choice points for it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use super::*;
use crate::Next;
use crate::verbs::{Cq, Fired, Outgoing, QueueError, Sent, Withdrawal};

/// The choices of the current run, each with the number of its options.
#[derive(Default)]
struct Oracle {
    path: Vec<(usize, usize)>,
    at: usize,
}

impl Oracle {
    fn choose(&mut self, options: usize) -> usize {
        if self.at == self.path.len() {
            self.path.push((0, options));
        }
        self.at += 1;
        self.path[self.at - 1].0
    }

    fn next_run(&mut self) -> bool {
        self.at = 0;
        while let Some((choice, options)) = self.path.pop() {
            if choice + 1 < options {
                self.path.push((choice + 1, options));
                return true;
            }
        }
        false
    }
}

#[derive(Default)]
struct ModelCq {
    /// Completions that the adapter may write at any moment, and those that it has written.
    to_come: usize,
    written: usize,
    armed: bool,
    raised: bool,
}

impl ModelCq {
    fn write(&mut self) {
        (self.to_come, self.written) = (self.to_come - 1, self.written + 1);
        self.raised |= std::mem::take(&mut self.armed);
    }
}

struct Model {
    oracle: Oracle,
    cqs: PerSide<[ModelCq; 2]>,
    fires_on_arming: bool,
}

impl Model {
    /// Lets any number of completions land on a CQ, just before a call on it.
    fn before_call(&mut self, side: Side, cq: Cq) -> &mut ModelCq {
        let cq = &mut self.cqs[side][cq as usize];
        (0..self.oracle.choose(cq.to_come + 1)).for_each(|_| cq.write());
        cq
    }
}

struct ModelQueue {
    model: Rc<RefCell<Model>>,
    side: Side,
    ring: VecDeque<Buffer>,
    sends: VecDeque<Outgoing>,
}

impl Queue for ModelQueue {
    type Address = ();

    fn number(&self) -> Qpn {
        Qpn(self.side as u32)
    }

    fn post_receives(&mut self, buffers: &mut Vec<Buffer>) -> Result<(), QueueError> {
        self.ring.extend(buffers.drain(..));
        Ok(())
    }

    fn poll_receives(&mut self, limit: usize, out: &mut Vec<Received>) -> Result<(), QueueError> {
        let mut model = self.model.borrow_mut();
        let cq = model.before_call(self.side, Cq::Receive);
        let found = cq.written.min(limit);
        cq.written -= found;
        out.extend(self.ring.drain(..found).map(arrival));
        Ok(())
    }

    fn post_sends(&mut self, sends: &mut Vec<Outgoing>, count: usize) -> Result<(), QueueError> {
        self.model.borrow_mut().cqs[self.side][Cq::Send as usize].to_come +=
            sends[..count].iter().filter(|send| send.signaled).count();
        self.sends.extend(sends.drain(..count));
        Ok(())
    }

    fn poll_sends(&mut self, out: &mut Vec<Sent>) -> Result<(), QueueError> {
        let mut completions =
            std::mem::take(&mut self.model.borrow_mut().before_call(self.side, Cq::Send).written);
        while completions > 0 {
            let Outgoing { buffer, length, group, signaled, .. } = self.sends.pop_front().unwrap();
            completions -= usize::from(signaled);
            out.push(Sent { buffer, length, group, status: Status::SUCCESS });
        }
        Ok(())
    }

    fn install_address(&mut self, _: GroupId, (): ()) -> Result<(), ()> {
        Ok(())
    }

    fn withdraw_address(&mut self, _: GroupId) -> Withdrawal<()> {
        if self.sends.is_empty() { Withdrawal::Done(()) } else { Withdrawal::InUse }
    }

    fn arm(&mut self, cq: Cq) -> Result<(), QueueError> {
        let mut model = self.model.borrow_mut();
        let fires = model.fires_on_arming;
        let cq = model.before_call(self.side, cq);
        assert!(!cq.armed && !cq.raised, "armed twice for one event");
        if fires && cq.written > 0 {
            cq.raised = true
        } else {
            cq.armed = true
        }
        Ok(())
    }

    fn take_events(&mut self) -> Result<Fired, QueueError> {
        let mut model = self.model.borrow_mut();
        let [receive, send] = [Cq::Receive, Cq::Send]
            .map(|cq| std::mem::take(&mut model.before_call(self.side, cq).raised));
        Ok(Fired { receive, send })
    }
}

#[derive(Clone, Copy, Debug)]
struct Case {
    packets: PerSide<usize>,
    /// Whether the control plane recalls the RoCE address at some point.
    withdraws: bool,
    credits: usize,
    batch: usize,
    budget: usize,
    fires_on_arming: bool,
}

/// Runs until the worker sleeps and nothing is left that could wake it.
fn run(case: Case, model: &Rc<RefCell<Model>>) {
    model.borrow_mut().cqs = PerSide::from_fn(|side| {
        [ModelCq { to_come: case.packets[side], ..ModelCq::default() }, ModelCq::default()]
    });
    let queues = Side::BOTH.map(|side| ModelQueue {
        model: model.clone(),
        side,
        ring: VecDeque::new(),
        sends: VecDeque::new(),
    });
    let mut rig = Rig::new(
        Config { batch: case.batch, budget: case.budget, ..Config::default() },
        case.credits,
        queues,
    );
    let (mut to_withdraw, mut bell) = (case.withdraws, false);
    let raised = |side: Side| model.borrow().cqs[side].iter().any(|cq| cq.raised);
    'run: for step in 0.. {
        assert!(step < 100, "{case:?}: the worker never rests");
        let asleep = rig.worker.step(Time::ZERO) == Next::Sleep(None);
        let mut withdraw_now = to_withdraw && model.borrow_mut().oracle.choose(2) == 1;
        while asleep && !(bell || withdraw_now || Side::BOTH.into_iter().any(raised)) {
            let Model { oracle, cqs, .. } = &mut *model.borrow_mut();
            let mut possible: Vec<_> =
                cqs.0.iter_mut().flatten().filter(|cq| cq.to_come > 0).collect();
            let options = possible.len() + usize::from(to_withdraw);
            if options == 0 {
                break 'run;
            }
            possible
                .get_mut(oracle.choose(options))
                .map_or_else(|| withdraw_now = true, |cq| cq.write());
        }
        if withdraw_now {
            rig.order(Command::Withdraw(Side::Roce, GroupId(0)));
            (to_withdraw, bell) = (false, true);
        }
        if asleep {
            bell = false;
            rig.worker.take_events(|queue| raised(queue.side));
        }
    }
    let path = &model.borrow().oracle.path;
    for queue in rig.worker.queues() {
        let (outcomes, packets) =
            (rig.stats.direction(queue.side), case.packets[queue.side] as u64);
        assert_eq!(
            (outcomes.total(), queue.ring.len()),
            (packets, RING),
            "stranded: {case:?}, {path:?}"
        );
        assert!(case.withdraws || outcomes.forwarded() == packets, "dropped: {case:?}, {path:?}");
    }
    let reports = std::iter::from_fn(|| rig.control.inbox.pop().ok());
    let returned = reports.filter(|report| matches!(report, Report::Address(..))).count();
    assert_eq!(returned, usize::from(case.withdraws), "{case:?}, {path:?}");
}

#[test]
fn no_interleaving_strands_a_packet_a_buffer_or_a_command() {
    let mut runs = 0;
    for (packets, withdraws) in
        [([1, 0], false), ([0, 2], false), ([3, 0], false), ([1, 1], false), ([2, 0], true)]
    {
        for switches in 0..16_usize {
            let [credits, batch, budget, fires] = [0, 1, 2, 3].map(|bit| 1 + (switches >> bit & 1));
            let case = Case {
                packets: PerSide(packets),
                withdraws,
                credits,
                batch,
                budget,
                fires_on_arming: fires == 2,
            };
            let model = Rc::new(RefCell::new(Model {
                oracle: Oracle::default(),
                cqs: PerSide::default(),
                fires_on_arming: case.fires_on_arming,
            }));
            loop {
                run(case, &model);
                runs += 1;
                if !model.borrow_mut().oracle.next_run() {
                    break;
                }
            }
        }
    }
    println!("{runs} interleavings");
    assert!(runs > 10_000, "the search has shrunk to {runs} runs");
}
