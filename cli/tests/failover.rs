//! A pair of `sim --live` bridges under real keepalived, with the configuration that is shipped.
//!
//! Each keepalived has a private network namespace, and a veth joins the two. Who was active when
//! is read from the bridges' own timestamps. `--no-capture` shows the takeover times.

mod common;

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use common::{BINARY, Bridge, Site, outcome, until};
use nix::sys::signal::Signal::{self, SIGCONT, SIGHUP, SIGKILL, SIGSTOP, SIGTERM};
use nix::sys::signal::{kill, killpg};
use nix::unistd::Pid;
use serde_json::Value;

const CONFIG: &str = include_str!("../../packaging/keepalived/keepalived.conf");
const PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/sbin";
/// Longer than a host needs to pre-empt the master and wait out its lease.
const SETTLING: Duration = Duration::from_millis(900);

/// A network namespace, which lasts as long as the process that waits in it.
struct Namespace {
    holder: Child,
    /// It lies in a user namespace, for want of the right to make it otherwise.
    mapped: bool,
}

impl Namespace {
    fn hold(mut unshare: Command, mapped: bool) -> Option<Namespace> {
        unshare.args(["--net", "sh", "-c", "echo; exec cat"]);
        let mut holder = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let entered = std::io::Read::read_exact(holder.stdout.as_mut().unwrap(), &mut [0]).is_ok();
        entered.then_some(Namespace { holder, mapped })
    }

    /// Two, each with an `eth0` that leads to the other.
    fn pair() -> [Namespace; 2] {
        let mut mapping = Command::new("unshare");
        mapping.arg("--map-root-user");
        let first = Namespace::hold(Command::new("unshare"), false)
            .or_else(|| Namespace::hold(mapping, true))
            .expect("this user may not create network namespaces");
        let second = Namespace::hold(first.command("unshare"), first.mapped).unwrap();
        first.ip(&format!("link add eth0 type veth peer name eth0 netns {}", second.holder.id()));
        for (namespace, host) in [(&first, 1), (&second, 2)] {
            namespace.ip(&format!("address add 192.0.2.{host}/24 dev eth0"));
            namespace.ip("link set lo up");
            namespace.ip("link set eth0 up");
        }
        [first, second]
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.env_clear().env("PATH", PATH);
        command.args(["--target", &self.holder.id().to_string(), "--net"]);
        command.args(self.mapped.then_some(["--user", "--preserve-credentials"]).iter().flatten());
        command.arg(program);
        command
    }

    fn ip(&self, line: &str) {
        let outcome = outcome(self.command("ip").args(line.split(' ')));
        assert_eq!(outcome.code, Some(0), "ip {line}: {}", outcome.errors);
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // That closes its input.
        _ = self.holder.wait();
    }
}

/// When a bridge became active, and when that ended.
type Term = (SystemTime, Option<SystemTime>);

struct Host {
    bridge: Option<Bridge>,
    follower: Option<Bridge>,
    keepalived: Option<Bridge>,
    /// The terms of bridges that have been killed.
    past: Vec<Term>,
    namespace: Namespace,
    site: Site,
}

impl Host {
    fn start(namespace: Namespace) -> Host {
        let site = Site::new();
        let directory = site.path("pair").display().to_string();
        // Only root may have written the path of a script that root runs, which a checkout fails.
        let config = CONFIG
            .replace("/usr/bin/ib2roce failover", &format!("{BINARY} failover --dir {directory}"))
            .replace("/run/ib2roce-failover", &directory)
            .replace("user ib2roce", "user root")
            .replace("enable_script_security", "");
        site.write("keepalived.conf", &config);
        let (bridge, follower, keepalived, past) = Default::default();
        let mut host = Host { bridge, follower, keepalived, past, namespace, site };
        host.start_bridge();
        host.start_follower();
        host.start_keepalived();
        host
    }

    fn failover(&self, line: &str) -> Command {
        let mut command = self.site.command(BINARY);
        command.args(["failover", "--dir", "pair"]).args(line.split(' '));
        command
    }

    fn status(&self) -> Value {
        serde_json::from_str(&outcome(&mut self.failover("status --json")).out).unwrap_or_default()
    }

    fn start_bridge(&mut self) {
        self.bridge = Some(self.site.start("--standby"));
    }

    fn start_follower(&mut self) {
        self.follower = None;
        self.follower = Some(self.site.spawn(&mut self.failover("follow --socket socket")));
        until("the follower", || self.status().is_object().then_some(()));
    }

    fn start_keepalived(&mut self) {
        self.end_keepalived();
        let mut command = self.namespace.command("keepalived");
        command.args(["--dont-fork", "--log-console", "--no-syslog", "--vrrp"]).process_group(0);
        for (flag, file) in [("-f", "keepalived.conf"), ("-p", "parent"), ("-r", "child")] {
            command.arg(flag).arg(self.site.path(file));
        }
        self.keepalived = Some(self.site.spawn(&mut command));
        until("keepalived", || self.pid("child"));
    }

