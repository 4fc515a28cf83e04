//! Nanoseconds a packet for the real core over the null backend, beside a loop that makes the same
//! calls and only moves buffers.

use std::hint::black_box;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ib2roce_backend_sim::Scenario;
use ib2roce_core::verbs::{GroupId, Outgoing, Queue, QueueSpec, Received, Verbs};
use ib2roce_core::{Config, PollMode, Side, Time};
use ib2roce_tests::null::Null;

const PACKETS: u64 = 5_000_000;
const ROUNDS: usize = 9;
const SIZE: u16 = 1024;

fn main() {
    println!(
        "{SIZE}-byte packets, one way, no adapter. The median of {ROUNDS} rounds of {PACKETS} packets, in ns a packet.\n"
    );
    println!("| Groups | Ring | Moving buffers | The core | Difference |\n|---|---|---|---|---|");
    for (groups, ring) in [(1, 1024), (1, 32_768), (200, 32_768), (16_000, 32_768)] {
        let mut config = Config::default();
        (config.groups, config.buffers, config.poll) =
            (Scenario::groups(groups), Some(2 * ring), PollMode::Busy);
        // In turns, so that both see the same noise.
        let rounds: Vec<_> =
            (0..ROUNDS).map(|_| [moving_buffers(&config, ring), the_core(&config)]).collect();
        let [floor, core] = [0, 1].map(|which| median(rounds.iter().map(|round| round[which])));
        println!("| {groups} | {ring} | {floor:.1} | {core:.1} | {:.1} |", core - floor);
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Times `step`, which returns the packets forwarded so far.
fn time(mut step: impl FnMut() -> u64) -> f64 {
    let began = Instant::now();
    let packets =
        std::iter::repeat_with(&mut step).find(|&packets| packets >= PACKETS).unwrap_or(1);
    began.elapsed().as_nanos() as f64 / packets as f64
}

fn the_core(config: &Config) -> f64 {
    let (backend, flowing) = Null::new(&config.groups, SIZE);
    let mut bridge = backend.bridge(config);
    let stats = bridge.control.stats().clone();
    flowing.store(true, Relaxed);
    let nanos = time(|| {
        _ = black_box(bridge.workers[0].step(Time::ZERO));
        stats.lanes()[0].directions[Side::Ib].received()
    });
    assert_eq!(stats.direction(Side::Ib).drops().count(), 0, "a dropped packet costs less");
    nanos
}

fn moving_buffers(config: &Config, ring: u32) -> f64 {
    let (mut backend, flowing) = Null::new(&config.groups, SIZE);
    let (pool, mut free) = backend.allocate(ring).unwrap();
    let spec = QueueSpec::new(ring, config.batch as u32, 1);
    let [mut ingress, mut egress] =
        Side::BOTH.map(|side| backend.create_queue(side, &pool, &spec).unwrap().0);
    egress.install_address(GroupId(0), ()).unwrap();
    let (mut received, mut sends, mut sent, mut packets) = (Vec::new(), Vec::new(), Vec::new(), 0);
    flowing.store(true, Relaxed);
    time(|| {
        ingress.post_receives(&mut free).unwrap();
        ingress.poll_receives(config.batch, &mut received).unwrap();
        let count = black_box(&mut received).len();
        sends.extend(received.drain(..).zip(1..).map(
            |(Received { buffer, immediate, .. }, nth)| Outgoing {
                buffer,
                length: SIZE,
                group: GroupId(0),
                immediate,
                signaled: nth == count,
            },
        ));
        egress.post_sends(&mut sends, count).unwrap();
        egress.poll_sends(&mut sent).unwrap();
        free.extend(sent.drain(..).map(|sent| sent.buffer));
        packets += count as u64;
        packets
    })
}
