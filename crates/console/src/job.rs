//! The part of a command that needs no access to the control plane.

use std::fmt::Display;

use anyhow::Result;
use serde::Serialize;

use crate::{Answer, Effect};

/// Builds a command's answer, on any thread.
#[must_use = "a job does nothing until it is run"]
pub struct Job {
    pub(crate) ok: bool,
    pub(crate) effect: Effect,
    pub(crate) json: bool,
    /// Its argument says whether to answer in JSON.
    pub(crate) render: Box<dyn FnOnce(bool) -> Result<String> + Send>,
}

impl Job {
    fn new(render: impl FnOnce(bool) -> Result<String> + Send + 'static) -> Job {
        Job { ok: true, effect: Effect::None, json: false, render: Box::new(render) }
    }

    /// Answers with the report that `build` returns when the job is run.
    pub(crate) fn build<R: Serialize + Display>(build: impl FnOnce() -> R + Send + 'static) -> Job {
        Job::new(|json| {
            let report = build();
            Ok(if json { serde_json::to_string(&report)? } else { report.to_string() })
        })
    }

    pub(crate) fn show(report: impl Serialize + Display + Send + 'static) -> Job {
        Job::build(|| report)
    }

    pub(crate) fn silent() -> Job {
        Job::new(|json| Ok(if json { "{}" } else { "" }.to_owned()))
    }

    pub(crate) fn failed(error: anyhow::Error) -> Job {
        Job::new(|_| Err(error))
    }

    pub(crate) fn with_effect(self, effect: Effect) -> Job {
        Job { effect, ..self }
    }

    /// What the command has already done.
    pub fn effect(&self) -> Effect {
        self.effect
    }

    /// Builds the answer.
    pub fn run(self) -> Answer {
        let Job { ok, effect, json, render } = self;
        match render(json).map_err(|error| format!("{error:#}")) {
            Ok(body) => Answer { ok, body, effect },
            Err(text) => {
                let body =
                    if json { serde_json::json!({ "error": text }).to_string() } else { text };
                Answer { ok: false, body, effect }
            }
        }
    }
}
