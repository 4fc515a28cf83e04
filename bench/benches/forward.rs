//! Nanoseconds a packet for the real core over the null backend, with all that is on by default,
//! beside a loop that makes the same calls and only moves buffers.
//!
//! `-- --count PACKETS pgm|moldudp64` forwards so many and times nothing, for `bench/instructions`.

use std::hint::black_box;
use std::sync::Barrier;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ib2roce_bench::{Null, groups};
use ib2roce_core::stats::SequenceCounts;
use ib2roce_core::verbs::{GroupId, Outgoing, Queue, QueueSpec, Received, Verbs};
use ib2roce_core::{Config, Feed, PollMode, Protocol, Side, Time};

const PACKETS: u64 = 5_000_000;
const ROUNDS: usize = 9;

#[derive(Clone, Copy)]
struct Case {
    size: u16,
    /// These three are of each thread's one lane.
    groups: u16,
    streams: usize,
    ring: u32,
    threads: usize,
    /// The most packets that a poll finds, and that a turn takes.
    burst: usize,
    budget: usize,
    /// With MoldUDP64, the groups are in feeds of ten.
    protocol: Protocol,
}

const CACHED: Case = Case {
    size: 1024,
    groups: 1,
    streams: 1,
    ring: 1024,
    threads: 1,
    burst: usize::MAX,
    budget: 256,
    protocol: Protocol::Pgm,
};
const DEEP: Case = Case { ring: 32_768, ..CACHED };

const CASES: [Case; 10] = [
    Case { size: 64, ..CACHED },
    CACHED,
    Case { size: 4096, ..CACHED },
    DEEP,
    Case { groups: 200, streams: 200, ..DEEP },
    Case { groups: 200, streams: 200, protocol: Protocol::MoldUdp64, ..DEEP },
    Case { groups: 16_000, streams: 16_000, ..DEEP },
    Case { streams: 10_000, ..DEEP },
    // With `pgm` off, the inspect stage is skipped.
    Case { streams: 0, ..CACHED },
    Case { threads: 2, ..CACHED },
];

