//! Gathers the events of both sides behind one descriptor.
//!
//! A side has two sources: its own rdma_cm channel, and the async descriptor of its device, which
//! it shares with the other side when both are on one adapter. Its unicast and its queries
//! of the subnet administrator add more.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ib2roce_core::verbs::{Errno, Event, PortChange, VerbsError};
use ib2roce_core::{PerSide, Side};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use rdma_sys::{ibv_ack_async_event, ibv_context, ibv_event_type, ibv_get_async_event};

use crate::domain::Domain;
use crate::layout::{AsyncEvent, Element};
use crate::os::{failed, last_errno, set_nonblocking};
use crate::port::Port;
use crate::queue::Identity;

type Ports = PerSide<Option<Port>>;

/// The most events read in one go from a device, which may be raising them without end.
const DRAIN_LIMIT: usize = 4096;

/// The addresses of the contexts that some side reads. Contexts belong to the whole process.
fn watched() -> MutexGuard<'static, Vec<usize>> {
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
            if matches!(unsafe { read_notice(context) }, None | Some(Notice::Lost)) {
                break;
            }
        }
    }
}

/// An async event, by whom it concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Notice {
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
unsafe fn read_notice(context: *mut ibv_context) -> Option<Notice> {
    let mut event = AsyncEvent { element: Element { object: ptr::null_mut() }, kind: 0 };
    let raw = (&raw mut event).cast();
    // SAFETY: `AsyncEvent` has the layout of `ibv_async_event`, and all its bytes are initialised.
    unsafe {
        if ibv_get_async_event(context, raw) != 0 {
            // The kernel has closed the descriptor's other end.
            return (last_errno() == Errno::IO).then_some(Notice::Lost);
        }
        ibv_ack_async_event(raw);
        Some(classify(event.kind, event.element.object.addr(), event.element.port))
    }
}

fn classify(kind: u32, object: usize, port: i32) -> Notice {
    use ibv_event_type::*;
    let changed = |change| Notice::Port(port, change);
    let known = [
        (IBV_EVENT_CQ_ERR, Notice::Object(object)),
        (IBV_EVENT_QP_FATAL, Notice::Object(object)),
        (IBV_EVENT_QP_REQ_ERR, Notice::Object(object)),
        (IBV_EVENT_QP_ACCESS_ERR, Notice::Object(object)),
        (IBV_EVENT_COMM_EST, Notice::Routine),
        (IBV_EVENT_SQ_DRAINED, Notice::Routine),
        (IBV_EVENT_QP_LAST_WQE_REACHED, Notice::Routine),
        (IBV_EVENT_DEVICE_FATAL, Notice::Lost),
        (IBV_EVENT_PORT_ACTIVE, changed(PortChange::Up)),
        (IBV_EVENT_PORT_ERR, changed(PortChange::Down)),
        (IBV_EVENT_LID_CHANGE, changed(PortChange::Lid)),
        (IBV_EVENT_PKEY_CHANGE, changed(PortChange::Partition)),
        (IBV_EVENT_SM_CHANGE, changed(PortChange::SubnetManager)),
        (IBV_EVENT_CLIENT_REREGISTER, changed(PortChange::Reregister)),
        (IBV_EVENT_GID_CHANGE, changed(PortChange::Gid)),
    ];
    let found =
        known.into_iter().find_map(|(known, notice)| (known as u32 == kind).then_some(notice));
    found.unwrap_or(Notice::Unknown(kind))
}

/// The sources of one side, for as long as they are read.
#[derive(Debug)]
struct Watch {
    /// A duplicate, because epoll takes a descriptor only once.
    device_fd: OwnedFd,
    domain: Arc<Domain>,
}

impl Watch {
    fn new(domain: &Arc<Domain>) -> Result<Watch, VerbsError> {
        // SAFETY: the domain keeps the context, and so its descriptor, open.
        let fd = unsafe { BorrowedFd::borrow_raw((*domain.context()).async_fd) };
        set_nonblocking(fd)?;
        let device_fd = fd.try_clone_to_owned().map_err(failed("dup"))?;
        watched().push(domain.context().addr());
        Ok(Watch { device_fd, domain: domain.clone() })
    }

    fn sources(&self) -> [BorrowedFd<'_>; 2] {
        [self.device_fd.as_fd(), self.domain.channel_fd()]
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut watched = watched();
        if let Some(at) = watched.iter().position(|&it| it == self.domain.context().addr()) {
            watched.swap_remove(at);
        }
    }
}

#[derive(Debug)]
pub(crate) struct Events {
    epoll: Epoll,
    watches: PerSide<Option<Watch>>,
    /// Read already, as when one event concerns both sides.
    pending: VecDeque<(Side, Event)>,
    /// Readable while `pending` has something.
    bell: EventFd,
    /// The sides take turns, so that a flood on one does not hide the other.
    first: Side,
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

impl Events {
    pub(crate) fn new() -> Result<Events, VerbsError> {
        let events = Events {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed("epoll_create1"))?,
            watches: PerSide::default(),
            pending: VecDeque::new(),
            bell: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
                .map_err(failed("eventfd"))?,
            first: Side::Ib,
        };
        events.add(events.bell.as_fd())?;
        Ok(events)
    }

