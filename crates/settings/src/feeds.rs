//! `feed` sections, and the settings that apply to groups.

use std::collections::HashSet;
use std::mem::discriminant;

use anyhow::{Context, Result, bail, ensure};
use ib2roce_core::wire::MgidFormat;
use ib2roce_core::{Config, ConfigError, Feed, FeedName, Protocol};

use crate::Settings;
use crate::draft::Draft;
use crate::groups::Parts;
use crate::values;

/// What a group gets from the lines around it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Defaults {
    pub(crate) feed: FeedName,
    pub(crate) format: MgidFormat,
    pub(crate) traffic_class: u8,
    pub(crate) priority: u8,
    pub(crate) lane: Option<u8>,
    pub(crate) protocol: Option<Protocol>,
}

/// A new value for one of the [`Defaults`].
#[derive(Clone, Copy)]
pub(crate) enum Choice {
    Format(MgidFormat),
    TrafficClass(u8),
    Priority(u8),
    Lane(Option<u8>),
    Protocol(Protocol),
}

/// The section that is being read.
pub(crate) struct Section {
    pub(crate) name: FeedName,
    /// Its place in [`Config::feeds`].
    index: usize,
    /// The places of its groups in [`Config::groups`]. An included file's may lie between them.
    pub(crate) groups: Vec<usize>,
    /// The first of each kind.
    chosen: Vec<Choice>,
}

/// What is kept of each feed until all are read.
pub(crate) struct Declared {
    /// Its `feed` line or flag.
    place: String,
    /// It says `max-age 0`.
    never_sheds: bool,
}

impl Settings {
    /// What the next group of `feed` would get, if there is such a feed.
    pub(crate) fn defaults(&self, feed: FeedName) -> Option<Defaults> {
        if !feed.is_default() {
            return self.feeds.get(&feed).copied();
        }
        Some(self.outside())
    }

    pub(crate) fn outside(&self) -> Defaults {
        Defaults {
            feed: FeedName::default(),
            format: self.format,
            traffic_class: self.traffic_class,
            // The last one outside a section, which in the end is that of NAKs.
            priority: self.config.pgm.nak_priority,
            lane: self.lane,
            protocol: self.protocol,
        }
    }
}

impl Draft {
    /// `--feed`.
    pub(crate) fn open_section(&mut self, text: &str) -> Result<()> {
        let name: FeedName = text.parse()?;
        ensure!(
            !text.eq_ignore_ascii_case(FeedName::default().as_str()),
            "'{name}' is the feed of the groups outside any section: choose another name, or move \
             its groups above the first `feed`"
        );
        let index = self.declared.len();
        let defaults = Defaults { feed: name, ..self.settings.outside() };
        if self.settings.feeds.insert(name, defaults).is_some() {
            let first = self.place_of(|feed| feed.name == name).unwrap_or_default();
            bail!("feed {name} already has a section ({first}): join the two, or rename one");
        }
        ensure!(index < Config::MAX_FEEDS, "there are more than {} feeds", Config::MAX_FEEDS);
        let place = self.files.place().map_or(format!("--feed {name}"), ToString::to_string);
        self.declared.push(Declared { place, never_sheds: false });
        self.config().feeds.push(Feed::new(name));
        self.section = Some(Section { name, index, groups: Vec::new(), chosen: Vec::new() });
        Ok(())
    }

    /// Sets a value for later groups. A section's first one is also for its earlier groups.
    pub(crate) fn choose(&mut self, choice: Choice) -> Result<()> {
        let Settings { config, feeds, typed, format, traffic_class, lane, protocol, .. } =
            &mut self.settings;
        let Some(section) = &mut self.section else {
            choice.set(format, traffic_class, &mut config.pgm.nak_priority, lane, protocol);
            return Ok(());
        };
        let it = feeds.get_mut(&section.name).expect("an open section has its defaults");
        let Defaults { format, traffic_class, priority, lane, protocol, feed } = it;
        choice.set(format, traffic_class, priority, lane, protocol);
        let first = section.chosen.iter().find(|it| discriminant(*it) == discriminant(&choice));
        match (first, choice) {
            (Some(&Choice::Protocol(first)), Choice::Protocol(second)) if first != second => bail!(
                "feed {feed} already has the protocol {first}: start another feed for {second}"
            ),
            (Some(_), _) => return Ok(()),
            (None, _) => section.chosen.push(choice),
        }
        for &at in &section.groups {
            let it = &mut config.groups[at];
            let own = Parts::of(&typed[&it.address()]);
            if !matches!(
                (choice, own.format, own.class),
                (Choice::Format(_), Some(_), _) | (Choice::TrafficClass(_), _, Some(_))
            ) {
                let (format, class) = (&mut it.format, &mut it.traffic_class);
                choice.set(format, class, &mut it.priority, &mut it.lane, &mut it.protocol);
            }
        }
        Ok(())
    }

    /// The open section's feed, for the `setting` that only a feed has.
    pub(crate) fn feed(&mut self, setting: &str) -> Result<&mut Feed> {
        let section = self.section.as_ref().with_context(|| {
            format!("`{setting}` applies to a feed: put `feed NAME` before it and its groups")
        })?;
        Ok(&mut self.settings.config.feeds[section.index])
    }

