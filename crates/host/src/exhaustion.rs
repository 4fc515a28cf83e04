//! Ending with a message and status 1 when memory runs out, where Rust and glibc would abort.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_int;
use std::io::{self, Cursor, Write};
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

/// What an operator can do about too little memory.
pub const REMEDY: &str = "Raise the limit (ulimit -v, or LimitAS= or MemoryMax= in a systemd \
                          unit), or use fewer lanes, threads or buffers. `ib2roce check` shows \
                          what a bridge takes";

static IN_BACKGROUND: AtomicBool = AtomicBool::new(false);
static TERMINAL: OnceLock<libc::termios> = OnceLock::new();

/// The system's allocator, except that a refusal ends the process.
#[derive(Debug)]
pub struct Allocator;

// SAFETY: every call goes to `System` unchanged, and `exit_if_null` does not unwind.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        exit_if_null(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        let memory = exit_if_null(unsafe { System.alloc_zeroed(layout) }, layout.size());
        // SAFETY: the block has this size, and nobody else has it yet.
        unsafe { crate::quiet::touch_zeroed(memory, layout.size()) };
        memory
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: the caller keeps the same contract, and `memory` came from `System`.
        exit_if_null(unsafe { System.realloc(memory, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract, and `memory` came from `System`.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[inline]
fn exit_if_null(memory: *mut u8, bytes: usize) -> *mut u8 {
    if memory.is_null() {
        end(format_args!("cannot allocate {bytes} bytes"));
    }
    memory
}

/// Covers what does not come from the [`Allocator`]: a new thread's stacks, and glibc's own needs.
/// Call it first in `main`.
pub fn watch() {
    let mut modes = MaybeUninit::uninit();
    // SAFETY: the modes are read only once the call has filled them.
    unsafe {
        if libc::tcgetattr(libc::STDERR_FILENO, modes.as_mut_ptr()) == 0 {
            _ = TERMINAL.set(modes.assume_init());
        }
    }
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        // The standard library has no other way to tell of these.
        let of_std = ["failed to spawn thread", "failed to allocate an alternative stack"];
        match panic.payload().downcast_ref::<String>() {
            Some(text) if of_std.iter().any(|it| text.starts_with(it)) => {
                end(format_args!("{text}"))
            }
            _ => usual(panic),
        }
    }));
    let action =
        SigAction::new(SigHandler::Handler(on_abort), SaFlags::SA_RESETHAND, SigSet::empty());
    // SAFETY: the handler reads errno, and `end` neither allocates nor takes a lock of ours.
    _ = unsafe { sigaction(Signal::SIGABRT, &action) };
}

/// Sends the message to syslog too, for a daemon that has given up its standard error.
pub fn report_to_syslog() {
    IN_BACKGROUND.store(true, Relaxed);
}

/// glibc aborts if it cannot note a thread's destructors. Any other abort takes its course.
extern "C" fn on_abort(signal: c_int) {
    if Errno::last() == Errno::ENOMEM {
        end(format_args!("an allocation of the C library failed"));
    }
    // SAFETY: `raise` is safe in a handler, and the signal has its default action again.
    unsafe { libc::raise(signal) };
}

/// Exit handlers and the log are passed over: this thread may hold their locks.
#[cold]
fn end(cause: std::fmt::Arguments<'_>) -> ! {
    const NAME: &str = "ib2roce: ";
    let mut text = [0_u8; 512];
    let mut cursor = Cursor::new(&mut text[..511]);
    let _: io::Result<()> = writeln!(cursor, "{NAME}out of memory: {cause}. {REMEDY}");
    let length = cursor.position() as usize;
    // SAFETY: `text` has `length` bytes and then a NUL, and the modes came from `tcgetattr`.
    unsafe {
        // The console and `top` leave the terminal raw. A background job may not change it.
        if let Some(modes) = TERMINAL.get()
            && libc::tcgetpgrp(libc::STDERR_FILENO) == libc::getpgrp()
        {
            libc::tcsetattr(libc::STDERR_FILENO, libc::TCSANOW, modes);
        }
        libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), length);
        if IN_BACKGROUND.load(Relaxed) {
            let priority = libc::LOG_DAEMON | libc::LOG_ERR;
            libc::syslog(priority, c"%s".as_ptr(), text[NAME.len()..].as_ptr());
        }
        libc::_exit(1)
    }
}
