//! What the two planes allocate, as a counting allocator shows.

use std::num::NonZeroU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ib2roce_bench::{Null, groups, settle};
use ib2roce_core::capture::{self, Filter};
use ib2roce_core::stats::DropReason::{TestDrop, TooOld, UnknownGroup};
use ib2roce_core::{Config, Group, Next, Side, Time};

#[test]
fn forwarding_dropping_shedding_and_sleeping_allocate_nothing() {
    let mut config = Config::default();
    (config.groups, config.drop_one_in) = (groups(200), NonZeroU32::new(50));
    config.max_age = Some(Duration::from_millis(1));
    // One group more arrives than is bridged.
    let (backend, flowing) = Null::new(&groups(201), 1024);
    let mut bridge = backend.bridge(&config);
    let (worker, mut sleeps) = (&mut bridge.workers[0], 0);

    let counted = allocation_counter::measure(|| {
        for step in 0..20_000 {
            flowing.store(step % 2000 < 1500, Relaxed);
            if let Next::Sleep(_) = worker.step(Time::from_nanos(1000 * step)) {
                worker.take_events(|_| true);
                sleeps += 1;
            }
        }
    });

    let outcomes = bridge.control.stats().direction(Side::Ib);
    assert!(outcomes.forwarded() > 1_000_000 && sleeps > 1000, "{outcomes:?}, {sleeps} sleeps");
    assert!(
        [TestDrop, TooOld, UnknownGroup].into_iter().all(|reason| outcomes.dropped(reason) > 0),
        "{outcomes:?}"
    );
    assert!(bridge.control.stats().pgm(Side::Ib).odata > 1_000_000, "payloads are inspected");
    assert_eq!((counted.count_total, counted.count_current), (0, 0));
    assert_eq!(
        allocation_counter::measure(|| drop(std::hint::black_box(vec![1]))).count_total,
        1,
        "the allocator counts"
    );
}

#[test]
fn a_capture_allocates_nothing_in_a_worker_and_counts_what_does_not_fit() {
    let mut config = Config::default();
    config.groups = groups(200);
    let (backend, flowing) = Null::new(&config.groups, 1024);
    let mut bridge = backend.bridge(&config);
    let (taps, mut queues) = capture::open(bridge.control.stats(), &Filter::default());
    bridge.control.set_taps(taps);
    settle(&mut bridge);

    let counted = allocation_counter::measure(|| {
        for step in 0..200 {
            flowing.store(step < 190, Relaxed);
            _ = bridge.workers[0].step(Time::from_nanos(1000 * step));
        }
    });

    assert_eq!(counted.count_total, 0);
    let reads = std::iter::repeat_with(|| queues.read(&mut Vec::new()));
    let copied: u64 = reads.take_while(|&count| count > 0).sum();
    assert!(copied > 0 && queues.missed() > 0);
    assert_eq!(copied + queues.missed(), bridge.control.stats().direction(Side::Ib).total());
}

/// Whatever goes through all groups lists or copies them, so the bytes stand for the work.
#[test]
fn replacing_ten_times_the_groups_takes_under_twenty_times_the_memory() {
    let [small, large] = [1638, 16_380].map(|count| {
        let mut config = Config::default();
        config.groups = groups(count);
        config.buffers = Some(128);
        let mut bridge = Null::new(&config.groups, 64).0.bridge(&config);
        let moved = |group: &Group| Group::new((group.address().to_bits() ^ 1 << 20).into());
        config.groups = config.groups.iter().flat_map(moved).collect();
        let counted = allocation_counter::measure(|| {
            assert_eq!(bridge.control.reconfigure(&config).unwrap().added.len(), count.into());
            settle(&mut bridge);
        });
        counted.bytes_total
    });
    assert!(large < 20 * small, "{small} and {large} bytes");
}
