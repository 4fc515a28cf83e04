//! Which interface has which IPv4 address, as far as files tell.
//!
//! A RoCE GID names its interface. For the rest, `/proc` lists the host's addresses and each
//! interface's subnets, but not which has which.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ib2roce_core::verbs::PortInfo;
use ib2roce_host::System;
use ipnet::Ipv4Net;

use super::inventory::address_of;

pub(super) struct Addresses {
    /// By interface.
    placed: BTreeMap<String, Vec<Ipv4Addr>>,
    /// Whether the host has no other.
    pub(super) is_complete: bool,
}

impl Addresses {
    pub(super) fn read(system: &System, ports: &[PortInfo]) -> Addresses {
        let entries = ports.iter().flat_map(|port| &port.gids);
        let mut pairs: Vec<_> =
            entries.filter_map(|it| Some((it.netdev.clone()?, address_of(it)?))).collect();
        let of_roce: BTreeSet<_> = pairs.iter().map(|pair| pair.1).collect();

        // In a `proc` that is mounted in a sysroot, only the first process's network is the host's.
        let read = |file| {
            ["proc/net", "proc/1/net"].iter().find_map(|it| system.read(&format!("{it}/{file}")))
        };
        let trie = read("fib_trie");
        let subnets = subnets(&read("route").unwrap_or_default());
        let mut is_complete = trie.is_some();
        for &address in local(&trie.unwrap_or_default()).difference(&of_roce) {
            let narrowest = (1..=32)
                .rev()
                .find_map(|bits| subnets.get(&Ipv4Net::new(address, bits).ok()?.trunc()));
            // An interface that is down has no route, and two may share a subnet.
            let owner = narrowest.filter(|names| names.len() == 1).and_then(BTreeSet::first);
            is_complete &= owner.is_some();
            pairs.extend(owner.map(|name| (name.clone(), address)));
        }
        let mut placed = BTreeMap::<_, Vec<_>>::new();
        let mut seen = BTreeSet::new();
        for (name, address) in pairs.into_iter().filter(|pair| seen.insert(pair.clone())) {
            placed.entry(name).or_default().push(address);
        }
        Addresses { placed, is_complete }
    }

    pub(super) fn of(&self, interface: &str) -> impl Iterator<Item = Ipv4Addr> {
        self.placed.get(interface).into_iter().flatten().copied()
    }
}

/// The host's own addresses in `fib_trie`, where each leaf is followed by its routes.
fn local(trie: &str) -> BTreeSet<Ipv4Addr> {
    let mut addresses = BTreeSet::new();
    let mut leaf = None::<Ipv4Addr>;
    for line in trie.lines().map(str::trim) {
        if line == "/32 host LOCAL" {
            addresses.extend(leaf.filter(|it| !it.is_loopback()));
        } else if !line.starts_with('/') {
            leaf = line.rsplit(' ').next().and_then(|it| it.parse().ok());
        }
    }
    addresses
}

/// The subnets in `route` that need no gateway, each with its interfaces.
fn subnets(routes: &str) -> BTreeMap<Ipv4Net, BTreeSet<String>> {
    let subnet = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        let [name, network, "00000000", _, _, _, _, mask, ..] = words[..] else { return None };
        let address = |it| Some(Ipv4Addr::from(u32::from_str_radix(it, 16).ok()?.to_ne_bytes()));
        Some((Ipv4Net::with_netmask(address(network)?, address(mask)?).ok()?, name.to_owned()))
    };
    let mut subnets = BTreeMap::<_, BTreeSet<_>>::new();
    for (subnet, name) in routes.lines().filter_map(subnet) {
        subnets.entry(subnet).or_default().insert(name);
    }
    subnets
}
