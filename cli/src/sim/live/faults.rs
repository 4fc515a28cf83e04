//! The console's `fault` command.

use std::fmt::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ib2roce_backend_sim::Fault::{self, *};
use ib2roce_backend_sim::live::Live;
use ib2roce_core::verbs::Cq;
use ib2roce_core::{Group, Side};

use crate::sim::bounded;
use crate::{options, units};

const DEFAULT_DURATION: Duration = Duration::from_secs(1);

/// What a fault is made from.
#[derive(Clone, Copy)]
enum Constructor {
    Plain(Fault),
    For(fn(Duration) -> Fault),
    On(fn(Side) -> Fault),
    OnFor(fn(Side, Duration) -> Fault),
    /// The same, and it can be aimed at a feed or a group.
    Aimed(fn(Side, Duration) -> Fault),
    Mtu,
    Peer,
}
use Constructor::*;

/// Each with its name, and what it does.
#[rustfmt::skip]
const FAULTS: &[(&str, Constructor, &str)] = &[
    ("stall", For(Stall), "the workers do not run"),
    ("port-flap", OnFor(PortFlap), "the link is down"),
    ("loss", Aimed(Loss), "the network loses a tenth of the packets"),
    ("corruption", Aimed(Corruption), "a tenth of them is damaged, and fails its CRC"),
    ("duplication", Aimed(Duplication), "a tenth of them arrives twice"),
    ("reordering", Aimed(Reordering), "a tenth of them is delayed past the rest of its burst"),
    ("pause", OnFor(Pause), "flow control stops the bridge's sending"),
    ("peer", Peer, "another bridge forwards every packet too"),
    ("manager-restart", For(ManagerRestart), "the subnet manager restarts, and forgets all joins"),
    ("manager-failover", Plain(ManagerFailover), "a standby subnet manager takes over"),
    ("refused-joins", For(|span| RefusedJoins(0, span)), "one group is dropped, and refused"),
    ("timed-out-joins", For(|span| TimedOutJoins(0, span)), "one is dropped, and joins time out"),
    ("lost-joins", For(|span| LostJoins(0, span)), "one is dropped, and joins get no answer"),
    ("lid-change", Plain(LidChange), "the InfiniBand port gets another LID"),
    ("gid-change", Plain(GidChange), "the RoCE port's GID moves in its table"),
    ("partition-change", On(PartitionChange), "the partition moves in the P_Key table"),
    ("address-loss", OnFor(AddressLoss), "the interface has no address"),
    ("bond-failover", On(BondFailover), "the interface gets another hardware address"),
    ("mtu-change", Mtu, "the port's MTU changes, permanently and without an event"),
    ("device-removal", OnFor(DeviceRemoval), "the device is gone"),
    ("send-error", On(SendError), "the next send fails"),
    ("queue-error", On(|side| QueueError(side, 0)), "the first lane's queue pair fails"),
    ("overrun", On(|side| Overrun(side, 0, Cq::Receive)), "its receive CQ overruns"),
    ("lost-completion", On(LostCompletion), "the next receive's completion vanishes"),
    ("refused-sends", On(|side| RefusedPosts(side, Cq::Send, 3)), "three posts of sends fail"),
    ("refused-receives", On(|side| RefusedPosts(side, Cq::Receive, 3)), "three of receives fail"),
    ("unknown-event", On(UnknownEvent), "an async event of an unknown type comes"),
    ("unknown-status", On(UnknownStatus), "a receive ends with an unknown status"),
    ("failed-call", Plain(FailedCall(0)), "the next call of the control path fails"),
];

impl Constructor {
    fn usage(self) -> &'static str {
        match self {
            Plain(_) => "",
            For(_) | Peer => "[DURATION]",
            On(_) => "[SIDE]",
            OnFor(_) => "[SIDE] [DURATION]",
            Aimed(_) => "[SIDE] [DURATION] [FEED]",
            Mtu => "[SIDE] BYTES",
        }
    }
}

