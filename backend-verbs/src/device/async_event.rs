//! Reads a device's async events.

use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ib2roce_core::verbs::{Errno, PortChange};
use rdma_sys::{ibv_ack_async_event, ibv_context, ibv_event_type, ibv_get_async_event};

use crate::sys::layout::{AsyncEvent, Element};
use crate::sys::os::{last_errno, set_nonblocking};

/// The most events read in one go from a device, which may be raising them without end.
pub(crate) const DRAIN_LIMIT: usize = 4096;

/// The addresses of the contexts that some side reads. Contexts belong to the whole process.
pub(crate) fn watched() -> MutexGuard<'static, Vec<usize>> {
    static WATCHED: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    WATCHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Discards the events of a device that no side reads, which the kernel would keep for ever.
///
/// # Safety
/// The context must be open.
pub(crate) unsafe fn discard_unwatched(context: *mut ibv_context) {
    let watched = watched();
    // SAFETY: the caller keeps the context, and so its descriptor, open.
    let fd = unsafe { BorrowedFd::borrow_raw((*context).async_fd) };
    if !watched.contains(&context.addr()) && set_nonblocking(fd).is_ok() {
        for _ in 0..DRAIN_LIMIT {
            // SAFETY: as above.
            if matches!(unsafe { read_event(context) }, None | Some(DeviceEvent::Lost)) {
                break;
            }
        }
    }
}

/// An async event, by whom it concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeviceEvent {
    Port(i32, PortChange),
    /// The QP or CQ at this address failed.
    Object(usize),
    Lost,
    /// It needs no action.
    Routine,
    Unknown(u32),
}

/// Reads and acknowledges one async event.
///
/// # Safety
/// The context must be open.
pub(crate) unsafe fn read_event(context: *mut ibv_context) -> Option<DeviceEvent> {
    let mut event = AsyncEvent { element: Element { object: ptr::null_mut() }, kind: 0 };
    let raw = (&raw mut event).cast();
    // SAFETY: `AsyncEvent` has the layout of `ibv_async_event`, and all its bytes are initialised.
    unsafe {
        if ibv_get_async_event(context, raw) != 0 {
            // The kernel has closed the descriptor's other end.
            return (last_errno() == Errno::IO).then_some(DeviceEvent::Lost);
        }
        ibv_ack_async_event(raw);
        Some(classify(event.kind, event.element.object.addr(), event.element.port))
    }
}

fn classify(kind: u32, object: usize, port: i32) -> DeviceEvent {
    use ibv_event_type::*;
    let changed = |change| DeviceEvent::Port(port, change);
    let known = [
        (IBV_EVENT_CQ_ERR, DeviceEvent::Object(object)),
        (IBV_EVENT_QP_FATAL, DeviceEvent::Object(object)),
        (IBV_EVENT_QP_REQ_ERR, DeviceEvent::Object(object)),
        (IBV_EVENT_QP_ACCESS_ERR, DeviceEvent::Object(object)),
        (IBV_EVENT_COMM_EST, DeviceEvent::Routine),
        (IBV_EVENT_SQ_DRAINED, DeviceEvent::Routine),
        (IBV_EVENT_QP_LAST_WQE_REACHED, DeviceEvent::Routine),
        (IBV_EVENT_DEVICE_FATAL, DeviceEvent::Lost),
        (IBV_EVENT_PORT_ACTIVE, changed(PortChange::Up)),
        (IBV_EVENT_PORT_ERR, changed(PortChange::Down)),
        (IBV_EVENT_LID_CHANGE, changed(PortChange::Lid)),
        (IBV_EVENT_PKEY_CHANGE, changed(PortChange::Partition)),
        (IBV_EVENT_SM_CHANGE, changed(PortChange::SubnetManager)),
        (IBV_EVENT_CLIENT_REREGISTER, changed(PortChange::Reregister)),
        (IBV_EVENT_GID_CHANGE, changed(PortChange::Gid)),
    ];
    let found =
        known.into_iter().find_map(|(known, event)| (known as u32 == kind).then_some(event));
    found.unwrap_or(DeviceEvent::Unknown(kind))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn async_events_are_classified_by_their_numbers_in_the_kernel_abi() {
        assert_eq!(classify(0, 0x1000, 0), DeviceEvent::Object(0x1000));
        assert_eq!(classify(8, 0, 0), DeviceEvent::Lost);
        assert_eq!(classify(17, 2, 2), DeviceEvent::Port(2, PortChange::Reregister));
        assert_eq!(classify(999, 0, 1), DeviceEvent::Unknown(999));
    }
}
