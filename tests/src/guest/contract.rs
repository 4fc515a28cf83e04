//! The contract suite on the verbs backend.

use std::fs;
use std::panic::{RefUnwindSafe, catch_unwind};

use ib2roce_backend_verbs::Rdma;
use ib2roce_core::verbs::Verbs;

use super::wall_clock;
use crate::contract::{self, Rig};

/// Open descriptors, and pinned memory as the kernel prints it.
fn resources() -> (usize, String) {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let pinned = status.lines().find(|line| line.starts_with("VmPin")).unwrap();
    (fs::read_dir("/proc/self/fd").unwrap().count(), pinned.to_owned())
}

/// Asserts that each case passes on `rig` and leaks nothing.
///
/// One guest runs all cases, since a boot takes longer than most of them together.
pub fn assert_contract(rig: impl Rig<Verbs = Rdma> + Copy + RefUnwindSafe) {
    // librdmacm keeps each device open from its first use on.
    Rdma::new().unwrap().inventory().unwrap();
    let before = resources();
    let mut failed = Vec::new();
    for (name, _) in contract::all::<Rdma>() {
        let case = || {
            contract::run(name, || rig);
            // The backend's threads close their descriptors as they end, in their own time.
            let what = format!("{name} to free all but {before:?}");
            wall_clock().until(&what, || (resources() == before).then_some(()));
        };
        failed.extend(catch_unwind(case).err().map(|_| name));
    }
    assert!(failed.is_empty(), "{failed:#?}");
}
