//! Holds the terminal. Keys, signals and the bridge each have a thread, so none waits for another.

use std::io;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use super::fetch::{Fetcher, Sample};
use super::model::Model;
use super::screen::View;

enum Input {
    Sample(Box<Result<Sample>>),
    Terminal(io::Result<Event>),
    Signal,
}

pub(super) fn run(
    mut fetcher: Fetcher,
    interval: Duration,
    model: Model,
    view: View,
) -> Result<()> {
    use Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
    let signals = SigSet::from_iter([SIGINT, SIGTERM, SIGHUP, SIGQUIT]);
    signals.thread_block().context("cannot block signals")?;
    let (sender, inputs) = sync_channel(1);
    forward(&sender, move || {
        _ = signals.wait();
        Input::Signal
    })?;
    forward(&sender, move || {
        std::thread::sleep(interval);
        Input::Sample(Box::new(fetcher.fetch().inspect_err(|_| fetcher.forget())))
    })?;

    let outcome = ratatui::try_init().and_then(|mut terminal| {
        let outcome = forward(&sender, || Input::Terminal(event::read()))
            .and_then(|()| watch(&mut terminal, &inputs, model, view));
        // Its own drop would try again, and panic over a terminal that has gone.
        if terminal.show_cursor().is_err() {
            std::mem::forget(terminal);
        }
        outcome
    });
    outcome.and(ratatui::try_restore()).context("cannot use the terminal")
}

/// Sends what `next` gives, from a thread that ends with the program.
fn forward(
    sender: &SyncSender<Input>,
    mut next: impl FnMut() -> Input + Send + 'static,
) -> io::Result<()> {
    let sender = sender.clone();
    std::thread::Builder::new().spawn(move || while sender.send(next()).is_ok() {}).map(drop)
}

fn watch(
    terminal: &mut DefaultTerminal,
    inputs: &Receiver<Input>,
    mut model: Model,
    mut view: View,
) -> io::Result<()> {
    loop {
        terminal.draw(|frame| view.draw(&model, frame.buffer_mut()))?;
        match inputs.recv() {
            Ok(Input::Sample(sample)) => match *sample {
                Ok(sample) => model.update(sample),
                Err(error) => model.failure = Some(format!("{error:#}")),
            },
            Ok(Input::Terminal(event)) => {
                let Some(key) = event?.as_key_press_event() else { continue };
                match (key.code, key.modifiers == KeyModifiers::CONTROL) {
                    (KeyCode::Char('c' | 'd'), true) => return Ok(()),
                    (KeyCode::Char('l'), true) => terminal.resize(terminal.size()?.into())?,
                    (code, _) if view.press(code) => return Ok(()),
                    _ => {}
                }
            }
            Ok(Input::Signal) | Err(_) => return Ok(()),
        }
    }
}
