//! Groups as they are typed: `ADDRESS[:PORT][/FORMAT][#TOS]`.

use std::fmt::Write;
use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail, ensure};
use ib2roce_core::wire::MgidFormat;
use ib2roce_core::{ConfigError, FeedName, Flow, Group};

use crate::Settings;
use crate::feeds::Defaults;
use crate::spelling::hint;
use crate::units::number;

impl Settings {
    /// Adds one group outside any feed, under the last `--mgid`, `--tos`, `--priority`, `--pin` and
    /// `--protocol`. An error changes nothing.
    pub fn add_group(&mut self, text: &str, flow: Flow) -> Result<Group> {
        ensure!(expand(text.trim())?.len() == 1, "'{}' is a range: give one group", text.trim());
        Ok(self.add_groups(text, flow, FeedName::default())?[0])
    }

    /// Adds a group or a range of them, as a line at the end of the section of `feed` would. With
    /// [`FeedName::default`], that is outside any section. An error changes nothing.
    pub fn add_groups(&mut self, text: &str, flow: Flow, feed: FeedName) -> Result<Vec<Group>> {
        self.input.host.hurry();
        self.add_groups_within(text.trim(), flow, feed, self.config.max_groups)
    }

    pub(crate) fn add_groups_within(
        &mut self,
        text: &str,
        flow: Flow,
        feed: FeedName,
        most: usize,
    ) -> Result<Vec<Group>> {
        let defaults = self.defaults(feed).with_context(|| {
            let hint = hint(feed.as_str(), self.config.feeds.iter().map(|it| it.name.as_str()));
            format!("there is no feed {feed}: a feed starts with `feed NAME` in the config{hint}")
        })?;
        let (mut groups, texts) = self.read_groups(text, defaults)?;
        for group in &mut groups {
            group.flow = flow;
            ensure!(self.typed(group.address()).is_none(), ConfigError::Duplicate(group.address()));
        }
        ensure!(
            self.config.groups.len() + groups.len() <= most,
            "cannot add group '{text}': the limit is {most} groups (see --max-groups)"
        );
        self.config.groups.extend(&groups);
        self.typed.extend(groups.iter().map(Group::address).zip(texts));
        Ok(groups)
    }

    /// Removes a group, or a range of them that are all there. An error changes nothing.
    pub fn remove_groups(&mut self, text: &str) -> Result<Vec<Group>> {
        if expand(text.trim())?.len() == 1 {
            return self.remove_group(text).map(|group| vec![group]);
        }
        self.input.host.hurry();
        let (range, _) = self.read_groups(text.trim(), self.outside())?;
        if let Some(absent) = range.iter().find(|it| self.typed(it.address()).is_none()) {
            bail!("there is no group {}", absent.address());
        }
        range.iter().for_each(|group| _ = self.typed.remove(&group.address()));
        let range = range[0].address()..=range[range.len() - 1].address();
        Ok(self.config.groups.extract_if(.., |it| range.contains(&it.address())).collect())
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
                let (groups_read, _) = self.read_groups(text, self.outside())?;
                let [group] = groups_read[..] else { bail!("'{text}' is a range: give one group") };
                let address = group.address();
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

    /// The groups of `text`, and the text of each.
    fn read_groups(&self, text: &str, defaults: Defaults) -> Result<(Vec<Group>, Vec<String>)> {
        let texts = expand(text)?;
        let groups = texts.iter().map(|text| self.read_group(text, defaults));
        Ok((groups.collect::<Result<_>>().with_context(|| bad_group(text))?, texts))
    }

    fn read_group(&self, text: &str, defaults: Defaults) -> Result<Group> {
        let parts = Parts::of(text);
        ensure!(
            text.matches(':').count() <= 1,
            "groups are IPv4, written ADDRESS[:PORT][/FORMAT][#TOS]"
        );
        let mut group = Group::new(self.address(parts.host)?)?;
        group.port = parts.port.map_or(Ok(group.port), |service| self.service(service))?;
        group.format = parts.format.map_or(Ok(defaults.format), format)?;
        let class = |text| number(text, 1..=255).context("its TOS");
        group.traffic_class = parts.class.map_or(Ok(defaults.traffic_class), class)?;
        group.priority = defaults.priority;
        group.lane = defaults.lane;
        group.protocol = defaults.protocol;
        group.feed = defaults.feed;
        Ok(group)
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
    pub(crate) host: &'a str,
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
        let hint = || hint(text, names.iter().map(String::as_str));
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

fn expand(text: &str) -> Result<Vec<String>> {
    crate::range::expand(text).with_context(|| bad_group(text))
}

fn bad_group(text: &str) -> String {
    format!("bad group '{}'", text.escape_debug())
}

fn suffix(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator).map_or((text, None), |(head, tail)| (head, Some(tail)))
}

fn is_numeric(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_digit() || c == '.')
}
