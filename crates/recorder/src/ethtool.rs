//! A driver's statistics, as `ethtool -S` reads them. Only they have an Ethernet port's pauses.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use memmap2::MmapMut;
use nix::libc;

const GET_STRINGS: u32 = 0x1b;
const GET_STATISTICS: u32 = 0x1d;
const STATISTICS_SET: u32 = 1;
const NAME_BYTES: usize = 32;

/// Room for 32,767 names. Only what the driver fills is ever resident.
const BUFFER_BYTES: usize = 1 << 20;
/// A multiple of every page size.
const GUARD_BYTES: usize = 1 << 16;

/// The buffer for the answers. It is kept, since unmapping it would flush the workers' TLBs.
#[derive(Debug)]
pub(crate) struct Ethtool(MmapMut);

impl Ethtool {
    /// The kernel is not told the buffer's size. With a guard, too long an answer is an error.
    pub(crate) fn new() -> Option<Ethtool> {
        let mut buffer = MmapMut::map_anon(BUFFER_BYTES + GUARD_BYTES).ok()?;
        let guard = buffer.as_mut_ptr().wrapping_add(BUFFER_BYTES);
        // SAFETY: the range is the mapping's end, which `ask` never reads or writes.
        (unsafe { libc::mprotect(guard.cast(), GUARD_BYTES, libc::PROT_NONE) } == 0)
            .then_some(Ethtool(buffer))
    }

    /// The counters of `interface` whose names are `wanted`, if its driver has any.
    pub(crate) fn statistics(
        &mut self,
        interface: &str,
        wanted: fn(&str) -> bool,
    ) -> Option<Vec<(String, u64)>> {
        let names: Vec<_> =
            ask(interface, &[GET_STRINGS, STATISTICS_SET], NAME_BYTES, &mut self.0)?
                .map(|name| {
                    let name = std::str::from_utf8(name.split(|&byte| byte == 0).next()?).ok()?;
                    wanted(name).then(|| name.to_owned())
                })
                .collect();
        let values = ask(interface, &[GET_STATISTICS], size_of::<u64>(), &mut self.0)?;
        let pair =
            |(name, value): (_, &[u8])| Some((name?, u64::from_ne_bytes(value.try_into().ok()?)));
        // The set changes with the number of channels.
        (names.len() == values.len())
            .then(|| names.into_iter().zip(values).filter_map(pair).collect())
    }
}

/// Sends the words of `request`. The answer has a count after them, then items of `size` bytes.
fn ask<'a>(
    interface: &str,
    request: &[u32],
    size: usize,
    buffer: &'a mut MmapMut,
) -> Option<std::slice::ChunksExact<'a, u8>> {
    let head: Vec<u8> = request.iter().chain(&[0]).flat_map(|word| word.to_ne_bytes()).collect();
    buffer[..head.len()].copy_from_slice(&head);
    // SAFETY: `ifreq` is integers and a pointer, for which zeros are valid.
    let mut call: libc::ifreq = unsafe { std::mem::zeroed() };
    let name = call.ifr_name[..libc::IFNAMSIZ - 1].get_mut(..interface.len())?;
    name.iter_mut().zip(interface.bytes()).for_each(|(to, byte)| *to = byte as _);
    call.ifr_ifru.ifru_data = buffer.as_mut_ptr().cast();
    let socket = UnixDatagram::unbound().ok()?;
    // SAFETY: the kernel writes upwards from the start of `buffer`, and stops at the guard.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut call) } != 0 {
        return None;
    }
    let (head, items) = buffer[..BUFFER_BYTES].split_at(head.len());
    let count = u32::from_ne_bytes(*head.last_chunk()?) as usize;
    Some(items.get(..count.checked_mul(size)?)?.chunks_exact(size))
}
