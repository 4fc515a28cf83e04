//! A worker's thread.

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Barrier, mpsc};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use arrayvec::ArrayVec;
use ib2roce_core::verbs::{Pool, Queue};
use ib2roce_core::{Application, Config, Next, Time, Worker};
use ib2roce_host::Clock;
use ib2roce_host::quiet::quiesce;
use ib2roce_host::thread::{Prepared, prepare};
use tracing::{error, info};

use super::wait::{Wakeup, readable, wait};

/// Two queues for each lane, and the wakeup eventfd.
const MAX_FDS: usize = 2 * Config::MAX_LANES + 1;

/// What is the same for all workers.
#[derive(Clone)]
pub(super) struct Shared {
    /// The real-time priority, if any.
    pub(super) priority: Option<u8>,
    pub(super) spinning: bool,
    pub(super) clock: Clock,
    /// Signalled when a worker has reported.
    pub(super) control: Arc<Wakeup>,
    /// Opens when every worker's CPU is quiet, and the control thread has finished start-up.
    pub(super) start: Arc<Barrier>,
}

/// Starts the thread of `worker`, pinned to `cpu` if there is one. It returns the `application`.
pub(super) fn spawn<Q, P, A: Application + Send + 'static>(
    index: usize,
    mut worker: Worker<Q, P>,
    mut application: A,
    cpu: Option<usize>,
    shared: Shared,
) -> Result<(JoinHandle<A>, Arc<Wakeup>, Prepared)>
where
    Q: Queue<Address: Send> + AsFd + Send + 'static,
    P: Pool + Send + 'static,
{
    let Shared { priority, spinning, clock, control, start } = shared;
    let wakeup = Wakeup::new()?;
    let (tell, ready) = mpsc::channel();
    let own_wakeup = wakeup.clone();
    let handle = thread::Builder::new().name(format!("ib2roce-w{index}")).spawn(move || {
        _ = tell.send(prepare(cpu, priority));
        cpu.filter(|_| spinning).into_iter().for_each(quiesce);
        start.wait();
        // Start-up is no stall.
        worker.resume(clock.now());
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