    fn end_keepalived(&mut self) {
        self.pid("parent").into_iter().for_each(|group| _ = killpg(group, SIGKILL));
        self.keepalived = None;
        ["parent", "child"].iter().for_each(|it| _ = std::fs::remove_file(self.site.path(it)));
    }

    fn pid(&self, process: &str) -> Option<Pid> {
        let text = std::fs::read_to_string(self.site.path(process)).ok()?;
        text.trim().parse().ok().map(Pid::from_raw)
    }

    /// Signals keepalived's `parent`, or its `child`, which does the VRRP.
    fn signal(&self, process: &str, signal: Signal) {
        kill(self.pid(process).unwrap(), signal).unwrap();
    }

    fn kill_bridge(&mut self) {
        self.past = self.terms();
        self.bridge = None;
        self.past.iter_mut().for_each(|(_, end)| _ = end.get_or_insert(SystemTime::now()));
    }

    /// The end of a lease is noted after the workers have stopped, so no term is cut short here.
    fn terms(&self) -> Vec<Term> {
        let mut terms = self.past.clone();
        let recent = self.bridge.as_ref().map(|_| self.site.json("recent")).unwrap_or_default();
        let events = recent["events"].as_array().map_or(&[][..], Vec::as_slice);
        assert!(events.len() < 200, "the bridge has begun to forget");
        for event in events {
            let at = humantime::parse_rfc3339(event["at"].as_str().unwrap()).unwrap();
            match event["text"].as_str().unwrap() {
                text if text.starts_with("active, on a lease") => terms.push((at, None)),
                text if text.starts_with("on standby") => terms.last_mut().unwrap().1 = Some(at),
                _ => {}
            }
        }
        terms
    }

    fn is(&self, phase: &str, keepalived: &str, bridge: &str) -> bool {
        let status = self.status();
        [&status["phase"], &status["keepalived"], &status["bridge"]] == [phase, keepalived, bridge]
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.end_keepalived();
    }
}

/// The active host, and then the standby.
struct Pair([Host; 2]);

impl Pair {
    fn start() -> Pair {
        let found = Command::new("keepalived").env("PATH", PATH).arg("--version").output();
        found.expect("keepalived is not installed");
        let mut pair = Pair(Namespace::pair().map(Host::start));
        pair.settle();
        pair
    }

    /// Waits until all is well.
    fn settle(&mut self) {
        until("one active host and one standby", || {
            let [active, standby] = &self.0;
            let settled = active.is("active", "master", "healthy")
                && active.site.json("health")["active"] == true
                && standby.is("standby", "backup", "healthy");
            settled.then_some(()).or_else(|| {
                self.0.swap(0, 1);
                None
            })
        });
    }

    /// Strikes the active host, sees the standby take over, and mends the first to no effect.
    fn fail_over(&mut self, name: &str, strike: impl Fn(&mut Host), mend: impl Fn(&mut Host)) {
        let [old, new] = &mut self.0;
        let (known, start) = (new.terms().len(), SystemTime::now());
        strike(old);
        let (began, _) = until(name, || new.terms().get(known).copied());
        println!("{name}: takeover in {} ms", began.duration_since(start).unwrap().as_millis());
        let known = old.terms().len();
        mend(old);
        until("the recovery", || old.is("standby", "backup", "healthy").then_some(()));
        std::thread::sleep(SETTLING);
        assert_eq!(old.terms().len(), known, "{name}: the role was taken back");
        assert_eq!(self.overlaps(), [], "{name}");
        self.settle();
    }

    /// For how long both were active, each time that they were.
    fn overlaps(&self) -> Vec<Duration> {
        // A term that is open lasted at least until it was asked for.
        let now = SystemTime::now();
        let [ours, theirs] = self.0.each_ref().map(Host::terms);
        let pairs = ours.iter().flat_map(|one| theirs.iter().map(move |other| [one, other]));
        let overlap = |[one, other]: [&Term; 2]| {
            let end = one.1.unwrap_or(now).min(other.1.unwrap_or(now));
            end.duration_since(one.0.max(other.0)).ok()
        };
        pairs.filter_map(overlap).collect()
    }
}

fn fault(line: &'static str) -> impl Fn(&mut Host) {
    move |host| _ = host.site.ask(&format!("fault {line}"))
}

#[test]
#[ignore = "needs keepalived"]
fn vrrp_the_standby_takes_over_from_a_bridge_that_fails() {
    let mut pair = Pair::start();
    pair.fail_over("bridge killed", Host::kill_bridge, Host::start_bridge);
    pair.fail_over("port down", fault("port-flap ib 1.5s"), |_| {});
    pair.fail_over("worker hung", fault("stall 1.5s"), |_| {});
    pair.fail_over("egress blocked", fault("pause roce 2.2s"), |_| {});
}

