//! A thread for calls that may block, which the control thread must not make.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, LazyLock};

use ib2roce_core::verbs::{Errno, VerbsError};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::SigSet;

use crate::sys::os::failed;

/// A call that never returns keeps its thread, so their number in the process is limited.
const MAX_THREADS: usize = 64;

/// The process may lock all of its memory, and the calls need little.
const STACK_BYTES: usize = 256 << 10;

/// Not `EAGAIN`, as `pthread_create` has it: to callers, that means a full backlog.
const NO_THREAD: VerbsError = VerbsError::Os { call: "pthread_create", errno: Errno::NO_MEMORY };

/// Each thread holds a reference.
static THREADS: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

/// Answers requests one by one. Its descriptor is readable when there may be an answer.
///
/// Dropping it does not wait: the thread ends after the call that it is in.
#[derive(Debug)]
pub(crate) struct Background<Request, Answer> {
    requests: SyncSender<Request>,
    answers: Receiver<Answer>,
    answered: Arc<EventFd>,
}

impl<Request: Send + 'static, Answer: Send + 'static> Background<Request, Answer> {
    /// Up to `backlog` requests can wait for `call`. The thread inherits the caller's CPUs.
    pub(crate) fn spawn(
        name: &str,
        backlog: usize,
        mut call: impl FnMut(Request) -> Answer + Send + 'static,
    ) -> Result<Self, VerbsError> {
        let counted = THREADS.clone();
        if Arc::strong_count(&counted) > MAX_THREADS + 1 {
            return Err(NO_THREAD);
        }
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        let answered = Arc::new(EventFd::from_flags(flags).map_err(failed("eventfd"))?);
        let (requests, inbox) = mpsc::sync_channel(backlog);
        let (outbox, answers) = mpsc::channel();
        let signal = answered.clone();
        let serve = move || {
            let _counted = counted;
            // Signals are for the program's own threads.
            _ = SigSet::all().thread_block();
            for request in inbox {
                if outbox.send(call(request)).is_err() {
                    break;
                }
                // It fails only when the counter is full, and then it is readable already.
                _ = signal.write(1);
            }
        };
        let builder = std::thread::Builder::new().name(name.to_owned()).stack_size(STACK_BYTES);
        builder.spawn(serve).or(Err(NO_THREAD))?;
        Ok(Background { requests, answers, answered })
    }

    /// Fails with [`Errno::AGAIN`] if the backlog is full.
    pub(crate) fn submit(&self, request: Request) -> Result<(), Errno> {
        self.requests.try_send(request).or(Err(Errno::AGAIN))
    }

    /// Call it until it returns `None`.
    pub(crate) fn next_answer(&self) -> Option<Answer> {
        self.answers.try_recv().ok().or_else(|| {
            // An answer that comes after this makes the descriptor readable again.
            self.answered.read().ok()?;
            self.answers.try_recv().ok()
        })
    }
}

impl<Request, Answer> AsFd for Background<Request, Answer> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.answered.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

    use super::*;

    #[test]
    fn a_call_that_blocks_holds_up_neither_its_caller_nor_the_drop() {
        let (release, blocked) = mpsc::channel();
        let call = move |number: u8| blocked.recv().map(|()| number);
        let background = Background::spawn("test", 2, call).unwrap();
        let accepted = (0..10).filter(|&number| background.submit(number).is_ok()).count();
        assert!((2..=3).contains(&accepted));
        assert_eq!(background.next_answer(), None);

        release.send(()).unwrap();
        poll(&mut [PollFd::new(background.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE).unwrap();
        assert_eq!([background.next_answer(), background.next_answer()], [Some(Ok(0)), None]);
        drop(background);
    }
}
