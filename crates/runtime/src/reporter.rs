//! The thread that builds slow reports, so that the control thread goes on renewing the lease.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::{Context, Result};
use ib2roce_console::{Answer, Job};
use ib2roce_service::{ClientId, Reply};

use crate::wait::Wakeup;

const PANICKED: &str = "the report failed: this is a bug in ib2roce";

/// Runs `job` on this thread.
pub(super) fn reply(job: Job) -> Reply {
    let Answer { ok, body, .. } = job.run();
    Reply { ok, body }
}

/// Who has asked for a report.
#[derive(Clone, Copy)]
pub(super) enum Requester {
    Client(ClientId),
    Prompt,
}

/// Runs one job at a time, so that one snapshot exists at most.
pub(super) struct Reporter {
    jobs: Sender<Job>,
    replies: Receiver<Reply>,
    working_for: Option<Requester>,
}

impl Reporter {
    /// The thread inherits the caller's CPUs, and wakes `control` when it has a reply.
    pub(super) fn start(control: Arc<Wakeup>) -> Result<Reporter> {
        let (jobs, inbox) = mpsc::channel::<Job>();
        let (outbox, replies) = mpsc::channel();
        let serve = move || {
            for job in inbox {
                // A report only reads, so the bridge can outlive a bug in one.
                let built = catch_unwind(AssertUnwindSafe(|| reply(job)));
                _ = outbox.send(built.unwrap_or_else(|_| Reply::error(PANICKED, false)));
                control.wake();
            }
        };
        let thread = std::thread::Builder::new().name("ib2roce-report".to_owned());
        thread.spawn(serve).context("cannot start a thread")?;
        Ok(Reporter { jobs, replies, working_for: None })
    }

    pub(super) fn is_idle(&self) -> bool {
        self.working_for.is_none()
    }

    pub(super) fn submit(&mut self, requester: Requester, job: Job) {
        self.working_for = Some(requester);
        // The thread ends only when this sender is dropped.
        _ = self.jobs.send(job);
    }

    /// The reply to the last job, once it is ready.
    pub(super) fn poll(&mut self) -> Option<(Requester, Reply)> {
        let reply = self.replies.try_recv().ok()?;
        Some((self.working_for.take()?, reply))
    }
}
