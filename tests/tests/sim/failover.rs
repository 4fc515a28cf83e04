//! Standby and the lease: one bridge, and a pair on one fabric.

use std::ops::Range;
use std::time::Duration;

use ib2roce_backend_sim::{Fabric, Fault, Host, Scenario, Task, Threads};
use ib2roce_core::pgm::Kind;
use ib2roce_core::stats::DropReason;
use ib2roce_core::verbs::GroupId;
use ib2roce_core::{
    Application, Config, Control, HealthIssue, LeaseState, Offer, PerSide, PollMode, Role, Side,
    Time,
};
use ib2roce_tests::programs::{Program, Tape, Trio};

use crate::{ms, us};

/// Each side's sender sends one packet a step.
const STEP: Duration = Duration::from_micros(10);
/// The most packets that are on their way at any moment.
const IN_FLIGHT: usize = 5;
const LONG: Duration = Duration::from_secs(60);
const BOTH: [Threads; 2] = [Threads::Control, Threads::Workers];
const MODES: [PollMode; 2] = [PollMode::Event, PollMode::Busy];

fn config(poll: PollMode, standby: bool) -> Config {
    let mut config = Config::default();
    (config.groups, config.poll, config.standby) = (Scenario::groups(1), poll, standby);
    config
}

/// A bare tape would send on what the bridges bring from the other side.
#[derive(Default)]
struct SendOnly(Tape);

impl Application for SendOnly {
    fn offer(&mut self, now: Time) -> Offer {
        self.0.offer(now)
    }

    fn write(&mut self, now: Time, payload: &mut [u8]) -> usize {
        self.0.write(now, payload)
    }
}

/// Two bridges on standby that list each other as peers, and on each side a sender and a listener.
/// The packets are not PGM, so that the origin check cannot hide a loop.
struct Pair {
    fabric: Fabric,
    bridges: [Program; 2],
    senders: PerSide<Program<SendOnly>>,
    listeners: PerSide<Program<Tape>>,
    /// The packets sent on each side.
    sent: usize,
}

impl Pair {
    fn start(poll: PollMode) -> Pair {
        let fabric = Fabric::new(Default::default(), 1);
        let bridges =
            [(); 2].map(|()| Program::start(&fabric, config(poll, true), Role::Bridge, None, ()));
        let tool = || config(PollMode::Event, false);
        let senders = PerSide::from_fn(|side| {
            Program::start(&fabric, tool(), Role::Sender, Some(side), SendOnly::default())
        });
        let listeners = PerSide::from_fn(|side| {
            Program::start(&fabric, tool(), Role::Listener, Some(side), Tape::default())
        });
        let mut pair = Pair { fabric, bridges, senders, listeners, sent: 0 };
        for host in 0..2 {
            let mut config = pair.control(host).config().clone();
            config.peers = vec![pair.bridges[1 - host].address(Side::Roce).into()];
            pair.control(host).reconfigure(&config).unwrap();
        }
        pair.pass(ms(20));
        assert!((0..2).all(|host| pair.control(host).is_ready()));
        pair
    }

    fn control(&mut self, host: usize) -> &mut Control<Host> {
        &mut self.bridges[host].bridge.control
    }

    /// This and the next leave it to the control plane to wake a worker that sleeps.
    fn activate(&mut self, host: usize, lease: Duration) {
        let now = self.fabric.now();
        self.control(host).activate(now, lease);
    }

    fn stand_by(&mut self, host: usize) {
        let now = self.fabric.now();
        self.control(host).stand_by(now);
    }

    fn health_issues(&mut self, host: usize) -> Vec<HealthIssue> {
        let now = self.fabric.now();
        self.control(host).health_issues(now)
    }

    /// Stalls the first bridge's other threads until the next call.
    fn run_only(&mut self, running: &[Threads]) {
        for threads in BOTH {
            let span = if running.contains(&threads) { Duration::ZERO } else { LONG };
            self.bridges[0].stall(threads, span);
        }
    }

    /// Lets `span` pass with nothing more sent.
    fn pass(&mut self, span: Duration) {
        let mut tasks: Vec<&mut dyn Task> = Vec::new();
        self.senders.0.iter_mut().for_each(|it| tasks.push(it));
        self.listeners.0.iter_mut().for_each(|it| tasks.push(it));
        self.bridges.iter_mut().for_each(|it| tasks.push(it));
        self.fabric.run_for(span, &mut tasks).unwrap();
    }

