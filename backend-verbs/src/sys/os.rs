//! The three ways in which the C libraries report failure, as [`VerbsError`]s.

use std::ffi::c_int;
use std::io;
use std::os::fd::AsFd;
use std::ptr::NonNull;

use ib2roce_core::verbs::{Errno, VerbsError};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

/// The calling thread's `errno`.
pub(crate) fn last_errno() -> Errno {
    Errno(nix::errno::Errno::last_raw())
}

/// An error number that was returned. Some providers negate it.
pub(crate) fn returned_errno(code: c_int) -> Errno {
    Errno(code.saturating_abs())
}

/// For calls that return an error number.
pub(crate) fn check_code(call: &'static str, code: c_int) -> Result<(), VerbsError> {
    if code == 0 { Ok(()) } else { Err(VerbsError::Os { call, errno: returned_errno(code) }) }
}

/// For calls that return -1 and set `errno`.
pub(crate) fn check_errno(call: &'static str, code: c_int) -> Result<(), VerbsError> {
    if code == 0 { Ok(()) } else { Err(VerbsError::Os { call, errno: last_errno() }) }
}

/// For calls that return null and set `errno`.
pub(crate) fn check_pointer<T>(call: &'static str, made: *mut T) -> Result<NonNull<T>, VerbsError> {
    NonNull::new(made).ok_or_else(|| VerbsError::Os { call, errno: last_errno() })
}

/// As [`check_pointer`], for calls that pin memory.
pub(crate) fn check_pinned<T>(call: &'static str, made: *mut T) -> Result<NonNull<T>, VerbsError> {
    NonNull::new(made).ok_or_else(|| {
        let errno = last_errno();
        let limit = getrlimit(Resource::RLIMIT_MEMLOCK).ok().map(|(soft, _)| soft);
        pinning_error(call, errno, limit.filter(|&soft| soft != RLIM_INFINITY))
    })
}

fn pinning_error(call: &'static str, errno: Errno, limit: Option<u64>) -> VerbsError {
    match (errno.0, limit) {
        (libc::ENOMEM, _) | (libc::EPERM, Some(0)) => VerbsError::LockedMemory { call, limit },
        _ => VerbsError::Os { call, errno },
    }
}

/// Whether this is how an adapter turns down something that it does not have.
pub(crate) fn is_refusal(error: &VerbsError) -> bool {
    use libc::{EINVAL, ENOSYS, EOPNOTSUPP};
    matches!(error, VerbsError::Os { errno: Errno(EOPNOTSUPP | ENOSYS | EINVAL), .. })
}

/// Names the call that an error of `std` or `nix` came from.
pub(crate) fn failed<E: Into<io::Error>>(call: &'static str) -> impl Fn(E) -> VerbsError {
    move |error| {
        let errno = error.into().raw_os_error().map_or(Errno::INVALID, Errno);
        VerbsError::Os { call, errno }
    }
}

pub(crate) fn set_nonblocking(fd: impl AsFd) -> Result<(), VerbsError> {
    fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(drop).map_err(failed("fcntl"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eperm_is_about_locked_memory_only_when_the_limit_is_zero() {
        let call = "ibv_reg_mr";
        let locked = |limit| VerbsError::LockedMemory { call, limit };
        let errno = Errno(libc::EPERM);
        assert_eq!(pinning_error(call, errno, Some(0)), locked(Some(0)));
        assert_eq!(pinning_error(call, errno, Some(65536)), VerbsError::Os { call, errno });
        assert_eq!(pinning_error(call, Errno::NO_MEMORY, None), locked(None));
    }
}
