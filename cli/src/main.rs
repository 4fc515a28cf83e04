//! The `ib2roce` program: arguments, threads and signals around the core.

#![forbid(unsafe_code)]

#[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only real adapters run on it"))]
mod daemon;
mod options;
mod sim;
mod translate;
mod units;

use std::io;
use std::process::ExitCode;

use options::Settings;

fn main() -> ExitCode {
    let matches = match options::command()
        .subcommands([sim::command(), translate::command()])
        .try_get_matches()
    {
        Ok(matches) => matches,
        Err(error) => {
            _ = error.print();
            return if error.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    let outcome = match matches.subcommand() {
        Some(("sim", matches)) => sim::run(matches),
        Some((_, matches)) => translate::run(matches),
        None => Settings::from_matches(&matches).and_then(bridge),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has seen all that it wants, as in `ib2roce sim | head`.
        Err(error)
            if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            _ = io::Write::write_fmt(&mut io::stderr(), format_args!("ib2roce: {error:#}\n"));
            ExitCode::FAILURE
        }
    }
}

#[cfg(feature = "verbs")]
fn bridge(settings: Settings) -> anyhow::Result<()> {
    daemon::run(&settings, ib2roce_backend_verbs::Rdma::new)
}

#[cfg(not(feature = "verbs"))]
fn bridge(_: Settings) -> anyhow::Result<()> {
    anyhow::bail!(
        "this binary was built without support for RDMA adapters. Install the headers of rdma-core, \
         pkg-config and libclang, then run `cargo build --release --features verbs`. \
         `ib2roce sim` works without them"
    )
}
