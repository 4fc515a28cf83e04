//! The follower's loop, which carries out the [`Policy`].

use std::convert::Infallible;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ib2roce_core::Time;
use ib2roce_core::failover::{BridgeReport, LEASE, LeaseCommand, Policy, REPLY_TIMEOUT, ROUND};
use ib2roce_service::{Notifier, Reply, Server, Target, ask, start_logging};
use serde::Deserialize;
use tracing::{info, warn};

use super::SOCKET;
use super::keepalived::{Keepalived, wait};

/// syslog's `info`.
const LOG_LEVEL: u8 = 6;

/// The bridge's answer to `health`.
#[derive(Deserialize)]
struct Health {
    healthy: bool,
    ready: bool,
    active: bool,
    lease_seconds: Option<f64>,
    #[serde(rename = "ailments")]
    issues: Vec<HealthIssue>,
    stamp: String,
}

#[derive(Deserialize)]
struct HealthIssue {
    text: String,
}

impl Health {
    fn ask(socket: &Path) -> Result<Health> {
        let reply = ask(socket, "health", true, REPLY_TIMEOUT)?;
        serde_json::from_str(&reply.body).context("cannot parse its reply to `health`")
    }

    fn summary(&self) -> BridgeReport {
        let lease = self.lease_seconds.and_then(|left| Duration::try_from_secs_f64(left).ok());
        let lease = self.active.then(|| lease.unwrap_or(Duration::MAX));
        BridgeReport::new(self.healthy, self.ready, lease)
    }
}

struct Follower<'a> {
    socket: &'a Path,
    keepalived: Keepalived,
    policy: Policy,
    start: Instant,
    /// Whether the last command failed, so that a lasting failure is logged once.
    failing: bool,
}

/// Needs no clean shutdown: the lease expires, and the next follower starts without saved state.
pub(super) fn run(directory: &Path, socket: &Path) -> Result<Infallible> {
    let _log = start_logging(Target::Journal, LOG_LEVEL)?;
    let notifier = Notifier::from_env()?;
    std::fs::create_dir_all(directory)
        .with_context(|| format!("cannot create {}", directory.display()))?;
    // Bound first, so that a second follower fails here.
    let mut server = Server::bind(Some(&directory.join(SOCKET)))?;
    let keepalived = Keepalived::open(directory)?;
    let policy = Policy::default();
    let mut follower =
        Follower { socket, keepalived, policy, start: Instant::now(), failing: false };
    notifier.ready();
    let mut logged = None;
    loop {
        let next = Instant::now() + ROUND;
        let details = follower.round()?;
        let status = follower.policy.status();
        if logged.replace(status) != Some(status) {
            info!("{status}{details}");
            notifier.status(&status.to_string());
        }
        notifier.pet();
        loop {
            server.serve(Instant::now(), |request| follower.answer(&request.line));
            let Some(left) = next.checked_duration_since(Instant::now()) else { break };
            wait(&server, left)?;
        }
    }
}

impl Follower<'_> {
    fn now(&self) -> Time {
        Time::ZERO + self.start.elapsed()
    }

    /// Returns the bridge's health issues, as a suffix for the log line.
    fn round(&mut self) -> Result<String> {
        let began = self.now();
        let health = Health::ask(self.socket);
        self.policy.handle_bridge(health.as_ref().map(Health::summary).unwrap_or_default());
        self.keepalived.read_states(|state| self.policy.handle_vrrp(state))?;
        let answered = self.keepalived.write_rank(self.policy.rank(), REPLY_TIMEOUT)?;
        self.keepalived.read_states(|state| self.policy.handle_vrrp(state))?;
        let command = self.policy.decide(began, self.now(), answered);
        let health = match health {
            Ok(health) => health,
            Err(error) => return Ok(format!(": {error:#}")),
        };
        if let Some(command) = command {
            let outcome = self.send(command, &health.stamp);
            if let (false, Err(error)) = (self.failing, &outcome) {
                warn!("the bridge did not accept a lease command: {error:#}");
            }
            self.failing = outcome.is_err();
        }
        Ok(health.issues.iter().flat_map(|it| ["; ", &it.text]).collect())
    }

    fn send(&self, command: LeaseCommand, stamp: &str) -> Result<()> {
        let line = match command {
            LeaseCommand::Activate => format!("activate {}ms since {stamp}", LEASE.as_millis()),
            LeaseCommand::Standby => "standby".to_owned(),
        };
        let reply = ask(self.socket, &line, false, REPLY_TIMEOUT)?;
        ensure!(reply.ok, "{}", reply.body.trim_end());
        Ok(())
    }

    fn answer(&mut self, line: &str) -> Reply {
        let outcome = match line {
            "status" => Ok(()),
            "switch" | "force" => self.policy.request_switch(self.now(), line == "force"),
            _ => Err("this is the follower's socket, and not the bridge's"),
        };
        match outcome {
            Ok(()) => Reply::ok(serde_json::json!(self.policy.status()).to_string()),
            Err(cause) => Reply::error(cause, false),
        }
    }
}
