//! The foreground console. A thread reads a line, waits for its answer, prints it and reads on.

mod terminal;

use std::io::{self, BufRead, IsTerminal, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};

use self::terminal::Editor;
pub(crate) use self::terminal::print;
use crate::error::{Result, cannot};
use crate::{MAX_REQUEST, thread};

/// How long the program's end waits for the last answer to be printed.
const PRINT_TIMEOUT: Duration = Duration::from_secs(2);

/// What the operator gave.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Input {
    /// A line without its end. Nothing more is read until [`Prompt::answer`].
    Line(String),
    /// The end of the input, or Ctrl-D. It comes once.
    End,
}

/// The console on standard input. Its descriptor is readable when [`poll`](Self::poll) has news.
///
/// Dropping it, or exiting, gives the terminal its modes back.
#[derive(Debug)]
pub struct Prompt {
    wakeup: Arc<EventFd>,
    inputs: Receiver<Input>,
    answers: Sender<Answer>,
    /// A line was handed out, and has no answer yet.
    awaits_answer: bool,
    /// Disconnects when the last answer has been printed.
    printed: Option<Receiver<()>>,
}

type Answer = (String, Sender<()>);

impl Prompt {
    /// Starts the thread that reads standard input.
    ///
    /// On a terminal, lines are edited behind `prompt` with a history, the log is printed above
    /// them, and Ctrl-C sends the process SIGINT. Other input is read as plain lines, unprompted.
    pub fn start(prompt: &str) -> Result<Prompt> {
        let wakeup = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC);
        let wakeup = Arc::new(wakeup.map_err(cannot("create an eventfd"))?);
        let (tell, inputs) = mpsc::channel();
        let (answers, answered) = mpsc::channel::<Answer>();
        let console =
            Prompt { wakeup: wakeup.clone(), inputs, answers, awaits_answer: false, printed: None };
        let mut editor = Editor::open(prompt);
        let prompt = prompt.to_owned();
        thread::spawn("ib2roce-prompt", move || {
            loop {
                let input = match &mut editor {
                    Some(editor) => editor.read(&prompt),
                    None => Some(read_plain(&prompt)),
                };
                let Some(input) = input else { return };
                _ = tell.send(input);
                _ = wakeup.write(1);
                let Ok((answer, _printed)) = answered.recv() else { return };
                _ = print(&answer);
            }
        })?;
        Ok(console)
    }

    /// The next input, if there is one. It never waits.
    pub fn poll(&mut self) -> Option<Input> {
        _ = self.wakeup.read();
        let input = self.inputs.try_recv().ok()?;
        self.awaits_answer = input != Input::End;
        Some(input)
    }

    /// Prints the answer to the last line, which may be empty, and prompts again. It never waits.
    pub fn answer(&mut self, text: &str) {
        if std::mem::take(&mut self.awaits_answer) {
            let end = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
            let (done, printed) = mpsc::channel();
            _ = self.answers.send((format!("{text}{end}"), done));
            self.printed = Some(printed);
        }
    }
}

impl AsFd for Prompt {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }
}

impl Drop for Prompt {
    fn drop(&mut self) {
        if let Some(printed) = &self.printed {
            _ = printed.recv_timeout(PRINT_TIMEOUT);
        }
        terminal::restore();
    }
}

fn read_plain(prompt: &str) -> Input {
    loop {
        if io::stdin().is_terminal() {
            _ = print(prompt);
        }
        match bounded_line(&mut io::stdin().lock()) {
            Ok(Some(input)) => return input,
            Ok(None) => _ = print(&format!("A line of over {MAX_REQUEST} bytes is ignored.\n")),
            Err(_) => return Input::End,
        }
    }
}

/// `None` for a line that is too long. All of it is skipped, so that no part runs as a command.
fn bounded_line(input: &mut impl BufRead) -> io::Result<Option<Input>> {
    let mut line = Vec::new();
    if input.take(MAX_REQUEST as u64 + 1).read_until(b'\n', &mut line)? == 0 {
        return Ok(Some(Input::End));
    }
    if line.len() > MAX_REQUEST && !line.ends_with(b"\n") {
        return input.skip_until(b'\n').map(|_| None);
    }
    Ok(Some(Input::Line(String::from_utf8_lossy(&line).trim_end_matches(['\r', '\n']).to_owned())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_lines_are_bounded() {
        let longest = "x".repeat(MAX_REQUEST);
        let text = format!("one\r\n{longest}\n{longest}xquit\n\nlast");
        let mut input = text.as_bytes();
        let line = |text: &str| Some(Input::Line(text.to_owned()));
        for expected in
            [line("one"), line(&longest), None, line(""), line("last"), Some(Input::End)]
        {
            assert_eq!(bounded_line(&mut input).unwrap(), expected);
        }
    }
}
