use ib2roce_core::pgm::checksum_is_right;

use super::*;

fn originals(sent: &[Sent]) -> usize {
    sequences(sent, Kind::Odata).len()
}

/// The trail and lead of each SPM, and whether it closes.
fn spms(sent: &[Sent]) -> Vec<(u32, u32, bool)> {
    let spm = |packet: Packet| match packet.body {
        Body::Spm { trail, lead, .. } => Some((trail, lead, packet.options.fin)),
        _ => None,
    };
    sent.iter().map(Sent::packet).filter_map(spm).collect()
}

/// A NAK for `first` and `second`, from a listener that writes no checksum.
fn nak(first: u32, second: u32) -> Vec<u8> {
    hex(&format!(
        "1267 aaaa 08 03 0000 c000020a0000 0000 {first:08x} 00010000 c000020a 00010000 ef010203 \
         0004000c 82080000 {second:08x}"
    ))
}

#[test]
#[cfg(target_endian = "little")]
fn packets_have_the_c_layout_with_true_lengths_and_checksums() {
    let mut source = Source::new(|config| config.count = Some(2));
    source.control.set_epoch(Duration::from_nanos(0x1122_3344_0000_0000));
    let mut sent = source.until(at_ms(101));
    for Sent { bytes, .. } in &mut sent {
        assert!(bytes[6..8] != [0, 0] && checksum_is_right(bytes));
        bytes[6..8].fill(0);
    }
    let label = "a20c0000 6d6373656e646572";
    let spm = |rest: &str| hex(&format!("aaaa 1267 00 01 0000 c000020a0000 0000 {rest} {label}"));
    let data = |rest: &str, stamp: &str| {
        let payload = format!("3fb3add3 aaaa0201 {stamp}44332211 616c706861{}", "00".repeat(35));
        hex(&format!("aaaa 1267 04 01 0000 c000020a0000 0038 {rest} {payload}"))
    };
    assert_eq!(sent[0].bytes, spm("00000001 00000001 00000000 00010000 c000020a 00040010"));
    let later: Vec<_> = sent[4..].iter().map(|it| it.bytes.clone()).collect();
    let expected = [
        data("00000001 00000001 00040008 8d040000", "00e1f505"),
        spm("00000005 00000001 00000001 00010000 c000020a 00040010"),
        data("00000002 00000001 80040004", "40230506"),
        spm("00000006 00000001 00000002 00010000 c000020a 00040014 0e040000"),
    ];
    assert_eq!(later, expected);
}

#[test]
fn padding_is_zeros_that_count_as_data_and_stops_at_the_mtu() {
    for (length, expected) in [(0, 84), (333, 333), (4096, MTU)] {
        let sent = Source::new(|config| config.length = length).until(at_ms(101));
        let Sent { bytes, .. } = sent.last().unwrap();
        assert_eq!(bytes.len(), expected);
        assert_eq!(bytes[14..16], (expected as u16 - 28).to_be_bytes());
        assert!(bytes[84..].iter().all(|&byte| byte == 0) && checksum_is_right(bytes));
    }
}

#[test]
fn rate_and_duration_give_the_count_exactly() {
    for rate in [1, 7, 30_011] {
        let mut source = Source::new(|config| {
            (config.groups, config.rate, config.duration) = (groups(3), rate, Some(ms(2000)));
        });
        assert_eq!(originals(&source.until(at_ms(3000))), 3 * 2 * rate as usize);
    }
}

#[test]
fn a_short_stall_is_made_up_for_and_a_long_one_is_not() {
    let mut source = Source::new(|_| {});
    source.until(at_ms(200));
    source.now = at_ms(215);
    assert_eq!(originals(&source.until(at_ms(215))), 15);
    source.now = at_ms(5215);
    assert_eq!(originals(&source.until(at_ms(5215))), 22);
    assert_eq!(originals(&source.until(at_ms(5315))), 100);
    assert_eq!(source.control.report(&source.worker).seconds_behind, 4.978);
}

#[test]
fn a_pause_keeps_the_stream_and_its_spms() {
    let mut source = Source::new(|_| {});
    source.until(at_ms(109));
    source.control.set_load(0, 0);
    source.until(at_ms(2000));
    let paused = source.until(at_ms(5000));
    assert_eq!((paused.len(), spms(&paused)), (3, vec![(1, 10, false); 3]));
    source.control.set_load(100, 0);
    assert_eq!(sequences(&source.until(at_ms(5025)), Kind::Odata), [11, 12, 13]);
}

