//! A sender of 20,000 packets a second, and a recorded bridge whose ring holds 12.8 ms of them.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use ib2roce_backend_sim::{
    Costs, Fabric, Fault, Host, Networks, Process, Profile, Scenario, Threads,
};
use ib2roce_core::verbs::GroupId;
use ib2roce_core::{Config, Control, PollMode, PortChoice, Role, Severity, Side};
use ib2roce_recorder::{
    Capacity, Collector, PortCounters, Question, Recording, Report, Utc, Writer,
};
use ib2roce_settings::Settings;
use ib2roce_tests::programs::{Program, Tape};
use serde_json::Value;
use tempfile::TempDir;

use crate::{ms, us};

/// 2030-01-02 09:30:00.
const START: Duration = Duration::from_secs(1_893_576_600);

pub(super) struct Plan {
    pub(super) config: Config,
    pub(super) profile: Profile,
    pub(super) costs: Costs,
    pub(super) networks: Networks,
    pub(super) capacity: Capacity,
}

pub(super) struct Rig {
    fabric: Fabric,
    sender: Program<Tape>,
    process: Process,
    settings: Settings,
    collector: Collector,
    writer: Writer,
    folder: TempDir,
    /// The next sequence number.
    pub(super) sequence: u32,
    /// Batches are lost.
    pub(super) disk_is_slow: bool,
}

impl Rig {
    pub(super) fn new(change: impl FnOnce(&mut Plan)) -> Rig {
        let mut plain = Config::default();
        (plain.groups, plain.buffers) = (Scenario::groups(1), Some(512));
        (plain.max_groups, plain.pgm.streams) = (16, 64);
        let mut plan = Plan {
            config: plain.clone(),
            profile: Profile::MLX5,
            costs: Costs::default(),
            networks: Networks::default(),
            capacity: Capacity::kibibytes(160),
        };
        (plan.config.timeline, plan.config.poll) = (true, PollMode::Busy);
        change(&mut plan);
        plain.groups = Scenario::groups(plan.config.groups.len() as u16);
        plain.max_groups = plan.config.max_groups;

        let fabric = Fabric::new(plan.networks, 1);
        let host = fabric.add_host(plan.profile);
        host.set_costs(plan.costs);
        for side in Side::BOTH {
            let mut choice = PortChoice::default();
            choice.device = Some(host.port(side).device);
            plan.config.ports[side] = Some(choice);
        }
        let mut settings = Settings::default();
        settings.config = plan.config;
        let (folder, wall) = (tempfile::tempdir().unwrap(), SystemTime::UNIX_EPOCH + START);
        let (path, counters) = (folder.path().join("a.rec"), PortCounters::under(folder.path()));
        let mut rig = Rig {
            process: Process::new(
                ib2roce_core::start(host, &settings.config, fabric.now()).unwrap(),
                (),
            ),
            sender: Program::start(&fabric, plain, Role::Sender, Some(Side::Ib), Tape::default()),
            collector: Collector::new(fabric.now(), wall),
            writer: Writer::create(&path, plan.capacity, counters, wall.into()).unwrap(),
            sequence: 0,
            disk_is_slow: false,
            fabric,
            settings,
            folder,
        };
        (0..20 + rig.settings.config.groups.len() / 4).for_each(|_| rig.pass(ms(1)));
        assert!(rig.process.bridge.control.is_ready() && rig.sender.bridge.control.is_ready());
        rig
    }

    /// Runs both programs for `span`, and records what is due.
    pub(super) fn pass(&mut self, span: Duration) {
        self.fabric.run_for(span, &mut [&mut self.sender, &mut self.process]).unwrap();
        let control = &mut self.process.bridge.control;
        let now = self.fabric.now();
        while let Some(notice) = control.poll_notice() {
            if notice.severity > Severity::Debug {
                self.collector.note(now, notice.severity == Severity::Warning, &notice.to_string());
            }
        }
        if now >= self.collector.due() {
            match self.collector.collect(control, &self.settings, now) {
                Some(batch) if self.disk_is_slow => self.collector.lose(batch),
                Some(batch) => self.writer.write(batch).unwrap(),
                None => {}
            }
        }
    }

