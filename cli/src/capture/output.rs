//! Where captured packets go: into pcapng, or a line each.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use ib2roce_capture::{OutcomeWriter, Port};
use ib2roce_core::capture::Packet;
use ib2roce_core::wire::Prefix;
use ib2roce_core::{Side, Time};

use crate::input::{is_standard, name, standard};

/// The last second that ERF can hold, in 2106.
const LATEST: Duration = Duration::from_secs(u32::MAX as u64);

enum Format {
    Lines(BufWriter<File>),
    PcapNg(Box<OutcomeWriter<File>>),
}

pub(super) struct Output {
    format: Format,
    /// The time since 1970 at which the bridge's clock read zero.
    epoch: Duration,
    failure: String,
}

impl Output {
    pub(super) fn create(
        path: Option<&Path>,
        ports: [Port; 2],
        epoch: Duration,
        snap_length: usize,
    ) -> Result<Output> {
        let failure =
            format!("cannot write {}", name(path.unwrap_or("-".as_ref()), "standard output"));
        let format = || -> Result<Format> {
            let Some(path) = path else {
                return Ok(Format::Lines(BufWriter::new(standard(io::stdout())?)));
            };
            let file = if is_standard(path) { standard(io::stdout()) } else { File::create(path) }?;
            ensure!(!file.is_terminal(), "it is a terminal: name a file, or leave -w out");
            Ok(Format::PcapNg(Box::new(OutcomeWriter::new(file, ports, snap_length)?)))
        };
        let mut output = Output { format: format().context(failure.clone())?, epoch, failure };
        output.flush().map(|()| output)
    }

    pub(super) fn write(&mut self, packet: &Packet<'_>) -> Result<()> {
        let time = self.epoch.saturating_add(packet.at.since(Time::ZERO)).min(LATEST);
        let written = match &mut self.format {
            Format::Lines(out) => write_line(out, time, packet),
            Format::PcapNg(writer) => writer.write(time, packet),
        };
        written.with_context(|| self.failure.clone())
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        let flushed = match &mut self.format {
            Format::Lines(out) => out.flush(),
            Format::PcapNg(writer) => writer.flush(),
        };
        flushed.with_context(|| self.failure.clone())
    }
}

fn write_line(out: &mut impl Write, time: Duration, packet: &Packet<'_>) -> io::Result<()> {
    let side = if packet.side == Side::Ib { "ib" } else { "roce" };
    write!(out, "{} {side:4} ", humantime::format_rfc3339_micros(SystemTime::UNIX_EPOCH + time))?;
    match Prefix::parse(packet.link_layer, packet.prefix) {
        Ok(Prefix { source, group, .. }) => {
            let source = source.to_ipv4().map_or(source.to_string(), |it| it.to_string());
            write!(out, "{source} qp={:#x} > {group}", packet.source.0)?;
        }
        Err(_) => write!(out, "? > ?")?,
    }
    write!(out, " length={} {}", packet.length, packet.outcome)?;
    if packet.missed_before > 0 {
        write!(out, " (after {} missed)", packet.missed_before)?;
    }
    writeln!(out)
}
