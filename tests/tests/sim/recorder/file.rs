//! Files that were stored, damaged or cut short.

use ib2roce_backend_sim::Fault;
use ib2roce_core::Side;
use ib2roce_recorder::{Error, Question, Recording, Report};
use serde_json::{Value, json};

use super::rig::{Rig, answer, verdicts};
use crate::ms;

/// Written by release 0.1.0, from the run of [`every_kind`]. It must open in every later release,
/// so it is never written anew: a new format gets a sample of its own.
const VERSION_1: &[u8] = include_bytes!("../../../stored/recorder-1.rec");

/// From the run of `feeds::each_incident_has_every_feed_that_it_touched`, and as lasting.
const VERSION_2: &[u8] = include_bytes!("../../../stored/recorder-2.rec");

const VERDICTS: [&str; 6] =
    ["upstream", "stall", "blocked_egress", "reordered?", "dropped", "down"];

fn incidents(bytes: &[u8]) -> Value {
    answer(&Recording::parse(bytes).unwrap(), Question::Incidents(None))
}

#[test]
fn every_kind() {
    let mut rig = Rig::new(|_| {});
    rig.set_counter(Side::Roce, "counters/port_xmit_wait", 0);
    let troubles: [fn(&mut Rig); 6] = [
        |rig| rig.lose(7),
        |rig| rig.stall(ms(40)),
        |rig| {
            rig.set_counter(Side::Roce, "counters/port_xmit_wait", 9);
            rig.pause(ms(40));
        },
        |rig| {
            rig.sequence += 2;
            [1, 2].into_iter().for_each(|back| rig.send(rig.sequence - back));
        },
        |rig| {
            rig.inject(Fault::UnknownStatus(Side::Ib));
            rig.flow(ms(10));
        },
        |rig| rig.inject(Fault::PortFlap(Side::Ib, ms(30))),
    ];
    for trouble in troubles {
        rig.flow(ms(10));
        trouble(&mut rig);
        rig.rest(ms(2500));
    }
    assert_eq!(verdicts(&rig.report()), VERDICTS);
}

#[test]
fn a_stored_file_of_version_1_says_what_it_always_did() {
    let report = incidents(VERSION_1);
    assert_eq!(verdicts(&report), VERDICTS);
    for (pointer, value) in [
        ("/started", json!("2030-01-02T09:30:00.000000Z")),
        ("/format_version", json!(1)),
        ("/state", json!("interrupted")),
        ("/incidents/2/feeds/0/name", json!("default")),
        ("/incidents/2/feeds/0/missing", json!(544)),
        ("/incidents/2/feeds/0/accuracy", json!("exact")),
        ("/caveats", json!([])),
        ("/incidents/0/ranges/0/last", json!(206)),
        ("/incidents/4/reason", json!("receive_failed")),
        ("/stalls/0/length_ns", json!(40_076_120)),
        ("/port_counters/1/grown/port_xmit_wait", json!(9)),
        ("/config/ports/0/ring_buffers", json!(256)),
        ("/config/groups/0/address", json!("239.1.0.0")),
        ("/events/2/text", json!("all groups joined (1)")),
    ] {
        assert_eq!(report.pointer(pointer), Some(&value), "{pointer}");
    }
}

#[test]
fn a_stored_file_of_version_2_says_what_it_always_did() {
    let report = incidents(VERSION_2);
    assert_eq!(verdicts(&report), ["upstream", "stall", "down"]);
    for (pointer, value) in [
        ("/format_version", json!(2)),
        ("/caveats", json!([])),
        ("/incidents/0/feeds/0/name", json!("itch")),
        ("/incidents/0/feeds/0/messages", json!(300)),
        ("/incidents/0/feeds/1/groups/149/missing", json!(2)),
        ("/incidents/2/feeds/1/down_groups", json!(150)),
        ("/config/groups/299/feed", json!("raw")),
    ] {
        assert_eq!(report.pointer(pointer), Some(&value), "{pointer}");
    }
}

#[test]
fn a_feeds_name_from_a_file_stays_text() {
    let mut entries = include_bytes!("../../../../fuzz/seeds/recorder/feeds").to_vec();
    let at = entries.windows(6).position(|it| it == b"prices").unwrap();
    entries[at..at + 6].copy_from_slice(b"\x1b[2J\n!");
    let file = ib2roce_tests::fuzz::recording_of(VERSION_2, &entries);
    let report = Report::new(&Recording::parse(&file).unwrap(), Question::Incidents(None));
    assert!(report.to_string().contains("\n  ??2J??: "), "{report}");
}

#[test]
fn a_later_version_and_a_bad_header_are_refused() {
    let with = |at: usize, byte| {
        let mut bytes = VERSION_1.to_vec();
        bytes[at] = byte;
        Recording::parse(&bytes).unwrap_err()
    };
    assert!(matches!(with(0, b'x'), Error::Foreign));
    assert!(matches!(with(12, 3), Error::Version(3)));
    assert!(matches!(with(45, 0xff), Error::Header));
    assert!((0..60).all(|length| Recording::parse(&VERSION_1[..length]).is_err()));
}

#[test]
fn damage_is_owned_up_to_and_makes_no_false_verdict() {
    let whole = incidents(VERSION_1);
    let used = (256..VERSION_1.len()).filter(|&at| VERSION_1[at] != 0).step_by(97);
    let flipped = used.map(|at| {
        let mut bytes = VERSION_1.to_vec();
        bytes[at] ^= 0x10;
        bytes
    });
    let cut = (256..VERSION_1.len()).step_by(4999).map(|length| VERSION_1[..length].to_vec());
    for bytes in flipped.chain(cut) {
        let report = Report::new(&Recording::parse(&bytes).unwrap(), Question::Incidents(None));
        let report = serde_json::to_value(report).unwrap();
        assert!(report["caveats"] != json!([]) || verdicts(&report) == VERDICTS, "{report:#}");
        for incident in report["incidents"].as_array().unwrap() {
            let agrees = |truth: &Value| {
                truth["verdict"] == incident["verdict"]
                    && truth["from"].as_str() <= incident["to"].as_str()
                    && incident["from"].as_str() <= truth["to"].as_str()
            };
            let is_true = whole["incidents"].as_array().unwrap().iter().any(agrees);
            assert!(is_true || incident["certain"] == false, "{incident:#}");
        }
    }
}

#[test]
fn entries_with_any_values_are_reported_on() {
    let old = include_bytes!("../../../../fuzz/seeds/recorder/incidents");
    let new = include_bytes!("../../../../fuzz/seeds/recorder/feeds");
    let places = |seed: &'static [u8]| (0..seed.len()).step_by(11).map(move |at| (seed, at));
    for (seed, at) in places(old).chain(places(new)) {
        let mut entries = seed.to_vec();
        // Zero, and the largest numbers of 32 and 64 bits.
        let values: [&[u8]; 3] =
            [&[0], &[255, 255, 255, 255, 15], &[255, 255, 255, 255, 255, 255, 255, 255, 255, 1]];
        let end = seed[at..].iter().position(|&byte| byte < 128).map_or(at, |length| at + length);
        entries.splice(at..=end, values[at % 3].iter().copied());
        ib2roce_tests::fuzz::recorder(&entries);
    }
}