    /// `--source`.
    pub(crate) fn source(&mut self, text: &str) -> Result<()> {
        let Config { feeds, sources, .. } = &mut self.settings.config;
        let sources = self.section.as_ref().map_or(sources, |it| &mut feeds[it.index].sources);
        sources.push(values::prefix(text)?);
        Ok(())
    }

    /// `--max-age`.
    pub(crate) fn max_age(&mut self, text: &str) -> Result<()> {
        let age = values::age(text)?;
        let Some(&Section { index, .. }) = self.section.as_ref() else {
            self.config().max_age = age;
            return Ok(());
        };
        self.config().feeds[index].max_age = age;
        self.declared[index].never_sheds = age.is_none();
        Ok(())
    }

    pub(crate) fn warn_of_empty_feeds(&mut self) {
        let config = &self.settings.config;
        let in_use: HashSet<_> = config.groups.iter().map(|group| group.feed).collect();
        let feeds = config.feeds.iter().zip(&self.declared);
        let empty = feeds.filter(|(feed, _)| !in_use.contains(&feed.name)).map(|(feed, it)| {
            format!("{}: feed {} has no groups: list them after it", it.place, feed.name)
        });
        empty.collect::<Vec<_>>().into_iter().for_each(|text| self.warn(text));
    }

    /// The lanes in all, which leave one at least to the groups that share theirs.
    pub(crate) fn count_lanes(&mut self) -> Result<usize> {
        let config = &self.settings.config;
        let own = config.own_lanes();
        let alone: HashSet<_> =
            config.feeds.iter().filter(|it| it.has_own_lane()).map(|it| it.name).collect();
        let least = own + usize::from(config.groups.iter().any(|it| !alone.contains(&it.feed)));
        let lanes = self.lanes.unwrap_or(config.workers + own).max(least);
        ensure!(
            lanes <= Config::MAX_LANES,
            "{own} feeds have rate-limit or own-lane, which makes {lanes} lanes, and the most is \
             {}: join some of those feeds",
            Config::MAX_LANES
        );
        if let Some(asked) = self.lanes.filter(|&asked| asked < lanes) {
            self.warn(format_args!(
                "--lanes {asked} is raised to {lanes}: it counts the lane of each feed with \
                 rate-limit or own-lane"
            ));
        }
        Ok(lanes)
    }

    /// [`Config::validate`], with the place of the feed that is at fault.
    pub(crate) fn validate(&self) -> Result<()> {
        let config = &self.settings.config;
        if let Some(it) = self.declared.iter().find(|it| it.never_sheds && config.max_age.is_some())
        {
            bail!(
                "{}: a feed cannot switch off the bridge's max-age: give it a long one, such as \
                 1h, or set max-age only in the feeds that need it",
                it.place
            );
        }
        let pins = config.groups.iter().map(|it| it.lane.map_or(0, usize::from));
        if let Some((at, lane)) = pins.enumerate().find(|&(_, lane)| lane >= config.lanes) {
            bail!(
                "{}: the group's lane is {lane}, and must be from 0 to {}: change `pin`, or give \
                 more `lanes`",
                self.origins[at],
                config.lanes - 1
            );
        }
        let Err(error) = config.validate() else { return Ok(()) };
        let place = match error {
            ConfigError::PinnedToOwnLane { feed, lane } => {
                let is_there = |it: Option<u8>| it.map(usize::from) == Some(lane);
                let other =
                    config.groups.iter().position(|it| it.feed != feed && is_there(it.lane));
                let places = self.place_of(|it| it.name == feed).zip(other);
                places.map(|(place, other)| format!("{place} and {}", self.origins[other]))
            }
            ConfigError::OwnLanePinnedTwice(feed) => self.place_of(|it| it.name == feed),
            ConfigError::MaxAge(max_age)
            | ConfigError::ModerationOutlastsMaxAge { max_age, .. } => {
                self.place_of(|it| it.max_age == Some(max_age))
            }
            _ => None,
        };
        let error = anyhow::Error::new(error);
        Err(place.into_iter().fold(error, anyhow::Error::context))
    }

    fn place_of(&self, is_it: impl Fn(&Feed) -> bool) -> Option<String> {
        let index = self.settings.config.feeds.iter().position(is_it)?;
        Some(self.declared[index].place.clone())
    }
}

impl Choice {
    /// A group, a section and the settings each keep these five in fields of their own.
    fn set(
        self,
        format: &mut MgidFormat,
        traffic_class: &mut u8,
        priority: &mut u8,
        lane: &mut Option<u8>,
        protocol: &mut Option<Protocol>,
    ) {
        match self {
            Choice::Format(it) => *format = it,
            Choice::TrafficClass(it) => *traffic_class = it,
            Choice::Priority(it) => *priority = it,
            Choice::Lane(it) => *lane = it,
            Choice::Protocol(it) => *protocol = Some(it),
        }
    }
}