    /// Queues one packet of PGM original data.
    pub(super) fn send(&mut self, sequence: u32) {
        self.send_to(0, self.pgm(sequence));
    }

    pub(super) fn pgm(&self, sequence: u32) -> Vec<u8> {
        let mut packet = vec![0xaa, 0xaa, 0x12, 0x67, 4, 0, 0, 0];
        packet.extend(self.sender.address(Side::Ib).octets().into_iter().chain([0; 4]));
        packet.extend([sequence, 0].into_iter().flat_map(u32::to_be_bytes));
        packet
    }

    pub(super) fn send_to(&mut self, group: u16, packet: Vec<u8>) {
        self.sender.application.0.push_back((GroupId(group), packet));
        self.sender.wake();
    }

    /// Queues PGM data whose GSI is an address of the RoCE side.
    pub(super) fn send_returning(&mut self) {
        let mut packet = vec![0xaa, 0xaa, 0x12, 0x67, 4, 0, 0, 0, 198, 51, 100, 9, 0, 0, 0, 1];
        packet.extend([0, 0, 0, 1, 0, 0, 0, 1, 42]);
        self.send_to(0, packet);
    }

    pub(super) fn flow(&mut self, span: Duration) {
        for _ in 0..span.as_micros() / 200 {
            (self.sequence..self.sequence + 4).for_each(|sequence| self.send(sequence));
            self.sequence += 4;
            self.pass(us(200));
        }
    }

    /// The next so many packets never arrive.
    pub(super) fn lose(&mut self, count: u32) {
        self.sequence += count;
        self.flow(ms(10));
    }

    pub(super) fn stall(&mut self, span: Duration) {
        self.hold_workers(span);
        self.flow(span + ms(30));
    }

    pub(super) fn hold_workers(&mut self, span: Duration) {
        // A worker that may sleep has fallen asleep by then.
        self.pass(us(50));
        self.process.stall(Threads::Workers, span);
    }

    pub(super) fn control(&self) -> &Control<Host> {
        &self.process.bridge.control
    }

    pub(super) fn pause(&mut self, span: Duration) {
        self.inject(Fault::Pause(Side::Roce, span));
        self.flow(span + ms(30));
    }

    pub(super) fn inject(&self, fault: Fault) {
        self.process.bridge.control.verbs().inject(fault);
    }

    /// Lets the bridge drain, and `span` pass without traffic.
    pub(super) fn rest(&mut self, span: Duration) {
        (0..10 + span.as_millis() / 5).for_each(|_| self.pass(ms(5)));
    }

    pub(super) fn set_counter(&self, side: Side, name: &str, count: u64) {
        let device = self.control().verbs().port(side).device;
        let path = self.folder.path().join(format!("class/infiniband/{device}/ports/1/{name}"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{count}\n")).unwrap();
    }

    /// The packets that were not forwarded.
    pub(super) fn vanished(&self) -> u64 {
        u64::from(self.sequence)
            - self.process.bridge.control.stats().direction(Side::Ib).forwarded()
    }

    pub(super) fn utc(&self) -> Utc {
        self.collector.utc(self.fabric.now())
    }

    pub(super) fn path(&self) -> PathBuf {
        self.folder.path().join("a.rec")
    }

    pub(super) fn ask(&self, question: Question) -> Value {
        answer(&Recording::open(&self.path()).unwrap(), question)
    }

    /// The incidents, once the adapter's counter has been read.
    pub(super) fn report(&mut self) -> Value {
        self.rest(ms(2500));
        self.ask(Question::Incidents(None))
    }
}

pub(super) fn answer(recording: &Recording, question: Question) -> Value {
    let everything =
        Question::Around(recording.started(), recording.ended().since(recording.started()));
    println!("{}", Report::new(recording, everything));
    serde_json::to_value(Report::new(recording, question)).unwrap()
}

/// Each incident's, with a question mark unless it is certain.
pub(super) fn verdicts(report: &Value) -> Vec<String> {
    let verdict = |it: &Value| {
        format!(
            "{}{}",
            it["verdict"].as_str().unwrap(),
            if it["certain"] == true { "" } else { "?" }
        )
    };
    report["incidents"].as_array().unwrap().iter().map(verdict).collect()
}
