//! The settings that a lane applies to packets, in the form that each stage reads them.

use std::net::Ipv4Addr;
use std::num::NonZeroU32;

use ipnet::Ipv4Net;

use super::IngressFilter;
use crate::protocol::pgm;
use crate::wire::{Gid, LinkLayer, Subnets};
use crate::{Config, PerSide, Role, Side};

/// What the rules need to know of one side's port.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PortRules {
    pub(crate) link_layer: LinkLayer,
    pub(crate) gid: Gid,
    pub(crate) subnets: Vec<Ipv4Net>,
    /// Where the port takes NAKs, while it does.
    pub(crate) nak_address: Option<Ipv4Addr>,
}

/// A lane is given new ones whenever a setting or a port changes.
#[derive(Clone, Debug)]
pub(crate) struct Rules {
    /// By ingress.
    pub(super) filters: PerSide<IngressFilter>,
    pub(super) pgm: PerSide<pgm::Policy>,
    pub(super) tracks_pgm: bool,
    pub(super) bridging: bool,
    pub(super) drop_one_in: Option<NonZeroU32>,
    pub(super) meter: bool,
}

impl Rules {
    pub(crate) fn new(config: &Config, ports: &PerSide<PortRules>) -> Rules {
        Rules {
            filters: PerSide::from_fn(|side| IngressFilter::new(config, side, &ports[side])),
            pgm: PerSide::from_fn(|side| pgm_policy(config, side, ports)),
            tracks_pgm: config.pgm.track,
            bridging: config.is_bridging(),
            drop_one_in: config.drop_one_in,
            meter: config.meter,
        }
    }
}

fn pgm_policy(config: &Config, side: Side, ports: &PerSide<PortRules>) -> pgm::Policy {
    let near = &ports[side];
    let far = &ports[side.other()];
    // A listener hears bridged streams, whose origins are on the other side.
    let anywhere = (config.role != Role::Bridge).then(Ipv4Net::default);
    let local = Subnets::new(near.subnets.iter().chain(&config.sources).chain(&anywhere));
    let far_subnets = Subnets::new(far.subnets.iter().filter(|_| config.origin_check));
    pgm::Policy::new(
        config.pgm.strict,
        local,
        Subnets::new(&near.subnets),
        far_subnets,
        far.nak_address,
    )
}
