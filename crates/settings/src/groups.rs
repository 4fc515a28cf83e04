//! Groups as they are typed: `ADDRESS[:PORT][/FORMAT][#TOS]`.

use std::fmt::Write;
use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail, ensure};
use ib2roce_core::wire::MgidFormat;
use ib2roce_core::{ConfigError, Flow, Group};

use crate::Settings;
use crate::units::number;

impl Settings {
    /// Adds a group, under the last `--mgid`, `--tos` and `--priority`. An error changes nothing.
    pub fn add_group(&mut self, text: &str, flow: Flow) -> Result<Group> {
        self.input.host.hurry();
        self.add_group_within(text.trim(), flow, self.config.max_groups)
    }

    pub(crate) fn add_group_within(
        &mut self,
        text: &str,
        flow: Flow,
        most: usize,
    ) -> Result<Group> {
        let mut group = self.read_group(text)?;
        group.flow = flow;
        group.lane = self.lane;
        // The last --priority so far, which in the end is that of NAKs.
        group.priority = self.config.pgm.nak_priority;
        ensure!(self.typed(group.address()).is_none(), ConfigError::Duplicate(group.address()));
        ensure!(
            self.config.groups.len() < most,
            "cannot add group '{text}': the limit is {most} groups (see --max-groups)"
        );
        self.config.groups.push(group);
        self.typed.insert(group.address(), text.to_owned());
        Ok(group)
    }

    /// Removes the group with the address that `text` names. An error changes nothing.
    pub fn remove_group(&mut self, text: &str) -> Result<Group> {
        self.input.host.hurry();
        let text = text.trim();
        let groups = &self.config.groups;
        // A host name may no longer stand for the address that it had when the group was added.
        let same_name = |group: &Group| {
            let typed = self.typed(group.address());
            typed.is_some_and(|typed| Parts::of(typed).host == Parts::of(text).host)
        };
        let index = match groups.iter().position(same_name) {
            Some(index) => index,
            None => {
                let address = self.read_group(text)?.address();
                let index = groups.iter().position(|group| group.address() == address);
                index.with_context(|| format!("there is no group {address}"))?
            }
        };
        let group = self.config.groups.remove(index);
        self.typed.remove(&group.address());
        Ok(group)
    }

    /// The group with this address, as it was typed.
    pub fn typed(&self, address: Ipv4Addr) -> Option<&str> {
        self.typed.get(&address).map(String::as_str)
    }

    fn read_group(&self, text: &str) -> Result<Group> {
        let read = || {
            let parts = Parts::of(text);
            ensure!(
                text.matches(':').count() <= 1,
                "groups are IPv4, written ADDRESS[:PORT][/FORMAT][#TOS]"
            );
            let mut group = Group::new(self.address(parts.host)?)?;
            group.port = parts.port.map_or(Ok(group.port), |service| self.service(service))?;
            group.format = parts.format.map_or(Ok(self.format), format)?;
            let class = |text| number(text, 1..=255).context("its TOS");
            group.traffic_class = parts.class.map_or(Ok(self.traffic_class), class)?;
            Ok(group)
        };
        read().with_context(|| format!("bad group '{text}'"))
    }

    fn address(&self, name: &str) -> Result<Ipv4Addr> {
        // The resolver would read 239.1.2 as 239.1.0.2, and 239.010.0.1 as octal.
        if is_numeric(name) {
            let address = name.parse().ok();
            return address
                .with_context(|| format!("'{name}' is not an IPv4 address such as 239.1.2.3"));
        }
        let address = self.input.host.address(name);
        address.with_context(|| format!("'{name}' is no IPv4 address, and no known host name (if the name server is slow, try again)"))
    }

    fn service(&self, name: &str) -> Result<u16> {
        if is_numeric(name) {
            return number(name, 0..=u16::MAX).context("its port");
        }
        let port = self.input.host.port(name);
        port.with_context(|| format!("'{name}' is no port number, and no known service name"))
    }
}

/// A group's text, cut up.
pub(crate) struct Parts<'a> {
    host: &'a str,
    pub(crate) port: Option<&'a str>,
    pub(crate) format: Option<&'a str>,
    pub(crate) class: Option<&'a str>,
}

impl Parts<'_> {
    pub(crate) fn of(text: &str) -> Parts<'_> {
        let (text, class) = suffix(text, '#');
        let (text, format) = suffix(text, '/');
        let (host, port) = suffix(text, ':');
        Parts { host, port, format, class }
    }
}

/// Reads the name of a format. Without one, the error is the list of formats.
pub(crate) fn format(text: &str) -> Result<MgidFormat> {
    if !text.is_empty() {
        let names: Vec<_> = MgidFormat::ALL.iter().map(MgidFormat::to_string).collect();
        let hint = || crate::spelling::hint(text, names.iter().map(String::as_str));
        return text.parse().map_err(|error| anyhow::anyhow!("{error}{}", hint()));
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