    /// Sends both ways for `span`, and returns the packets' numbers.
    fn load(&mut self, span: Duration) -> Range<usize> {
        let first = self.sent;
        for _ in 0..span.as_micros() / STEP.as_micros() {
            for side in Side::BOTH {
                let program = &mut self.senders[side];
                let payload = [&[side as u8][..], &self.sent.to_be_bytes()].concat();
                program.application.0.0.push_back((GroupId(0), payload));
                program.wake();
            }
            self.sent += 1;
            self.pass(STEP);
        }
        first..self.sent
    }

    /// For each direction, how often each packet crossed. None may have come back.
    fn copies(&mut self) -> [Vec<u8>; 2] {
        self.pass(ms(2));
        Side::BOTH.map(|side| {
            let [mut own, mut bridged] = [vec![0; self.sent], vec![0; self.sent]];
            for (_, payload) in &self.listeners[side].application.0 {
                let number = usize::from_be_bytes(payload[1..].try_into().unwrap());
                (if payload[0] == side as u8 { &mut own } else { &mut bridged })[number] += 1;
            }
            assert!(own.iter().all(|&count| count == 1), "a loop on {side}");
            bridged
        })
    }

    /// Asserts that the packets of `odd` crossed so many `times`, and all others once. One that was
    /// on its way at either end may count as either.
    #[track_caller]
    fn expect(&mut self, odd: Range<usize>, times: u8) {
        for copies in self.copies() {
            for (number, &count) in copies.iter().enumerate() {
                let near = [odd.start, odd.end].iter().any(|it| it.abs_diff(number) <= IN_FLIGHT);
                let expected = if odd.contains(&number) { times } else { 1 };
                let right = count == expected || near && [1, times].contains(&count);
                assert!(
                    right,
                    "packet {number} crossed {count} times; {odd:?} should {times} times"
                );
            }
        }
    }

    fn logged(&self, host: usize, words: &str) -> bool {
        self.bridges[host].log.iter().any(|line| line.contains(words))
    }
}

#[test]
fn a_standby_joins_tracks_and_counts_and_sends_nothing() {
    let mut trio = Trio::start(&config(PollMode::Event, true));
    let packets = [1, 2, 3, 5].map(|number| trio.packet(Kind::Odata, &[number, 1], &[]));
    assert_eq!(trio.send(0, packets), Vec::<Vec<u8>>::new());
    let stats = trio.control().stats();
    let outcomes = stats.direction(Side::Ib);
    assert_eq!((outcomes.dropped(DropReason::Standby), outcomes.total()), (4, 4));
    assert_eq!(stats.pgm(Side::Ib).odata, 4);

    let now = trio.fabric.now();
    trio.control().activate(now, LONG);
    trio.pass(us(100));
    let packet = trio.packet(Kind::Odata, &[6, 1], &[]);
    assert_eq!(trio.send(0, [packet.clone()]), [packet]);
}

#[test]
fn a_standby_takes_over_at_once_and_sends_no_backlog_even_after_a_stall() {
    for poll in MODES {
        for runs in [&BOTH[..], &[]] {
            let mut pair = Pair::start(poll);
            pair.run_only(runs);
            let before = pair.load(ms(2));
            pair.activate(0, LONG);
            pair.run_only(&BOTH);
            pair.load(ms(2));
            // So it took 50 µs at most.
            pair.expect(before, 0);
            let outcomes = pair.control(0).stats().direction(Side::Ib);
            assert_eq!(outcomes.forwarded() + outcomes.dropped(DropReason::Standby), 400);
        }
    }
}

#[test]
fn a_worker_that_was_stalled_from_one_term_into_the_next_sends_nothing_of_the_time_between() {
    for poll in MODES {
        let mut pair = Pair::start(poll);
        pair.activate(0, ms(1));
        let start = pair.load(us(900)).end;
        pair.run_only(&[]);
        let end = pair.load(ms(2)).end;
        pair.activate(0, LONG);
        pair.run_only(&BOTH);
        pair.load(ms(1));
        pair.expect(start..end, 0);
    }
}

