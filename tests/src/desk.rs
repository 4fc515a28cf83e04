//! An operator's console on a simulated bridge, whose config file is in memory.

use std::io;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ib2roce_console::{Answer, Console};
use ib2roce_settings::{Host, Settings};

use crate::programs::Trio;

/// A machine with one file, and no names.
struct OneFile(Arc<Mutex<String>>);

impl Host for OneFile {
    fn address(&self, _: &str) -> Option<Ipv4Addr> {
        None
    }

    fn port(&self, _: &str) -> Option<u16> {
        None
    }

    fn read(&self, _: &Path, _: usize) -> io::Result<Vec<u8>> {
        Ok(self.0.lock().expect("nothing panics with it").as_bytes().to_vec())
    }
}

/// A console, and the programs around its bridge.
pub struct Desk {
    /// The programs.
    pub trio: Trio,
    /// The console.
    pub console: Console,
    file: Arc<Mutex<String>>,
}

/// What [`Program`](crate::programs::Program) gives a bridge in any case.
const FIXED: &str = "device sim_ib\nroce sim_roce\nenable buffers=512\nmax-groups 16\nstreams 64\n";

impl Desk {
    /// Starts a bridge whose config file has these `lines`.
    pub fn new(lines: &str) -> Desk {
        let file = Arc::new(Mutex::new(format!("{FIXED}{lines}")));
        let settings =
            Settings::from_file_on("bridge.cfg", OneFile(file.clone())).expect("it is valid");
        let trio = Trio::start(&settings.config);
        Desk { console: Console::new(settings, Vec::new(), trio.fabric.now()), trio, file }
    }

    /// Gives the config file other `lines`.
    pub fn edit(&self, lines: &str) {
        *self.file.lock().expect("nothing panics with it") = format!("{FIXED}{lines}");
    }

    /// Carries out `line`.
    pub fn execute(&mut self, line: &str, json: bool) -> Answer {
        let now = self.trio.fabric.now();
        self.console.execute(line, json, self.trio.control(), now, &mut ())
    }

    /// Carries out `line`, which must succeed, and lets it take effect.
    #[track_caller]
    pub fn text(&mut self, line: &str) -> String {
        let answer = self.execute(line, false);
        assert!(answer.ok, "{line}: {}", answer.body);
        self.trio.pass(Duration::from_millis(20));
        answer.body
    }
}
