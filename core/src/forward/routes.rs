//! A lane's groups, by address.

use crate::protocol::Protocol;
use crate::verbs::{GroupId, LinkLayer};
use crate::wire::MgidSignature;
use crate::{Flow, Group};

#[derive(Clone, Copy, Debug)]
#[repr(align(16))]
pub(crate) struct Route {
    /// No group has the address 0.0.0.0, so that marks an empty place.
    pub(super) group: u32,
    pub(super) signature: MgidSignature,
    pub(super) id: GroupId,
    pub(super) flow: Flow,
    pub(super) protocol: Protocol,
}

/// An open-addressed table that is at most half full. The operator chooses the keys, so the wire
/// cannot make them collide. A hit takes a third of the instructions of a `HashMap`'s, and so needs
/// no cache of the last one.
#[derive(Debug)]
pub(crate) struct Routes(Box<[Route]>);

impl Routes {
    pub(crate) fn new<'a>(groups: impl Iterator<Item = (GroupId, &'a Group)>) -> Routes {
        let route = |(id, group): (GroupId, &Group)| Route {
            group: group.address().to_bits(),
            signature: MgidSignature::of(group.gid(LinkLayer::InfiniBand)),
            id,
            flow: group.flow,
            protocol: Protocol::of(group),
        };
        let all: Vec<_> = groups.map(route).collect();
        let Some(&first) = all.first() else { return Routes(Box::default()) };
        let empty = Route { group: 0, ..first };
        let mut table = vec![empty; (2 * all.len()).next_power_of_two()];
        for route in all {
            let mut at = hash(route.group) % table.len();
            while table[at].group != 0 {
                at = (at + 1) % table.len();
            }
            table[at] = route;
        }
        Routes(table.into())
    }

    #[inline(always)]
    pub(super) fn find(&self, group: u32) -> Option<&Route> {
        let (mut at, mask) = (hash(group), self.0.len().checked_sub(1)?);
        loop {
            let route = &self.0[at & mask];
            if route.group == 0 {
                return None;
            } else if route.group == group {
                return Some(route);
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
            for address in (0..600).map(address).chain([Ipv4Addr::UNSPECIFIED]) {
                let expected = groups.iter().position(|group| group.address() == address);
                prop_assert_eq!(routes.find(address.to_bits()).map(|route| route.id.index()), expected);
            }
        }
    }
}
