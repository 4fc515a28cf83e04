//! `sim --live --replay`: a capture in place of the simulator's own traffic, in real time.

use std::fs::File;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ib2roce_backend_sim::live::Live;
use ib2roce_capture::{Port, ReadError, Reader};
use ib2roce_core::{Config, PerSide};
use tracing::{info, warn};

use crate::jitter::plural;
use crate::sim::replay::source::{self, Source};
use crate::units::{count, span};

/// The longest that it sends for before it pauses, which leaves the bridge a CPU that they share.
const ROUND: Duration = Duration::from_millis(1);
const PAUSE: Duration = Duration::from_millis(1);
/// Beyond this it falls behind the capture, and does not catch up in one burst.
const MOST_LAG: Duration = Duration::from_millis(50);
/// Of the groups that the config lacks.
const MOST_NAMED: usize = 10;

pub(super) struct Capture {
    path: PathBuf,
    speed: f64,
    pub(super) ports: PerSide<Option<Port>>,
}

fn open(path: &Path) -> Result<Reader<'static>> {
    let open = || -> Result<_> {
        let is_file = path.metadata().is_ok_and(|it| it.is_file());
        ensure!(
            is_file,
            "with --live it must be a file that exists, since it is read more than once"
        );
        Ok(Reader::new(File::open(path)?)?)
    };
    open().with_context(|| format!("cannot read {}", path.display()))
}

impl Capture {
    pub(super) fn open(path: PathBuf, speed: f64) -> Result<Capture> {
        Ok(Capture { ports: source::ports(&mut open(&path)?), path, speed })
    }

    /// Its first groups, up to `most`. Damage is reported when it is played.
    pub(super) fn groups(&self, most: usize) -> Result<Vec<Ipv4Addr>> {
        let mut reader = open(&self.path)?;
        let mut source = Source::new(self.speed, PerSide::default(), most);
        while let Ok(Some(record)) = reader.next_record() {
            source.take(&record);
        }
        Ok(source.groups())
    }

    /// It begins with the first config that it is sent, and follows the later ones.
    pub(super) fn play(self, live: Live) -> Result<Sender<Config>> {
        let (configs, inbox) = mpsc::channel();
        let run = move || {
            let Ok(config) = inbox.recv() else { return };
            info!("replaying {:?}", self.path);
            let mut source = Source::new(self.speed, self.ports, 0);
            let played = open(&self.path)
                .and_then(|reader| Ok(play(reader, &mut source, config, &inbox, &live)?));
            log_end(&source, played);
        };
        let thread = std::thread::Builder::new().name("ib2roce-replay".to_owned());
        thread.spawn(run).context("cannot start a thread")?;
        Ok(configs)
    }
}

/// Returns how far it has fallen behind.
fn play(
    mut reader: Reader<'_>,
    source: &mut Source,
    mut config: Config,
    configs: &Receiver<Config>,
    live: &Live,
) -> Result<Duration, ReadError> {
    source.set_config(&config);
    let began = Instant::now();
    let mut behind = Duration::ZERO;
    let mut round_began = Duration::ZERO;
    while let Some(record) = reader.next_record()? {
        if let Some(newer) = configs.try_iter().last() {
            config = newer;
            source.set_config(&config);
        }
        let Some((at, packet)) = source.take(&record) else { continue };
        let now = began.elapsed();
        behind = behind.max(now.saturating_sub(at + MOST_LAG));
        if now < at + behind || now > round_began + ROUND {
            std::thread::sleep((at + behind).checked_sub(now).unwrap_or(PAUSE));
            round_began = began.elapsed();
        }
        live.play(&packet, &config.groups[usize::from(packet.group)]);
    }
    Ok(behind)
}

fn log_end(Source { census, .. }: &Source, played: Result<Duration>) {
    if census.unknown > 0 {
        let groups = census.unknown_groups.keys().take(MOST_NAMED).map(Ipv4Addr::to_string);
        warn!(
            "the config lacks {} of the capture, with {}, such as {}",
            plural(census.unknown_groups.len() as u64, "group"),
            plural(census.unknown, "packet"),
            groups.collect::<Vec<_>>().join(", ")
        );
    }
    match played {
        Ok(Duration::ZERO) => {}
        Ok(behind) => {
            warn!("this machine was too slow for the capture, and took {} longer", span(behind))
        }
        Err(error) => warn!("cannot replay the capture to its end: {error:#}"),
    }
    let offered = census.packets - census.unknown - census.skipped.values().sum::<u64>();
    info!(
        "the replay has ended: {} of {} offered",
        count(offered),
        plural(census.packets, "packet")
    );
}
