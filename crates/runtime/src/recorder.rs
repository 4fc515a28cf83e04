//! The flight recorder's thread, and the control thread's handle to it.

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::time::{Duration, SystemTime};

use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, Role, Time};
use ib2roce_host::Clock;
use ib2roce_recorder::{Batch, Capacity, Collector, PortCounters, Writer, usual_path};
use ib2roce_settings::{self as options, Settings};
use nix::sys::signal::SigSet;
use tracing::{debug, warn};

/// Batches that wait for a slow disk: five seconds' worth.
const MAX_QUEUED_BATCHES: usize = 256;

/// How long the end of the program waits for the disk.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// A wall clock reading that took longer, as when preempted, is too inexact to use.
const MAX_CLOCK_READ_TIME: Duration = Duration::from_micros(50);

/// Where to record, if anywhere. A `simulated` bridge does so only when it is told where.
pub(super) fn path(settings: &Settings, simulated: bool) -> Option<PathBuf> {
    match &settings.recorder {
        options::Recorder::At(path) => Some(path.clone()),
        options::Recorder::Usual if settings.config.role == Role::Bridge && !simulated => {
            Some(usual_path(&settings.state_dir, settings.port))
        }
        _ => None,
    }
}

/// Nothing here touches the file, so a slow disk holds up no lease and no command.
pub(super) struct Recorder {
    pub(super) collector: Collector,
    clock: Clock,
    batches: SyncSender<Batch>,
    /// Disconnects when the thread has ended.
    ended: Receiver<()>,
}

impl Recorder {
    /// The thread inherits the caller's CPUs. If it fails it warns, and the bridge runs on.
    pub(super) fn start(path: PathBuf, lanes: usize, simulated: bool, clock: Clock) -> Recorder {
        let collector = Collector::new(clock.now(), SystemTime::now());
        let (batches, inbox) = mpsc::sync_channel(MAX_QUEUED_BATCHES);
        let (alive, ended) = mpsc::channel();
        let started = collector.utc(Time::ZERO);
        let thread = std::thread::Builder::new().name("recorder".to_owned()).spawn(move || {
            let _alive = alive;
            // Among them SIGXFSZ, so that a limit on the size of files is only an error.
            _ = SigSet::all().thread_block();
            let counters =
                if simulated { PortCounters::default() } else { PortCounters::of_host() };
            let writer = Writer::create(&path, Capacity::for_lanes(lanes), counters, started);
            let recorded = writer.and_then(|mut writer| {
                debug!("the flight recorder writes to {}", path.display());
                inbox.iter().try_for_each(|batch| writer.write(batch))
            });
            if let Err(error) = recorded {
                warn!(
                    "the flight recorder is off: cannot write {}: {error}. \
                     Name another file with --recorder, or give --recorder off",
                    path.display()
                );
                // A thread that ends gives up its stack, which flushes the workers' TLBs.
                inbox.iter().for_each(drop);
            }
        });
        if let Err(error) = thread {
            warn!("the flight recorder is off: cannot start its thread: {error}");
        }
        Recorder { collector, clock, batches, ended }
    }

    /// Returns when to step again.
    pub(super) fn step<V: Verbs>(&mut self, control: &mut Control<V>, settings: &Settings) -> Time {
        let now = self.clock.now();
        if now >= self.collector.due() {
            let wall = SystemTime::now();
            if self.clock.now() < now + MAX_CLOCK_READ_TIME {
                self.collector.set_wall_clock(now, wall);
            }
            // Without a writer the timeline is still drained, or it would pile up.
            if let Some(batch) = self.collector.collect(control, settings, now)
                && let Err(TrySendError::Full(batch)) = self.batches.try_send(batch)
            {
                self.collector.lose(batch);
            }
        }
        self.collector.due()
    }

    /// Records that the bridge has stopped cleanly.
    pub(super) fn finish<V: Verbs>(self, control: &mut Control<V>, settings: &Settings) {
        _ = self.batches.try_send(self.collector.finish(control, settings, self.clock.now()));
        drop(self.batches);
        _ = self.ended.recv_timeout(FLUSH_TIMEOUT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_real_bridge_records_unasked_and_beside_its_pid_file() {
        let mut settings = Settings::default();
        assert_eq!(path(&settings, false), Some("/var/lib/ib2roce/ib2roce.rec".into()));
        assert_eq!(path(&settings, true), None);
        settings.port = Some(5000);
        assert_eq!(path(&settings, false), Some("/var/lib/ib2roce/ib2roce-5000.rec".into()));
        settings.config.role = Role::Listener;
        assert_eq!(path(&settings, false), None);
        settings.config.role = Role::Bridge;
        settings.recorder = options::Recorder::Off;
        assert_eq!(path(&settings, false), None);
    }
}
