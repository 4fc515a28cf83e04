//! Whole programs on one simulated fabric, stepped by hand.

use std::collections::VecDeque;
use std::time::Duration;

use ib2roce_backend_sim::{Fabric, Host, Profile, SimQueue};
use ib2roce_core::verbs::GroupId;
use ib2roce_core::{
    Application, Bridge, Config, Control, Next, Offer, PortChoice, Role, Side, Time,
};

/// One program, whose threads run only when the daemon's would be woken.
pub struct Program {
    /// Its control plane and its one worker.
    pub bridge: Bridge<Host>,
    /// Its log.
    pub log: Vec<String>,
    control_due: Option<Time>,
    /// Until when the worker sleeps, if it does.
    asleep: Option<Option<Time>>,
    /// Whether its worker has been woken.
    pub bell: bool,
}

impl Program {
    /// On a new host, with the port of `only` or with both.
    pub fn start(fabric: &Fabric, mut config: Config, role: Role, only: Option<Side>) -> Program {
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
        Program {
            bridge,
            log: Vec::new(),
            control_due: Some(Time::ZERO),
            asleep: None,
            bell: false,
        }
    }

    /// Its host's address on `side`.
    pub fn address(&self, side: Side) -> std::net::Ipv4Addr {
        self.bridge.control.verbs().address(side)
    }

    /// Makes both threads run at the next step, as after a command.
    pub fn wake(&mut self) {
        (self.control_due, self.bell) = (Some(Time::ZERO), true);
    }

    /// Runs each thread once, if it is due.
    pub fn step(&mut self, fabric: &Fabric, application: &mut impl Application) {
        let Bridge { control, workers, .. } = &mut self.bridge;
        let (now, worker) = (fabric.now(), &mut workers[0]);
        if self.control_due.is_some_and(|due| due <= now) || control.verbs().has_event() {
            self.control_due = control.step(now);
        }
        self.bell |= std::iter::from_fn(|| control.poll_wake()).count() > 0;
        self.log
            .extend(std::iter::from_fn(|| control.poll_notice()).map(|it| format!("{now} {it}")));
        if let Some(until) = self.asleep {
            let due = until.is_some_and(|until| until <= now);
            if !(std::mem::take(&mut self.bell) || due || worker.queues().any(SimQueue::has_event))
            {
                return;
            }
            worker.take_events(SimQueue::has_event);
        }
        self.asleep = match worker.step_with(now, application) {
            Next::Sleep(until) => Some(until),
            _ => None,
        };
        if worker.take_signal() {
            self.control_due = Some(now);
        }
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
    pub sender: Program,
    /// The bridge.
    pub bridge: Program,
    /// The listener.
    pub listener: Program,
    tapes: [Tape; 2],
}

impl Trio {
    /// Starts a bridge with `config`, and the others with its groups, until all have joined.
    pub fn start(config: &Config) -> Trio {
        let (fabric, mut plain) = (Fabric::new(Default::default(), 1), Config::default());
        (plain.groups, plain.pgm.nak_port) = (config.groups.clone(), config.pgm.nak_port);
        let mut trio = Trio {
            bridge: Program::start(&fabric, config.clone(), Role::Bridge, None),
            sender: Program::start(&fabric, plain.clone(), Role::Sender, Some(Side::Ib)),
            listener: Program::start(&fabric, plain, Role::Listener, Some(Side::Roce)),
            fabric,
            tapes: Default::default(),
        };
        trio.pass(Duration::from_millis(20));
        assert!(
            [&trio.bridge, &trio.sender, &trio.listener]
                .iter()
                .all(|it| it.bridge.control.is_ready())
        );
        trio
    }

    /// The bridge's control plane.
    pub fn control(&mut self) -> &mut Control<Host> {
        self.bridge.wake();
        &mut self.bridge.bridge.control
    }

    /// Lets `span` pass, in at least a hundred steps.
    pub fn pass(&mut self, span: Duration) {
        let steps = (span.as_millis() as u32 / 10).max(100);
        for _ in 0..steps {
            self.sender.step(&self.fabric, &mut self.tapes[0]);
            self.bridge.step(&self.fabric, &mut ());
            self.listener.step(&self.fabric, &mut self.tapes[1]);
            self.fabric.advance(span / steps);
        }
        assert_eq!(self.fabric.violations(), Vec::<String>::new());
    }

    /// Sends up to 200 `payloads` to one group, and returns what the listener hears.
    pub fn send(
        &mut self,
        group: u16,
        payloads: impl IntoIterator<Item = Vec<u8>>,
    ) -> Vec<Vec<u8>> {
        self.tapes[0].0.extend(payloads.into_iter().map(|payload| (GroupId(group), payload)));
        self.sender.wake();
        self.pass(Duration::from_millis(1));
        self.tapes[1].0.drain(..).map(|(_, payload)| payload).collect()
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
