//! The bridge's rules, applied to whole frames: what it would have sent for what a capture holds.
//!
//! The verdict comes from the rules of the data plane, and the addressing from the control plane's.
//! All that is here is the part of the two adapters.

use std::fmt;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

#[doc(hidden)]
pub use crate::compat::Fate;
use crate::forward::{Classifier, Exception, IngressFilter, PortRules, Routes};
use crate::stats::DropReason;
use crate::verbs::{Lid, LinkLayer, Path, Qpn};
use crate::wire::{
    Deth, Envelope, Frame, FrameError, Gid, MAX_PAYLOAD, MgidFormat, PREFIX_LEN, Prefix, Source,
};
use crate::{Config, ConfigError, Group, Side};

/// The ports of the bridge that is imagined. The IPv4 address is one that is kept for documentation.
const IB_GID: Gid = Gid(0xfe80_0000_0000_0000_0200_0000_0000_0001_u128.to_be_bytes());
const ROCE_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 254);

/// What becomes of one frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Outcome {
    /// The bridge sends it on.
    Forwarded,
    /// The bridge receives it and drops it.
    Dropped(DropReason),
    /// It is not InfiniBand transport.
    OtherTraffic,
    /// It is RDMA, but not a UD send to a group.
    NotMulticast,
    /// It is on the fabric that is being translated to.
    WrongFabric,
    /// It is multicast over IPv6 or RoCEv1, or its MGID stands for no IPv4 group.
    Unsupported,
    /// Its Q_Key is not the bridge's, so the adapter drops it.
    WrongQkey,
    /// The capture has only part of it.
    Truncated,
    /// A CRC or checksum is wrong, so the adapter drops it.
    BadCrc,
}

impl Outcome {
    /// The name in reports and JSON, and what it means.
    pub fn describe(self) -> (&'static str, &'static str) {
        match self {
            Outcome::Forwarded => ("forwarded", "the bridge sends it on"),
            Outcome::Dropped(reason) => (reason.name(), reason.meaning()),
            Outcome::OtherTraffic => ("other_traffic", "it is not RDMA"),
            Outcome::NotMulticast => ("not_multicast", "it is RDMA, but not a UD send to a group"),
            Outcome::WrongFabric => ("wrong_fabric", "it is on the fabric that --to names already"),
            Outcome::Unsupported => {
                ("unsupported", "it is IPv6, RoCEv1 or in no known MGID format")
            }
            Outcome::WrongQkey => {
                ("wrong_qkey", "its Q_Key is not rdma_cm's 0x01234567, so the adapter drops it")
            }
            Outcome::Truncated => ("truncated", "the capture has only part of it"),
            Outcome::BadCrc => ("bad_crc", "a CRC or checksum is wrong, so the adapter drops it"),
        }
    }
}

impl From<FrameError> for Outcome {
    fn from(error: FrameError) -> Outcome {
        match error {
            FrameError::Other(..) => Outcome::OtherTraffic,
            FrameError::Truncated(_) => Outcome::Truncated,
            FrameError::Malformed(_) => Outcome::Dropped(DropReason::Malformed),
            FrameError::Checksum(_) => Outcome::BadCrc,
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.describe().0)
    }
}

/// What to translate to, and what a capture cannot tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// The side that frames are written for.
    pub to: Side,
    /// That side's MTU.
    pub mtu: u16,
    /// Drops what carries the hop-limit marker, as a bridge does. Off, so that output can be
    /// translated back.
    pub filter_marker: bool,
    /// The MGID format and traffic class of the groups that are found, when the `Config` has none.
    pub format: MgidFormat,
    /// See `format`.
    pub traffic_class: u8,
}

impl Options {
    /// The defaults for translating to `to`.
    pub fn new(to: Side) -> Options {
        Options {
            to,
            mtu: MAX_PAYLOAD as u16,
            filter_marker: false,
            format: MgidFormat::default(),
            traffic_class: 0,
        }
    }
}

/// One direction of a bridge between InfiniBand and RoCEv2, for frames. Its memory is constant.
pub struct Translator {
    /// Without groups of its own, it has just the one that it saw last.
    config: Config,
    finds_groups: bool,
    options: Options,
    filter: IngressFilter,
    routes: Routes,
    source: Source,
}

