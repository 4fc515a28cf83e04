//! `tsi`.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::net::Ipv4Addr;
use std::time::Duration;

use ib2roce_core::pgm::{Counts, State, Stream};
use ib2roce_core::{PerSide, Protocol, Side};
use serde::{Deserialize, Serialize};

use super::{Keyed, SideName, Snapshot, age};

/// A stream is active this long after its sequence number last advanced.
const ACTIVE_PERIOD: Duration = Duration::from_secs(60);

/// The most streams in one answer, which is then a few megabytes. The totals cover all.
const MAX_LISTED: usize = 20_000;

/// PGM packets by type, and sequence errors.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PgmCounts {
    pub(super) odata: u64,
    pub(super) rdata: u64,
    pub(super) spm: u64,
    pub(super) ncf: u64,
    ack: u64,
    gaps: u64,
    /// Sequence numbers that never came.
    pub missed: u64,
    reordered: u64,
    duplicates: u64,
    spm_errors: u64,
    dropped: u64,
}

impl From<Counts> for PgmCounts {
    fn from(counts: Counts) -> PgmCounts {
        PgmCounts {
            odata: counts.odata,
            rdata: counts.rdata,
            spm: counts.spm,
            ncf: counts.ncf,
            ack: counts.ack,
            gaps: counts.gaps,
            missed: counts.missed(),
            reordered: counts.reordered,
            duplicates: counts.duplicates,
            spm_errors: counts.spm_errors,
            dropped: counts.dropped,
        }
    }
}

#[derive(Serialize)]
pub(crate) struct Tsis {
    total: usize,
    active: usize,
    with_data: usize,
    evicted: u64,
    states: Keyed<u64>,
    /// Of all streams.
    counts: PgmCounts,
    sides: Vec<SideTsis>,
    #[serde(skip)]
    summary: bool,
    /// Whether some of the groups have their loss counted by another protocol.
    #[serde(skip)]
    has_others: bool,
}

#[derive(Serialize)]
struct SideTsis {
    side: SideName,
    tsis: usize,
    not_pgm: u64,
    streams: Vec<Line>,
}

#[derive(Serialize)]
struct Line {
    tsi: String,
    group: Ipv4Addr,
    /// With all but printable ASCII escaped.
    label: String,
    state: &'static str,
    last: Option<u32>,
    lead: u32,
    trail: u32,
    source: Option<Ipv4Addr>,
    #[serde(flatten)]
    counts: PgmCounts,
    idle_seconds: Option<f64>,
    error_seconds_ago: Option<f64>,
    last_missed_sqn: u32,
    last_missed_sqns: u32,
    ignored_options: Vec<u8>,
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Line { label, tsi, group, state, lead, trail, counts, .. } = self;
        write!(f, "{label}{}{tsi}@{group}: {state}", if label.is_empty() { "" } else { ":" })?;
        if let Some(last) = self.last {
            write!(f, " SQN: last={last} lead={lead} trail={trail}")?;
        }
        write!(f, " ODATA={} SPM={}", counts.odata, counts.spm)?;
        if let Some(seconds) = self.idle_seconds {
            write!(f, " Active {}", age(seconds))?;
        }
        if counts.rdata + counts.ncf > 0 {
            write!(f, " RDATA={} NCF={}", counts.rdata, counts.ncf)?;
        }
        if let Some(seconds) = self.error_seconds_ago {
            write!(f, " Error {}", age(seconds))?;
        }
        if counts.dropped > 0 {
            write!(f, " Drop {}", counts.dropped)?;
        }
        let PgmCounts { duplicates, reordered, spm_errors, ack, gaps, missed, .. } = *counts;
        let odd = [
            ("dup(OData!)", duplicates),
            ("reordered", reordered),
            ("spmerrs", spm_errors),
            ("ack", ack),
        ];
        Keyed::new(odd).fmt(f)?;
        if gaps > 0 {
            let (first, count) = (self.last_missed_sqn, self.last_missed_sqns);
            write!(
                f,
                " sqnerrs={gaps} missed_sqns={missed} last_missed_sqn={first} last_missed_sqns={count}"
            )?;
        }
        let mut options = self.ignored_options.iter();
        options.next().map_or(Ok(()), |kind| write!(f, " ignored-opt={kind:x}"))?;
        options.try_for_each(|kind| write!(f, " {kind:x}"))
    }
}

impl fmt::Display for Tsis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.has_others {
            writeln!(f, "These counts are of PGM alone. \"feeds\" has the other protocols' loss.")?;
        }
        for SideTsis { side, tsis, not_pgm, streams } in &self.sides {
            writeln!(f, "{side}: TSIs={tsis}{}", Keyed::new([("NotPGM", *not_pgm)]))?;
            streams.iter().try_for_each(|line| writeln!(f, "{line}"))?;
        }
        let Tsis { total, active, with_data, evicted, counts, .. } = self;
        if self.summary {
            write!(f, "Total TSIs={total} Active={active} Data={with_data}")?;
            self.states.0.iter().try_for_each(|(state, count)| write!(f, " {state}={count}"))?;
            return write!(f, " Evicted={evicted}");
        }
        let shown: usize = self.sides.iter().map(|side| side.streams.len()).sum();
        let PgmCounts { odata, rdata, spm, ncf, gaps, missed, .. } = counts;
        write!(
            f,
            "--- {shown}/{total} TSIs shown ODATA={odata} RDATA={rdata} SPM={spm} NCF={ncf} \
             SQNERRS={gaps} Missed SQNs={missed}"
        )
    }
}

