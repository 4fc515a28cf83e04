//! Thread domains: a QP that one thread at a time posts to takes no lock.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_sys::{ibv_dealloc_pd, ibv_pd, ibv_td};

use crate::device::domain::Domain;
use crate::sys::extended;

/// A thread domain, wrapped in a parent domain. It must be dropped after its QP.
///
/// The parent stands for the port's PD, so that PD's registrations and addresses work with the QP.
pub(crate) struct ThreadDomain {
    td: NonNull<ibv_td>,
    /// Null only while `new` runs.
    parent: *mut ibv_pd,
    _domain: Arc<Domain>,
}

impl ThreadDomain {
    /// `None` if the provider has none, or none left: on mlx5, each takes a doorbell register.
    pub(crate) fn new(domain: &Arc<Domain>) -> Option<ThreadDomain> {
        // SAFETY: the domain keeps its context open, and is kept until the thread domain is gone.
        let td = NonNull::new(unsafe { extended::alloc_td(domain.context()) })?;
        let mut new = ThreadDomain { td, parent: ptr::null_mut(), _domain: domain.clone() };
        // SAFETY: both domains are live, and of one context.
        new.parent = unsafe { extended::alloc_parent_domain(domain.pd(), td.as_ptr()) };
        (!new.parent.is_null()).then_some(new)
    }

    /// What to create the QP on.
    pub(crate) fn pd(&self) -> *mut ibv_pd {
        self.parent
    }
}

impl Drop for ThreadDomain {
    fn drop(&mut self) {
        // SAFETY: both are live. While a QP that could not be destroyed still uses them, the
        // provider refuses, and they leak.
        unsafe {
            if !self.parent.is_null() {
                ibv_dealloc_pd(self.parent);
            }
            extended::dealloc_td(self.td.as_ptr());
        }
    }
}