fn list() -> String {
    let mut text = String::new();
    for (name, make, help) in FAULTS {
        _ = writeln!(text, "fault {:<37}{help}", format!("{name} {}", make.usage()));
    }
    text + "SIDE is ib (the default) or roce. DURATION is such as 20ms or 5s, and 1s by default.\n\
            FEED is a feed or a group: it alone is hit, by default on each side that sends it.\n"
}

/// The fault that `word` is the name of, or the start of no other's name.
fn find(word: &str) -> Result<(&'static str, Constructor, &'static str)> {
    let word = word.to_ascii_lowercase().replace('_', "-");
    let found: Vec<_> = FAULTS.iter().filter(|(name, ..)| name.starts_with(&word)).collect();
    let names = FAULTS.iter().map(|&(name, ..)| name);
    match (found.as_slice(), options::nearest(&word, names)) {
        ([fault], _) => Ok(**fault),
        ([], Some(near)) => bail!("there is no fault '{word}': did you mean {near}?"),
        ([], None) => bail!("there is no fault '{word}': `fault` alone lists them"),
        (several, _) => {
            let names: Vec<_> = several.iter().map(|&&(name, ..)| name).collect();
            bail!("'{word}' could be {}", names.join(" or "))
        }
    }
}

fn mtu(text: Option<&str>) -> Result<u16> {
    let mtu = text.and_then(|text| text.parse().ok());
    mtu.filter(|mtu| [256, 512, 1024, 2048, 4096].contains(mtu))
        .context("give the MTU: 256, 512, 1024, 2048 or 4096")
}

/// Injects what `parameters` ask for and says so, or lists the faults if they are empty.
pub(super) fn execute(live: &Live, groups: &[Group], parameters: &str) -> Result<String> {
    let mut words = parameters.split_whitespace();
    let Some(word) = words.next() else { return Ok(list()) };
    let (name, make, help) = find(word)?;
    let usage = || format!("fault {name} {}", make.usage()).trim_end().to_owned();

    let takes_side = matches!(make, On(_) | OnFor(_) | Aimed(_) | Mtu);
    let timed = matches!(make, For(_) | OnFor(_) | Aimed(_) | Peer);
    let mut side = None;
    let mut value = None;
    let mut target = None;
    for word in words {
        let lower = word.to_ascii_lowercase();
        let names_groups = matches!(make, Aimed(_)) && !super::named(groups, word).is_empty();
        // A feed may be called `ib` or `5s`. The first such word is the side or the duration.
        let is_taken = match &*lower {
            "ib" | "infiniband" | "roce" => side.is_some(),
            _ => value.is_some() || bounded(&lower).is_err(),
        };
        let fits = match &*lower {
            _ if names_groups && is_taken => target.replace(word).is_none(),
            "ib" | "infiniband" => takes_side && side.replace(Side::Ib).is_none(),
            "roce" => takes_side && side.replace(Side::Roce).is_none(),
            _ if matches!(make, Aimed(_)) && !looks_like_duration(word) => {
                bail!("there is no feed or group {word:?}: give `{}`", usage())
            }
            _ => (timed || matches!(make, Mtu)) && value.replace(lower).is_none(),
        };
        ensure!(fits, "'{word}' has no place in `{}`, where a side is ib or roce", usage());
    }
    let value = value.as_deref();
    let span = value.filter(|_| timed).map_or(Ok(DEFAULT_DURATION), bounded).with_context(usage)?;
    if let (Aimed(make), Some(target)) = (make, target) {
        let sides = aim(live, &super::named(groups, target), side, |side| make(side, span))?;
        let span = units::span(span);
        return Ok(format!(
            "{name} of {target} on {sides} for {span}: {help}. `sent` counts them\n"
        ));
    }
    let side = side.unwrap_or(Side::Ib);

    let mut text = name.to_owned();
    if takes_side {
        write!(text, " on {side}")?;
    }
    if timed {
        write!(text, " for {}", units::span(span))?;
    }
    write!(text, ": {help}")?;
    match make {
        Plain(fault) => live.inject(fault),
        For(make) => live.inject(make(span)),
        On(make) => live.inject(make(side)),
        OnFor(make) | Aimed(make) => live.inject(make(side, span)),
        Mtu => live.inject(MtuChange(side, mtu(value)?)),
        Peer => {
            let [ib, roce] = live.add_peer(span).0;
            write!(text, ", from {roce} on RoCE and {ib} on InfiniBand")?;
        }
    }
    Ok(text + "\n")
}

