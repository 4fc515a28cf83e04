//! Asks the subnet administrator (SA) about memberships, through the kernel's umad device.
//!
//! The layouts are those of `rdma/ib_user_mad.h`, and of `MCMemberRecord` in the InfiniBand
//! specification, section 15.2.5.17.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use ib2roce_core::verbs::{Errno, Lid, MemberRecord, Pkey, PortName, VerbsError};
use ib2roce_core::wire::Gid;
use nix::poll::{PollFd, PollFlags, poll};

use crate::device::attributes::mtu_bytes;
use crate::device::sysfs::read_hex;
use crate::sys::os::failed;

const CLASS: &str = "/sys/class/infiniband_mad";

/// `struct ib_user_mad_hdr`, which comes before each MAD.
mod header {
    pub(super) const AGENT: usize = 0;
    pub(super) const STATUS: usize = 4;
    pub(super) const TIMEOUT_MS: usize = 8;
    pub(super) const RETRIES: usize = 12;
    pub(super) const QPN: usize = 20;
    pub(super) const QKEY: usize = 24;
    pub(super) const LID: usize = 28;
    pub(super) const SL: usize = 30;
    pub(super) const PKEY_INDEX: usize = 56;
    pub(super) const BYTES: usize = 64;
}

/// An SA's MAD with an `MCMemberRecord`, counted from the start of the header.
mod mad {
    const START: usize = super::header::BYTES;
    pub(super) const VERSIONS_AND_METHOD: usize = START;
    pub(super) const STATUS: usize = START + 4;
    /// The kernel puts its own number in the upper half of the transaction id.
    pub(super) const TRANSACTION: usize = START + 12;
    pub(super) const ATTRIBUTE: usize = START + 16;
    pub(super) const COMPONENT_MASK: usize = START + 48;
    pub(super) const MGID: usize = START + 56;
    pub(super) const PORT_GID: usize = MGID + 16;
    pub(super) const MLID: usize = MGID + 36;
    pub(super) const MTU: usize = MGID + 38;
    pub(super) const END: usize = START + 256;
}

/// Base version 1, class SubnAdm, class version 2, method Get.
const SUBN_ADM_GET: [u8; 4] = [1, 3, 2, 1];
const MC_MEMBER_RECORD: u16 = 0x38;
const BY_MGID_AND_PORT_GID: u64 = 0b11;
const GSI_QPN: u32 = 1;
const GSI_QKEY: u32 = 0x8001_0000;
const DEFAULT_PARTITION: Pkey = Pkey(0xffff);

const NO_RECORDS: u16 = 0x0300;
/// What the kernel of the subnet manager's host answers once that has ended.
const UNSUPPORTED: u16 = 0x000c;

const TIMEOUT_MS: u16 = 500;
const RETRIES: u16 = 2;

type Message = [u8; mad::END];

/// `struct ib_user_mad_reg_req2`. Without a class, an agent gets the answers to its own MADs only.
#[derive(Default)]
#[repr(C)]
struct Registration {
    agent: u32,
    qpn: u32,
    class_and_methods: [u64; 4],
}

nix::ioctl_readwrite!(
    /// `IB_USER_MAD_REGISTER_AGENT2`.
    register_agent, 0x1b, 4, Registration
);

/// One port's umad agent for the SA. Its queries block.
pub(crate) struct Umad {
    file: File,
    agent: u32,
    /// The umad device's folder in sysfs.
    folder: PathBuf,
    port: u8,
    /// Where the default partition was last found.
    pkey_index: u16,
    transaction: u32,
}

impl Umad {
    pub(crate) fn open(port: &PortName) -> Result<Umad, VerbsError> {
        let is_ours = |folder: &Path| {
            read(&folder.join("ibdev")).is_some_and(|device| device == port.device)
                && read(&folder.join("port")) == Some(port.number.to_string())
        };
        let mut entries = fs::read_dir(CLASS).into_iter().flatten().flatten();
        let entry = entries
            .find(|it| {
                it.file_name().as_encoded_bytes().starts_with(b"umad") && is_ours(&it.path())
            })
            .ok_or(VerbsError::Os {
                call: "its umad device, from ib_umad",
                errno: Errno::NO_ENTRY,
            })?;
        let node = Path::new("/dev/infiniband").join(entry.file_name());
        let file = File::options().read(true).write(true).open(node);
        let file = file.map_err(failed("/dev/infiniband/umad*"))?;
        let mut registration = Registration { qpn: GSI_QPN, ..Registration::default() };
        // SAFETY: the descriptor is open, and the structure has the 40 bytes of the kernel's.
        unsafe { register_agent(file.as_raw_fd(), &mut registration) }
            .map_err(failed("registering a umad agent"))?;
        Ok(Umad {
            file,
            agent: registration.agent,
            folder: entry.path(),
            port: port.number,
            pkey_index: 0,
            transaction: 0,
        })
    }

