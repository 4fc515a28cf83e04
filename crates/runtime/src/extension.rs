//! What `sim --live`, `mcsender` and `mclisten` add to the daemon.

use std::process::ExitCode;

use anyhow::{Result, bail};
use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Application, Control, Time};
use ib2roce_settings::Settings;

/// The result of one step of an [`Extension`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Step {
    /// When to step it again at the latest.
    pub due: Option<Time>,
    /// The workers have new work from it.
    pub wake_workers: bool,
    /// It is done, so the groups are left and the program ends.
    pub finished: bool,
}

/// A program that is more than a plain bridge, which is `()`.
pub trait Extension<V: Verbs>: Sized {
    /// What runs on each worker's thread.
    type Application: Application + Send + 'static;

    /// Called once for each worker, before its thread starts.
    fn application(&mut self) -> Self::Application;

    /// Returns each worker's application once its thread has ended, before [`Self::finish`].
    fn take_back(&mut self, _: Self::Application) {}

    /// Runs on every round of the control thread, until it has finished. `stopping`: a signal,
    /// `quit` or the end of the input has come.
    fn step(&mut self, _: &mut Control<V>, _: &Settings, _now: Time, stopping: bool) -> Step {
        Step { finished: stopping, ..Step::default() }
    }

    /// Without `-x` or `-s` it neither forks nor reads its input, and has a socket only if
    /// `--socket` names one.
    fn stays_in_foreground(&self) -> bool {
        false
    }

    /// Whether the end of standard input ends the program.
    fn quits_at_end_of_input(&self) -> bool {
        true
    }

    /// Whether the log goes to standard error, which leaves standard output to the extension.
    fn logs_to_stderr(&self) -> bool {
        false
    }

    /// Its own console commands, each with its line of help.
    fn commands(&self) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    /// Runs one of its [`commands`](Self::commands), and returns the text to show.
    fn execute(&mut self, name: &str, _parameters: &str) -> Result<String> {
        bail!("there is no command {name}")
    }

    /// Runs when the workers have ended and the log is flushed.
    fn finish(self) -> Result<ExitCode> {
        Ok(ExitCode::SUCCESS)
    }
}

impl<V: Verbs> Extension<V> for () {
    type Application = ();

    fn application(&mut self) {}
}
