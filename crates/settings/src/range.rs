//! Ranges of groups: `224.0.31.1-150` or `224.0.31.250-224.0.32.9`, with one port or a port each.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use ib2roce_core::{Config, Group};

use crate::groups::Parts;
use crate::units::number;

/// The text of each group that `text` stands for, which is itself unless it has a range.
pub(crate) fn expand(text: &str) -> Result<Vec<String>> {
    let parts = Parts::of(text);
    let ports = parts.port.and_then(ends).map(|(first, last)| ports(first, last)).transpose()?;
    let Some((first, last)) = ends(parts.host) else {
        ensure!(ports.is_none(), "a range of ports needs a range of addresses of the same length");
        return Ok(vec![text.to_owned()]);
    };
    let (first, last) = addresses(first, last)?;
    let count = (last.to_bits() - first.to_bits()) as usize + 1;
    ensure!(
        count <= Config::MAX_GROUPS,
        "the range has {count} addresses, and a bridge carries at most {} groups",
        Config::MAX_GROUPS
    );
    if let Some(length) = ports.map(|(first, last)| usize::from(last - first) + 1) {
        ensure!(
            length == count,
            "the range has {count} addresses and {length} ports: give one port, or one for each"
        );
    }
    let after_host = &text[parts.host.len()..];
    let after_port = &after_host[parts.port.map_or(0, |port| 1 + port.len())..];
    let member = |(step, address): (usize, Ipv4Addr)| match ports {
        Some((first, _)) => format!("{address}:{}{after_port}", usize::from(first) + step),
        None => format!("{address}{after_host}"),
    };
    Ok((first..=last).enumerate().map(member).collect())
}

/// The addresses of a range of groups such as `224.0.31.1-150:14310`, if `text` is one.
pub fn address_range(text: &str) -> Option<RangeInclusive<Ipv4Addr>> {
    let (first, last) = ends(Parts::of(text).host)?;
    addresses(first, last).ok().map(|(first, last)| first..=last)
}

/// Host and service names have hyphens too, but also letters.
fn ends(text: &str) -> Option<(&str, &str)> {
    text.split_once('-').filter(|_| text.chars().all(|it| matches!(it, '0'..='9' | '.' | '-')))
}

fn addresses(first: &str, last: &str) -> Result<(Ipv4Addr, Ipv4Addr)> {
    let whole = match first.rsplit_once('.') {
        Some((network, _)) if !last.contains('.') => format!("{network}.{last}"),
        _ => last.to_owned(),
    };
    let ends = first.parse().ok().zip(whole.parse().ok());
    let (first, last) = ends.context(
        "a range is an address and the last byte of another, as in 224.0.31.1-150, or two \
         addresses, as in 224.0.31.250-224.0.32.9",
    )?;
    Group::new(first).and(Group::new(last))?;
    ensure!(first <= last, "the range runs backward, from {first} to {last}: put the lower first");
    Ok((first, last))
}

fn ports(first: &str, last: &str) -> Result<(u16, u16)> {
    let port = |text| number(text, 0..=u16::MAX).context("its port");
    let (first, last) = (port(first)?, port(last)?);
    ensure!(first <= last, "the ports run backward, from {first} to {last}: put the lower first");
    Ok((first, last))
}
