//! A sender of 20,000 packets a second, and a recorded bridge whose ring holds 12.8 ms of them.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use ib2roce_backend_sim::{Fabric, Fault, Host, Networks, Profile, Scenario, SimQueue};
use ib2roce_core::verbs::GroupId;
use ib2roce_core::{Bridge, Config, PollMode, PortChoice, Role, Severity, Side, Time};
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
    pub(super) networks: Networks,
}

pub(super) struct Rig {
    fabric: Fabric,
    sender: Program,
    tape: Tape,
    bridge: Bridge<Host>,
    control_due: Option<Time>,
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
        let mut plan =
            Plan { config: plain.clone(), profile: Profile::MLX5, networks: Networks::default() };
        (plan.config.timeline, plan.config.poll) = (true, PollMode::Busy);
        change(&mut plan);

        let fabric = Fabric::new(plan.networks, 1);
        let host = fabric.add_host(plan.profile);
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
            bridge: ib2roce_core::start(host, &settings.config, fabric.now()).unwrap(),
            sender: Program::start(&fabric, plain, Role::Sender, Some(Side::Ib)),
            collector: Collector::new(fabric.now(), wall),
            writer: Writer::create(&path, Capacity::kibibytes(128), counters, wall.into()).unwrap(),
            tape: Tape::default(),
            control_due: Some(Time::ZERO),
            sequence: 0,
            disk_is_slow: false,
            fabric,
            settings,
            folder,
        };
        (0..200).for_each(|_| rig.step(us(100), true));
        assert!(rig.bridge.control.is_ready() && rig.sender.bridge.control.is_ready());
        rig
    }

    /// Runs each thread once, and lets `span` pass. Unless the worker `runs`, that time is stolen.
    fn step(&mut self, span: Duration, runs: bool) {
        self.sender.step(&self.fabric, &mut self.tape);
        let (Bridge { control, workers, .. }, now) = (&mut self.bridge, self.fabric.now());
        if runs {
            workers[0].take_events(SimQueue::has_event);
            _ = workers[0].step(now);
        }
        let is_due = self.control_due.is_some_and(|due| due <= now);
        if workers[0].take_signal() || is_due || control.verbs().has_event() {
            self.control_due = control.step(now);
        }
        while control.poll_wake().is_some() {}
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
        self.fabric.advance(span);
        if runs {
            workers[0].resume(self.fabric.now());
        }
    }

    /// Queues one packet of PGM original data.
    pub(super) fn send(&mut self, sequence: u32) {
        let mut packet = vec![0xaa, 0xaa, 0x12, 0x67, 4, 0, 0, 0];
        packet.extend(self.sender.address(Side::Ib).octets().into_iter().chain([0; 4]));
        packet.extend([sequence, 0].into_iter().flat_map(u32::to_be_bytes));
        self.tape.0.push_back((GroupId(0), packet));
        self.sender.wake();
    }

    /// Queues PGM data whose GSI is an address of the RoCE side.
    pub(super) fn send_returning(&mut self) {
        let mut packet = vec![0xaa, 0xaa, 0x12, 0x67, 4, 0, 0, 0, 198, 51, 100, 9, 0, 0, 0, 1];
        packet.extend([0, 0, 0, 1, 0, 0, 0, 1, 42]);
        self.tape.0.push_back((GroupId(0), packet));
        self.sender.wake();
    }

    fn traffic(&mut self, span: Duration, runs: bool) {
        for _ in 0..span.as_micros() / 200 {
            (self.sequence..self.sequence + 4).for_each(|sequence| self.send(sequence));
            self.sequence += 4;
            (0..2).for_each(|_| self.step(us(100), runs));
        }
    }

    pub(super) fn flow(&mut self, span: Duration) {
        self.traffic(span, true);
    }

    /// The next so many packets never arrive.
    pub(super) fn lose(&mut self, count: u32) {
        self.sequence += count;
        self.flow(ms(10));
    }

    pub(super) fn stall(&mut self, span: Duration) {
        // A worker that may sleep has fallen asleep by then.
        (0..5).for_each(|_| self.step(us(10), true));
        self.traffic(span, false);
        self.flow(ms(30));
    }

    pub(super) fn pause(&mut self, span: Duration) {
        self.inject(Fault::Pause(Side::Roce, span));
        self.flow(span + ms(30));
    }

    pub(super) fn inject(&self, fault: Fault) {
        self.bridge.control.verbs().inject(fault);
    }

    /// Lets the bridge drain, and `span` pass without traffic.
    pub(super) fn rest(&mut self, span: Duration) {
        (0..500).for_each(|_| self.step(us(100), true));
        (0..span.as_millis() / 5).for_each(|_| self.step(ms(5), true));
    }

    /// Sets a counter of the RoCE port.
    pub(super) fn set_counter(&self, name: &str, count: u64) {
        let device = self.bridge.control.verbs().port(Side::Roce).device;
        let path = self.folder.path().join(format!("class/infiniband/{device}/ports/1/{name}"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{count}\n")).unwrap();
    }

    /// The packets that were not forwarded.
    pub(super) fn vanished(&self) -> u64 {
        u64::from(self.sequence) - self.bridge.control.stats().direction(Side::Ib).forwarded()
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
        assert_eq!(self.fabric.violations(), [""; 0]);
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
