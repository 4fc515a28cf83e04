//! The arguments of single flags.

use std::net::Ipv4Addr;
use std::num::NonZeroU64;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ib2roce_core::verbs::{MTUS, Moderation};
use ib2roce_core::wire::Gid;
use ib2roce_core::{PollMode, RateLimit};
use ipnet::Ipv4Net;

use crate::units::{duration, number};

/// What `--cores` means when there is no `--poll`.
pub fn default_poll_mode(cores: usize) -> PollMode {
    if cores == 0 { PollMode::Event } else { PollMode::Busy }
}

/// Reads the argument of `--poll`.
pub fn poll_mode(text: &str) -> Result<PollMode> {
    Ok(match text.to_ascii_lowercase().as_str() {
        "event" => PollMode::Event,
        "adaptive" => PollMode::Adaptive,
        "busy" => PollMode::Busy,
        _ => bail!("'{text}' is not a mode: use event, adaptive or busy"),
    })
}

/// Reads the argument of `--moderation`.
pub fn moderation(text: &str) -> Result<Option<Moderation>> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(None);
    }
    let (count, period) = text
        .split_once(',')
        .with_context(|| format!("'{text}' is not COUNT,PERIOD such as 16,50us, or off"))?;
    // The longest that mlx5 takes.
    let micros = u16::try_from(duration(period)?.as_micros())
        .ok()
        .filter(|micros| (1..=4095).contains(micros));
    let micros =
        micros.with_context(|| format!("the period '{period}' is not from 1us to 4095us"))?;
    Ok(Some(Moderation { count: number(count, 1..=u16::MAX)?, micros }))
}

pub(crate) fn ib_mtu(text: &str) -> Result<u16> {
    let mtu = text.parse().ok().filter(|mtu| MTUS.contains(mtu));
    mtu.with_context(|| format!("'{text}' is not one of 256, 512, 1024, 2048 and 4096"))
}

pub(crate) fn peer(text: &str) -> Result<Gid> {
    text.parse().ok().with_context(|| format!("'{text}' is not an IPv4 address or a GID"))
}

pub(crate) fn prefix(text: &str) -> Result<Ipv4Net> {
    let prefix = text.parse().or_else(|_| text.parse::<Ipv4Addr>().map(Ipv4Net::from)).ok();
    prefix.with_context(|| format!("'{text}' is not a prefix such as 203.0.113.0/24"))
}

pub(crate) fn age(text: &str) -> Result<Option<Duration>> {
    duration(text).map(|age| (!age.is_zero()).then_some(age))
}

/// A wire rate as `sim --rate` reads it, or packets a second.
pub(crate) fn rate_limit(text: &str) -> Result<RateLimit> {
    let end = text.find(|it: char| !it.is_ascii_digit() && it != '.');
    let (digits, unit) = text.split_at(end.unwrap_or(text.len()));
    let unit = unit.trim_start();
    // A capital B would be bytes.
    let bits = ["bit/s", "b/s", "bps", "bit", "b"].iter().find_map(|it| unit.strip_suffix(it));
    let lower = bits.unwrap_or(unit).to_ascii_lowercase();
    let (prefix, limit, allowed): (_, fn(_) -> _, _) = match lower.strip_suffix("pps") {
        Some(prefix) if bits.is_none() => (prefix, RateLimit::Packets, 1.0..=1e9),
        _ => (&*lower, RateLimit::Bits, 1e3..=3.2e12),
    };
    let scales = [("", 1.0), ("k", 1e3), ("m", 1e6), ("g", 1e9), ("t", 1e12)];
    let scale = scales.into_iter().find(|(name, _)| *name == prefix);
    let rate = digits.parse::<f64>().ok().zip(scale).map(|(count, (_, scale))| count * scale);
    let rate = rate.filter(|rate| allowed.contains(rate));
    let rate = rate.and_then(|rate| NonZeroU64::new(rate.round() as u64)).with_context(|| {
        format!(
            "'{}' is not a limit: give a wire rate from 1k to 3200G, such as 2G or 500M, or \
             packets a second, such as 2000pps or 1.5Mpps",
            text.escape_debug()
        )
    })?;
    ensure!(
        !unit.is_empty() || rate.get() >= 1_000_000,
        "'{text}' needs a unit: write {text}pps for packets, or {text}bps for bits"
    );
    Ok(limit(rate))
}

pub(crate) fn port(text: &str) -> Result<Option<u16>> {
    number(text, 0..=u16::MAX).map(|port| (port != 0).then_some(port))
}

/// What `read` makes of `text`, or `None` if that is `word`.
pub(crate) fn unless<T>(
    word: &str,
    text: &str,
    read: impl FnOnce(&str) -> Result<T>,
) -> Result<Option<T>> {
    (!text.eq_ignore_ascii_case(word)).then(|| read(text)).transpose()
}

pub(crate) fn stall_threshold(text: &str) -> Result<Duration> {
    let allowed = Duration::from_nanos(100)..=Duration::from_secs(1);
    Some(duration(text)?)
        .filter(|span| allowed.contains(span))
        .context("it must be from 100ns to 1s")
}

/// Where to listen. A port alone is on the loopback address, and `:PORT` on all.
pub(crate) fn listener(text: &str) -> Result<std::net::SocketAddr> {
    let whole = match text.rsplit_once(':') {
        None => format!("127.0.0.1:{text}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        Some(("", port)) => format!("0.0.0.0:{port}"),
        Some(_) => text.to_owned(),
    };
    whole
        .parse()
        .ok()
        .with_context(|| format!("'{text}' is not an address and port, such as 127.0.0.1:9717"))
}
