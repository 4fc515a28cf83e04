//! Whole programs on one simulated fabric.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use ib2roce_backend_sim::{Fabric, Host, Process, Profile, Task};
use ib2roce_core::verbs::GroupId;
use ib2roce_core::{Application, Config, Control, Offer, PortChoice, Role, Side, Time};

/// A [`Process`] with small tables, and its log.
pub struct Program<A = ()> {
    process: Process<A>,
    /// Its log.
    pub log: Vec<String>,
}

impl<A> Deref for Program<A> {
    type Target = Process<A>;

    fn deref(&self) -> &Process<A> {
        &self.process
    }
}

impl<A> DerefMut for Program<A> {
    fn deref_mut(&mut self) -> &mut Process<A> {
        &mut self.process
    }
}

impl<A> Program<A> {
    /// On a new host, with the port of `only` or with both.
    pub fn start(
        fabric: &Fabric,
        mut config: Config,
        role: Role,
        only: Option<Side>,
        application: A,
    ) -> Program<A> {
        let host = fabric.add_host(Profile::STRICT);
        for side in Side::BOTH {
            let mut choice = PortChoice::default();
            choice.device = Some(host.port(side).device);
            config.ports[side] = (only != Some(side.other())).then_some(choice);
        }
        // Small tables start quickly.
        let room = config.groups.len().max(16);
        (config.role, config.buffers) = (role, Some(512));
        config.max_groups = config.max_groups.min(room);
        config.pgm.streams = config.pgm.streams.min(4 * room);

        let bridge = ib2roce_core::start(host, &config, fabric.now()).unwrap();
        Program { process: Process::new(bridge, application), log: Vec::new() }
    }

    /// Its host's address on `side`.
    pub fn address(&self, side: Side) -> std::net::Ipv4Addr {
        self.bridge.control.verbs().address(side)
    }
}

impl<A: Application> Task for Program<A> {
    fn due(&mut self, now: Time) -> Option<Time> {
        self.process.due(now)
    }

    fn step(&mut self, now: Time) {
        self.process.step(now);
        let notices = std::iter::from_fn(|| self.process.bridge.control.poll_notice());
        self.log.extend(notices.map(|notice| format!("{now} {notice}")));
    }
}

/// Sends the payloads that it holds, and keeps those that it hears.
#[derive(Default)]
pub struct Tape(pub VecDeque<(GroupId, Vec<u8>)>);

impl Application for Tape {
    fn receive(&mut self, _: Time, group: GroupId, payload: &[u8]) {
        self.0.push_back((group, payload.to_vec()));
    }

    fn offer(&mut self, _: Time) -> Offer {
        self.0.front().map_or(Offer::Wait(None), |&(group, _)| Offer::Packet(group))
    }

    fn write(&mut self, _: Time, payload: &mut [u8]) -> usize {
        let (_, bytes) = self.0.pop_front().expect("it was offered");
        payload[..bytes.len()].copy_from_slice(&bytes);
        bytes.len()
    }
}

/// A sender on InfiniBand, a bridge, and a listener on RoCE.
pub struct Trio {
    /// Their fabric.
    pub fabric: Fabric,
    /// The sender.
    pub sender: Program<Tape>,
    /// The bridge.
    pub bridge: Program,
    /// The listener.
    pub listener: Program<Tape>,
}

impl Trio {
    /// Starts a bridge with `config`, and the others with its groups, until all have joined.
    pub fn start(config: &Config) -> Trio {
        let fabric = Fabric::new(Default::default(), 1);
        let mut plain = Config::default();
        (plain.groups, plain.pgm.nak_port) = (config.groups.clone(), config.pgm.nak_port);
        let mut trio = Trio {
            bridge: Program::start(&fabric, config.clone(), Role::Bridge, None, ()),
            sender: Program::start(
                &fabric,
                plain.clone(),
                Role::Sender,
                Some(Side::Ib),
                Tape::default(),
            ),
            listener: Program::start(
                &fabric,
                plain,
                Role::Listener,
                Some(Side::Roce),
                Tape::default(),
            ),
            fabric,
        };
        trio.pass(Duration::from_millis(20));
        assert!(
            [&trio.bridge.bridge, &trio.sender.bridge, &trio.listener.bridge]
                .iter()
                .all(|it| it.control.is_ready())
        );
        trio
    }

    /// The bridge's control plane.
    pub fn control(&mut self) -> &mut Control<Host> {
        self.bridge.wake();
        &mut self.bridge.bridge.control
    }

    /// Runs all three for `span`.
    pub fn pass(&mut self, span: Duration) {
        let Trio { fabric, sender, bridge, listener } = self;
        fabric.run_for(span, &mut [sender, bridge, listener]).unwrap();
    }

    /// Sends up to 200 `payloads` to one group, and returns what the listener hears.
    pub fn send(
        &mut self,
        group: u16,
        payloads: impl IntoIterator<Item = Vec<u8>>,
    ) -> Vec<Vec<u8>> {
        self.sender
            .application
            .0
            .extend(payloads.into_iter().map(|payload| (GroupId(group), payload)));
        self.sender.wake();
        self.pass(Duration::from_millis(1));
        self.listener.application.0.drain(..).map(|(_, payload)| payload).collect()
    }

    /// A PGM packet of the sender's, with these words as its body.
    pub fn packet(&self, kind: ib2roce_core::pgm::Kind, body: &[u32], options: &[u8]) -> Vec<u8> {
        let mut packet =
            vec![0xaa, 0xaa, 0x12, 0x67, kind as u8, (!options.is_empty()).into(), 0, 0];
        if !kind.is_downstream() {
            packet[..4].rotate_left(2);
        }
        packet.extend(self.sender.address(Side::Ib).octets().into_iter().chain([0; 4]));
        packet.extend(body.iter().flat_map(|word| word.to_be_bytes()));
        packet.extend(options);
        packet
    }
}