#[test]
fn repairs_are_the_originals_as_long_as_the_window_holds_them() {
    let mut source = Source::new(|config| (config.window, config.length) = (Some(10), 200));
    let sent = source.until(at_ms(124));
    source.control.set_load(0, 500);
    assert_eq!(spms(&source.until(at_ms(150))), [(16, 25, false)]);
    source.control.handle_unicast(source.now, &nak(15, 16));
    source.control.handle_unicast(source.now, &nak(25, 26));
    let answer = source.until(at_ms(150));
    let kinds: Vec<_> = answer.iter().map(|it| it.packet().kind).collect();
    assert_eq!(kinds, [Kind::Ncf, Kind::Rdata, Kind::Ncf, Kind::Rdata]);
    assert_eq!(answer[0].bytes[8..], nak(15, 16)[8..]);
    for (repair, sequence) in [(&answer[1], 16), (&answer[3], 25)] {
        let original = sent.iter().find(|it| it.sequence(Kind::Odata) == Some(sequence)).unwrap();
        assert_eq!(repair.sequence(Kind::Rdata), Some(sequence));
        assert_eq!(repair.bytes[24..], original.bytes[24..]);
    }
    let report = source.control.report(&source.worker);
    assert_eq!((report.naks, report.repairs, report.unrepairable), (2, 2, 2));
}

#[test]
fn foreign_naks_are_counted_and_a_flood_does_not_starve_the_data() {
    let mut source = Source::new(|_| {});
    source.until(at_ms(110));
    // Another source port, a checksum, an NCF, another GSI and another group.
    for (at, byte) in [(2, 0), (6, 1), (4, 10), (8, 10), (35, 9)] {
        let mut foreign = nak(1, 2);
        foreign[at] = byte;
        source.control.handle_unicast(source.now, &foreign);
    }
    (0..1030).for_each(|_| source.control.handle_unicast(source.now, &nak(1, 2)));
    source.now = at_ms(120);
    assert_eq!(originals(&source.until(source.now)[..20]), 10);
    let report = source.control.report(&source.worker);
    assert_eq!((report.naks_foreign, report.naks, report.naks_dropped), (5, 1030, 6));
}

#[test]
fn it_repeats_its_closing_spm_and_each_nak_prolongs_the_linger() {
    let mut source = Source::new(|config| config.count = Some(5));
    let closing = spms(&source.until(at_ms(140)));
    assert_eq!(closing[closing.len() - 3..], [(1, 5, true); 3]);
    assert_eq!(source.control.step(at_ms(140)), Some(at_ms(2140)));
    source.control.handle_unicast(at_ms(2000), &nak(4, 5));
    assert_eq!(source.control.step(at_ms(2140)), Some(at_ms(4000)));
    assert!(spms(&source.until(at_ms(4000))).len() > 15);
    assert_eq!(source.control.step(at_ms(4000)), None);
}

#[test]
fn a_stop_ends_it_even_if_the_worker_cannot_send() {
    let mut source = Source::new(|config| config.count = Some(5));
    source.control.stop(at_ms(500));
    assert!(source.control.step(at_ms(2499)).is_some());
    assert_eq!(source.control.step(at_ms(2500)), None);
    assert_eq!(source.control.report(&source.worker).failures, ["sent 0 of 5 packets"]);
}

#[test]
fn a_group_that_cannot_be_sent_to_holds_up_no_other_and_resumes_with_an_spm() {
    let mut source = Source::new(|config| config.groups = groups(2));
    for now in (0..110).map(at_ms) {
        while let Offer::Packet(group) = source.worker.offer(now) {
            match group {
                GroupId(0) => _ = source.worker.write(now, &mut [0; MTU]),
                _ => assert!(source.worker.unreachable(now)),
            }
        }
    }
    let report = source.control.report(&source.worker);
    assert_eq!((report.sent, report.unsent, report.failures.len()), (10, 9, 1));
    source.now = at_ms(109);
    let sent = source.until(at_ms(109) + Duration::from_micros(500));
    assert!(sent.iter().all(|it| it.group == GroupId(1)));
    assert_eq!((spms(&sent[..1]), sequences(&sent, Kind::Odata)), (vec![(1, 0, false)], vec![1]));
}
