//! The sender and the listener, joined by a function in virtual time.

mod listener;
mod repair;
mod sender;

use std::net::Ipv4Addr;
use std::time::Duration;

use ib2roce_core::pgm::{Body, Kind, Packet};
use ib2roce_core::verbs::GroupId;
use ib2roce_core::{Application, Group, Offer, Time};
use ib2roce_feed::{Sender, SenderConfig, SenderControl};

const SOURCE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 10);
const MTU: usize = 1024;

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn at_ms(count: u64) -> Time {
    Time::ZERO + ms(count)
}

fn groups(count: u8) -> Vec<Group> {
    (0..count).map(|index| Group::new([239, 1, 2, 3 + index].into()).unwrap()).collect()
}

fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace(' ', "");
    (0..digits.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&digits[at..][..2], 16).unwrap())
        .collect()
}

/// A packet that a sender wrote.
#[derive(Clone, Debug)]
struct Sent {
    at: Time,
    group: GroupId,
    bytes: Vec<u8>,
}

impl Sent {
    fn packet(&self) -> Packet<'_> {
        Packet::parse(&self.bytes).unwrap()
    }

    /// Its sequence number, if it is data of this kind.
    fn sequence(&self, kind: Kind) -> Option<u32> {
        match self.packet() {
            Packet { kind: is, body: Body::Data { sequence, .. }, .. } if is == kind => {
                Some(sequence)
            }
            _ => None,
        }
    }
}

/// A sender that started at time zero, whose data starts at 100 ms.
struct Source {
    worker: Sender,
    control: SenderControl,
    now: Time,
}

impl Source {
    /// A thousand packets a second to one group, unless `change` says otherwise.
    fn new(change: impl FnOnce(&mut SenderConfig)) -> Source {
        let mut config = SenderConfig::default();
        (config.groups, config.rate, config.window) = (groups(1), 1000, Some(20_000));
        (config.session, config.host) = (0x0102_aaaa, b"alpha".into());
        config.linger = ms(2000);
        change(&mut config);
        let (worker, mut control) = ib2roce_feed::sender(&config).unwrap();
        control.start(Time::ZERO, SOURCE);
        Source { worker, control, now: Time::ZERO }
    }

    /// Runs a worker that wakes on time, up to and including `end`.
    fn until(&mut self, end: Time) -> Vec<Sent> {
        let mut sent = Vec::new();
        loop {
            match self.worker.offer(self.now) {
                Offer::Packet(group) => {
                    let mut bytes = vec![0xee; MTU];
                    let length = self.worker.write(self.now, &mut bytes);
                    bytes.truncate(length);
                    sent.push(Sent { at: self.now, group, bytes });
                }
                Offer::Wait(Some(due)) if due <= end => {
                    assert!(due > self.now, "it would spin");
                    self.now = due;
                }
                Offer::Wait(_) => {
                    self.now = end;
                    return sent;
                }
            }
        }
    }
}

fn sequences(sent: &[Sent], kind: Kind) -> Vec<u32> {
    sent.iter().filter_map(|it| it.sequence(kind)).collect()
}
