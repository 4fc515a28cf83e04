//! What systemd is told: readiness, status and watchdog keep-alives.

use std::time::Duration;

use anyhow::Result;
use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, Side, Time};
use ib2roce_service::Notifier;
use ib2roce_settings::Mode;
use tracing::error;

/// Readiness waits this long for the joins. Waiting on would have systemd kill the bridge, and
/// with it the groups that did join.
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Systemd {
    /// Only with `-s`.
    notifier: Option<Notifier>,
    /// When to say "ready" at the latest, until it has been said.
    ready_by: Option<Time>,
    next_check: Time,
    hung: bool,
    status: String,
}

impl Systemd {
    pub(super) fn new(mode: Mode, now: Time) -> Result<Systemd> {
        Ok(Systemd {
            notifier: (mode == Mode::Systemd).then(Notifier::from_env).transpose()?,
            ready_by: Some(now + JOIN_TIMEOUT),
            next_check: now,
            hung: false,
            status: String::new(),
        })
    }

    pub(super) fn has_passed_sockets(&self) -> bool {
        self.notifier.is_some() && std::env::var_os("LISTEN_FDS").is_some()
    }

    pub(super) fn stopping(&mut self) {
        self.ready_by = None;
        self.notifier.iter().for_each(Notifier::stopping);
    }

    /// Returns when the watchdog next needs a step.
    pub(super) fn step<V: Verbs>(&mut self, control: &mut Control<V>, now: Time) -> Option<Time> {
        let notifier = self.notifier.as_ref()?;
        let status = status(control);
        if status != self.status {
            notifier.status(&status);
            self.status = status;
        }
        if self.ready_by.take_if(|by| control.is_ready() || now >= *by).is_some() {
            notifier.ready();
        }
        // Four looks in a period, so that one missed by a stalled worker costs nothing.
        let interval = notifier.watchdog_period()? / 4;
        if now >= self.next_check {
            self.next_check = now + interval;
            let silent = control.hung_worker(now);
            match silent {
                None => notifier.pet(),
                Some((worker, _)) if !self.hung => error!("worker {worker} does not respond"),
                Some(_) => {}
            }
            self.hung = silent.is_some();
        }
        Some(self.next_check)
    }
}

fn status<V: Verbs>(control: &Control<V>) -> String {
    let groups = control.config().groups.len();
    if control.is_ready() {
        return format!("bridging {groups} group{}", if groups == 1 { "" } else { "s" });
    }
    let sides = Side::BOTH.into_iter().filter_map(|side| {
        let port = control.port(side)?;
        Some(match port.address {
            Some(_) => format!("{side}: {} of {groups} groups joined", control.joined(side)),
            None => format!("{side}: waiting for {}", port.name),
        })
    });
    sides.collect::<Vec<_>>().join("; ")
}
