//! What some settings do differently than under the C tool.

use ib2roce_core::{PortChoice, Protocol, Side};

use crate::options::{Mode, Settings};

/// First what is read differently, then what runs differently. `words` is the command line.
pub(super) fn differences(settings: &Settings, words: &[String]) -> Vec<String> {
    let detached = words.windows(2).filter_map(|pair| {
        let (flag, value) = (&pair[0], &pair[1]);
        let abbreviates = |long: &str| flag.len() > 2 && long.starts_with(flag.as_str());
        let is_optional =
            flag == "-e" || flag == "-l" || abbreviates("--enable") || abbreviates("--mgid");
        (is_optional && value.starts_with(char::is_alphabetic))
            .then(|| format!("`{flag} {value}` works: the C tool needs the value attached"))
    });
    let behaviour = behaviour(settings).into_iter().filter(|(applies, _)| *applies);
    let behaviour = behaviour.map(|(_, text)| text.to_owned());
    detached.chain(settings.departures.iter().cloned()).chain(behaviour).collect()
}

/// Each difference, and whether these settings meet it.
fn behaviour(settings: &Settings) -> Vec<(bool, &'static str)> {
    let config = &settings.config;
    let has_pgm =
        config.pgm.track && config.groups.iter().any(|it| it.effective_protocol() == Protocol::Pgm);
    let choices = || Side::BOTH.into_iter().filter_map(|side| config.ports[side].as_ref());
    vec![
        (
            has_pgm && !config.pgm.strict,
            "Groups of format PORT forward what is not PGM, duplicates, and streams whose GSI is \
             not an address. The C tool drops these: `enable pgm_strict` does too",
        ),
        (
            has_pgm && config.pgm.relay_naks,
            "pgm_nak relays NAKs to their source. The C tool redirects them, and then loses them",
        ),
        (
            config.buffers.is_some(),
            "buffers is shared equally among the rings, at 4160 bytes each. The C tool has one \
             pool of 8 KiB buffers",
        ),
        (
            config.buffers.is_none(),
            "Each lane has 65,536 buffers of 4160 bytes. The C tool has one pool of 200,000 \
             buffers of 8 KiB",
        ),
        (
            settings.config.huge_pages,
            "With too few reserved huge pages, the buffers take transparent ones, with a warning",
        ),
        (
            config.workers > 1,
            "Groups go to the workers round-robin. The C tool fills one worker's QP first",
        ),
        (config.workers > 8, "There are more than 8 workers, which the C tool refuses"),
        (config.groups.len() > 1000, "There are more than 1000 groups, which the C tool refuses"),
        (
            choices().any(|choice| choice.device.is_some()),
            "A device's name must match in full, and a missing device stops start-up. The C tool \
             takes mlx5_1 for mlx5_10, and goes on without a missing InfiniBand device",
        ),
        (
            choices().any(|choice| *choice == PortChoice::default()),
            "A side that is not named and has no port stops start-up, unless it is switched off \
             with -. The C tool runs without forwarding",
        ),
        (
            choices().any(|choice| choice.interface.as_ref().is_some_and(|it| it.contains('.'))),
            "A child interface such as ib0.8001 is used, with its partition. The C tool uses its \
             parent",
        ),
        (
            settings.config.meter,
            "latency measures the workers' stalls. In the C tool it shows zeros",
        ),
        (
            settings.mode != Mode::Foreground,
            "The control socket has mode 0660, so bcom needs its owner or group. The C daemon \
             lets every user in",
        ),
        (
            true,
            "A port error or a change of subnet manager is repaired, and a port that is down is \
             waited for. The C tool exits",
        ),
    ]
}
