//! The follower's loop, which carries out the [`Policy`].

use std::convert::Infallible;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ib2roce_core::Time;
use ib2roce_core::failover::{Bridge, Fitness, LEASE, Order, Policy, ROUND};
use ib2roce_service::{Notifier, Reply, Server, Target, ask, start_logging};
use serde::Deserialize;
use tracing::{info, warn};

use super::SOCKET;
use super::keepalived::{Keepalived, wait};

/// For the bridge and for keepalived. A later answer would come too late to renew the lease.
const PATIENCE: Duration = LEASE.saturating_sub(ROUND);
/// syslog's `info`.
const LOG_LEVEL: u8 = 6;

/// The bridge's answer to `health`.
#[derive(Deserialize)]
struct Health {
    healthy: bool,
    ready: bool,
    active: bool,
    lease_seconds: Option<f64>,
    ailments: Vec<Ailment>,
    stamp: String,
}

#[derive(Deserialize)]
struct Ailment {
    text: String,
}

impl Health {
    fn ask(socket: &Path) -> Result<Health> {
        let reply = ask(socket, "health", true, PATIENCE)?;
        serde_json::from_str(&reply.body).context("its answer to `health` makes no sense")
    }

    fn summary(&self) -> Bridge {
        let lease = self.lease_seconds.and_then(|left| Duration::try_from_secs_f64(left).ok());
        Bridge {
            fitness: if self.healthy { Fitness::Healthy } else { Fitness::Unhealthy },
            ready: self.ready,
            lease: self.active.then(|| lease.unwrap_or(Duration::MAX)),
        }
    }
}

struct Follower<'a> {
    socket: &'a Path,
    keepalived: Keepalived,
    policy: Policy,
    start: Instant,
    /// Whether the last order failed, so that a lasting failure is logged once.
    failing: bool,
}

/// It needs no orderly end: the lease runs out, and a successor finds all that it needs to know.
pub(super) fn run(directory: &Path, socket: &Path) -> Result<Infallible> {
    let _log = start_logging(Target::Journal, LOG_LEVEL)?;
    let notifier = Notifier::from_env()?;
    std::fs::create_dir_all(directory)
        .with_context(|| format!("cannot create {}", directory.display()))?;
    // First, since it turns away a second follower.
    let mut server = Server::bind(Some(&directory.join(SOCKET)))?;
    let (keepalived, policy) = (Keepalived::open(directory)?, Policy::default());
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

    /// Returns what is wrong with the bridge, for the end of a line.
    fn round(&mut self) -> Result<String> {
        let began = self.now();
        let health = Health::ask(self.socket);
        self.policy.handle_bridge(health.as_ref().map(Health::summary).unwrap_or_default());
        self.keepalived.listen(|role| self.policy.handle_role(role))?;
        let answered = self.keepalived.offer(self.policy.rank(), PATIENCE)?;
        self.keepalived.listen(|role| self.policy.handle_role(role))?;
        let order = self.policy.decide(began, self.now(), answered);
        let health = match health {
            Ok(health) => health,
            Err(error) => return Ok(format!(": {error:#}")),
        };
        if let Some(order) = order {
            let outcome = self.tell(order, &health.stamp);
            if let (false, Err(error)) = (self.failing, &outcome) {
                warn!("the bridge did not take an order: {error:#}");
            }
            self.failing = outcome.is_err();
        }
        Ok(health.ailments.iter().flat_map(|it| ["; ", &it.text]).collect())
    }

    fn tell(&self, order: Order, stamp: &str) -> Result<()> {
        let line = match order {
            Order::Activate => format!("activate {}ms since {stamp}", LEASE.as_millis()),
            Order::Standby => "standby".to_owned(),
        };
        let reply = ask(self.socket, &line, false, PATIENCE)?;
        ensure!(reply.ok, "{}", reply.body.trim_end());
        Ok(())
    }

    fn answer(&mut self, line: &str) -> Reply {
        let outcome = match line {
            "status" => Ok(()),
            "switch" | "force" => self.policy.claim(self.now(), line == "force"),
            _ => Err("this is the follower's socket, and not the bridge's"),
        };
        match outcome {
            Ok(()) => Reply::ok(serde_json::json!(self.policy.status()).to_string()),
            Err(cause) => Reply::error(cause, false),
        }
    }
}
