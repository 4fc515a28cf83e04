//! Waits for udev, which finishes setting a new device up some time after the kernel shows it.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::unistd::{AccessFlags, access};

const CLASS: &str = "/sys/class/infiniband_verbs";

/// A device that is still inaccessible after this is not meant for us, as in a container.
const UDEV_TIMEOUT: Duration = Duration::from_secs(5);

/// The current name of the device behind `node`, such as `uverbs0`. libibverbs keeps the name that
/// it first saw, which may be the one from before udev renamed it.
pub(crate) fn current_name(node: &str) -> Option<String> {
    let name = fs::read_to_string(Path::new(CLASS).join(node).join("ibdev")).ok()?;
    Some(name.trim_end().to_owned())
}

/// librdmacm never retries a device that it once failed to open, so devices must not be listed
/// while a new one has yet to get its permissions.
#[derive(Debug, Default)]
pub(crate) struct NewDevices {
    /// The inaccessible nodes, each with the end of the wait for it. `None` before the first look.
    waiting: Option<HashMap<OsString, Instant>>,
}

impl NewDevices {
    pub(crate) fn pending(&mut self) -> bool {
        let nodes =
            fs::read_dir(CLASS).into_iter().flatten().flatten().map(|entry| entry.file_name());
        let locked = nodes.filter(|node| {
            let path = Path::new("/dev/infiniband").join(node);
            node.as_encoded_bytes().starts_with(b"uverbs")
                && access(&path, AccessFlags::R_OK | AccessFlags::W_OK).is_err()
        });
        self.update(locked, Instant::now())
    }

    fn update(&mut self, locked: impl Iterator<Item = OsString>, now: Instant) -> bool {
        let before = self.waiting.take();
        let end = |node: &OsString| {
            before
                .as_ref()
                .map_or(now, |known| known.get(node).copied().unwrap_or(now + UDEV_TIMEOUT))
        };
        let waiting = self
            .waiting
            .insert(locked.map(|node| (end(&node), node)).map(|(end, node)| (node, end)).collect());
        waiting.values().any(|&end| now < end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_device_that_has_just_come_is_waited_for() {
        let mut new_devices = NewDevices::default();
        let start = Instant::now();
        let looks: [(u64, &[&str]); 6] =
            [(0, &["0"]), (1, &["0", "1"]), (2, &["0"]), (3, &["1"]), (7, &["1"]), (8, &["1"])];
        let waits = looks.map(|(seconds, locked)| {
            new_devices
                .update(locked.iter().map(OsString::from), start + Duration::from_secs(seconds))
        });
        assert_eq!(waits, [false, true, false, true, true, false]);
    }
}
