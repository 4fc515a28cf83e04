//! Gathers the events of both sides behind one descriptor.
//!
//! A side has two sources: its own rdma_cm channel, and the async descriptor of its device, which
//! it shares with the other side when both are on one adapter. Its unicast and its queries
//! of the subnet administrator add more.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use ib2roce_core::verbs::{Errno, Event, VerbsError};
use ib2roce_core::{PerSide, Side};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::device::async_event::{
    DRAIN_LIMIT, DeviceEvent, discard_unwatched, read_event, watched,
};
use crate::device::domain::Domain;
use crate::port::Port;
use crate::queue::QueueIdentity;
use crate::sys::os::{failed, set_nonblocking};

type Ports = PerSide<Option<Port>>;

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
    wake_fd: EventFd,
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
            wake_fd: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
                .map_err(failed("eventfd"))?,
            first: Side::Ib,
        };
        events.add(events.wake_fd.as_fd())?;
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
        // Earlier events of the device go to the other side, or are discarded.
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
    pub(crate) fn forget_queue(&mut self, queue: QueueIdentity) {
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
        let _ = self.wake_fd.write(1);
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
            // It fails only when it is not readable.
            let _ = self.wake_fd.read();
        }
        event
    }

    /// Reads one event of `side`'s device for the sides that it concerns. False if there was none.
    fn read_device(&mut self, side: Side, ports: &Ports) -> bool {
        let Some(watch) = &self.watches[side] else { return false };
        let context = watch.domain.context();
        // SAFETY: the watch keeps the context open.
        let Some(event) = (unsafe { read_event(context) }) else { return false };
        for side in Side::BOTH {
            let Some(port) = &ports[side] else { continue };
            if port.domain().context() != context || self.watches[side].is_none() {
                continue;
            }
            match event {
                DeviceEvent::Port(number, change)
                    if number == port.domain().port_number().into() =>
                {
                    self.push(side, Event::Port(change));
                }
                DeviceEvent::Object(object) => {
                    if let Some((queue, fault)) = port.queue_with(object) {
                        self.push(side, Event::QueueFailed(queue, fault));
                    }
                }
                DeviceEvent::Lost => self.lose(side, ports),
                DeviceEvent::Unknown(kind) => self.push(side, Event::Unknown(kind)),
                DeviceEvent::Port(..) | DeviceEvent::Routine => {}
            }
        }
        true
    }
}
