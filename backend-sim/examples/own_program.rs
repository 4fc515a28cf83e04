//! A multicast publisher and a subscriber that counts gaps, tested under loss on the simulator.
//!
//! Both are generic over [`Verbs`], so they run on `ib2roce_backend_verbs::Rdma` as they are.
//! Only `main` and the two `impl Task` know the simulator.

use std::error::Error;
use std::time::Duration;

use ib2roce_backend_sim::{Fabric, Fault, Host, Profile, Task};
use ib2roce_core::verbs::{
    Buffer, Cq, Event, GroupId, JoinTarget, Membership, Outgoing, Pool, Queue, QueueSpec, Verbs,
};
use ib2roce_core::wire::PREFIX_LEN;
use ib2roce_core::{Side, Time};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const SIDE: Side = Side::Roce;
const GROUP: GroupId = GroupId(0);
const DEPTH: u32 = 64;
const PACKETS: u32 = 1000;
const INTERVAL: Duration = Duration::from_micros(50);

/// A UD QP and its membership of 239.1.2.3.
struct Endpoint<V: Verbs> {
    queue: V::Queue,
    control: V::QueueControl,
    pool: V::Pool,
    free: Vec<Buffer>,
    joined: bool,
    verbs: V,
}

impl<V: Verbs> Endpoint<V> {
    fn new(mut verbs: V) -> Result<Endpoint<V>> {
        let (pool, free) = verbs.allocate(DEPTH)?;
        let (queue, control) = verbs.create_queue(SIDE, &pool, &QueueSpec::new(DEPTH, DEPTH, 1))?;
        verbs.join(SIDE, GROUP, JoinTarget::Ip([239, 1, 2, 3].into()), Membership::Full)?;
        Ok(Endpoint { queue, control, pool, free, joined: false, verbs })
    }

    fn handle_events(&mut self) -> Result {
        while let Some((_, event)) = self.verbs.poll_event() {
            let Event::Joined(_, path) = event else { return Err(format!("{event:?}").into()) };
            self.verbs.attach(&mut self.control, &path)?;
            let address = self.verbs.create_address(SIDE, &path)?;
            self.queue.install_address(GROUP, address).map_err(|_| "joined twice")?;
            self.joined = true;
        }
        Ok(())
    }
}

/// Sends one sequence number every [`INTERVAL`].
struct Publisher<V: Verbs> {
    endpoint: Endpoint<V>,
    sent: u32,
    next_send: Time,
}

impl<V: Verbs> Publisher<V> {
    fn timer(&self) -> Option<Time> {
        (self.endpoint.joined && self.sent < PACKETS).then_some(self.next_send)
    }

    fn turn(&mut self, now: Time) -> Result {
        self.endpoint.handle_events()?;
        if self.timer().is_none_or(|due| now < due) {
            return Ok(());
        }
        let Endpoint { queue, pool, free, .. } = &mut self.endpoint;
        let mut completed = Vec::new();
        queue.poll_sends(&mut completed)?;
        free.extend(completed.into_iter().map(|send| send.buffer));
        let mut buffer = free.pop().ok_or("the send queue is full")?;
        let number = self.sent.to_be_bytes();
        pool.write(&mut buffer, |bytes| bytes[PREFIX_LEN..][..4].copy_from_slice(&number));
        let send = Outgoing { buffer, length: 4, group: GROUP, immediate: None, signaled: true };
        queue.post_sends(&mut vec![send], 1)?;
        self.sent += 1;
        self.next_send = now + INTERVAL;
        Ok(())
    }
}

/// Sleeps on its receive CQ, and counts the sequence numbers that it misses.
struct Subscriber<V: Verbs> {
    endpoint: Endpoint<V>,
    received: u32,
    missed: u32,
}

impl<V: Verbs> Subscriber<V> {
    fn turn(&mut self) -> Result {
        self.endpoint.handle_events()?;
        let Endpoint { queue, pool, free, .. } = &mut self.endpoint;
        queue.take_events()?;
        // Arm first, so that a packet that comes after the poll raises an event.
        queue.arm(Cq::Receive)?;
        let mut packets = Vec::new();
        queue.poll_receives(DEPTH as usize, &mut packets)?;
        for packet in packets {
            let number = pool.read(&packet.buffer, |bytes| bytes[PREFIX_LEN..][..4].try_into())?;
            self.missed = u32::from_be_bytes(number) - self.received;
            self.received += 1;
            free.push(packet.buffer);
        }
        Ok(queue.post_receives(free)?)
    }
}

// `due` says what the program would wait for in `poll(2)`: its descriptors and its timer.
impl Task for Publisher<Host> {
    fn due(&mut self, now: Time) -> Option<Time> {
        if self.endpoint.verbs.has_event() { Some(now) } else { self.timer() }
    }

    fn step(&mut self, now: Time) {
        self.turn(now).expect("the publisher failed");
    }
}

impl Task for Subscriber<Host> {
    fn due(&mut self, now: Time) -> Option<Time> {
        (self.endpoint.verbs.has_event() || self.endpoint.queue.has_event()).then_some(now)
    }

    fn step(&mut self, _: Time) {
        self.turn().expect("the subscriber failed");
    }
}

fn main() -> Result {
    let fabric = Fabric::new(Default::default(), 1);
    let endpoint = || {
        let mut host = fabric.add_host(Profile::STRICT);
        host.open(SIDE, &host.port(SIDE), host.address(SIDE))?;
        Endpoint::new(host)
    };
    let mut subscriber = Subscriber { endpoint: endpoint()?, received: 0, missed: 0 };
    let mut publisher = Publisher { endpoint: endpoint()?, sent: 0, next_send: fabric.now() };

    // The publisher starts once the subscriber has joined.
    fabric.run_for(Duration::from_millis(10), &mut [&mut subscriber])?;
    publisher.endpoint.verbs.inject(Fault::Loss(SIDE, Duration::from_millis(25)));
    fabric.run_for(Duration::from_millis(100), &mut [&mut publisher, &mut subscriber])?;

    let Subscriber { received, missed, .. } = subscriber;
    println!("sent {}, received {received}, missed {missed}", publisher.sent);
    assert_eq!(received + missed, PACKETS);
    // A tenth of the first half.
    assert!((25..75).contains(&missed));
    Ok(())
}

#[test]
fn the_subscriber_counts_every_lost_packet() -> Result {
    main()
}
