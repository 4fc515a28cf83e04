//! The one pass over a capture. This thread reads it, and another runs the bridge.

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ib2roce_backend_sim::replay::{Outcome, Packet};
use ib2roce_backend_sim::{Failure, Scenario};
use ib2roce_capture::{ReadError, Reader};
use ib2roce_core::{Config, Group, Protocol};

use super::excerpt::{Excerpts, Watch};
use super::source::{self, Census, Source};
use super::stalls::{Player, Stalls};
use crate::input::{Input, stop_signals};
use crate::sim::Arguments;
use crate::units::nanos;

const BATCH: usize = 4096;
const WAITING_BATCHES: usize = 4;

pub(super) struct Pass {
    pub(super) scenario: Scenario,
    pub(super) speed: f64,
    pub(super) stalls: Stalls,
    /// The stalls that happened, and the longest.
    pub(super) stalled: (u64, Duration),
    pub(super) ring: u32,
    pub(super) census: Census,
    pub(super) outcome: Outcome,
    /// To full rings and to `max-age`.
    pub(super) lost: u64,
    pub(super) excerpts: Excerpts,
    /// Why it ended before the capture did.
    pub(super) error: Option<String>,
}

/// Packets, each with its time and the length of its part of `payloads`.
#[derive(Default)]
struct Batch {
    packets: Vec<(u64, Packet<'static>, usize)>,
    payloads: Vec<u8>,
}

pub(super) fn run(
    input: &Input,
    name: &str,
    arguments: &Arguments,
    stalls: Stalls,
) -> Result<Pass> {
    let bar = input.progress_bar("replaying");
    let mut reader =
        Reader::new(bar.wrap_read(input)).with_context(|| format!("cannot read {name}"))?;
    let ports = source::ports(&mut reader);
    let mut scenario = arguments.described.bridge(arguments.seed)?;
    super::set_mtus(&mut scenario.networks, &ports, scenario.config.ib_mtu, arguments.mtu);
    // These would compare a capture's payloads with the simulator's addresses.
    scenario.config.origin_check = false;
    scenario.config.pgm.strict = false;
    let Config { groups, max_groups, .. } = &scenario.config;
    let room =
        if groups.is_empty() { *max_groups.min(&(scenario.profile.groups as usize)) } else { 0 };
    let mut source = Source::new(arguments.speed, ports, room);
    source.set_config(&scenario.config);
    // A join takes time, so groups that are yet to be seen are joined under other addresses.
    scenario.config.groups.extend(Scenario::groups(room as u16).into_iter().map(untracked));

    let mut player = Player::start(&scenario, &stalls, 0)?;
    let ring = player.replay.ring();
    let mut watch = Watch::new(&scenario, ring, player.replay.lanes());
    stop_signals().thread_block()?;
    let (outbox, inbox) = mpsc::sync_channel(WAITING_BATCHES);
    let (read, played) = std::thread::scope(|threads| {
        let playing = threads.spawn(|| play(inbox, &mut player, &mut watch));
        (read(&mut reader, &mut source, outbox), playing.join())
    });
    bar.finish_and_clear();
    let outcome = played.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    let error = if input.interrupted.get() {
        Some("interrupted".to_owned())
    } else {
        stop_signals().thread_unblock()?;
        read.err().map(|error| error.to_string())
    };
    if let Some(error) = error.as_ref().filter(|_| source.census.packets == 0) {
        bail!("cannot read {name}: {error}");
    }

    if room > 0 {
        let found = source.groups().into_iter().map(|it| Group::new(it).map(untracked));
        scenario.config.groups = found.collect::<Result<_, _>>()?;
    }
    let lost = player.replay.lost();
    Ok(Pass {
        scenario,
        speed: arguments.speed,
        stalled: player.stalled,
        stalls,
        ring,
        census: source.census,
        outcome,
        lost,
        excerpts: watch.finish(lost),
        error,
    })
}

fn untracked(mut group: Group) -> Group {
    group.protocol = Some(Protocol::None);
    group
}

/// It ends early if the bridge has failed.
fn read(
    reader: &mut Reader<'_>,
    source: &mut Source,
    outbox: SyncSender<Batch>,
) -> Result<(), ReadError> {
    let mut batch = Batch::default();
    let end = loop {
        let record = match reader.next_record() {
            Ok(Some(record)) => record,
            end => break end.map(drop),
        };
        if let Some((at, packet)) = source.take(&record) {
            batch.payloads.extend_from_slice(packet.payload);
            batch.packets.push((nanos(at), packet.with_payload(&[]), packet.payload.len()));
        }
        if batch.packets.len() == BATCH && outbox.send(std::mem::take(&mut batch)).is_err() {
            break Ok(());
        }
    };
    _ = outbox.send(batch);
    end
}

fn play(
    inbox: Receiver<Batch>,
    player: &mut Player<'_>,
    watch: &mut Watch,
) -> Result<Outcome, Failure> {
    for Batch { packets, payloads } in inbox {
        let mut rest = &payloads[..];
        for (at, packet, kept) in packets {
            let payload;
            (payload, rest) = rest.split_at(kept);
            player.offer(at, &packet.with_payload(payload))?;
            watch.see(at, &packet, || player.replay.lost());
        }
    }
    player.finish()
}
