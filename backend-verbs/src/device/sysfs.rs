//! A device's name and its files in sysfs.

use std::ffi::CStr;
use std::fs;
use std::path::{Path, PathBuf};

use rdma_sys::ibv_context;

use crate::device::udev;

/// # Safety
/// The context must be open.
pub(crate) unsafe fn device_name(context: *mut ibv_context) -> String {
    // SAFETY: an open context keeps its device, whose names end in a NUL.
    let [node, first_name] = unsafe {
        let device = &*(*context).device;
        [&device.dev_name, &device.name].map(|name| CStr::from_ptr(name.as_ptr()).to_string_lossy())
    };
    udev::current_name(&node).unwrap_or_else(|| first_name.into_owned())
}

/// The device's directory in sysfs.
///
/// # Safety
/// The context must be open.
pub(crate) unsafe fn device_directory(context: *mut ibv_context) -> PathBuf {
    // SAFETY: the context is open.
    Path::new("/sys/class/infiniband").join(unsafe { device_name(context) })
}

/// A sysfs file that holds a number such as `0x8001`.
pub(crate) fn read_hex(path: &Path) -> Option<u16> {
    u16::from_str_radix(fs::read_to_string(path).ok()?.trim_end().strip_prefix("0x")?, 16).ok()
}
