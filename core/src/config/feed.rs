//! Feeds: named sets of groups that are limited and counted together.

use std::fmt;
use std::num::NonZeroU64;
use std::str::FromStr;
use std::time::Duration;

use arrayvec::ArrayString;
use ipnet::Ipv4Net;

/// The name of a feed. It needs no quoting in a shell, a log line, a metric or JSON.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FeedName(ArrayString<{ FeedName::LONGEST }>);

/// Text that cannot be a [`FeedName`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} cannot name a feed: give up to {longest} ASCII letters, digits, '-', '_' and '.', \
     with at least one letter, and a letter or digit first",
    longest = FeedName::LONGEST
)]
pub struct BadFeedName(String);

impl FeedName {
    /// The most characters.
    pub const LONGEST: usize = 64;

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether it is `default`, the feed of the groups that were given none.
    pub fn is_default(&self) -> bool {
        *self == FeedName::default()
    }
}

impl Default for FeedName {
    fn default() -> FeedName {
        FeedName(ArrayString::from("default").expect("it is short"))
    }
}

impl FromStr for FeedName {
    type Err = BadFeedName;

    /// The letter tells a name from a group or a number, and the first character from a flag.
    fn from_str(text: &str) -> Result<FeedName, BadFeedName> {
        let is_plain = text.starts_with(|it: char| it.is_ascii_alphanumeric())
            && text.contains(|it: char| it.is_ascii_alphabetic())
            && text.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it));
        let name = ArrayString::from(text).ok().filter(|_| is_plain);
        name.map(FeedName).ok_or_else(|| BadFeedName(text.to_owned()))
    }
}

impl fmt::Display for FeedName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for FeedName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

/// The most that a feed sends in each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RateLimit {
    /// Bits a second on the wire of the egress, headers and framing included.
    Bits(NonZeroU64),
    /// Packets a second.
    Packets(NonZeroU64),
}

/// As a config line has it: `2G`, `1500M` or `2000pps`.
impl fmt::Display for RateLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            RateLimit::Packets(rate) => write!(f, "{rate}pps"),
            RateLimit::Bits(rate) => {
                let units = [(1_000_000_000, "G"), (1_000_000, "M"), (1000, "K")];
                let whole = units.into_iter().find(|(size, _)| rate.get() % size == 0);
                let (size, unit) = whole.unwrap_or((1, ""));
                write!(f, "{}{unit}", rate.get() / size)
            }
        }
    }
}

/// What holds for all groups whose [`Group::feed`](crate::Group::feed) is this one's name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Feed {
    /// Its name.
    pub name: FeedName,
    /// Where its RoCE senders may be, besides where those of all groups may.
    pub sources: Vec<Ipv4Net>,
    /// Takes the place of [`Config::max_age`](crate::Config::max_age).
    pub max_age: Option<Duration>,
    /// What exceeds it waits in the ring. It gives the feed a lane of its own.
    pub rate_limit: Option<RateLimit>,
    /// No other feed shares its lane.
    pub own_lane: bool,
}

impl Feed {
    /// A feed without settings of its own.
    pub fn new(name: FeedName) -> Feed {
        Feed { name, sources: Vec::new(), max_age: None, rate_limit: None, own_lane: false }
    }

    /// Whether it asks for a lane to itself, or needs one for its rate limit.
    pub fn has_own_lane(&self) -> bool {
        self.own_lane || self.rate_limit.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_plain_text_and_no_group_number_or_flag() {
        for good in ["prices-a", "310a", "CME.310_B", &"x".repeat(64)] {
            assert_eq!(good.parse::<FeedName>().unwrap().as_str(), good);
        }
        let long = "x".repeat(65);
        for bad in
            ["", "239.1.1.1", "12", "-a", "a b", "a\"b", "a\\", "a\n", "\x1b[2Ja", "é", &long]
        {
            let message = bad.parse::<FeedName>().unwrap_err().to_string();
            assert!(!message.contains(char::is_control), "{message}");
        }
    }

    #[test]
    fn a_rate_limit_is_shown_in_its_largest_whole_unit() {
        let bits = |rate| RateLimit::Bits(NonZeroU64::new(rate).unwrap()).to_string();
        assert_eq!([2_000_000_000, 1_500_000_000, 1001].map(bits), ["2G", "1500M", "1001"]);
    }
}
