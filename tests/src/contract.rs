//! What the [`Verbs`] traits promise, as one suite that every backend must pass.
//!
//! Implement [`Rig`] for the backend, then let [`contract_suite!`](crate::contract_suite) make a
//! test of each case. Cases assume nothing that differs between adapters.

mod bench;
mod cases;
mod groups;
mod lifetime;
mod notification;
mod packets;
mod ports;
mod unicast;

use std::net::Ipv4Addr;
use std::time::Duration;

use ib2roce_core::Side;
use ib2roce_core::verbs::{Feature, LinkLayer, PortName, Verbs};

pub use bench::{Bench, Clock, Host, Packet, Station};
pub use cases::{Case, all, run};

/// Two hosts, each with a port on each of two separate networks that lose nothing.
///
/// All four ports are active and on devices of their own, with an MTU of 4096.
pub trait Rig: 'static {
    /// The backend under test.
    type Verbs: Verbs;

    /// The backend of `node`, with no open side. It is asked for once.
    fn backend(&mut self, node: Node) -> Self::Verbs;

    /// The port of `node` on the network of `side`.
    fn port(&self, node: Node, side: Side) -> RigPort;

    /// Lets time pass on both networks.
    fn wait(&mut self, duration: Duration);

    /// What every queue has, besides what a case asks for.
    fn features(&self) -> &'static [Feature] {
        &[]
    }
}

/// One of the two hosts of a [`Rig`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Node {
    /// The one that most cases examine.
    Host,
    /// The one that it talks to.
    Peer,
}

/// One port of a [`Rig`].
#[derive(Clone, Debug)]
pub struct RigPort {
    /// Its device and number.
    pub name: PortName,
    /// The address of its interface.
    pub address: Ipv4Addr,
    /// Its link layer.
    pub link_layer: LinkLayer,
}
