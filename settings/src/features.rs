//! The features of `--enable` and `--disable`.

use std::io::{self, Write};
use std::num::NonZeroU32;

use anyhow::{Context, Result, bail};

use super::Settings;
use crate::units::number;

#[derive(Clone, Copy)]
enum Kind {
    Switch,
    /// The values of a bare `--enable` and a bare `--disable`, and the largest allowed.
    Number(u32, u32, u32),
}

struct Feature {
    name: &'static str,
    kind: Kind,
    default: &'static str,
    help: &'static str,
    /// `None` for a feature of the C tool that is accepted and does nothing.
    apply: Option<fn(&mut Settings, u32)>,
}

const fn ineffective(name: &'static str, kind: Kind) -> Feature {
    Feature { name, kind, default: "", help: "accepted, and has no effect", apply: None }
}

/// A name stands for the first feature that it is a prefix of. The C tool's come first, in an order
/// that keeps each of its abbreviations; new ones go at the end.
const FEATURES: &[Feature] = &[
    Feature {
        name: "bridging",
        kind: Kind::Switch,
        default: "on",
        help: "forward; when off, only join and count",
        apply: Some(|settings, on| settings.config.bridging = on != 0),
    },
    Feature {
        name: "drop",
        kind: Kind::Number(100, 0, u32::MAX),
        default: "0",
        help: "drop one packet in this many, to test the receivers",
        apply: Some(|settings, period| settings.config.drop_one_in = NonZeroU32::new(period)),
    },
    Feature {
        name: "hwrate",
        kind: Kind::Number(6, 0, 255),
        default: "0",
        help: "limit sends to this ibv_rate; 0 is the fabric's",
        apply: Some(|settings, rate| settings.config.static_rate = rate as u8),
    },
    Feature {
        name: "loopbackprev",
        kind: Kind::Switch,
        default: "on",
        help: "ask the adapter not to echo our sends",
        apply: Some(|settings, on| settings.config.block_loopback = on != 0),
    },
    ineffective("ppsdisplay", Kind::Switch),
    ineffective("statint", Kind::Number(60, 1, u32::MAX)),
    ineffective("latency", Kind::Switch),
    Feature {
        name: "loglevel",
        kind: Kind::Number(5, 3, 7),
        default: "6",
        help: "the syslog level up to which lines are logged",
        apply: Some(|settings, level| settings.log_level = level as u8),
    },
    Feature {
        name: "buffers",
        kind: Kind::Number(1_000_000, 10_000, u32::MAX),
        default: "65536 a lane",
        help: "buffers for all rings together",
        apply: Some(|settings, count| settings.config.buffers = Some(count)),
    },
    ineffective("huge", Kind::Switch),
    ineffective("mcqp", Kind::Number(0, 10, u32::MAX)),
    Feature {
        name: "pgm",
        kind: Kind::Switch,
        default: "on",
        help: "look at PGM headers, which origin_check needs",
        apply: Some(|settings, on| settings.pgm = on != 0),
    },
    ineffective("pgm_nak", Kind::Switch),
    ineffective("sendrate", Kind::Number(2, 0, u32::MAX)),
    ineffective("sendlen", Kind::Number(2, 0, 4096)),
    Feature {
        name: "origin_check",
        kind: Kind::Switch,
        default: "on",
        help: "drop PGM whose GSI says that it began on the other side",
        apply: Some(|settings, on| settings.config.origin_check = on != 0),
    },
    Feature {
        name: "ignore_overrun",
        kind: Kind::Switch,
        default: "off",
        help: "create CQs that stay usable after an overrun",
        apply: Some(|settings, on| settings.config.ignore_overrun = on != 0),
    },
];

/// `--enable`, which lists the features if it has no argument.
pub(crate) fn enable(settings: &mut Settings, text: &str) -> Result<()> {
    if text.starts_with(|c: char| !c.is_ascii_digit()) {
        return change(settings, text, true);
    }
    // The C tool takes only an attached argument, so in `-e 239.1.2.3` the address is a group.
    settings.positional.extend((!text.is_empty()).then(|| text.to_owned()));
    let mut out = io::stdout().lock();
    writeln!(out, "{:15} {:7} {:13} Meaning", "Feature", "Type", "Default")?;
    for Feature { name, kind, default, help, .. } in FEATURES {
        let kind = if matches!(kind, Kind::Switch) { "on/off" } else { "number" };
        writeln!(out, "{name:15} {kind:7} {default:13} {help}")?;
    }
    Ok(())
}

/// Applies `NAME[=VALUE]`. With a value, it makes no difference whether it was `enabled`.
pub(crate) fn change(settings: &mut Settings, text: &str, enabled: bool) -> Result<()> {
    let text = text.to_ascii_lowercase();
    let (name, value) =
        text.split_once('=').map_or((&*text, None), |(name, value)| (name, Some(value)));
    let Some(feature) =
        FEATURES.iter().find(|feature| !name.is_empty() && feature.name.starts_with(name))
    else {
        let names: Vec<_> = FEATURES.iter().map(|feature| feature.name).collect();
        bail!("there is no feature '{name}'. The features are {}", names.join(", "));
    };
    let value = match (feature.kind, value) {
        (Kind::Switch, None) => enabled.into(),
        (Kind::Switch, Some("on" | "enable" | "1")) => 1,
        (Kind::Switch, Some("off" | "disable" | "0")) => 0,
        (Kind::Switch, Some(other)) => bail!("{} is on or off, not '{other}'", feature.name),
        (Kind::Number(on, off, _), None) => {
            if enabled {
                on
            } else {
                off
            }
        }
        (Kind::Number(.., most), Some(digits)) => number(digits, 0..=most).context(feature.name)?,
    };
    match feature.apply {
        Some(apply) => apply(settings, value),
        None => settings.ineffective.push(feature.name),
    }
    Ok(())
}
