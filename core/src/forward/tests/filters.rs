//! The verdict on single packets.

use proptest::prelude::*;

use super::*;
use crate::Flow;
use crate::forward::admit::{Admission, Egress};
use crate::forward::{Classifier, Exception};
use crate::stats::DropReason::{self, *};
use crate::wire::MgidFormat;

const OWN: Qpn = Qpn(17);
const OUR_GID: &str = "fe80::1";
const SENDER: [u8; 4] = [198, 51, 100, 50];

/// Groups 239.1.0.0 (both ways), .1 (from InfiniBand only) and .2 (the kernel's MGID format).
fn config() -> Config {
    let mut groups = [0, 1, 2].map(|n| Group::new([239, 1, 0, n].into()).unwrap());
    (groups[1].flow, groups[2].format) = (Flow::From(Side::Ib), MgidFormat::Rdma);
    let peers = ["198.51.100.2", "fe80::2"].map(|peer| peer.parse().unwrap()).into();
    Config {
        groups: groups.into(),
        peers,
        sources: vec!["10.1.0.0/16".parse().unwrap()],
        ..Config::default()
    }
}

/// The classify and admit stages, towards an egress that has every address handle.
fn judge_raw(
    config: &Config,
    side: Side,
    packet: &Received,
    slot: &[u8],
) -> Result<(GroupId, usize), Exception> {
    let ports = PerSide([
        port(LinkLayer::InfiniBand, OUR_GID.parse().unwrap(), &["192.0.2.1/24", "172.16.0.1/16"]),
        port(
            LinkLayer::Ethernet,
            "198.51.100.1".parse().unwrap(),
            &["198.51.100.1/24", "172.16.9.1/24"],
        ),
    ]);
    let rules = Rules::new(config, &ports);
    let routes = Routes::of_all(config);
    let classifier = Classifier::new(&rules.filters[side], &routes, OWN);
    let (route, _, payload) = classifier.completion(side.usual_link_layer(), packet, slot)?;

    let mtus = [PerSide([4096, 1024])[side.other()]; 3].map(Into::into);
    let mut admission = Admission::new(config);
    admission.reachable.fill(true);
    let egress = Egress::new(&admission, &rules, &mtus);
    let admitted = egress.check(route.group, payload.len() as u16, true);
    admitted.map_err(|reason| Exception::Drop(Some(route.group), reason))?;
    Ok((route.group, payload.len()))
}

fn packet(source: Qpn, length: u32) -> Received {
    Received { source, length, ..arrival(Buffer::mint(1).1.remove(0)) }
}

fn judge(
    config: &Config,
    side: Side,
    source: Qpn,
    prefix: &[u8],
    payload: &[u8],
) -> Option<DropReason> {
    let slot = [prefix, payload].concat();
    let packet = packet(source, slot.len() as u32);
    match judge_raw(config, side, &packet, &slot) {
        Ok((group, length)) => {
            assert_eq!((group.0, length), (prefix[39].into(), payload.len()));
            None
        }
        Err(Exception::Drop(group, reason)) => {
            assert_eq!(group.is_none(), matches!(reason, Malformed | UnknownGroup));
            Some(reason)
        }
        Err(other) => panic!("{other:?}"),
    }
}

fn grh(hop_limit: u8, source: &str, mgid: &str) -> Vec<u8> {
    let [source, mgid] = [source, mgid].map(|gid| gid.parse::<Gid>().unwrap().0);
    [&[0x60, 0, 0, 0, 0, 0, 0x1b, hop_limit][..], &source, &mgid].concat()
}

#[test]
fn infiniband_headers() {
    const GROUP: &str = "ff15:a01b::1267:ef01:0";
    for (hop_limit, source, qpn, mgid, expected) in [
        (0, "fe80::9", OWN, GROUP, None),
        (255, "fe80::9", Qpn(5), GROUP, None),
        (0, OUR_GID, Qpn(5), GROUP, None),
        (0, "fe80::9", OWN, "ff15:a01b::1267:ef01:1", None),
        (0, "fe80::9", OWN, "ff12:4001:8001::f01:2", None),
        (1, OUR_GID, OWN, GROUP, Some(OwnEcho)),
        (1, "fe80::9", OWN, GROUP, Some(BridgedMarker)),
        (0, "fe80::2", OWN, GROUP, Some(BridgedPeer)),
        (0, "fe80::9", OWN, "ff15:a01b::1268:ef01:0", Some(UnknownGroup)),
        (0, "fe80::9", OWN, "ff15:401b:ffff::f01:2", Some(UnknownGroup)),
        (0, "fe80::9", OWN, "ff15:a01b::1267:ef01:3", Some(UnknownGroup)),
        (0, "fe80::9", OWN, "fe80:a01b::1267:ef01:0", Some(Malformed)),
    ] {
        assert_eq!(
            judge(&config(), Side::Ib, qpn, &grh(hop_limit, source, mgid), b"x"),
            expected,
            "{source} to {mgid}"
        );
    }
}

#[test]
fn roce_headers() {
    for (source, qpn, group, expected) in [
        (SENDER, OWN, 0, None),
        ([198, 51, 100, 1], Qpn(5), 0, None),
        ([172, 16, 9, 200], OWN, 0, None),
        ([10, 1, 255, 255], OWN, 2, None),
        ([198, 51, 100, 1], OWN, 0, Some(OwnEcho)),
        ([198, 51, 100, 2], OWN, 0, Some(BridgedPeer)),
        ([198, 51, 101, 50], OWN, 0, Some(ForeignSource)),
        ([10, 2, 0, 0], OWN, 0, Some(ForeignSource)),
        (SENDER, OWN, 1, Some(WrongDirection)),
        (SENDER, OWN, 3, Some(UnknownGroup)),
    ] {
        assert_eq!(
            judge(&config(), Side::Roce, qpn, &roce_prefix(source, [239, 1, 0, group]), b""),
            expected,
            "{source:?}"
        );
    }
}

#[test]
fn the_other_sides_mtu_is_the_limit() {
    let prefix = grh(0, "fe80::9", "ff15:a01b::1267:ef01:0");
    assert_eq!(
        [1024, 1025].map(|size| judge(&config(), Side::Ib, OWN, &prefix, &vec![9; size])),
        [None, Some(TooBig)]
    );
    assert_eq!(
        judge(&config(), Side::Roce, OWN, &roce_prefix(SENDER, [239, 1, 0, 0]), &[9; 4096]),
        None
    );
}

#[test]
fn nothing_is_forwarded_with_bridging_or_a_side_off() {
    let one_side = PerSide([None, Some(Default::default())]);
    for config in [Config { bridging: false, ..config() }, Config { ports: one_side, ..config() }] {
        assert_eq!(
            judge(&config, Side::Roce, OWN, &roce_prefix(SENDER, [239, 1, 0, 0]), b""),
            Some(BridgingOff)
        );
    }
}

proptest! {
    #[test]
    fn an_impossible_completion_is_malformed(length in prop_oneof![0..40_u32, 41..=u32::MAX], has_prefix: bool) {
        let packet = Received { has_prefix, ..packet(OWN, if has_prefix { length } else { 40 }) };
        let verdict = judge_raw(&config(), Side::Roce, &packet, &roce_prefix(SENDER, [239, 1, 0, 0]));
        prop_assert_eq!(verdict, Err(Exception::Drop(None, Malformed)));
    }
}
