//! Asks the bridge, and the more groups it has, the less often for what walks them all.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use ib2roce_console::json::{Cores, Feeds, Health, Multicast, Recent, Status};
use serde::de::DeserializeOwned;

const TIMEOUT: Duration = Duration::from_secs(5);
/// The wait that each group adds between two lists of them: 32 s for 16,000.
const LIST_WAIT: Duration = Duration::from_millis(2);
/// Likewise for `cores` and `feeds`, which only count them.
const CORES_WAIT: Duration = Duration::from_micros(250);

/// One round of answers. The costly ones are not asked for every time.
#[cfg_attr(test, derive(serde::Deserialize))]
pub(super) struct Sample {
    pub(super) status: Status,
    pub(super) health: Health,
    pub(super) recent: Recent,
    pub(super) cores: Option<Cores>,
    pub(super) feeds: Option<Feeds>,
    pub(super) multicast: Option<Multicast>,
}

pub(super) struct Fetcher {
    socket: PathBuf,
    uptime: f64,
    /// When each was last asked for.
    cores: Option<Instant>,
    list: Option<Instant>,
}

impl Fetcher {
    pub(super) fn new(socket: PathBuf) -> Fetcher {
        Fetcher { socket, uptime: 0.0, cores: None, list: None }
    }

    /// Makes the next sample a whole one.
    pub(super) fn forget(&mut self) {
        self.cores = None;
        self.list = None;
    }

    pub(super) fn fetch(&mut self) -> Result<Sample> {
        let status: Status = self.ask("status")?;
        if status.uptime_seconds < std::mem::replace(&mut self.uptime, status.uptime_seconds) {
            self.forget();
        }
        let groups = status.groups;
        let now = Instant::now();
        let cores = is_due(&mut self.cores, CORES_WAIT, groups, now);
        let list = is_due(&mut self.list, LIST_WAIT, groups, now);
        Ok(Sample {
            status,
            // Right after `status`, whose uptime they are timed by.
            // An older bridge refuses it. Any other failure shows in the next answer.
            feeds: cores.then(|| self.ask("feeds").ok()).flatten(),
            multicast: list.then(|| self.ask("multicast")).transpose()?,
            cores: cores.then(|| self.ask("cores")).transpose()?,
            health: self.ask("health")?,
            recent: self.ask("recent")?,
        })
    }

    fn ask<T: DeserializeOwned>(&self, command: &str) -> Result<T> {
        let reply = ib2roce_service::ask(&self.socket, command, true, TIMEOUT)?;
        // `health` fails when the bridge is unhealthy, and still has its report.
        let parsed = serde_json::from_str(&reply.body);
        if parsed.is_err() && !reply.ok {
            let body = serde_json::from_str::<serde_json::Value>(&reply.body).unwrap_or_default();
            let error = body["error"].as_str().unwrap_or("no reason given");
            bail!("the bridge refused `{command}`: {}", super::sections::escape(error));
        }
        parsed.with_context(|| {
            format!("cannot read the answer to `{command}`: do the versions match?")
        })
    }
}

/// Whether to ask `now`, which is then noted in `last`.
pub(super) fn is_due(
    last: &mut Option<Instant>,
    each: Duration,
    groups: usize,
    now: Instant,
) -> bool {
    let wait = each.saturating_mul(groups.try_into().unwrap_or(u32::MAX));
    let due = last.is_none_or(|last| now.duration_since(last) >= wait);
    if due {
        *last = Some(now);
    }
    due
}