impl Translator {
    /// With no groups in `config`, every group that is seen is bridged. With no `sources`, every
    /// sender is local.
    pub fn new(config: &Config, options: Options) -> Result<Translator, ConfigError> {
        config.validate()?;
        let from = options.to.other();
        let port = PortRules {
            link_layer: from.usual_link_layer(),
            gid: own_gid(from),
            subnets: config.sources.is_empty().then(Ipv4Net::default).into_iter().collect(),
            nak_address: None,
        };
        let mut filter = IngressFilter::new(config, from, &port);
        filter.marker_check = options.filter_marker;
        let source = Source { gid: own_gid(options.to), lid: Lid(1), qpn: Qpn(0x100), psn: 0 };
        let routes = Routes::of_all(config);
        Ok(Translator {
            config: config.clone(),
            finds_groups: config.groups.is_empty(),
            options,
            filter,
            routes,
            source,
        })
    }

    /// The frame that the bridge sends for `frame`, or why it sends none.
    pub fn translate<'a>(&mut self, frame: &Frame<'a>) -> Result<Frame<'a>, Outcome> {
        let to = self.options.to;
        let from = self.options.to.other();
        let prefix = receive(frame, from.usual_link_layer())?;
        if self.finds_groups {
            self.find_group(&prefix);
            if self.config.groups.is_empty() {
                return Err(Outcome::Unsupported);
            }
        }
        let too_big = frame.payload().len() > self.options.mtu.into();
        // No frame of a capture is this bridge's own.
        let classifier = Classifier::new(&self.filter, &self.routes, self.source.qpn);
        let id = match classifier.packet(from.usual_link_layer(), Qpn::MULTICAST, &prefix) {
            Ok(_) if !self.config.is_bridging() => Err(DropReason::BridgingOff),
            Ok(_) if too_big => Err(DropReason::TooBig),
            Ok(route) => Ok(route.group),
            Err(Exception::Drop(_, reason)) => Err(reason),
            Err(Exception::Flushed | Exception::Edit(..)) => {
                unreachable!("headers ask for neither")
            }
        }
        .map_err(Outcome::Dropped)?;
        let group = self.config.groups[id.index()];
        // The subnet manager would choose the MLID. This one at least stays with its group.
        let lid = Lid(0xc000 + (group.address().to_bits() % 0x3fff) as u16);
        let granted = Path {
            gid: group.gid(to.usual_link_layer()),
            lid,
            qpn: Qpn::MULTICAST,
            qkey: Deth::UDP_QKEY,
            ..Path::default()
        };
        let path = self.config.sending_path(&group, to.usual_link_layer(), granted);
        let sent = Frame::multicast(
            to.usual_link_layer(),
            &self.source,
            &path,
            frame.immediate(),
            frame.payload(),
        );
        self.source.psn = self.source.psn.wrapping_add(1);
        sent.ok_or(Outcome::Dropped(DropReason::TooBig))
    }

    /// Makes the packet's group the one that is bridged, if its destination is in any known format.
    fn find_group(&mut self, prefix: &[u8; PREFIX_LEN]) {
        let link_layer = self.options.to.other().usual_link_layer();
        let found = Prefix::parse(link_layer, prefix).ok().and_then(|prefix| {
            let mut group = Group::new(prefix.group).ok()?;
            group.format = self.options.format;
            group.traffic_class = self.options.traffic_class;
            if link_layer == LinkLayer::InfiniBand {
                (group.format, group.port) =
                    MgidFormat::recognise(prefix.destination, prefix.group)?;
            }
            Some(group)
        });
        if self.config.groups != found.as_slice() {
            self.config.groups.splice(.., found);
            self.routes = Routes::of_all(&self.config);
        }
    }
}

fn own_gid(side: Side) -> Gid {
    if side == Side::Ib { IB_GID } else { ROCE_ADDRESS.into() }
}

/// The prefix with which an adapter on `link_layer` hands `frame` to the bridge, if it does.
fn receive(frame: &Frame<'_>, link_layer: LinkLayer) -> Result<[u8; PREFIX_LEN], Outcome> {
    let to_a_group = frame
        .gids()
        .is_some_and(|(_, to)| to.0[0] == 0xff || to.to_ipv4().is_some_and(|to| to.is_multicast()));
    let multicast = to_a_group && frame.bth().destination() == Qpn::MULTICAST.0;
    let (deth, prefix) = frame
        .deth()
        .zip(frame.receive_prefix())
        .filter(|_| multicast)
        .ok_or(Outcome::NotMulticast)?;
    match (frame.envelope(), link_layer) {
        (Envelope::RoceV1 { .. } | Envelope::RoceV2Ipv6 { .. }, _) => Err(Outcome::Unsupported),
        (Envelope::InfiniBand { .. }, LinkLayer::Ethernet)
        | (Envelope::RoceV2 { .. }, LinkLayer::InfiniBand) => Err(Outcome::WrongFabric),
        _ if deth.qkey() != Deth::UDP_QKEY => Err(Outcome::WrongQkey),
        _ => Ok(prefix),
    }
}
