//! Devices, and what belongs to a protection domain.

pub(crate) mod async_event;
mod attributes;
pub(crate) mod clock;
pub(crate) mod domain;
mod interfaces;
pub(crate) mod inventory;
pub(crate) mod pool;
pub(crate) mod probe;
mod sysfs;
pub(crate) mod thread_domain;
mod udev;
pub(crate) mod umad;
