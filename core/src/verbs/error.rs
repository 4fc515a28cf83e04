//! How verbs fail.

use std::{fmt, io};

use super::Feature;

/// A Linux error number, positive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub i32);

impl Errno {
    /// `ENOENT`: the port's P_Key table lacks the partition.
    pub const NO_ENTRY: Errno = Errno(2);
    /// `EIO`: the kernel has taken the device away.
    pub const IO: Errno = Errno(5);
    /// `EAGAIN`: from a join, no subnet manager is known.
    pub const AGAIN: Errno = Errno(11);
    /// `ENOMEM`: a full queue or table, or no more memory may be locked.
    pub const NO_MEMORY: Errno = Errno(12);
    /// `EBUSY`: the object is still in use.
    pub const BUSY: Errno = Errno(16);
    /// `ENODEV`: no RDMA device has that address.
    pub const NO_DEVICE: Errno = Errno(19);
    /// `EINVAL`: from a join, the subnet manager refused it, or has ended on a host that is up.
    pub const INVALID: Errno = Errno(22);
    /// `EADDRNOTAVAIL`: from a join, the IPoIB interface is not up.
    pub const NO_ADDRESS: Errno = Errno(99);
    /// `ENETRESET`: the fabric has forgotten a membership.
    pub const NETWORK_RESET: Errno = Errno(102);
    /// `ETIMEDOUT`: the subnet manager did not answer.
    pub const TIMED_OUT: Errno = Errno(110);
    /// `ECONNREFUSED`: from a lookup, the host is there and nobody listens on the port.
    pub const REFUSED: Errno = Errno(111);
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        io::Error::from_raw_os_error(self.0).fmt(f)
    }
}

/// A failure on the control path.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum VerbsError {
    /// A library or system call failed.
    #[error("{call}: {errno}")]
    Os {
        /// The C function.
        call: &'static str,
        /// What it reported.
        errno: Errno,
    },
    /// A call that pins memory (a registration, a CQ or a QP) was refused it.
    #[error("{call} could not lock memory")]
    LockedMemory {
        /// The C function.
        call: &'static str,
        /// The memlock limit in bytes, or `None` if there is none.
        limit: Option<u64>,
    },
    /// The adapter refuses a feature. The same call may succeed without it.
    #[error("the adapter does not support {0}")]
    Unsupported(Feature),
    /// A feature cannot be used, for the reason given. The same call may succeed without it.
    #[error("cannot use {0} ({1})")]
    Unusable(Feature, String),
    /// The address given to `open` belongs to another port, which is named here.
    #[error("the address belongs to {0}")]
    OtherPort(String),
    /// The caller broke a rule of the traits.
    #[error("verbs misuse: {0}")]
    Misuse(&'static str),
}

/// A failure on the packet path. It owns no memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum QueueError {
    /// The queue has no room: our own count says so, or the provider gave `ENOMEM`.
    #[error("the queue is full")]
    Full,
    /// The buffer belongs to a pool that the queue was not created with.
    #[error("the buffer belongs to another pool")]
    ForeignBuffer,
    /// No address is installed for the send's group.
    #[error("the group has no address handle")]
    NoAddress,
    /// The send is longer than a buffer.
    #[error("the send is longer than its buffer")]
    TooLong,
    /// A completion does not fit the ledger, so earlier ones were lost, as after a CQ overrun.
    #[error("completions were lost")]
    LostCompletions,
    /// The provider failed the call.
    #[error("{0}")]
    Os(Errno),
}
