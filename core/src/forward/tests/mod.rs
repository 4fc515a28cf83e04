//! One lane in the hands of a test, with no fabric behind its queues.

mod call_order;
mod explore;
mod filters;
mod origin;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{
    Command, EgressLimits, Lane, LaneParts, Mailbox, PortRules, Report, Routes, Rules, Sampler,
    Worker, mailboxes,
};
use crate::stats::Stats;
use crate::verbs::{Buffer, Features, GroupId, LinkLayer, Pool, Qpn, Queue, Received, Status};
use crate::wire::Gid;
use crate::{Config, Group, PerSide, Side, Time};

const RING: usize = 4;

/// Every buffer holds the same packet: four bytes to group 0, from a host on either side's subnet.
#[derive(Clone)]
struct SamePacket;

impl Pool for SamePacket {
    fn read<R>(&self, _: &Buffer, reader: impl FnOnce(&[u8]) -> R) -> R {
        reader(&[&roce_prefix([192, 0, 2, 50], [239, 1, 0, 0])[..], b"data"].concat())
    }

    fn write<R>(&self, _: &mut Buffer, _: impl FnOnce(&mut [u8]) -> R) -> R {
        unreachable!("forwarding writes to no buffer")
    }
}

fn roce_prefix(source: [u8; 4], group: [u8; 4]) -> Vec<u8> {
    [&[0; 20][..], &[0x45, 0, 0, 0, 0, 0, 0, 0, 64, 17, 0, 0], &source, &group].concat()
}

fn port(link_layer: LinkLayer, gid: Gid, subnets: &[&str]) -> PortRules {
    let subnets = subnets.iter().map(|net| net.parse().unwrap()).collect();
    PortRules { link_layer, gid, subnets, nak_address: None }
}

fn arrival(buffer: Buffer) -> Received {
    Received {
        buffer,
        status: Status::SUCCESS,
        length: 44,
        source: Qpn(99),
        immediate: None,
        has_prefix: true,
    }
}

struct Rig<Q: Queue> {
    worker: Worker<Q, SamePacket>,
    control: Mailbox<Report<Q>, Command<Q>>,
    stats: Arc<Stats>,
}

impl<Q: Queue<Address = ()>> Rig<Q> {
    /// A lane of two groups whose inbox holds its rules, its queues and the addresses of group 0.
    fn new(mut config: Config, credits: usize, queues: [Q; 2]) -> Rig<Q> {
        config.groups = [0, 1].map(|n| Group::new([239, 1, 0, n].into()).unwrap()).into();
        (config.max_groups, config.pgm.streams) = (2, 1);
        let (mut control, mailbox) = mailboxes(config.groups.len());
        let stats = Arc::new(Stats::new(&config));
        [0, 1].into_iter().for_each(|id| stats.make_room(GroupId(id)));
        let limits = Arc::new(EgressLimits::new(&config));
        limits.mtus.0.iter().flatten().for_each(|mtu| mtu.store(4096, Relaxed));
        let parts = LaneParts {
            index: 0,
            pool: SamePacket,
            buffers: PerSide::from_fn(|_| Buffer::mint(RING as u32).1),
            credits: PerSide([credits; 2]),
            routes: Routes::of_all(&config),
            mailbox,
            limits: limits.clone(),
            stats: stats.clone(),
        };
        let ports =
            PerSide::from_fn(|_| port(LinkLayer::Ethernet, Gid::default(), &["192.0.2.0/24"]));
        let rules = Box::new(Rules::new(&config, &ports));
        let mut commands = vec![Command::Rules(rules)];
        for (side, queue) in Side::BOTH.into_iter().zip(queues) {
            commands.extend([
                Command::Queue(side, Box::new(queue), Features::NONE),
                Command::Address(side, GroupId(0), ()),
            ]);
        }
        assert!(commands.into_iter().all(|command| control.outbox.push(command).is_ok()));
        let lane = Lane::new(&config, parts, Time::ZERO);
        let (sampler, _) = Sampler::new(&config, 0, limits, stats.clone(), Time::ZERO);
        Rig { worker: Worker::new(&config, vec![lane], sampler, Time::ZERO), control, stats }
    }

    fn order(&mut self, command: Command<Q>) {
        assert!(self.control.outbox.push(command).is_ok());
    }
}
