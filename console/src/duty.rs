//! `health`, `activate` and `standby`: what a failover pair is run with.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, Duty, Role, Time};
use ib2roce_settings::units::{duration, span};
use serde::Serialize;

const SHORTEST_LEASE: Duration = Duration::from_millis(1);
/// Long enough for a weekend with keepalived switched off.
const LONGEST_LEASE: Duration = Duration::from_secs(7 * 24 * 3600);

/// Whether a bridge sends.
#[derive(Serialize)]
pub(crate) struct Standing {
    active: bool,
    /// What is left of its lease, if it has one.
    lease_seconds: Option<f64>,
    activations: u64,
}

impl Standing {
    pub(crate) fn of<V: Verbs>(control: &Control<V>, now: Time) -> Standing {
        let duty = control.duty(now);
        let lease = if let Duty::Leased(until) = duty { Some(until.since(now)) } else { None };
        let lease_seconds = lease.map(|left| left.as_secs_f64());
        Standing {
            active: duty != Duty::Standby,
            lease_seconds,
            activations: control.activations(),
        }
    }

    pub(crate) fn is_active(&self) -> bool {
        self.active
    }
}

impl fmt::Display for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.active, self.lease_seconds) {
            (_, Some(left)) => write!(f, "Active for {}", span(Duration::from_secs_f64(left))),
            (true, None) => f.write_str("Active"),
            (false, None) => f.write_str("Standby"),
        }
    }
}

#[derive(Serialize)]
pub(crate) struct Health {
    /// No ailment lies with this host.
    pub(crate) healthy: bool,
    /// Every group is joined on every side.
    ready: bool,
    #[serde(flatten)]
    standing: Standing,
    ailments: Vec<Ailment>,
}

#[derive(Serialize)]
struct Ailment {
    name: &'static str,
    local: bool,
    text: String,
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. {}", if self.healthy { "Healthy" } else { "Unhealthy" }, self.standing)?;
        self.ailments.iter().try_for_each(|it| write!(f, "\n {}: {}", it.name, it.text))
    }
}

pub(crate) fn health<V: Verbs>(control: &mut Control<V>, now: Time) -> Health {
    let ailments = control.ailments(now).into_iter();
    let ailments: Vec<_> = ailments
        .map(|it| Ailment { name: it.name(), local: it.is_local(), text: it.to_string() })
        .collect();
    let (healthy, standing) = (!ailments.iter().any(|it| it.local), Standing::of(control, now));
    Health { healthy, ready: control.is_ready(), standing, ailments }
}

/// Activates the bridge for the `lease` given, or puts it on standby.
pub(crate) fn change<V: Verbs>(
    control: &mut Control<V>,
    lease: Option<&str>,
    now: Time,
) -> Result<Standing> {
    ensure!(control.config().role == Role::Bridge, "only a bridge can be on standby");
    match lease.map(duration).transpose()? {
        Some(lease) => {
            ensure!(
                (SHORTEST_LEASE..=LONGEST_LEASE).contains(&lease),
                "a lease lasts from 1ms to 7days"
            );
            control.activate(now, lease);
        }
        None => control.stand_by(now),
    }
    Ok(Standing::of(control, now))
}
