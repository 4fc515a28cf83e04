//! `ib2roce translate`: what the bridge would have sent for the frames of a capture.

mod explain;
mod summary;

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{ArgMatches, Args, Command, FromArgMatches, ValueEnum};
use ib2roce_capture::{Reader, Writer};
use ib2roce_core::Side;
use ib2roce_core::translate::{Options, Outcome, Translator};
use indicatif::ProgressBar;
use same_file::Handle;

use crate::input::{Input, is_standard, name, standard, stop_signals};
use crate::options::{self, Settings};
use summary::Summary;

/// The bridge's flags that bear on single packets.
const FLAGS: [&str; 8] =
    ["multicast", "inbound", "outbound", "mgid", "tos", "ttl", "peer", "source"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Fabric {
    /// From RoCEv2 to InfiniBand, written as ERF
    #[value(alias = "infiniband")]
    Ib,
    /// From InfiniBand to RoCEv2, written as Ethernet
    Roce,
}

#[derive(Args, Debug)]
struct Arguments {
    /// The fabric to write frames for
    #[arg(long, value_name = "FABRIC", ignore_case = true)]
    to: Fabric,
    /// A pcap or pcapng file, gzipped or not; - is standard input
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The pcap file to write; with - it is standard output, and the report goes to standard error
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// Print a line for each packet: its headers, and why it was or was not forwarded
    #[arg(long)]
    explain: bool,
    /// Print JSON, an object a line
    #[arg(long)]
    json: bool,
    /// Drop what carries the hop-limit marker of a bridge, as a bridge does
    #[arg(long)]
    filter_bridged: bool,
    /// The MTU of the fabric written for
    #[arg(long, default_value = "4096", value_name = "BYTES", value_parser = ["256", "512", "1024", "2048", "4096"])]
    mtu: String,
}

pub(crate) fn command() -> Command {
    let help = "With no groups, every group that is seen is bridged. With no --source, every sender is local.

Examples:
  ib2roce translate --to ib roce.pcap ib.pcap
  ib2roce translate --to roce --explain -m 239.1.2.3 ibdump.pcap /dev/null";
    let command = Arguments::augment_args(Command::new("translate"))
        .args(options::arguments(|flag| FLAGS.contains(&flag)));
    command
        .about("Write what the bridge would have sent for the frames of a capture")
        .after_help(help)
}

pub(crate) fn run(matches: &ArgMatches) -> Result<()> {
    let arguments = Arguments::from_arg_matches(matches)?;
    let settings = Settings::from_matches(matches)?;
    let to = if arguments.to == Fabric::Ib { Side::Ib } else { Side::Roce };
    let mut options = Options::new(to);
    options.mtu = arguments.mtu.parse()?;
    options.filter_marker = arguments.filter_bridged;
    options.format = settings.format;
    options.traffic_class = settings.traffic_class;
    let mut translator = Translator::new(&settings.config, options)?;

    let reading = format!("cannot read {}", name(&arguments.input, "standard input"));
    let writing = format!("cannot write {}", name(&arguments.output, "standard output"));
    let input = Input::open(&arguments.input).context(reading.clone())?;
    let shows_lines = arguments.explain && io::stdout().is_terminal();
    let bar = if shows_lines { ProgressBar::hidden() } else { input.progress_bar("translating") };
    let live = !input.file.metadata()?.is_file();
    // The header first, so that a mistake such as swapped arguments costs no file.
    let mut reader = Reader::new(bar.wrap_read(&input)).context(reading.clone())?;
    let output = create(&arguments.output, &input.file).context(writing.clone())?;
    let mut report = Report::beside(&output)?;
    let mut writer = Writer::new(output, to.usual_link_layer()).context(writing.clone())?;
    stop_signals().thread_block()?;

    let mut summary = Summary::default();
    let mut bytes = Vec::new();
    let broken = loop {
        if live && reader.is_drained() {
            writer.flush().with_context(|| writing.clone())?;
            report.print(Write::flush)?;
        }
        let record = match reader.next_record() {
            Ok(Some(record)) => record,
            end => break end.err().filter(|_| !input.interrupted.get()),
        };
        let frame = record.frame();
        let sent = frame.map_err(Outcome::from).and_then(|frame| translator.translate(&frame));
        if let Ok(sent) = sent {
            bytes.clear();
            sent.emit(&mut bytes);
            writer.write(record.time(), &bytes).with_context(|| writing.clone())?;
        }
        let is_plain = frame.is_err() && record.datagram().is_ok_and(|it| !it.is_rdma);
        let number = summary.count(
            sent.err().unwrap_or(Outcome::Forwarded),
            frame.as_ref().is_ok_and(explain::is_marked),
            is_plain,
        );
        if arguments.explain {
            report.print(|out| {
                explain::Line::new(number, record.time(), &frame, &sent).write(out, arguments.json)
            })?;
        }
    };
    writer.finish().context(writing)?;
    bar.finish_and_clear();
    report.print(|out| {
        summary.write(out, arguments.json, broken.as_ref()).and_then(|()| out.flush())
    })?;
    let kept = format!("{reading} to its end, and has kept what came before");
    ensure!(live || !input.interrupted.get(), "{kept}: interrupted");
    broken.map_or(Ok(()), |error| Err(error).context(kept))
}

/// Where the explanations and the summary go.
struct Report {
    /// `None` once its reader has gone.
    out: Option<BufWriter<File>>,
    /// Whether frames are kept, so that the work goes on without a reader.
    has_output: bool,
}

impl Report {
    fn beside(output: &File) -> io::Result<Report> {
        let has_output = !same(output, &File::open("/dev/null")?)?;
        let takes_stdout = has_output && same(output, &standard(io::stdout())?)?;
        let out = if takes_stdout { standard(io::stderr()) } else { standard(io::stdout()) }?;
        Ok(Report { out: Some(BufWriter::new(out)), has_output })
    }

    fn print(
        &mut self,
        print: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
    ) -> io::Result<()> {
        match self.out.as_mut().map_or(Ok(()), print) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe && self.has_output => {
                self.out = None
            }
            result => result?,
        }
        Ok(())
    }
}

fn same(a: &File, b: &File) -> io::Result<bool> {
    Ok(Handle::from_file(a.try_clone()?)? == Handle::from_file(b.try_clone()?)?)
}

/// The file is emptied only once it is known not to be the input under another name.
fn create(path: &Path, input: &File) -> Result<File> {
    let file = if is_standard(path) {
        standard(io::stdout())
    } else {
        File::options().write(true).create(true).truncate(false).open(path)
    }?;
    ensure!(!file.is_terminal(), "it is a terminal: name a file, or /dev/null for none");
    ensure!(!same(&file, input)?, "it is the input: name another file");
    if !is_standard(path) && file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    Ok(file)
}
