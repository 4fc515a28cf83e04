//! The line editor, and keeping the terminal in order around it.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::sys::signal::{Signal, kill};
use nix::sys::termios::{SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::{Pid, dup2_stdin};
use rustyline::error::ReadlineError;
use rustyline::highlight::{CmdKind, Highlighter};
use rustyline::history::MemHistory;
use rustyline::{ColorMode, Config};

use super::Input;
use crate::thread;

const HISTORY_LINES: usize = 1000;

/// The terminal and its modes, while the editor may have changed them.
static SAVED: Mutex<Option<(OwnedFd, Termios)>> = Mutex::new(None);
/// What the editor has on the screen.
static TYPED: Mutex<Option<Typed>> = Mutex::new(None);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct Editor(rustyline::Editor<Watcher, MemHistory>);

impl Editor {
    /// `None` unless both input and output are a terminal that can edit.
    pub(super) fn open(prompt: &str) -> Option<Editor> {
        if !io::stdout().is_terminal() || std::env::var_os("TERM").is_some_and(|it| it == "dumb") {
            return None;
        }
        let modes = tcgetattr(io::stdin()).ok()?;
        // Bracketed paste is one more mode to restore, and would make pasted commands one line.
        // Without colour the `Watcher` would not be called.
        let config = Config::builder().bracketed_paste(false).color_mode(ColorMode::Forced);
        let config = config.auto_add_history(true).max_history_size(HISTORY_LINES).ok()?.build();
        let history = MemHistory::with_config(&config);
        let mut editor = rustyline::Editor::with_history(config, history).ok()?;
        editor.set_helper(Some(Watcher(prompt.to_owned())));
        *lock(&SAVED) = Some((io::stdin().as_fd().try_clone_to_owned().ok()?, modes));
        thread::at_exit(restore);
        Some(Editor(editor))
    }

    /// `None` after Ctrl-C.
    pub(super) fn read(&mut self, prompt: &str) -> Option<Input> {
        let line = self.0.readline(prompt);
        *lock(&TYPED) = None;
        match line {
            Ok(line) => Some(Input::Line(line)),
            Err(ReadlineError::Interrupted) => {
                _ = kill(Pid::this(), Signal::SIGINT);
                None
            }
            // A stray byte, as from a terminal in Latin-1, costs the line and not the bridge.
            Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                _ = print("That is not UTF-8: the line is ignored.\n");
                Some(Input::Line(String::new()))
            }
            Err(_) => Some(Input::End),
        }
    }
}

/// Writes to standard output, above the line that is being typed if there is one.
///
/// rustyline has a printer for this, but until version 19 it stalls pasted and typed-ahead input.
pub(crate) fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    let around = lock(&TYPED).as_ref().map(|typed| {
        let columns = columns();
        format!("{}{text}{}", typed.wipe(columns), typed.draw(columns))
    });
    // Unbuffered and in one piece, so that the editor's own output cannot land inside it.
    stdout.flush()?;
    let mut rest = around.as_deref().unwrap_or(text).as_bytes();
    while !rest.is_empty() {
        match nix::unistd::write(&stdout, rest) {
            Ok(count) => rest = &rest[count..],
            Err(nix::Error::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Gives the terminal its modes back, even while the editor reads from it.
pub(super) extern "C" fn restore() {
    let Some((terminal, modes)) = lock(&SAVED).take() else { return };
    // The editor may be about to prompt again. Without the terminal it cannot undo what follows.
    if let Ok(null) = File::open("/dev/null") {
        _ = dup2_stdin(null);
    }
    _ = tcsetattr(&terminal, SetArg::TCSANOW, &modes);
    let typed = lock(&TYPED).take();
    if let Some(typed) = typed {
        // From a thread, because a terminal that Ctrl-S has stopped must not hold up the exit.
        let (done, wiped) = std::sync::mpsc::channel();
        _ = thread::spawn("ib2roce-wipe", move || _ = done.send(print(&typed.wipe(columns()))));
        _ = wiped.recv_timeout(super::PRINT_TIMEOUT);
    }
}

fn columns() -> usize {
    terminal_size::terminal_size_of(io::stdout()).map_or(80, |(width, _)| width.0.max(1).into())
}

/// The prompt and the line behind it. Commands are ASCII, so a character counts as one cell.
struct Typed {
    text: String,
    cursor: usize,
}

impl Typed {
    fn wipe(&self, columns: usize) -> String {
        format!("{}\r\x1b[J", step(self.cursor / columns, 'A'))
    }

    fn draw(&self, columns: usize) -> String {
        let end = self.text.chars().count();
        // A terminal wraps only at the next character, where the editor wraps at once.
        let wrap = if end > 0 && end.is_multiple_of(columns) { "\n" } else { "" };
        let up = step(end / columns - self.cursor / columns, 'A');
        format!("{}{wrap}{up}\r{}", self.text, step(self.cursor % columns, 'C'))
    }
}

/// Moves the cursor. To a terminal, 0 would mean 1.
fn step(count: usize, direction: char) -> String {
    if count == 0 { String::new() } else { format!("\x1b[{count}{direction}") }
}

/// Holds the prompt, and notes each change of the line in [`TYPED`].
struct Watcher(String);

impl Highlighter for Watcher {
    fn highlight_char(&self, line: &str, cursor: usize, _: CmdKind) -> bool {
        let cursor = self.0.chars().chain(line.get(..cursor).unwrap_or(line).chars()).count();
        let open = lock(&SAVED).is_some();
        *lock(&TYPED) = open.then(|| Typed { text: format!("{}{line}", self.0), cursor });
        // Asks for the whole line to be drawn, which is right even if a log line has just done so.
        true
    }
}

impl rustyline::Helper for Watcher {}
impl rustyline::validate::Validator for Watcher {}
impl rustyline::hint::Hinter for Watcher {
    type Hint = String;
}
impl rustyline::completion::Completer for Watcher {
    type Candidate = String;
}

#[cfg(test)]
mod tests {
    use super::Typed;

    #[test]
    fn a_wrapped_line_is_wiped_whole_and_gets_its_cursor_back() {
        let typed = |cursor| Typed { text: "$ abcdef".to_owned(), cursor };
        assert_eq!([typed(3).wipe(80), typed(3).draw(80)], ["\r\x1b[J", "$ abcdef\r\x1b[3C"]);
        assert_eq!(typed(5).wipe(4), "\x1b[1A\r\x1b[J");
        assert_eq!(typed(5).draw(4), "$ abcdef\n\x1b[1A\r\x1b[1C");
        assert_eq!(typed(8).draw(4), "$ abcdef\n\r");
    }
}
