//! The control plane on an adapter whose firmware is slow, or refuses.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::time::Duration;

use ib2roce_backend_sim::{
    Fabric, Fault, Host, Profile, Scenario, SimAddress, SimPool, SimQueue, SimQueueControl,
};
use ib2roce_core::verbs::*;
use ib2roce_core::{Bridge, Config, HealthIssue, Side};

use crate::{ms, us};

struct Firmware {
    host: Host,
    fabric: Fabric,
    /// What an attach or a detach takes.
    delay: Duration,
    /// The joins on InfiniBand, and then the attaches, that are yet to be refused.
    refused_joins: Cell<u32>,
    refused_attaches: Cell<u32>,
}

fn take_one(count: &Cell<u32>) -> bool {
    count.replace(count.get().saturating_sub(1)) > 0
}

macro_rules! delegate {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {
        $(fn $name(&mut self, $($argument: $kind),*) -> $result {
            self.host.$name($($argument),*)
        })*
    };
}

impl Verbs for Firmware {
    type Pool = SimPool;
    type Queue = SimQueue;
    type QueueControl = SimQueueControl;
    type Address = SimAddress;

    delegate! {
        inventory() -> Result<Inventory, VerbsError>;
        open(side: Side, port: &PortName, address: Ipv4Addr) -> Result<(), VerbsError>;
        close(side: Side) -> ();
        partition_index(side: Side) -> Result<u16, VerbsError>;
        out_of_buffer(side: Side) -> Option<u64>;
        allocate(count: u32) -> Result<(SimPool, Vec<Buffer>), VerbsError>;
        create_queue(side: Side, pool: &SimPool, spec: &QueueSpec)
            -> Result<(SimQueue, SimQueueControl), VerbsError>;
        queue_state(qp: &SimQueueControl) -> Result<QueueState, VerbsError>;
        resume_sends(qp: &mut SimQueueControl) -> Result<(), VerbsError>;
        join(side: Side, group: GroupId, target: JoinTarget, membership: Membership)
            -> Result<(), VerbsError>;
        leave(side: Side, group: GroupId) -> Result<(), VerbsError>;
        create_address(side: Side, path: &Path) -> Result<SimAddress, VerbsError>;
    }

    fn attach(&mut self, qp: &mut SimQueueControl, path: &Path) -> Result<(), VerbsError> {
        self.fabric.advance(self.delay);
        if self.refused_joins.get() == 0 && take_one(&self.refused_attaches) {
            return Err(VerbsError::Os { call: "ibv_attach_mcast", errno: Errno::NO_MEMORY });
        }
        self.host.attach(qp, path)
    }

    fn detach(&mut self, qp: &mut SimQueueControl, path: &Path) -> Result<(), VerbsError> {
        self.fabric.advance(self.delay);
        self.host.detach(qp, path)
    }

    #[allow(clippy::map_identity, reason = "the two errors are of different backends")]
    fn destroy_queue(
        &mut self,
        queue: SimQueue,
        qp: SimQueueControl,
    ) -> Result<Remains<SimAddress>, NotDestroyed<Self>> {
        let destroyed = self.host.destroy_queue(queue, qp);
        destroyed.map_err(|NotDestroyed { queue, control, error }| NotDestroyed {
            queue,
            control,
            error,
        })
    }

    fn poll_event(&mut self) -> Option<(Side, Event)> {
        Some(match self.host.poll_event()? {
            (Side::Ib, Event::Joined(group, _)) if take_one(&self.refused_joins) => {
                (Side::Ib, Event::JoinFailed(group, Errno::INVALID))
            }
            other => other,
        })
    }
}

struct Rig {
    fabric: Fabric,
    bridge: Bridge<Firmware>,
    longest_step: Duration,
    issues: Vec<HealthIssue>,
    stopped: bool,
}

impl Rig {
    fn new(groups: usize, delay: Duration) -> Rig {
        let fabric = Fabric::new(Default::default(), 1);
        let firmware = Firmware {
            host: fabric.add_host(Profile::default()),
            fabric: fabric.clone(),
            delay,
            refused_joins: 0.into(),
            refused_attaches: 0.into(),
        };
        let mut config = Config::default();
        config.groups = Scenario::groups(groups as _);
        config.buffers = Some(128);
        let bridge = ib2roce_core::start(firmware, &config, fabric.now()).unwrap();
        Rig { fabric, bridge, longest_step: Duration::ZERO, issues: Vec::new(), stopped: false }
    }

    fn run_until(&mut self, done: impl Fn(&Rig) -> bool) {
        let limit = self.fabric.now() + Duration::from_secs(60);
        while !done(self) {
            let began = self.fabric.now();
            assert!(began < limit, "it does not get there");
            self.stopped = self.bridge.control.step_with_clock(|| self.fabric.now()).is_none();
            self.longest_step = self.longest_step.max(self.fabric.now().since(began));
            self.issues.extend(self.bridge.control.health_issues(self.fabric.now()));
            _ = self.bridge.workers[0].step(self.fabric.now());
            self.fabric.advance(us(200));
        }
        assert_eq!(self.fabric.violations(), [""; 0]);
    }

    fn run_until_ready(&mut self) {
        self.run_until(|rig| rig.bridge.control.is_ready());
    }
}

#[test]
fn no_step_outlasts_ten_milliseconds_when_each_attach_takes_one() {
    let mut rig = Rig::new(1000, ms(1));
    rig.run_until_ready();
    for fault in [Fault::QueueError(Side::Ib, 0), Fault::PortFlap(Side::Roce, ms(1500))] {
        let began = rig.fabric.now();
        rig.bridge.control.verbs().host.inject(fault);
        rig.run_until(|rig| !rig.bridge.control.is_ready());
        rig.run_until_ready();
        assert!(rig.fabric.now().since(began) >= ms(2000), "{fault:?}: each group moves");
    }
    let mut config = rig.bridge.control.config().clone();
    config.groups.iter_mut().for_each(|group| group.traffic_class = 8);
    rig.bridge.control.reconfigure(&config).unwrap();
    rig.run_until_ready();
    rig.bridge.control.stop();
    rig.run_until(|rig| rig.stopped);
    assert!((ms(2)..=ms(10)).contains(&rig.longest_step), "{:?}", rig.longest_step);
}

#[test]
fn refused_joins_do_not_count_against_the_adapter() {
    let is_unfit = |joins, attaches| {
        let mut rig = Rig::new(1, Duration::ZERO);
        let firmware = rig.bridge.control.verbs();
        firmware.refused_joins.set(joins);
        firmware.refused_attaches.set(attaches);
        rig.run_until_ready();
        let firmware = rig.bridge.control.verbs();
        assert_eq!((firmware.refused_joins.get(), firmware.refused_attaches.get()), (0, 0));
        rig.issues.iter().any(|issue| issue.is_local())
    };
    assert!(!is_unfit(6, 1) && !is_unfit(8, 6));
    assert!(is_unfit(1, 7));
}