#[test]
#[ignore = "needs keepalived"]
fn vrrp_the_standby_takes_over_from_a_keepalived_that_fails() {
    let mut pair = Pair::start();
    let signal = |process, signal| move |host: &mut Host| host.signal(process, signal);
    let kill_both = |host: &mut Host| killpg(host.pid("parent").unwrap(), SIGKILL).unwrap();
    pair.fail_over("keepalived killed", kill_both, Host::start_keepalived);
    pair.fail_over("keepalived terminated", signal("parent", SIGTERM), Host::start_keepalived);
    pair.fail_over("its parent killed", signal("parent", SIGKILL), Host::start_keepalived);
    // The parent starts another at once, and either host may win.
    pair.0[0].signal("child", SIGKILL);
    std::thread::sleep(SETTLING);
    pair.settle();
    pair.fail_over("its child stopped", signal("child", SIGSTOP), signal("child", SIGCONT));
}

#[test]
#[ignore = "needs keepalived and root"]
fn vrrp_as_root_the_standby_takes_over_from_a_follower_that_is_killed() {
    let mut pair = Pair::start();
    // In a user namespace keepalived may not call `setgroups`, and counts a script as passed unrun.
    assert!(!pair.0[0].namespace.mapped, "this test needs root: add `--skip vrrp_as_root`");
    pair.fail_over("follower killed", |host| host.follower = None, Host::start_follower);
}

#[test]
#[ignore = "needs keepalived"]
fn vrrp_a_fault_of_both_a_reload_and_a_new_follower_leave_one_active() {
    let mut pair = Pair::start();
    pair.0.iter_mut().rev().for_each(fault("port-flap roce 2s"));
    until("both to ail", || pair.0[0].is("active", "master", "unhealthy").then_some(()));
    std::thread::sleep(SETTLING);
    let active = pair.0.each_ref().map(|host| host.terms().last().is_some_and(|it| it.1.is_none()));
    assert_eq!(active, [true, false]);
    let refusal = outcome(&mut pair.0[1].failover("switch"));
    assert!(refusal.errors.contains("not healthy"), "{refusal:?}");
    pair.settle();

    let known = pair.0[1].terms();
    pair.0.iter_mut().for_each(fault("manager-restart 500ms"));
    pair.0[0].signal("parent", SIGHUP);
    std::thread::sleep(SETTLING);
    pair.0[0].start_follower();
    std::thread::sleep(SETTLING);
    pair.settle();
    assert_eq!((pair.0[1].terms(), pair.overlaps()), (known, vec![]));
}

#[test]
#[ignore = "needs keepalived"]
fn vrrp_a_planned_switch_overlaps_briefly_and_keepalived_agrees() {
    let mut pair = Pair::start();
    for count in 1..=2 {
        until("the joins", || (pair.0[1].site.json("health")["ready"] == true).then_some(()));
        let switch = outcome(&mut pair.0[1].failover("switch"));
        assert!(switch.out.starts_with("Active: keepalived is master"), "{switch:?}");
        std::thread::sleep(SETTLING);
        assert!(pair.0[0].is("standby", "backup", "healthy"));
        let overlaps = pair.overlaps();
        println!("planned switch: overlaps of {overlaps:.0?}");
        assert_eq!(overlaps.len(), count);
        assert!(overlaps.iter().all(|span| span.as_millis() < 1500), "{overlaps:?}");
        pair.0.swap(0, 1);
    }

    // A standby that cannot be elected gives up by itself, and the other never stops.
    let [active, standby] = &pair.0;
    let known = active.terms();
    let config = std::fs::read_to_string(standby.site.path("keepalived.conf")).unwrap();
    standby.site.write("keepalived.conf", &config.replace("priority 100", "priority 50"));
    standby.signal("parent", SIGHUP);
    std::thread::sleep(SETTLING);
    let switch = outcome(&mut standby.failover("switch"));
    assert!(switch.errors.contains("the switch is off"), "{switch:?}");
    until("the standby to stop", || standby.terms().last()?.1);
    assert_eq!(active.terms(), known);
}

#[test]
fn without_keepalived_a_follower_keeps_its_bridge_on_standby() {
    let site = Site::new();
    let run = |line: &str| {
        let mut command = site.command(BINARY);
        command.arg("failover").args(line.split(' ')).args(["--dir", "pair"]);
        command
    };
    assert!(outcome(&mut run("status")).errors.contains("does not answer"));
    let _bridge = site.start("");
    let _follower = site.spawn(&mut run("follow --socket socket"));
    until("the standby", || (site.json("health")["active"] == false).then_some(()));
    assert_eq!(outcome(&mut run("follow --socket socket")).code, Some(1));
    assert!(outcome(&mut run("switch")).errors.contains("keepalived is not running"));
}

#[test]
fn a_renewal_that_comes_late_or_to_another_run_is_refused() {
    let site = Site::new();
    let bridge = site.start("--standby");
    let stamp = site.json("health")["stamp"].as_str().unwrap().to_owned();
    assert!(site.ctl(&format!("activate 1ms since {stamp}")).errors.contains("ended"));
    assert_eq!(site.json(&format!("activate 1h since {stamp}"))["activations"], 1);
    drop(bridge);
    let _bridge = site.start("--standby");
    assert!(site.ctl(&format!("activate 1h since {stamp}")).errors.contains("not of this run"));
}
