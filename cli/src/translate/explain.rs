//! One line for each packet.

use std::fmt;
use std::io::{self, Write};
use std::time::Duration;

use ib2roce_core::translate::Outcome;
use ib2roce_core::wire::{BRIDGED_HOP_LIMIT, Envelope, Frame, FrameError, Gid};
use serde::Serialize;

/// Whether a bridge has sent it.
pub(super) fn is_marked(frame: &Frame<'_>) -> bool {
    matches!(frame.envelope(), Envelope::InfiniBand { grh: Some(grh), .. } if grh.hop_limit() == BRIDGED_HOP_LIMIT)
}

#[derive(Serialize)]
pub(super) struct Line {
    number: u64,
    /// Seconds since 1970, as text: JSON's numbers would lose the nanoseconds.
    time: String,
    outcome: &'static str,
    why: String,
    headers: Option<Headers>,
    sent: Option<Headers>,
}

#[derive(Serialize)]
struct Headers {
    protocol: &'static str,
    vlans: Vec<u16>,
    source: String,
    destination: String,
    hop_limit: Option<u8>,
    traffic_class: Option<u8>,
    marked: bool,
    opcode: u8,
    pkey: u16,
    destination_qp: u32,
    psn: u32,
    source_qp: Option<u32>,
    qkey: Option<u32>,
    immediate: Option<u32>,
    length: usize,
    pad: u8,
}

impl Line {
    pub(super) fn new(
        number: u64,
        time: Duration,
        frame: &Result<Frame<'_>, FrameError>,
        sent: &Result<Frame<'_>, Outcome>,
    ) -> Line {
        let (outcome, meaning) = sent.err().unwrap_or(Outcome::Forwarded).describe();
        Line {
            number,
            time: format!("{}.{:09}", time.as_secs(), time.subsec_nanos()),
            outcome,
            why: frame.err().map_or(meaning.to_owned(), |error| error.to_string()),
            headers: frame.as_ref().ok().map(Headers::new),
            sent: sent.as_ref().ok().map(Headers::new),
        }
    }

    pub(super) fn write(&self, out: &mut impl Write, json: bool) -> io::Result<()> {
        if json {
            serde_json::to_writer(&mut *out, self)?;
            return writeln!(out);
        }
        write!(out, "{} {}", self.number, self.time)?;
        self.headers.iter().try_for_each(|headers| write!(out, " {headers}"))?;
        match &self.sent {
            Some(sent) => writeln!(out, ": forwarded to {}", sent.destination),
            None => writeln!(out, ": {} ({})", self.outcome, self.why),
        }
    }
}

impl Headers {
    fn new(frame: &Frame<'_>) -> Headers {
        let (protocol, vlans, lids) = match frame.envelope() {
            Envelope::InfiniBand { lrh, .. } => {
                ("InfiniBand", Vec::new(), [lrh.source(), lrh.destination()])
            }
            Envelope::RoceV1 { ethernet, .. } => ("RoCEv1", ethernet.vlans().collect(), [0; 2]),
            Envelope::RoceV2 { ethernet, .. } | Envelope::RoceV2Ipv6 { ethernet, .. } => {
                ("RoCEv2", ethernet.vlans().collect(), [0; 2])
            }
            _ => ("RDMA", Vec::new(), [0; 2]),
        };
        let text = |gid: Gid| gid.to_ipv4().map_or(gid.to_string(), |address| address.to_string());
        let [source, destination] = frame
            .gids()
            .map_or(lids.map(|lid| format!("LID {lid}")), |(from, to)| [from, to].map(text));
        let bth = frame.bth();
        let deth = frame.deth();
        let (hop_limit, traffic_class) = frame.hop_limit_and_class().unzip();
        Headers {
            protocol,
            vlans,
            source,
            destination,
            hop_limit,
            traffic_class,
            marked: is_marked(frame),
            opcode: bth.opcode(),
            pkey: bth.pkey(),
            destination_qp: bth.destination(),
            psn: bth.psn(),
            source_qp: deth.map(|deth| deth.source()),
            qkey: deth.map(|deth| deth.qkey()),
            immediate: frame.immediate().map(|it| u32::from_be_bytes(it.0)),
            length: frame.payload().len(),
            pad: bth.pad_count(),
        }
    }
}

impl fmt::Display for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} > {}", self.protocol, self.source, self.destination)?;
        self.vlans.iter().try_for_each(|vlan| write!(f, " vlan={vlan}"))?;
        if let Some((hops, class)) = self.hop_limit.zip(self.traffic_class) {
            write!(f, " hops={hops}{} class={class}", if self.marked { " (bridged)" } else { "" })?;
        }
        write!(
            f,
            " opcode={:#04x} pkey={:#06x} qp={:#x} psn={}",
            self.opcode, self.pkey, self.destination_qp, self.psn
        )?;
        if let Some((qp, qkey)) = self.source_qp.zip(self.qkey) {
            write!(f, " from_qp={qp:#x} qkey={qkey:#010x}")?;
        }
        self.immediate.iter().try_for_each(|immediate| write!(f, " imm={immediate:#010x}"))?;
        write!(f, " length={}", self.length)
    }
}