fn main() {
    let mut arguments = std::env::args().skip_while(|argument| argument != "--count");
    if let Some(packets) = arguments.nth(1) {
        let protocol = arguments.next().and_then(|it| it.parse().ok()).unwrap_or(Protocol::Pgm);
        Case { groups: 200, streams: 200, protocol, ..CACHED }
            .core(packets.parse().expect("a number"));
        return;
    }
    println!(
        "One way, no adapter. The median of {ROUNDS} rounds of {PACKETS} packets, in ns a packet.\n"
    );
    println!(
        "| Protocol | Bytes | Groups | Streams | Ring | Threads | Moving buffers | The core | Difference |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    for case @ Case { size, groups, streams, ring, threads, protocol, .. } in CASES {
        // In turns, so that all see the same noise.
        let alone = Case { threads: 1, ..case };
        let round = |_| {
            let (floor, core) = (case.moving_buffers(), case.core(PACKETS));
            [
                floor,
                core,
                if threads > 1 { alone.core(PACKETS) * threads as f64 / core } else { 1.0 },
            ]
        };
        let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
        let [floor, core, gain] =
            [0, 1, 2].map(|which| median(rounds.iter().map(|round| round[which])));
        let more = core - floor;
        println!(
            "| {protocol} | {size} | {groups} | {streams} | {ring} | {threads} | {floor:.1} | {core:.1} | {more:.1} |"
        );
        if threads > 1 {
            println!("\n{threads} threads forward {gain:.2} times what one does.");
        }
    }
    // A budget of 2 ends a turn after two packets, and so leaves little of the extra polls.
    let [shared, alone] = [256, 2].map(|budget| {
        median((0..ROUNDS).map(|_| Case { burst: 1, budget, ..CACHED }.core(PACKETS)))
    });
    println!("\nOne at a time: {shared:.1} ns a packet, and {alone:.1} with a budget of 2.");
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Times `step`, which returns the packets forwarded so far.
fn time(packets: u64, mut step: impl FnMut() -> u64) -> f64 {
    let began = Instant::now();
    let done = std::iter::repeat_with(&mut step).find(|&done| done >= packets).unwrap_or(1);
    began.elapsed().as_nanos() as f64 / done as f64
}

impl Case {
    fn config(self) -> Config {
        let mut config = Config::default();
        config.groups = groups(self.groups * self.threads as u16);
        if self.protocol != Protocol::Pgm {
            for (number, groups) in config.groups.chunks_mut(10).enumerate() {
                let feed = Feed::new(format!("feed-{number}").parse().unwrap());
                for group in groups {
                    group.feed = feed.name;
                    group.protocol = Some(self.protocol);
                }
                config.feeds.push(feed);
            }
        }
        (config.lanes, config.workers) = (self.threads, self.threads);
        config.budget = self.budget;
        config.buffers = Some(2 * self.ring * self.threads as u32);
        (config.poll, config.timeline, config.pgm.track) = (PollMode::Busy, true, self.streams > 0);
        config
    }

    /// The time of the slowest thread. Its clock is a count, so that instructions can be compared.
    fn core(self, packets: u64) -> f64 {
        let config = self.config();
        let (mut backend, flowing) =
            Null::dealt(&config.groups, self.threads, self.streams, self.size);
        backend.burst = self.burst;
        let mut bridge = backend.bridge(&config);
        let (stats, start) = (&bridge.control.stats().clone(), &Barrier::new(self.threads));
        flowing.store(true, Relaxed);
        let nanos = std::thread::scope(|scope| {
            let threads = bridge.workers.iter_mut().zip(stats.lanes()).map(|(worker, lane)| {
                scope.spawn(move || {
                    let received = || lane.directions[Side::Ib].received();
                    start.wait();
                    time(packets, || {
                        _ = black_box(worker.step(Time::from_nanos(20 * received())));
                        received()
                    })
                })
            });
            let threads: Vec<_> = threads.collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).fold(0.0, f64::max)
        });
        assert_eq!(stats.direction(Side::Ib).drops().count(), 0, "a dropped packet costs less");
        for direction in stats.lanes().iter().map(|lane| &lane.directions[Side::Ib]) {
            assert_eq!(direction.sequence(), SequenceCounts::default(), "every packet is in order");
            assert!(direction.latency().samples() > 0, "latency is sampled");
        }
        let is_pgm = self.protocol == Protocol::Pgm && self.streams > 0;
        let forwarded = stats.direction(Side::Ib).forwarded();
        assert!(!is_pgm || stats.pgm(Side::Ib).odata >= forwarded, "every packet is tracked");
        nanos
    }

    fn moving_buffers(self) -> f64 {
        let config = self.config();
        let (mut backend, flowing) =
            Null::dealt(&config.groups, self.threads, self.streams, self.size);
        let (pool, mut free) = backend.allocate(self.ring).unwrap();
        let spec = QueueSpec::new(self.ring, config.batch as u32, 1);
        let [mut ingress, mut egress] =
            Side::BOTH.map(|side| backend.create_queue(side, &pool, &spec).unwrap().0);
        egress.install_address(GroupId(0), ()).unwrap();
        let (mut received, mut sends, mut sent, mut packets) =
            (Vec::new(), Vec::new(), Vec::new(), 0);
        flowing.store(true, Relaxed);
        time(PACKETS, || {
            ingress.post_receives(&mut free).unwrap();
            ingress.poll_receives(config.batch, &mut received).unwrap();
            let count = black_box(&mut received).len();
            sends.extend(received.drain(..).zip(1..).map(
                |(Received { buffer, immediate, .. }, nth)| Outgoing {
                    buffer,
                    length: self.size,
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
}
