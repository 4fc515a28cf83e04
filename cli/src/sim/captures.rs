//! `sim --pcap`: each fabric's frames, in a file of its own.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ib2roce_backend_sim::Networks;
use ib2roce_capture::Writer;
use ib2roce_core::{PerSide, Side, Time};

pub(super) struct Captures {
    folder: PathBuf,
    writers: PerSide<Writer<File>>,
    /// The first failure. A run cannot be interrupted, so it is reported at the end.
    result: io::Result<()>,
}

impl Captures {
    pub(super) fn create(folder: &Path, networks: &Networks) -> Result<Captures> {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create the folder {}", folder.display()))?;
        let [ib, roce] = [(Side::Ib, "ib.pcap"), (Side::Roce, "roce.pcap")].map(|(side, name)| {
            let path = folder.join(name);
            let writer =
                File::create(&path).and_then(|file| Writer::new(file, networks[side].link_layer));
            writer.with_context(|| format!("cannot write {}", path.display()))
        });
        Ok(Captures { folder: folder.to_owned(), writers: PerSide([ib?, roce?]), result: Ok(()) })
    }

    pub(super) fn write(&mut self, at: Time, side: Side, frame: &[u8]) {
        if self.result.is_ok() {
            self.result = self.writers[side].write(at.since(Time::ZERO), frame);
        }
    }

    pub(super) fn finish(self) -> Result<()> {
        let finished =
            self.result.and_then(|()| self.writers.0.into_iter().try_for_each(Writer::finish));
        finished.with_context(|| format!("cannot write the captures in {}", self.folder.display()))
    }
}