    /// Asks whether the port's GID at `gid_index` is a member of `group`.
    pub(crate) fn query(&mut self, group: Gid, gid_index: u8) -> MemberRecord {
        self.transaction = self.transaction.wrapping_add(1);
        let answer = self.request(group, gid_index).and_then(|request| self.exchange(&request));
        answer.map_or(MemberRecord::NoAnswer, |answer| parse(&answer))
    }

    /// All that it reads can change while the port is open, the device's name included.
    fn request(&mut self, group: Gid, gid_index: u8) -> Option<Message> {
        let device = read(&self.folder.join("ibdev"))?;
        let port = Path::new("/sys/class/infiniband").join(format!("{device}/ports/{}", self.port));
        let manager = read_hex(&port.join("sm_lid")).filter(|&lid| lid != 0)?;
        let service_level: u8 = read(&port.join("sm_sl"))?.parse().ok()?;
        let own: Gid = read(&port.join(format!("gids/{gid_index}")))?.parse().ok()?;
        let key_at = |index| Some((index, Pkey(read_hex(&port.join(format!("pkeys/{index}")))?)));
        let mut keys = [self.pkey_index].into_iter().chain(0..=u16::MAX).map_while(key_at);
        self.pkey_index = keys.find(|(_, key)| key.same_partition(DEFAULT_PARTITION))?.0;

        let mut message = [0; mad::END];
        let mut put = |at: usize, bytes: &[u8]| message[at..][..bytes.len()].copy_from_slice(bytes);
        put(header::AGENT, &self.agent.to_ne_bytes());
        put(header::TIMEOUT_MS, &u32::from(TIMEOUT_MS).to_ne_bytes());
        put(header::RETRIES, &u32::from(RETRIES).to_ne_bytes());
        put(header::QPN, &GSI_QPN.to_be_bytes());
        put(header::QKEY, &GSI_QKEY.to_be_bytes());
        put(header::LID, &manager.to_be_bytes());
        put(header::SL, &[service_level]);
        put(header::PKEY_INDEX, &self.pkey_index.to_ne_bytes());
        put(mad::VERSIONS_AND_METHOD, &SUBN_ADM_GET);
        put(mad::TRANSACTION, &self.transaction.to_be_bytes());
        put(mad::ATTRIBUTE, &MC_MEMBER_RECORD.to_be_bytes());
        put(mad::COMPONENT_MASK, &BY_MGID_AND_PORT_GID.to_be_bytes());
        put(mad::MGID, &group.0);
        put(mad::PORT_GID, &own.0);
        Some(message)
    }

    /// The kernel gives back the answer, or the request with a status once it has timed out.
    fn exchange(&mut self, request: &Message) -> Option<Message> {
        self.file.write_all(request).ok()?;
        loop {
            let mut readable = [PollFd::new(self.file.as_fd(), PollFlags::POLLIN)];
            poll(&mut readable, TIMEOUT_MS * (RETRIES + 2)).ok().filter(|&ready| ready > 0)?;
            let mut answer = [0; mad::END];
            self.file.read(&mut answer).ok().filter(|&length| length > 0)?;
            // Anything else ends an earlier query, which was given up.
            if answer[mad::TRANSACTION..][..4] == self.transaction.to_be_bytes() {
                return Some(answer);
            }
        }
    }
}

fn read(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim_end().to_owned())
}

fn parse(answer: &Message) -> MemberRecord {
    let number = |at: usize| u16::from_be_bytes([answer[at], answer[at + 1]]);
    // The top two bits are a selector.
    let mtu = mtu_bytes((answer[mad::MTU] & 0x3f).into());
    match number(mad::STATUS) {
        _ if answer[header::STATUS..][..4] != [0; 4] => MemberRecord::NoAnswer,
        0 if mtu > 0 => MemberRecord::Member { lid: Lid(number(mad::MLID)), mtu },
        NO_RECORDS => MemberRecord::Absent,
        UNSUPPORTED => MemberRecord::NoAnswer,
        status => MemberRecord::Failed(status),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sound_answer_says_anything_of_the_membership() {
        let answer = |changes: &[(usize, u8)]| {
            let mut message = [0; 320];
            changes.iter().for_each(|&(at, byte)| message[at] = byte);
            parse(&message)
        };
        let member = MemberRecord::Member { lid: Lid(0xc003), mtu: 2048 };
        assert_eq!(answer(&[(156, 0xc0), (157, 3), (158, 0x84)]), member);
        assert_eq!(answer(&[(158, 0x86)]), MemberRecord::Failed(0));
        assert_eq!(answer(&[(68, 3)]), MemberRecord::Absent);
        assert_eq!(answer(&[(68, 2)]), MemberRecord::Failed(0x200));
        assert_eq!(answer(&[(69, 0x0c)]), MemberRecord::NoAnswer);
        assert_eq!(answer(&[(4, 110), (158, 0x84)]), MemberRecord::NoAnswer);
        assert_eq!(size_of::<Registration>(), 40);
    }
}
