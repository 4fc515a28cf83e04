//! The data of a test packet, as the C `mcsender` lays it out: in the host's byte order.

/// Its bytes.
pub(crate) const SIZE: usize = 56;
const MAGIC: u32 = 0xd3ad_b33f;
const HOST: usize = 16;

/// A host's name, padded with NULs.
pub(crate) type HostName = [u8; SIZE - HOST];

/// As much of `name` as fits before a last NUL.
pub(crate) fn host_name(name: &[u8]) -> HostName {
    let mut padded = [0; SIZE - HOST];
    let length = name.len().min(size_of::<HostName>() - 1);
    padded[..length].copy_from_slice(&name[..length]);
    padded
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Payload<'a> {
    /// Tells one run of a sender from the next.
    pub(crate) session: u32,
    /// When it was first sent, in nanoseconds since 1970.
    pub(crate) stamp: u64,
    pub(crate) host: &'a HostName,
}

impl<'a> Payload<'a> {
    /// Reads it in either byte order, which the magic number shows.
    #[inline]
    pub(crate) fn read(data: &'a [u8]) -> Option<Payload<'a>> {
        let (magic, rest) = data.split_first_chunk()?;
        let (session, rest) = rest.split_first_chunk()?;
        let (stamp, rest) = rest.split_first_chunk()?;
        let session = u32::from_ne_bytes(*session);
        let stamp = u64::from_ne_bytes(*stamp);
        let magic = u32::from_ne_bytes(*magic);
        let host = rest.first_chunk()?;
        if magic == MAGIC {
            return Some(Payload { session, stamp, host });
        }
        let swapped = Payload { session: session.swap_bytes(), stamp: stamp.swap_bytes(), host };
        (magic.swap_bytes() == MAGIC).then_some(swapped)
    }

    #[inline]
    pub(crate) fn bytes(self) -> [u8; SIZE] {
        let mut bytes = [0; SIZE];
        bytes[..4].copy_from_slice(&MAGIC.to_ne_bytes());
        bytes[4..8].copy_from_slice(&self.session.to_ne_bytes());
        bytes[8..HOST].copy_from_slice(&self.stamp.to_ne_bytes());
        bytes[HOST..].copy_from_slice(self.host);
        bytes
    }
}
