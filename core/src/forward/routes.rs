//! A lane's groups, by address.

use crate::protocol::Protocol;
use crate::verbs::{GroupId, LinkLayer};
use crate::wire::{Gid, MgidSignature};
use crate::{Flow, Group};

/// What the stages know of a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    /// No group has the address 0.0.0.0, so that marks an empty place.
    pub(super) address: u32,
    pub(crate) group: GroupId,
    pub(super) flow: Flow,
    pub(super) protocol: Protocol,
}

/// An open-addressed table that is at most half full. The operator chooses the keys, so the wire
/// cannot make them collide. A hit takes a third of the instructions of a `HashMap`'s, and so needs
/// no cache of the last one.
#[derive(Debug)]
pub(crate) struct Routes(Box<[(Route, MgidSignature)]>);

impl Routes {
    pub(crate) fn new<'a>(groups: impl Iterator<Item = (GroupId, &'a Group)>) -> Routes {
        let entry = |(id, group): (GroupId, &Group)| {
            let address = group.address().to_bits();
            let route =
                Route { address, group: id, flow: group.flow, protocol: Protocol::of(group) };
            (route, MgidSignature::of(group.gid(LinkLayer::InfiniBand)))
        };
        let all: Vec<_> = groups.map(entry).collect();
        let nothing =
            Route { address: 0, group: GroupId(0), flow: Flow::Both, protocol: Protocol::Opaque };
        let empty = (nothing, MgidSignature::of(Gid::default()));
        let mut table = vec![empty; (2 * all.len()).next_power_of_two()];
        for entry @ (route, _) in all {
            let mut at = hash(route.address) % table.len();
            while table[at].0.address != 0 {
                at = (at + 1) % table.len();
            }
            table[at] = entry;
        }
        Routes(table.into())
    }

    #[inline(always)]
    pub(super) fn table(&self) -> RouteTable<'_> {
        // Known here, it spares each lookup a check.
        assert!(!self.0.is_empty());
        RouteTable(&self.0)
    }
}

/// [`Routes`], as a copy that a loop need not read again after each store.
#[derive(Clone, Copy)]
pub(super) struct RouteTable<'a>(&'a [(Route, MgidSignature)]);

impl<'a> RouteTable<'a> {
    /// The route of a multicast `address`, and what its MGID looks like.
    #[inline(always)]
    pub(super) fn find(self, address: u32) -> Option<&'a (Route, MgidSignature)> {
        let mask = self.0.len() - 1;
        let mut at = hash(address);
        loop {
            let entry = &self.0[at & mask];
            if entry.0.address == address {
                return Some(entry);
            } else if entry.0.address == 0 {
                return None;
            }
            at += 1;
        }
    }
}

/// Fibonacci hashing, which spreads runs of addresses evenly.
#[inline(always)]
fn hash(group: u32) -> usize {
    (u64::from(group).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_finds_its_groups_and_no_other(offsets in prop::collection::hash_set(0..600_u32, 0..300), shift in 0..18_u32) {
            let address = |offset: u32| Ipv4Addr::from(0xe000_0000_u32 + (offset << shift));
            let groups: Vec<_> = offsets.iter().map(|&offset| Group::new(address(offset)).unwrap()).collect();
            let routes = Routes::new((0..).map(GroupId).zip(&groups));
            for address in (0..600).map(address) {
                let expected = groups.iter().position(|group| group.address() == address);
                prop_assert_eq!(routes.table().find(address.to_bits()).map(|it| it.0.group.index()), expected);
            }
        }
    }
}
