//! A worker's thread.

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use arrayvec::ArrayVec;
use ib2roce_core::verbs::{Pool, Queue};
use ib2roce_core::{Application, Config, Next, Time, Worker};
use ib2roce_host::Clock;
use ib2roce_host::thread::{Prepared, prepare};
use tracing::{error, info};

use super::wait::{Wakeup, readable, wait};

/// Two queues for each lane, and the wakeup eventfd.
const MAX_FDS: usize = 2 * Config::MAX_LANES + 1;

/// Starts `worker`, pinned to `cpu` and at a real-time `priority` if there are any. It wakes
/// `control` when it has reported, and its thread returns the `application`.
pub(super) fn spawn<Q, P, A: Application + Send + 'static>(
    index: usize,
    mut worker: Worker<Q, P>,
    mut application: A,
    cpu: Option<usize>,
    priority: Option<u8>,
    clock: Clock,
    control: Arc<Wakeup>,
) -> Result<(JoinHandle<A>, Arc<Wakeup>, Prepared)>
where
    Q: Queue<Address: Send> + AsFd + Send + 'static,
    P: Pool + Send + 'static,
{
    let wakeup = Wakeup::new()?;
    let (tell, ready) = mpsc::channel();
    let own_wakeup = wakeup.clone();
    let handle = thread::Builder::new().name(format!("ib2roce-w{index}")).spawn(move || {
        _ = tell.send(prepare(cpu, priority));
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            run(&mut worker, &mut application, clock, &own_wakeup, &control)
        }));
        // A bridge that has lost a worker must not look alive.
        if !matches!(outcome, Ok(Ok(()))) {
            error!("worker {index} has failed: {outcome:?}");
            // The log is written by another thread.
            thread::sleep(std::time::Duration::from_millis(100));
            std::process::exit(1);
        }
        application
    });
    let handle = handle.context("cannot start a thread")?;
    let prepared = ready.recv()??;
    if let Some(cpu) = cpu {
        info!("worker {index} runs on CPU {cpu}");
    }
    Ok((handle, wakeup, prepared))
}

fn run<Q: Queue + AsFd, P: Pool>(
    worker: &mut Worker<Q, P>,
    application: &mut impl Application,
    clock: Clock,
    wakeup: &Wakeup,
    control: &Wakeup,
) -> nix::Result<()> {
    loop {
        let next = worker.step_with(clock.now(), application);
        if worker.take_signal() {
            control.wake();
        }
        match next {
            Next::Work => {}
            Next::Spin(_) => std::hint::spin_loop(),
            Next::Sleep(until) => sleep(worker, clock, wakeup, until)?,
            Next::Exit => return Ok(()),
        }
    }
}

#[inline(never)]
fn sleep<Q: Queue + AsFd, P: Pool>(
    worker: &mut Worker<Q, P>,
    clock: Clock,
    wakeup: &Wakeup,
    until: Option<Time>,
) -> nix::Result<()> {
    let mut fds: ArrayVec<_, MAX_FDS> =
        worker.queues().map(readable).chain([readable(&wakeup.0)]).collect();
    wait(&mut fds, clock, until)?;
    let mut raised: ArrayVec<_, MAX_FDS> =
        fds.into_iter().map(|fd| fd.any() != Some(false)).collect();
    if raised.pop() == Some(true) {
        wakeup.clear();
    }
    let mut raised = raised.into_iter();
    worker.take_events(|_| raised.next() == Some(true));
    Ok(())
}
