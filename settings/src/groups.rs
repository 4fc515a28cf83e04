//! Groups as they are typed: `ADDRESS[:PORT][/FORMAT][#TOS]`.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, bail, ensure};
use ib2roce_core::Group;
use ib2roce_core::wire::MgidFormat;

use crate::units::number;

/// Reads a two-way group. `format` and `traffic_class` apply unless the text has its own.
pub(crate) fn parse(text: &str, format: MgidFormat, traffic_class: u8) -> Result<Group> {
    let (text, own_class) = suffix(text, '#');
    let (text, own_format) = suffix(text, '/');
    ensure!(
        text.matches(':').count() <= 1,
        "groups are IPv4, written ADDRESS[:PORT][/FORMAT][#TOS]"
    );
    let (host, own_port) = suffix(text, ':');

    let mut group = Group::new(address(host)?)?;
    group.port = own_port.map_or(Ok(group.port), port)?;
    group.format = own_format.map_or(Ok(format), str::parse)?;
    group.traffic_class =
        own_class.map_or(Ok(traffic_class), |text| number(text, 1..=255).context("its TOS"))?;
    Ok(group)
}

/// Reads the argument of `--mgid`. Without one, the error is the list of formats.
pub(crate) fn format(text: &str) -> Result<MgidFormat> {
    if !text.is_empty() {
        return Ok(text.parse()?);
    }
    let mut list = "name a format. For 239.1.2.3:4711 they give".to_owned();
    for format in MgidFormat::ALL {
        write!(
            list,
            "\n  {format:5} {}",
            format.mgid(Ipv4Addr::new(239, 1, 2, 3), Group::DEFAULT_PORT)
        )?;
    }
    bail!(list)
}

fn suffix(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator).map_or((text, None), |(head, tail)| (head, Some(tail)))
}

fn is_numeric(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_digit() || c == '.')
}

fn address(host: &str) -> Result<Ipv4Addr> {
    // The resolver would read 239.1.2 as 239.1.0.2, and 239.010.0.1 as octal.
    if is_numeric(host) {
        return host
            .parse()
            .ok()
            .with_context(|| format!("'{host}' is not an IPv4 address such as 239.1.2.3"));
    }
    let mut found = dns_lookup::lookup_host(host)
        .with_context(|| format!("'{host}' is no IPv4 address, and no known host name"))?;
    let found = found
        .find_map(|address| if let IpAddr::V4(address) = address { Some(address) } else { None });
    found.with_context(|| format!("the host name '{host}' has no IPv4 address"))
}

fn port(service: &str) -> Result<u16> {
    if is_numeric(service) {
        return number(service, 0..=u16::MAX).context("its port");
    }
    let found = dns_lookup::getaddrinfo(None, Some(service), None)
        .ok()
        .and_then(|mut all| all.next()?.ok());
    Ok(found
        .with_context(|| format!("'{service}' is no port number, and no known service name"))?
        .sockaddr
        .port())
}
