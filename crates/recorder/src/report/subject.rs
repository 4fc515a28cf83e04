//! The feed or the group to which a report is narrowed.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use super::roster::Roster;

/// The feeds that an error offers.
const MAX_OFFERED: usize = 20;

/// What a report is about, if not about all.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Subject {
    /// The feed of this name.
    Feed(String),
    /// The group with this address.
    Group(Ipv4Addr),
}

/// A [`Subject`] that is in none of a recording's configs.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UnknownSubject(String);

impl Subject {
    pub(super) fn feed(&self) -> Option<String> {
        if let Subject::Feed(name) = self { Some(name.clone()) } else { None }
    }

    pub(super) fn group(&self) -> Option<Ipv4Addr> {
        if let Subject::Group(address) = self { Some(*address) } else { None }
    }

    pub(super) fn includes(&self, feed: &str, group: Ipv4Addr) -> bool {
        match self {
            Subject::Feed(name) => name == feed,
            Subject::Group(address) => *address == group,
        }
    }

    pub(super) fn check(&self, roster: &Roster<'_>) -> Result<(), UnknownSubject> {
        if roster.all().any(|(feed, group)| self.includes(feed, group.address)) {
            return Ok(());
        }
        Err(UnknownSubject(match self {
            Subject::Group(address) => format!("no group {address} is recorded"),
            Subject::Feed(name) => {
                let known: BTreeSet<_> = roster.all().map(|(feed, _)| feed).collect();
                let mut offered: Vec<_> = known.iter().copied().take(MAX_OFFERED).collect();
                offered.extend((known.len() > MAX_OFFERED).then_some("..."));
                let offered = if offered.is_empty() { "none".into() } else { offered.join(", ") };
                format!("no feed {name:?} is recorded. The feeds are: {offered}")
            }
        }))
    }
}