/// Which streams are listed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Listing {
    Summary,
    Data,
    Errors,
    Naks,
    All,
}

impl Listing {
    /// The one that the first of `words` is the start of, and the other words. If there is none,
    /// the words name feeds and groups, whose streams are all listed.
    pub(crate) fn parse(words: &str) -> (Listing, &str) {
        use Listing::*;
        let (first, rest) = words.split_once(' ').unwrap_or((words, ""));
        let first = first.to_ascii_lowercase();
        let names = [
            ("summary", Summary),
            ("data", Data),
            ("errors", Errors),
            ("naks", Naks),
            ("all", All),
        ];
        let named = names.into_iter().find(|(name, _)| name.starts_with(&first));
        named.map_or((All, words), |(_, listing)| (listing, rest))
    }

    fn has(self, stream: &Stream) -> bool {
        let Counts { odata, rdata, ncf, .. } = stream.counts;
        match self {
            Listing::Summary => false,
            // A stream without SPMs stays in INIT, and is data all the same.
            Listing::Data => odata > 0 && matches!(stream.state, State::Sync | State::Init),
            Listing::Errors => stream.error_at.is_some() || rdata + ncf > 0,
            Listing::Naks => ncf > 0,
            Listing::All => true,
        }
    }
}

impl Snapshot {
    pub(crate) fn tsi(&self, listing: Listing) -> Tsis {
        let mut tsis = PerSide::<usize>::default();
        let mut states = State::ALL.map(|state| (state.name(), 0));
        let mut counts = Counts::default();
        let mut active = 0;
        let mut with_data = 0;
        let mut listed = BTreeMap::new();
        // One pass, which holds no more streams than are listed.
        self.for_each_stream(|stream| {
            tsis[stream.key.side] += 1;
            states[stream.state as usize].1 += 1;
            counts = [counts, stream.counts].into_iter().sum();
            active +=
                usize::from(stream.advanced_at.is_some_and(|at| self.now < at + ACTIVE_PERIOD));
            with_data += usize::from(stream.last.is_some());
            if listing.has(&stream) {
                listed.insert(stream.key, stream);
            }
            if listed.len() > MAX_LISTED {
                listed.pop_last();
            }
        });
        let sides = self.ports().map(|(side, _)| {
            let streams = listed.values().filter(|it| it.key.side == side);
            SideTsis {
                side: SideName(side),
                tsis: tsis[side],
                not_pgm: self.not_pgm(side),
                streams: streams.map(|it| self.line(it)).collect(),
            }
        });
        Tsis {
            total: tsis.0.iter().sum(),
            active,
            with_data,
            evicted: self.baseline.evictions(&self.stats),
            states: Keyed::new(states),
            counts: counts.into(),
            sides: sides.collect(),
            summary: listing == Listing::Summary,
            has_others: (self.groups.iter())
                .any(|it| !matches!(it.group.effective_protocol(), Protocol::Pgm | Protocol::None)),
        }
    }

    fn not_pgm(&self, side: Side) -> u64 {
        if !self.is_narrowed {
            return self.traffic(side).not_pgm;
        }
        let groups = self.groups.iter().filter(|it| it.group.effective_protocol() == Protocol::Pgm);
        groups.map(|view| self.baseline.group(view, side).sequence.unparsed).sum()
    }

    /// The streams of the groups that the lanes have now, as they have been since the last `zap`.
    fn for_each_stream(&self, mut visit: impl FnMut(Stream)) {
        let groups: HashSet<_> =
            self.groups.iter().map(|it| (it.lane, it.group.address())).collect();
        for (lane, stats) in self.stats.lanes().iter().enumerate() {
            let streams = stats.streams.iter(self.now);
            for mut stream in streams.filter(|it| groups.contains(&(lane, it.key.group))) {
                stream.counts = self.baseline.streams.counts(lane, &stream);
                stream.error_at = stream.error_at.filter(|&at| Some(at) > self.baseline.taken_at);
                visit(stream);
            }
        }
    }

    fn line(&self, stream: &Stream) -> Line {
        Line {
            tsi: stream.key.tsi.to_string(),
            group: stream.key.group,
            label: stream.label.escape_ascii().to_string(),
            state: stream.state.name(),
            last: stream.last,
            lead: stream.lead,
            trail: stream.trail,
            source: stream.path,
            counts: stream.counts.into(),
            idle_seconds: stream.advanced_at.map(|at| self.seconds_since(at)),
            error_seconds_ago: stream.error_at.map(|at| self.seconds_since(at)),
            last_missed_sqn: stream.last_gap.0,
            last_missed_sqns: stream.last_gap.1,
            ignored_options: (0..128)
                .filter(|kind| stream.ignored_options >> kind & 1 != 0)
                .collect(),
        }
    }
}
