//! `health`, `activate` and `standby`: the commands of a failover pair.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, LeaseState, Role, Time};
use ib2roce_settings::units::{duration, span};
use serde::{Deserialize, Serialize};

const SHORTEST_LEASE: Duration = Duration::from_millis(1);
/// Long enough for a weekend with keepalived switched off.
const LONGEST_LEASE: Duration = Duration::from_secs(7 * 24 * 3600);

/// Whether a bridge sends.
#[derive(Default, Serialize, Deserialize)]
pub struct LeaseStatus {
    /// It is not on standby.
    pub active: bool,
    /// What is left of its lease, if it has one.
    pub lease_seconds: Option<f64>,
    activations: u64,
}

impl LeaseStatus {
    pub(crate) fn of<V: Verbs>(control: &Control<V>, now: Time) -> LeaseStatus {
        let state = control.lease_state(now);
        let lease =
            if let LeaseState::Leased(until) = state { Some(until.since(now)) } else { None };
        let lease_seconds = lease.map(|left| left.as_secs_f64());
        LeaseStatus {
            active: state != LeaseState::Standby,
            lease_seconds,
            activations: control.activations(),
        }
    }
}

impl fmt::Display for LeaseStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.active, self.lease_seconds) {
            (_, Some(left)) => write!(f, "Active for {}", span(Duration::from_secs_f64(left))),
            (true, None) => f.write_str("Active"),
            (false, None) => f.write_str("Standby"),
        }
    }
}

/// The answer to `health`.
#[derive(Default, Serialize, Deserialize)]
pub struct Health {
    /// No issue lies with this host.
    pub healthy: bool,
    /// Every group is joined on every side.
    ready: bool,
    #[serde(flatten)]
    lease: LeaseStatus,
    /// What is wrong, here or elsewhere.
    #[serde(rename = "ailments")]
    pub issues: Vec<HealthIssue>,
    /// This moment, for `activate DURATION since STAMP`. Text, as it does not fit a double.
    stamp: String,
}

/// Something that stops or harms the forwarding.
#[derive(Serialize, Deserialize)]
pub struct HealthIssue {
    name: String,
    local: bool,
    /// What it is, for the operator.
    pub text: String,
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. {}", if self.healthy { "Healthy" } else { "Unhealthy" }, self.lease)?;
        self.issues.iter().try_for_each(|it| write!(f, "\n {}: {}", it.name, it.text))
    }
}

pub(crate) fn report<V: Verbs>(control: &mut Control<V>, now: Time) -> Health {
    let issues = control.health_issues(now).into_iter();
    let issues: Vec<_> = issues
        .map(|it| HealthIssue {
            name: it.name().into(),
            local: it.is_local(),
            text: it.to_string(),
        })
        .collect();
    let healthy = !issues.iter().any(|it| it.local);
    let lease = LeaseStatus::of(control, now);
    let stamp = control.config().seed.wrapping_add(now.as_nanos()).to_string();
    Health { healthy, ready: control.is_ready(), lease, issues, stamp }
}

/// What is left at `now` of the lease that `DURATION [since STAMP]` asks for.
///
/// A stamp keeps a command that was held up, in its sender or in the socket, from lengthening the
/// lease. It counts from the `seed`, so that one from an earlier run means nothing.
fn lease(parameters: &str, seed: u64, now: Time) -> Result<Duration> {
    let (length, stamp) = match parameters.split_once(" since ") {
        Some((length, stamp)) => (length, Some(stamp.trim())),
        None => (parameters, None),
    };
    let length = duration(length.trim())?;
    ensure!((SHORTEST_LEASE..=LONGEST_LEASE).contains(&length), "a lease lasts from 1ms to 7days");
    let Some(stamp) = stamp else { return Ok(length) };
    let start = stamp.parse().ok().map(|it: u64| Time::from_nanos(it.wrapping_sub(seed)));
    let start = start
        .filter(|&start| start <= now)
        .context("that stamp is not of this run of the bridge: take one from `--json health`")?;
    match (start + length).since(now) {
        Duration::ZERO => bail!("that lease ended {} ago", span(now.since(start + length))),
        left => Ok(left),
    }
}

/// Activates the bridge for the lease that `parameters` give, or puts it on standby.
pub(crate) fn set_lease<V: Verbs>(
    control: &mut Control<V>,
    parameters: Option<&str>,
    now: Time,
) -> Result<LeaseStatus> {
    ensure!(control.config().role == Role::Bridge, "only a bridge can be on standby");
    match parameters {
        Some(text) => control.activate(now, lease(text, control.config().seed, now)?),
        None => control.stand_by(now),
    }
    Ok(LeaseStatus::of(control, now))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamped_lease_counts_from_its_stamp() {
        let left = |text| lease(text, 7000, Time::from_nanos(200_001_000));
        assert_eq!(left("300ms").unwrap(), Duration::from_millis(300));
        assert_eq!(left("300ms since 8000").unwrap(), Duration::from_millis(100));
        for (text, complaint) in [
            ("150ms since 8000", "ended 50 ms ago"),
            ("300ms since 6999", "not of this run"),
            ("300ms since 900000000", "not of this run"),
            ("300ms since noon", "not of this run"),
            ("8days", "from 1ms to 7days"),
        ] {
            assert!(left(text).unwrap_err().to_string().contains(complaint), "{text}");
        }
    }
}
