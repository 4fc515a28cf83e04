//! Lists the host's network interfaces, through rtnetlink.
//!
//! `getifaddrs` will not do: it lists an address under its label, which may be any name, and has
//! neither the MTU nor the whole of IPoIB's hardware addresses.

use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use ib2roce_core::verbs::{Interface, Pkey, VerbsError};
use ib2roce_core::wire::Gid;
use ipnet::Ipv4Net;
use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkBuffer, NlasIterator, parse_string,
    parse_u32,
};
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};

use crate::sys::os::failed;

/// The sizes of `nlmsghdr`, `ifinfomsg` and `ifaddrmsg`.
const NETLINK_HEADER: usize = 16;
const LINK_HEADER: usize = 16;
const ADDRESS_HEADER: usize = 8;

/// The kernel sends a dump in datagrams of at most 32 KiB, unless one message is larger.
const DATAGRAM_BYTES: usize = 1 << 16;

/// A dump is inconsistent if an interface or an address came or went meanwhile.
const DUMP_ATTEMPTS: usize = 8;

pub(crate) fn list() -> Result<Vec<Interface>, VerbsError> {
    let links = dump(libc::RTM_GETLINK, libc::AF_UNSPEC, LINK_HEADER)?;
    let mut interfaces: Vec<_> = links.iter().filter_map(|link| parse_link(link)).collect();
    let addresses = dump(libc::RTM_GETADDR, libc::AF_INET, ADDRESS_HEADER)?;
    for (index, address) in addresses.iter().filter_map(|address| parse_address(address)) {
        if let Some(interface) = interfaces.iter_mut().find(|it| it.index == index) {
            interface.addresses.push(address);
        }
    }
    Ok(interfaces)
}

/// The payloads that answer a request of this `kind`, whose own header has `header` bytes.
fn dump(kind: u16, family: i32, header: usize) -> Result<Vec<Vec<u8>>, VerbsError> {
    let length = NETLINK_HEADER + header;
    let flags = NLM_F_REQUEST | NLM_F_DUMP;
    let mut request =
        [&(length as u32).to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes()].concat();
    request.resize(length, 0);
    request[NETLINK_HEADER] = family as u8;
    let mut attempts = (0..DUMP_ATTEMPTS).map(|_| exchange(&request));
    let answer = attempts.find(|answer| *answer != Err(Errno::EINTR));
    answer.unwrap_or(Err(Errno::EINTR)).map_err(failed("listing the interfaces (rtnetlink)"))
}

fn exchange(request: &[u8]) -> nix::Result<Vec<Vec<u8>>> {
    let route = SockProtocol::NetlinkRoute;
    let socket = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, route)?;
    send(socket.as_raw_fd(), request, MsgFlags::empty())?;
    let mut payloads = Vec::new();
    let mut datagram = vec![0; DATAGRAM_BYTES];
    loop {
        let length = recv(socket.as_raw_fd(), &mut datagram, MsgFlags::empty())?;
        let mut rest = &datagram[..length];
        while !rest.is_empty() {
            let message = NetlinkBuffer::new(rest).or(Err(Errno::EBADMSG))?;
            if message.flags() & NLM_F_DUMP_INTR != 0 {
                return Err(Errno::EINTR);
            }
            if matches!(message.message_type().into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                return match message.payload().first_chunk().copied().map(i32::from_ne_bytes) {
                    Some(code @ ..0) => Err(Errno::from_raw(code.saturating_neg())),
                    _ => Ok(payloads),
                };
            }
            payloads.push(message.payload().to_vec());
            rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    NlasIterator::new(attributes).ok()?.find(|it| it.kind_bare() == kind).map(|it| it.value())
}

fn parse_link(message: &[u8]) -> Option<Interface> {
    let (header, attributes) = message.split_first_chunk::<LINK_HEADER>()?;
    let value = |kind| attribute(attributes, kind);
    let mut interface = Interface::default();
    interface.index = parse_u32(&header[4..8]).ok()?;
    interface.down = parse_u32(&header[8..12]).ok()? & libc::IFF_UP as u32 == 0;
    interface.name = parse_string(value(libc::IFLA_IFNAME)?).ok()?;
    interface.mtu = value(libc::IFLA_MTU).and_then(|mtu| parse_u32(mtu).ok());
    interface.hardware_address = value(libc::IFLA_ADDRESS).unwrap_or_default().to_vec();
    if header[2..4] == libc::ARPHRD_INFINIBAND.to_ne_bytes() {
        // An IPoIB hardware address is flags, a QPN and then the GID.
        let gid = interface.hardware_address.get(4..).and_then(|gid| gid.try_into().ok());
        interface.port_gid = gid.map(Gid);
        interface.partition = value(libc::IFLA_BROADCAST).and_then(Pkey::of_broadcast);
    }
    Some(interface)
}

/// An address, with the index of its interface.
fn parse_address(message: &[u8]) -> Option<(u32, Ipv4Net)> {
    let (header, attributes) = message.split_first_chunk::<ADDRESS_HEADER>()?;
    let octets: [u8; 4] = attribute(attributes, libc::IFA_LOCAL)?.try_into().ok()?;
    Some((parse_u32(&header[4..8]).ok()?, Ipv4Net::new(Ipv4Addr::from(octets), header[1]).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nla(kind: u16, value: &[u8]) -> Vec<u8> {
        let length = 4 + value.len() as u16;
        let mut bytes = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes
    }

    #[test]
    fn an_ipoib_link_has_the_gid_of_its_port_and_its_partition() {
        let gid: Gid = "fe80::2:c903:a1:b2c3".parse().unwrap();
        let broadcast: Gid = "ff12:401b:8001::ffff:ffff".parse().unwrap();
        let message = [
            [&[0, 0][..], &libc::ARPHRD_INFINIBAND.to_ne_bytes(), &7_u32.to_ne_bytes(), &[0; 8]]
                .concat(),
            nla(libc::IFLA_IFNAME, b"ib0.8001\0"),
            nla(libc::IFLA_MTU, &2044_u32.to_ne_bytes()),
            nla(libc::IFLA_ADDRESS, &[&[0x80, 0, 2, 8][..], &gid.0].concat()),
            nla(libc::IFLA_BROADCAST, &[&[0, 0xff, 0xff, 0xff][..], &broadcast.0].concat()),
        ];
        let it = parse_link(&message.concat()).unwrap();
        assert_eq!(
            (it.name.as_str(), it.index, it.mtu, it.down),
            ("ib0.8001", 7, Some(2044), true)
        );
        assert_eq!((it.port_gid, it.partition), (Some(gid), Some(Pkey(0x8001))));
    }

    #[test]
    fn an_address_belongs_to_its_index_whatever_its_label() {
        let message = [
            [&[libc::AF_INET as u8, 24, 0, 0][..], &7_u32.to_ne_bytes()].concat(),
            nla(libc::IFA_LABEL, b"prices\0"),
            nla(libc::IFA_LOCAL, &[192, 0, 2, 1]),
        ];
        assert_eq!(parse_address(&message.concat()), Some((7, "192.0.2.1/24".parse().unwrap())));
    }
}
