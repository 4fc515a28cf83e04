//! The console's `fault` command.

use std::fmt::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ib2roce_backend_sim::Fault::{self, *};
use ib2roce_backend_sim::live::Live;
use ib2roce_core::Side;
use ib2roce_core::verbs::Cq;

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
    Mtu,
    Peer,
}
use Constructor::*;

/// Each with its name, and what it does.
#[rustfmt::skip]
const FAULTS: &[(&str, Constructor, &str)] = &[
    ("stall", For(Stall), "the workers do not run"),
    ("port-flap", OnFor(PortFlap), "the link is down"),
    ("loss", OnFor(Loss), "the network loses a tenth of the packets"),
    ("corruption", OnFor(Corruption), "a tenth of them is damaged, and fails its CRC"),
    ("duplication", OnFor(Duplication), "a tenth of them arrives twice"),
    ("reordering", OnFor(Reordering), "a tenth of them is delayed past the rest of its burst"),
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
            Mtu => "[SIDE] BYTES",
        }
    }
}

fn list() -> String {
    let mut text = String::new();
    for (name, make, help) in FAULTS {
        _ = writeln!(text, "fault {:<34}{help}", format!("{name} {}", make.usage()));
    }
    text + "SIDE is ib (the default) or roce. DURATION is such as 20ms or 5s, and 1s by default.\n"
}

/// The fault that `word` is the name of, or the start of no other's name.
fn find(word: &str) -> Result<(&'static str, Constructor, &'static str)> {
    let word = word.replace('_', "-");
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
pub(super) fn execute(live: &Live, parameters: &str) -> Result<String> {
    let parameters = parameters.to_ascii_lowercase();
    let mut words = parameters.split_whitespace();
    let Some(word) = words.next() else { return Ok(list()) };
    let (name, make, help) = find(word)?;
    let usage = || format!("fault {name} {}", make.usage()).trim_end().to_owned();

    let takes_side = matches!(make, On(_) | OnFor(_) | Mtu);
    let timed = matches!(make, For(_) | OnFor(_) | Peer);
    let mut side = None;
    let mut value = None;
    for word in words {
        let fits = match word {
            "ib" | "infiniband" => takes_side && side.replace(Side::Ib).is_none(),
            "roce" => takes_side && side.replace(Side::Roce).is_none(),
            _ => (timed || matches!(make, Mtu)) && value.replace(word).is_none(),
        };
        ensure!(fits, "'{word}' has no place in `{}`, where a side is ib or roce", usage());
    }
    let side = side.unwrap_or(Side::Ib);
    let span = value.filter(|_| timed).map_or(Ok(DEFAULT_DURATION), bounded).with_context(usage)?;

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
        OnFor(make) => live.inject(make(side, span)),
        Mtu => live.inject(MtuChange(side, mtu(value)?)),
        Peer => {
            let [ib, roce] = live.add_peer(span).0;
            write!(text, ", from {roce} on RoCE and {ib} on InfiniBand")?;
        }
    }
    Ok(text + "\n")
}

#[cfg(test)]
mod tests {
    use ib2roce_backend_sim::live::Traffic;

    use super::*;

    fn fault(parameters: &str) -> Result<String, String> {
        let live = Live::new(Default::default(), 1, Traffic::new(0.0, 64));
        execute(&live, parameters).map_err(|error| format!("{error:#}"))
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
            ("lid-change 1s", "'1s' has no place"),
            ("mtu-change roce 1500", "1024, 2048"),
        ] {
            let error = fault(parameters).unwrap_err();
            assert!(error.contains(complaint), "{parameters}: {error}");
        }
    }
}
