//! What abbreviated a released flag still does, whichever flags have joined it.

mod common;

use common::{BINARY, Site, outcome};

const BRIDGE: &str = "batch budget config cores cpus cq-entries debug device disable enable help \
    inbound lanes max-age max-groups metrics metrics-groups mgid moderation multicast outbound \
    peer pin poll port realtime recorder roce socket source spin stall-threshold standby state-dir \
    streams systemd test tos ttl verbose";

/// Each command that has the bridge's flags, with the released ones of its own.
const COMMANDS: [(&str, &str); 6] = [
    ("", "version"),
    ("check", "from-c hosts json rate size"),
    ("doctor", "json sysroot"),
    ("sim --live", "groups live profile rate seed size"),
    ("mcsender", "count duration json linger version window"),
    ("mclisten", "count duration json linger max-streams nak until-closed version"),
];

/// The flag that `start` stands for. Its error names it, and nothing runs.
fn flag_of(site: &Site, command: &str, start: &str) -> Option<String> {
    [format!("--{start}"), format!("--{start}=x")].into_iter().find_map(|word| {
        let mut program = site.command(BINARY);
        program.args(command.split_whitespace()).args([&word, "--help"]);
        let errors = outcome(&mut program).errors;
        let (_, name) = errors.lines().next()?.split_once(" for '--")?;
        Some(name.split([' ', '\'']).next()?.to_owned())
    })
}

#[test]
fn sim_keeps_its_abbreviations_beside_the_bridges_flags() {
    let site = Site::new();
    let released = "batch budget buffers call-cost cores doorbell-cost duration groups help jitter \
        jitter-cpu json lanes link live max-age moderation modes packet-cost pcap poll profile rate \
        seed size soak stall trace wire workload";
    let released: Vec<_> = released.split_whitespace().collect();
    for flag in released.iter().filter(|it| !["help", "live"].contains(it)) {
        let is_unique =
            |start: &&str| released.iter().filter(|it| it.starts_with(start)).count() == 1;
        for start in (1..flag.len()).map(|length| &flag[..length]).filter(is_unique) {
            assert_eq!(flag_of(&site, "sim", start).as_deref(), Some(*flag), "--{start}");
        }
    }
}

#[test]
fn no_later_flag_takes_an_abbreviation_from_a_released_one() {
    let site = Site::new();
    let shared = ib2roce_settings::command();
    let mut tried = 0;
    for (command, own) in COMMANDS {
        let released: Vec<_> = BRIDGE.split_whitespace().chain(own.split(' ')).collect();
        let help = outcome(site.command(BINARY).args(command.split_whitespace()).arg("--help")).out;
        let shown = help.split_whitespace().filter_map(|word| word.strip_prefix("--"));
        let shown = shown.map(|word| word.trim_end_matches(|it: char| !it.is_alphabetic()));
        let now = shown.chain(shared.get_arguments().filter_map(clap::Arg::get_long));
        let later: std::collections::BTreeSet<_> =
            now.filter(|it| !released.contains(it)).collect();
        for start in later.iter().flat_map(|flag| (1..flag.len()).map(|length| &flag[..length])) {
            if let [flag] =
                released.iter().filter(|it| it.starts_with(start)).collect::<Vec<_>>()[..]
            {
                let found = flag_of(&site, command, start);
                assert_eq!(found.as_deref(), Some(*flag), "{command} --{start}");
                tried += 1;
            }
        }
    }
    assert!(tried > 20, "{tried}");
    for (command, start, flag) in [
        ("", "pr", "priority"),
        ("", "ib-", "ib-mtu"),
        ("", "pro", "protocol"),
        ("check", "r", "roce"),
        ("check", "rate-", "rate-limit"),
    ] {
        assert_eq!(flag_of(&site, command, start).as_deref(), Some(flag), "{command} --{start}");
    }
}
