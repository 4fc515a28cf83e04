//! `drops`.

use std::fmt;
use std::net::Ipv4Addr;

use ib2roce_core::Side;
use serde::Serialize;

use super::{Keyed, SideName, Snapshot};

#[derive(Serialize)]
pub(crate) struct Drops {
    sides: Vec<SideDrops>,
}

/// What was dropped of the packets that arrived on one side.
#[derive(Serialize)]
struct SideDrops {
    side: SideName,
    total: u64,
    /// The adapter's own drops on the whole port, if it counts them.
    out_of_buffer: Option<u64>,
    reasons: Vec<Reason>,
    groups: Vec<GroupDrops>,
}

#[derive(Serialize)]
struct Reason {
    reason: &'static str,
    count: u64,
    /// Whether the bridge was doing as it was told.
    intended: bool,
    meaning: &'static str,
}

#[derive(Serialize)]
struct GroupDrops {
    group: Ipv4Addr,
    feed: String,
    dropped: Keyed<u64>,
}

impl fmt::Display for Drops {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for SideDrops { side, total, out_of_buffer, reasons, groups } in &self.sides {
            let lost = out_of_buffer.map_or("unknown".to_owned(), |count| count.to_string());
            writeln!(f, "{side}: Dropped={total} out_of_buffer={lost}")?;
            for Reason { reason, count, meaning, .. } in reasons {
                writeln!(f, " {reason}={count} ({meaning})")?;
            }
            groups.iter().try_for_each(|it| writeln!(f, " {}:{}", it.group, it.dropped))?;
        }
        Ok(())
    }
}

impl Snapshot {
    pub(crate) fn drops(&self) -> Drops {
        Drops { sides: self.ports().map(|(side, _)| self.side_drops(side)).collect() }
    }

    fn side_drops(&self, side: Side) -> SideDrops {
        let of_group = |view| self.baseline.group(view, side).outcomes;
        // Some drops belong to no group.
        let outcomes = if self.is_narrowed {
            self.groups.iter().map(of_group).sum()
        } else {
            self.traffic(side).outcomes
        };
        let reasons = outcomes.drops().map(|(reason, count)| Reason {
            reason: reason.name(),
            count,
            intended: reason.is_intended(),
            meaning: reason.meaning(),
        });
        let groups = self.groups.iter().map(|view| GroupDrops {
            group: view.group.address(),
            feed: view.group.feed.to_string(),
            dropped: Keyed::drops(&of_group(view)),
        });
        SideDrops {
            side: SideName(side),
            total: outcomes.total() - outcomes.forwarded(),
            out_of_buffer: self.out_of_buffer(side),
            reasons: reasons.collect(),
            groups: groups.filter(|it| !it.dropped.is_zero()).collect(),
        }
    }
}
