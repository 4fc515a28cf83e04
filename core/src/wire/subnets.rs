//! A set of IPv4 addresses.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

/// The addresses of some IPv4 prefixes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Subnets {
    /// The first and the last address of all, which settle most lookups.
    first: u32,
    last: u32,
    /// Sorted, and without overlap.
    prefixes: Vec<Ipv4Net>,
}

impl Subnets {
    pub(crate) fn new<'a>(prefixes: impl IntoIterator<Item = &'a Ipv4Net>) -> Subnets {
        let prefixes = Ipv4Net::aggregate(&prefixes.into_iter().copied().collect());
        Subnets {
            first: prefixes.first().map_or(1, |it| it.network().to_bits()),
            last: prefixes.last().map_or(0, |it| it.broadcast().to_bits()),
            prefixes,
        }
    }

    /// A range that has all its addresses: the first, and the distance to the last.
    pub(crate) fn bounds(&self) -> (u32, u32) {
        (self.first, self.last.saturating_sub(self.first))
    }

    #[inline(always)]
    pub(crate) fn contain(&self, address: impl Into<u32>) -> bool {
        let address = address.into();
        (self.first..=self.last).contains(&address)
            && (self.prefixes.len() == 1 || self.search(address.into()))
    }

    fn search(&self, address: Ipv4Addr) -> bool {
        let after = self.prefixes.partition_point(|it| it.addr() <= address);
        self.prefixes[..after].last().is_some_and(|it| it.contains(&address))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_has_the_addresses_of_its_prefixes_and_no_other(
            prefixes in prop::collection::vec((any::<u8>(), 0..=8_u8), 0..9),
            low: [u8; 3],
        ) {
            let address = |high| Ipv4Addr::new(high, low[0], low[1], low[2]);
            let prefixes: Vec<_> =
                prefixes.iter().map(|&(high, bits)| Ipv4Net::new_assert(address(high), bits)).collect();
            let set = Subnets::new(&prefixes);
            for address in (0..=255).map(address).chain([Ipv4Addr::UNSPECIFIED, Ipv4Addr::BROADCAST]) {
                prop_assert_eq!(set.contain(address), prefixes.iter().any(|it| it.contains(&address)));
            }
        }
    }
}