/// An address begins with a digit too, but has more dots.
fn looks_like_duration(word: &str) -> bool {
    word.starts_with(|it: char| it.is_ascii_digit() || "-.".contains(it))
        && word.matches('.').count() < 2
}

/// Impairs `groups` on `side`, or else wherever they are sent. Returns where that is.
fn aim(
    live: &Live,
    groups: &[&Group],
    side: Option<Side>,
    make: impl Fn(Side) -> Fault,
) -> Result<String> {
    let is_sent = |side: &Side| groups.iter().any(|group| group.flow.accepts(*side));
    let asked = Side::BOTH.into_iter().filter(|&it| side.is_none_or(|side| side == it));
    let sides: Vec<_> = asked.filter(is_sent).collect();
    ensure!(!sides.is_empty(), "it is not sent on that side: leave the side out");
    let addresses = groups.iter().map(|group| group.address()).collect();
    sides.iter().for_each(|&side| live.impair(make(side), &addresses));
    Ok(sides.iter().map(Side::to_string).collect::<Vec<_>>().join(" and "))
}

#[cfg(test)]
mod tests {
    use ib2roce_backend_sim::live::Traffic;
    use ib2roce_core::Flow;

    use super::*;

    fn fault(parameters: &str) -> Result<String, String> {
        let live = Live::new(Default::default(), 1, Traffic::new(0.0, 64));
        let groups = [(1, "Prices", Flow::From(Side::Roce)), (2, "ib", Flow::Both)].map(
            |(at, feed, flow)| {
                let mut group = Group::new([239, 0, 0, at].into()).unwrap();
                (group.feed, group.flow) = (feed.parse().unwrap(), flow);
                group
            },
        );
        execute(&live, &groups, parameters).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn every_listed_fault_is_found_by_its_name() {
        for (name, ..) in FAULTS {
            assert!(fault("").unwrap().contains(&format!("fault {name} ")));
            assert_eq!(find(name).unwrap().0, *name);
        }
    }

    #[test]
    fn the_answer_says_what_was_understood() {
        let flap = "port-flap on RoCE for 5 s: the link is down\n";
        assert_eq!(fault("port-flap roce 5s").unwrap(), flap);
        assert_eq!(fault(" PORT_F  5s RoCE").unwrap(), flap);
        assert!(fault("pause").unwrap().starts_with("pause on InfiniBand for 1 s"));
        for (parameters, start) in [
            ("loss Prices", "loss of Prices on RoCE for 1 s"),
            ("dup 239.0.0.2 2s", "duplication of 239.0.0.2 on InfiniBand and RoCE for 2 s"),
            ("loss ib", "loss on InfiniBand for 1 s"),
            ("loss roce ib", "loss of ib on RoCE"),
        ] {
            assert!(fault(parameters).unwrap().starts_with(start), "{parameters}");
        }
        assert!(fault("peer 2s").unwrap().contains("198.51.100.2 on RoCE"));
    }

    #[test]
    fn mistakes_are_explained() {
        for (parameters, complaint) in [
            ("stal1", "did you mean stall"),
            ("xyzzy", "lists them"),
            ("lo", "could be loss or lost-joins or lost-completion"),
            ("stall ib", "`fault stall [DURATION]`"),
            ("stall 20", "with a unit"),
            ("stall 2h", "one hour"),
            ("loss ib roce", "'roce' has no place"),
            ("loss prices", "no feed or group \"prices\""),
            ("loss 239.0.0.3", "no feed or group"),
            ("loss ib Prices", "not sent on that side"),
            ("port-flap 1s Prices", "'Prices' has no place"),
            ("lid-change 1s", "'1s' has no place"),
            ("mtu-change roce 1500", "1024, 2048"),
        ] {
            let error = fault(parameters).unwrap_err();
            assert!(error.contains(complaint), "{parameters}: {error}");
        }
    }
}
