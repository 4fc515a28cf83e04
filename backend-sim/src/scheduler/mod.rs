//! Runs programs on a [`Fabric`] in virtual time, each only when a kernel would wake it.

mod process;

use std::time::Duration;

use ib2roce_core::Time;

pub use process::{Process, Threads};

use crate::world::Instant;
use crate::{Fabric, Failure};

/// This many steps in a row without progress are a busy loop.
const BUSY_LOOP_STEPS: u32 = 100_000;

/// A program that [`Fabric::run_for`] schedules. [`Process`] implements it for the bridge.
pub trait Task {
    /// When it must run next: `now` if it has work, a timer's time, or `None` while it waits.
    ///
    /// It is asked again after every step of any task, and after every completion, event or fault.
    fn due(&mut self, now: Time) -> Option<Time>;

    /// Runs one turn of its loop. The clock advances by the [`Costs`](crate::Costs) of its calls.
    fn step(&mut self, now: Time);
}

impl<T: Task + ?Sized> Task for &mut T {
    fn due(&mut self, now: Time) -> Option<Time> {
        T::due(self, now)
    }

    fn step(&mut self, now: Time) {
        T::step(self, now);
    }
}

impl Fabric {
    /// Runs `tasks` for `span`, the earliest due first, and skips the time in which none is due.
    ///
    /// It ends early with the first [violation](Self::violations).
    pub fn run_for(&self, span: Duration, tasks: &mut [&mut dyn Task]) -> Result<(), Failure> {
        let mut now = self.world().now;
        let deadline = now + span;
        let mut steps_at_now = 0;
        while now < deadline {
            self.step(deadline, tasks);
            let mut world = self.world();
            steps_at_now = if world.now == now { steps_at_now + 1 } else { 0 };
            if steps_at_now > BUSY_LOOP_STEPS {
                world.journal.violation("a task is always due, and its steps take no time");
            }
            world.verdict()?;
            now = world.now;
        }
        Ok(())
    }

    /// Steps the task that is due, or else waits for one, at most until `deadline`.
    pub(crate) fn step(&self, deadline: Instant, tasks: &mut [impl Task]) {
        let now = self.now();
        let waiting = tasks.iter_mut().filter_map(|task| Some((task.due(now)?, task)));
        match waiting.min_by_key(|&(due, _)| due) {
            Some((due, task)) if due <= now => task.step(now),
            next => self.world().idle(next.map_or(deadline, |(due, _)| deadline.min(due.into()))),
        }
    }
}
