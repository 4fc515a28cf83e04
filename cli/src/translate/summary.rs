//! The count of each outcome.

use std::collections::BTreeMap;
use std::io::{self, Write};

use ib2roce_capture::ReadError;
use ib2roce_core::stats::DropReason;
use ib2roce_core::translate::Outcome;
use serde_json::json;

use crate::units::count;

#[derive(Default)]
pub(super) struct Summary {
    packets: u64,
    marked: u64,
    plain_multicast: u64,
    outcomes: BTreeMap<Outcome, u64>,
}

impl Summary {
    /// Returns the packet's number, from 1 as in Wireshark.
    pub(super) fn count(&mut self, outcome: Outcome, marked: bool, is_plain: bool) -> u64 {
        *self.outcomes.entry(outcome).or_default() += 1;
        self.marked += u64::from(marked);
        self.plain_multicast += u64::from(is_plain);
        self.packets += 1;
        self.packets
    }

    pub(super) fn write(
        &self,
        out: &mut impl Write,
        json: bool,
        broken: Option<&ReadError>,
    ) -> io::Result<()> {
        let forwarded = self.outcomes.get(&Outcome::Forwarded).copied().unwrap_or(0);
        if json {
            let outcomes: BTreeMap<_, _> = self
                .outcomes
                .iter()
                .map(|(outcome, packets)| (outcome.describe().0, packets))
                .collect();
            let error = broken.map(ToString::to_string);
            let summary = json!({ "packets": self.packets, "forwarded": forwarded, "fates": outcomes, "marked": self.marked, "plain_multicast": self.plain_multicast, "error": error });
            return writeln!(out, "{summary}");
        }
        writeln!(out, "{} of {} packets forwarded", count(forwarded), count(self.packets))?;
        for (outcome, &packets) in &self.outcomes {
            writeln!(out, "  {outcome:16}{:>14}  {}", count(packets), outcome.describe().1)?;
        }
        if self.plain_multicast > 0 {
            writeln!(
                out,
                "{} are plain UDP or PGM multicast. To see how a bridge would carry that traffic, give the capture to `ib2roce sim --replay`.",
                count(self.plain_multicast)
            )?;
        }
        if self.marked > 0
            && !self.outcomes.contains_key(&Outcome::Dropped(DropReason::BridgedMarker))
        {
            writeln!(
                out,
                "{} carry the hop-limit marker of a bridge. A bridge drops those, and so does --filter-bridged.",
                count(self.marked)
            )?;
        }
        Ok(())
    }
}