#[test]
fn a_lease_ends_by_itself_while_the_control_plane_hangs() {
    for poll in MODES {
        let mut pair = Pair::start(poll);
        pair.activate(0, ms(2));
        pair.run_only(&[Threads::Workers]);
        let start = pair.fabric.now();
        while pair.fabric.now() < start + ms(2) {
            pair.load(STEP);
        }
        let after = pair.load(ms(2));
        pair.expect(after, 0);
        let now = pair.fabric.now();
        assert_eq!(pair.control(0).lease_state(now), LeaseState::Standby);
        pair.run_only(&BOTH);
        pair.bridges[0].wake();
        pair.pass(ms(1));
        assert!(pair.logged(0, "the lease was not renewed"));
    }
}

#[test]
fn a_pair_that_fails_over_under_load_loses_only_the_gap_and_duplicates_nothing() {
    for poll in MODES {
        let mut pair = Pair::start(poll);
        for _ in 0..10 {
            pair.activate(0, ms(1));
            pair.load(us(300));
        }
        pair.run_only(&[]);
        let gap = pair.load(ms(2));
        pair.activate(1, LONG);
        pair.load(ms(2));
        // It comes back to full rings, and a lease that has ended.
        pair.run_only(&BOTH);
        pair.load(ms(5));
        pair.expect(gap, 0);
        pair.pass(ms(1100));
        assert!(!pair.logged(0, "TWO BRIDGES") && !pair.logged(1, "TWO BRIDGES"));
    }
}

#[test]
fn a_planned_switch_loses_nothing_and_loops_nothing_and_its_overlap_is_noticed() {
    for poll in MODES {
        let mut pair = Pair::start(poll);
        pair.activate(0, LONG);
        pair.pass(us(100));
        pair.load(ms(3));
        pair.activate(1, LONG);
        let overlap = pair.load(ms(3));
        pair.stand_by(0);
        pair.load(ms(3));
        pair.expect(overlap.clone(), 2);
        pair.pass(ms(1100));
        for host in 0..2 {
            let heard =
                pair.control(host).stats().lanes()[0].directions[Side::Roce].from_active_peer();
            assert!((heard as usize).abs_diff(overlap.len()) <= 2 * IN_FLIGHT, "{heard}");
            assert!(pair.logged(host, "TWO BRIDGES ARE ACTIVE"));
        }
    }
}

#[test]
fn each_health_issue_shows_and_passes() {
    type Strike = fn(&mut Pair);
    fn inject(pair: &mut Pair, fault: Fault) {
        pair.control(0).verbs().inject(fault);
    }
    let cases: [(&str, bool, Strike); 4] = [
        ("port_down", true, |pair| inject(pair, Fault::PortFlap(Side::Ib, ms(2000)))),
        ("egress_blocked", true, |pair| inject(pair, Fault::Pause(Side::Roce, ms(2000)))),
        ("worker_hung", true, |pair| pair.run_only(&[Threads::Control])),
        ("not_joined", false, |pair| inject(pair, Fault::RefusedJoins(0, ms(2000)))),
    ];
    for (name, local, strike) in cases {
        let mut pair = Pair::start(PollMode::Event);
        pair.activate(0, LONG);
        let look = |pair: &mut Pair, times| {
            for _ in 0..times {
                pair.load(us(50));
                pair.health_issues(0);
                pair.pass(ms(250));
            }
            assert_eq!(pair.health_issues(1), [], "{name}");
            pair.health_issues(0).iter().map(|it| (it.name(), it.is_local())).collect::<Vec<_>>()
        };
        assert_eq!(look(&mut pair, 6), []);
        strike(&mut pair);
        assert_eq!(look(&mut pair, 6), [(name, local)]);
        pair.run_only(&BOTH);
        pair.bridges[0].wake();
        assert_eq!(look(&mut pair, 20), [], "{name}");
    }
}

#[test]
fn an_adapter_that_gives_no_queue_is_this_hosts_fault() {
    let mut pair = Pair::start(PollMode::Event);
    pair.control(0).verbs().set_memlock(Some(0));
    pair.control(0).verbs().inject(Fault::DeviceRemoval(Side::Ib, ms(1)));
    pair.pass(ms(2000));
    let found: Vec<_> = pair.health_issues(0).iter().map(|it| (it.name(), it.is_local())).collect();
    assert_eq!(found, [("adapter_refuses", true)]);
    pair.control(0).verbs().set_memlock(None);
    pair.pass(ms(2000));
    assert_eq!(pair.health_issues(0), []);
}
