//! The metrics of each feed and each group.

use ib2roce_core::stats::{DropReason, GroupCounts};
use ib2roce_core::{JoinState, Side};

use super::{Family, Scrape};
use crate::page::{Labels, Page, alone};

/// What groups and feeds both have.
#[rustfmt::skip]
const BOTH: [Family<GroupCounts>; 4] = [
    ("received_packets", "Its packets that arrived on this side, echoes aside.",
        |it| it.outcomes.total() - it.outcomes.dropped(DropReason::OwnEcho)),
    ("forwarded_bytes", "The payload of those that were forwarded.", |it| it.outcomes.forwarded_bytes()),
    ("lost_packets", "Those that the bridge dropped for a reason that is not intended.",
        |it| it.outcomes.drops().filter(|(reason, _)| !reason.is_intended()).map(|it| it.1).sum()),
    ("gaps", "Jumps in its sequence numbers.", |it| it.sequence.gaps),
];

#[rustfmt::skip]
const FEEDS: [Family<GroupCounts>; 6] = [
    ("forwarded_packets", "Its packets from this side that were sent on the other.", |it| it.outcomes.forwarded()),
    ("skipped_numbers", "The sequence numbers that its gaps passed over.", |it| it.sequence.skipped),
    ("reordered_numbers", "Of those, the ones that were not lost.", |it| it.sequence.recovered),
    ("duplicate_packets", "Its packets that had come before.", |it| it.sequence.duplicates),
    ("unparsed_packets", "Its packets that did not parse as its protocol.", |it| it.sequence.unparsed),
    ("ecn_marked_packets", "Its RoCE packets that a switch marked as congested.", |it| it.ecn_marked),
];

impl Scrape<'_> {
    pub(super) fn feeds(&self, page: &mut Page) {
        let feeds = || self.state.snapshot.feeds.iter().map(|it| (it.feed.name, it));
        let labelled = || feeds().map(|(name, it)| (Labels::default().and("feed", name), it));
        page.gauge(
            "feed_groups",
            "The feed's groups.",
            labelled().map(|(labels, it)| (labels, it.groups)),
        );
        let help = "Of those, the ones that are joined on every side.";
        page.gauge("feed_joined_groups", help, labelled().map(|(labels, it)| (labels, it.joined)));
        let lanes = self.ports_by("lane", |side| {
            let directions =
                feeds().flat_map(|(name, it)| it.directions.iter().map(move |at| (name, *at)));
            directions.filter(move |(_, at)| at.1 == side).map(|(name, (lane, _))| (lane, name))
        });
        let lanes = lanes.map(|(labels, name)| (labels.and("feed", name), true));
        page.gauge("feed_lane_info", "Always 1. The lane carries the feed from this side.", lanes);
        let families = [&BOTH[..], &FEEDS].concat();
        self.counts(page, "feed", &families, |side| {
            feeds().map(move |(name, it)| (name, it.counts[side]))
        });
    }

    pub(super) fn groups(&self, page: &mut Page) {
        let snapshot = &self.state.snapshot;
        page.gauge(
            "groups",
            "The groups to bridge.",
            alone(snapshot.groups.len() + snapshot.omitted),
        );
        let help = "Groups beyond --metrics-groups, which have no series of their own.";
        page.gauge("omitted_groups", help, alone(snapshot.omitted));
        let help = "The longest for which one of the omitted groups has been joined but silent.";
        page.gauge("omitted_group_silence_seconds", help, alone(snapshot.omitted_silence));
        let groups = || snapshot.groups.iter().map(|it| (it.group.address(), it));
        let joined = self.ports_by("group", |side| {
            groups().map(move |(name, it)| (name, it.joins[side] == Some(JoinState::Joined)))
        });
        page.gauge("group_joined", "1 if the group is joined on this side.", joined);
        let feeds = groups().map(|(name, it)| {
            (Labels::default().and("group", name).and("feed", it.group.feed), true)
        });
        page.gauge("group_info", "Always 1. The label has the group's feed.", feeds);
        self.counts(page, "group", &BOTH, |side| {
            groups().map(move |(name, it)| (name, it.counts[side]))
        });
    }

    /// `kind` is the prefix of the names, and the label of what `counts` gives for each side.
    fn counts<L: ToString, I: Iterator<Item = (L, GroupCounts)>>(
        &self,
        page: &mut Page,
        kind: &str,
        families: &[Family<GroupCounts>],
        counts: impl Fn(Side) -> I + Copy,
    ) {
        let series = |read: fn(&GroupCounts) -> u64| {
            self.ports_by(kind, counts).map(move |(labels, it)| (labels, read(&it)))
        };
        for &(name, help, read) in families {
            page.counter(&format!("{kind}_{name}"), help, series(read));
        }
        let help = "Its sequence numbers that never came. It falls when one comes late.";
        page.gauge(&format!("{kind}_missed_numbers"), help, series(|it| it.sequence.missed()));
    }
}
