use ib2roce_core::pgm::checksum_is_right;
use ib2roce_feed::ListenerReport;

use super::*;
use crate::listener::Sink;

/// Runs both until the listener is done, losing the multicast that `loses` picks and the NAKs
/// that `deaf` does. Returns the report, and when each NAK was sent, in milliseconds.
fn run(
    mut source: Source,
    mut loses: impl FnMut(&Sent) -> bool,
    mut deaf: impl FnMut() -> bool,
) -> (ListenerReport, Vec<u64>) {
    let mut sink = Sink::new(|config| (config.naks, config.until_closed) = (true, true));
    let mut naks = Vec::new();
    for millisecond in 0..20_000 {
        let now = at_ms(millisecond);
        if source.control.step(now).is_some() {
            sink.hear(source.until(now).iter().filter(|it| !loses(it)));
        }
        if sink.control.step(now).is_none() {
            return (sink.report(), naks);
        }
        while let Some(nak) = sink.control.poll_nak() {
            assert!(nak.to == SOURCE && nak.bytes[6..8] != [0, 0] && checksum_is_right(&nak.bytes));
            naks.push(millisecond);
            if !deaf() {
                source.control.handle_unicast(now, &nak.bytes);
            }
        }
    }
    panic!("the listener never ends");
}

fn original(lost: impl Fn(u32) -> bool) -> impl Fn(&Sent) -> bool {
    move |sent| sent.sequence(Kind::Odata).is_some_and(&lost)
}

fn one_in(period: u32) -> impl FnMut() -> bool {
    let mut count = 0;
    move || {
        count += 1;
        count % period == 0
    }
}

#[test]
fn the_first_and_the_last_packet_are_repaired() {
    let source = Source::new(|config| config.count = Some(50));
    let (report, naks) = run(source, original(|it| it == 1 || it == 50), || false);
    assert_eq!((report.total.received, report.total.repaired, naks.len()), (50, 2, 2));
    assert_eq!((report.failures.len(), report.repair_latency.unwrap().samples), (0, 2));
}

#[test]
fn a_long_gap_across_the_wrap_is_asked_for_in_lists() {
    let source = Source::new(|config| {
        (config.first, config.rate, config.count) = (u32::MAX - 5000, 1_000_000, Some(12_000));
    });
    let (report, naks) =
        run(source, original(|it| !(5000..u32::MAX - 4999).contains(&it)), || false);
    assert_eq!((report.total.missing, report.total.repaired), (0, 10_000));
    assert!((10_000 / 63..200).contains(&naks.len()), "{}", naks.len());
}

#[test]
fn repair_survives_the_loss_of_a_third_of_everything() {
    let (source, mut loses) = (Source::new(|config| config.count = Some(2000)), one_in(3));
    let (report, _) = run(source, |_| loses(), one_in(3));
    assert_eq!((report.total.received, report.total.missing), (2000, 0));
    assert!(report.total.repaired > 500);
}

#[test]
fn unanswered_naks_back_off_until_the_linger_is_over() {
    let source = Source::new(|config| config.count = Some(5));
    let (report, naks) = run(source, original(|it| it == 2), || true);
    let waits: Vec<_> = naks.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert_eq!(waits, [&[20, 40, 80, 160, 320][..], &[500; 18]].concat());
    assert_eq!(report.failures, ["missing 1 of 5 packets"]);
}

#[test]
fn what_has_left_the_window_is_given_up() {
    let source = Source::new(|config| (config.count, config.window) = (Some(500), Some(30)));
    let (report, naks) = run(source, original(|it| it == 2), || true);
    assert_eq!((naks, report.total.missing), (vec![103, 123], 1));
}

#[test]
fn a_gap_waits_for_the_first_spm() {
    let (source, lost) = (Source::new(|config| config.count = Some(50)), original(|it| it == 2));
    let unheard = |sent: &Sent| sent.packet().kind == Kind::Spm && sent.at < at_ms(149);
    let (report, naks) = run(source, |sent| lost(sent) || unheard(sent), || false);
    assert_eq!((naks, report.total.missing), (vec![150], 0));
}
