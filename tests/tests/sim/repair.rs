//! A sender, a bridge that drops packets on purpose and a listener, on three hosts of one fabric.

use std::num::NonZeroU32;

use ib2roce_backend_sim::{Fabric, Scenario};
use ib2roce_core::stats::DropReason;
use ib2roce_core::{Config, Role, Side, Time};
use ib2roce_feed::{ListenerConfig, ListenerReport, SenderConfig, SenderReport};
use ib2roce_tests::programs::Program;

use crate::{ms, us};

#[derive(Clone, Copy)]
struct Trial {
    /// The sender's side.
    from: Side,
    groups: usize,
    count: u64,
    drop_one_in: u32,
    relay_naks: bool,
    naks: bool,
}

const REPAIRING: Trial = Trial {
    from: Side::Ib,
    groups: 1,
    count: 1000,
    drop_one_in: 100,
    relay_naks: true,
    naks: true,
};

struct Ending {
    sent: SenderReport,
    heard: ListenerReport,
    dropped: u64,
}

impl Trial {
    /// Runs until both tools have ended by themselves.
    fn run(self) -> Ending {
        let (fabric, mut config) = (Fabric::new(Default::default(), 1), Config::default());
        config.groups = Scenario::groups(self.groups as _);

        let mut sending = SenderConfig::default();
        (sending.groups, sending.rate) = (config.groups.clone(), 20_000);
        (sending.count, sending.window) = (Some(self.count), Some(10_000));
        (sending.linger, sending.session) = (ms(600), 7);
        let (sender, mut sender_control) = ib2roce_feed::sender(&sending).unwrap();
        let mut listening = ListenerConfig::default();
        (listening.groups, listening.streams) = (config.groups.clone(), Some(self.groups));
        (listening.naks, listening.until_closed) = (self.naks, true);
        let (listener, mut listener_control) = ib2roce_feed::listener(&listening).unwrap();

        let mut source =
            Program::start(&fabric, config.clone(), Role::Sender, Some(self.from), sender);
        let far = Some(self.from.other());
        let mut sink = Program::start(&fabric, config.clone(), Role::Listener, far, listener);
        config.drop_one_in = NonZeroU32::new(self.drop_one_in);
        config.pgm.relay_naks = self.relay_naks;
        let mut bridge = Program::start(&fabric, config, Role::Bridge, None, ());

        let (mut sends, mut listens) = (true, Some(Time::ZERO));
        while sends || listens.is_some() {
            let now = fabric.now();
            assert!(now < Time::ZERO + ms(20_000), "the tools never end");
            if listens.is_some_and(|due| due <= now) {
                listens = listener_control.drive(&mut sink.bridge.control, now);
                sink.wake();
            }
            if sends && bridge.bridge.control.is_ready() && sink.bridge.control.is_ready() {
                sends = sender_control.drive(&mut source.bridge.control, now).is_some();
                if sender_control.take_wake() {
                    source.wake();
                }
                fabric.run_for(us(100), &mut [&mut source, &mut bridge, &mut sink]).unwrap();
            } else {
                fabric.run_for(us(100), &mut [&mut bridge, &mut sink]).unwrap();
            }
        }
        let outcomes = bridge.bridge.control.stats().direction(self.from);
        Ending {
            sent: sender_control.report(&source.application),
            heard: listener_control.report(&sink.application),
            dropped: outcomes.dropped(DropReason::TestDrop),
        }
    }
}

#[test]
fn naks_through_the_bridge_leave_nothing_missing() {
    for from in Side::BOTH {
        let Ending { sent, heard, dropped } = Trial { from, groups: 3, ..REPAIRING }.run();
        assert_eq!((sent.sent, heard.total.received), (3000, 3000), "{heard:?}");
        assert_eq!((heard.failures.len(), heard.total.duplicates), (0, 0));
        assert!((25..=dropped).contains(&heard.total.repaired), "{heard:?}");
        assert_eq!((sent.naks, sent.naks_foreign, sent.unrepairable), (heard.naks, 0, 0));
    }
}

#[test]
fn the_last_packet_is_repaired_too() {
    // Some SPMs count towards the hundredth packet, so look for the run that ends with it.
    let unrepaired = |count| Trial { count, naks: false, ..REPAIRING }.run().heard.total.missing;
    let count = (90..=100).find(|&count| unrepaired(count) == 1).unwrap();
    assert!(count > 90, "with one packet fewer, none is lost");
    let Ending { sent, heard, .. } = Trial { count, ..REPAIRING }.run();
    assert_eq!((heard.total.received, heard.total.repaired, sent.repairs), (count, 1, 1));
    assert_eq!(heard.failures, [""; 0]);
}

#[test]
fn loss_in_step_with_the_groups_silences_none() {
    let Ending { heard, .. } = Trial { groups: 100, count: 1, ..REPAIRING }.run();
    assert_eq!((heard.total.received, heard.total.repaired), (100, 1));
}

#[test]
fn repair_outlasts_the_loss_of_spms_and_of_repairs() {
    let Ending { sent, heard, .. } = Trial { drop_one_in: 3, ..REPAIRING }.run();
    assert_eq!((heard.total.received, heard.total.missing), (1000, 0));
    assert!(sent.repairs > heard.total.repaired && sent.spms > heard.total.spms);
}

#[test]
fn without_naks_the_listener_fails_with_the_exact_loss() {
    let Ending { sent, heard, dropped } = Trial { naks: false, ..REPAIRING }.run();
    assert_eq!((dropped, heard.total.received, sent.naks), (10, 990, 0));
    assert_eq!(heard.failures, ["missing 10 of 1000 packets"]);
}

#[test]
fn without_the_relay_naks_do_not_reach_the_other_fabric() {
    let Ending { sent, heard, .. } = Trial { relay_naks: false, ..REPAIRING }.run();
    assert!(heard.naks > 0);
    assert_eq!((sent.naks, heard.total.missing), (0, 10));
}