    fn add(&self, fd: BorrowedFd<'_>) -> Result<(), VerbsError> {
        self.epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0)).map_err(failed("epoll_ctl"))
    }

    /// Starts to read the events of `port`, which is about to become `side` of `ports`.
    pub(crate) fn watch(
        &mut self,
        side: Side,
        port: &Port,
        ports: &Ports,
    ) -> Result<(), VerbsError> {
        // What the device raised before this opening is for the other side, or for nobody.
        for _ in 0..DRAIN_LIMIT {
            if !self.read_device(side.other(), ports) {
                break;
            }
        }
        // SAFETY: the port keeps its context open.
        unsafe { discard_unwatched(port.domain().context()) };
        let watch = Watch::new(port.domain())?;
        let added = watch.sources().into_iter().try_for_each(|fd| self.add(fd));
        self.watches[side] = Some(watch);
        added.inspect_err(|_| self.unwatch(side))
    }

    /// Adds to the sources of `side`, unless nothing is read for that side any more.
    pub(crate) fn watch_more(
        &self,
        side: Side,
        sources: &[BorrowedFd<'_>],
    ) -> Result<(), VerbsError> {
        if self.watches[side].is_none() {
            return Err(VerbsError::Os { call: "epoll_ctl", errno: Errno::NO_DEVICE });
        }
        let added = sources.iter().try_for_each(|&fd| self.add(fd));
        added.inspect_err(|_| self.unwatch_more(sources))
    }

    pub(crate) fn unwatch_more(&self, sources: &[BorrowedFd<'_>]) {
        for fd in sources {
            // It fails only for a descriptor that is not there.
            let _ = self.epoll.delete(fd);
        }
    }

    fn unwatch(&mut self, side: Side) {
        // Closing is not enough, since the library's descriptors keep the files open.
        for fd in self.watches[side].take().iter().flat_map(Watch::sources) {
            // It fails only for a descriptor that was never added.
            let _ = self.epoll.delete(fd);
        }
    }

    /// Stops reading a side that closes, and drops its unread events.
    pub(crate) fn forget(&mut self, side: Side) {
        self.unwatch(side);
        self.pending.retain(|&(of, _)| of != side);
    }

    /// Drops the unread failures of a destroyed queue, whose number may be given out again.
    pub(crate) fn forget_queue(&mut self, queue: Identity) {
        self.pending.retain(|&(side, event)| {
            let on_side = self.watches[side].as_ref().is_some_and(|it| queue.is_on(&it.domain));
            !(on_side && matches!(event, Event::QueueFailed(number, _) if number == queue.number))
        });
    }

    /// Reports the loss of `side`'s device, once. Nothing more is read for that side.
    pub(crate) fn lose(&mut self, side: Side, ports: &Ports) {
        if let Some(port) = ports[side].as_ref().filter(|_| self.watches[side].is_some()) {
            port.domain().set_lost();
            self.unwatch(side);
            self.unwatch_more(&port.more_sources());
            self.push(side, Event::DeviceLost);
        }
    }

    fn push(&mut self, side: Side, event: Event) {
        self.pending.push_back((side, event));
        // It fails only when the counter is full, and then it is readable already.
        let _ = self.bell.write(1);
    }

    pub(crate) fn next(&mut self, ports: &mut Ports) -> Option<(Side, Event)> {
        self.first = self.first.other();
        for side in [self.first, self.first.other()] {
            for _ in 0..DRAIN_LIMIT {
                if !self.pending.is_empty() || !self.read_device(side, ports) {
                    break;
                }
            }
            if self.pending.is_empty() && self.watches[side].is_some() {
                match ports[side].as_mut().and_then(Port::next_event) {
                    Some(Event::DeviceLost) => self.lose(side, ports),
                    // Never queued here, so that `leave` and `forget` can still discard events.
                    Some(event) => return Some((side, event)),
                    None => {}
                }
            }
        }
        let event = self.pending.pop_front();
        if self.pending.is_empty() {
            // It fails only when it is silent already.
            let _ = self.bell.read();
        }
        event
    }

    /// Reads one event of `side`'s device for the sides that it concerns. False if there was none.
    fn read_device(&mut self, side: Side, ports: &Ports) -> bool {
        let Some(watch) = &self.watches[side] else { return false };
        let context = watch.domain.context();
        // SAFETY: the watch keeps the context open.
        let Some(notice) = (unsafe { read_notice(context) }) else { return false };
        for side in Side::BOTH {
            let Some(port) = &ports[side] else { continue };
            if port.domain().context() != context || self.watches[side].is_none() {
                continue;
            }
            match notice {
                Notice::Port(number, change) if number == port.domain().port_number().into() => {
                    self.push(side, Event::Port(change));
                }
                Notice::Object(object) => {
                    if let Some((queue, fault)) = port.queue_with(object) {
                        self.push(side, Event::QueueFailed(queue, fault));
                    }
                }
                Notice::Lost => self.lose(side, ports),
                Notice::Unknown(kind) => self.push(side, Event::Unknown(kind)),
                Notice::Port(..) | Notice::Routine => {}
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn async_events_are_classified_by_their_numbers_in_the_kernel_abi() {
        assert_eq!(classify(0, 0x1000, 0), Notice::Object(0x1000));
        assert_eq!(classify(8, 0, 0), Notice::Lost);
        assert_eq!(classify(17, 2, 2), Notice::Port(2, PortChange::Reregister));
        assert_eq!(classify(999, 0, 1), Notice::Unknown(999));
    }
}
