//! Composes what `--version` prints.

use std::path::Path;
use std::process::Command;

/// `git archive` puts the commit here, as `.gitattributes` tells it to.
const ARCHIVED: &str = "$Format:%H$";
const DIGITS: usize = 12;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let commit = if ARCHIVED.starts_with('$') { checked_out() } else { Some(ARCHIVED.to_owned()) };
    let commit = commit.as_deref().and_then(|it| it.get(..DIGITS)).unwrap_or("unknown");
    let verbs = if cfg!(feature = "verbs") { "with" } else { "without" };
    let number = env!("CARGO_PKG_VERSION");
    println!("cargo::rustc-env=IB2ROCE_VERSION={number} (commit {commit}, {verbs} verbs support)");
}

fn checked_out() -> Option<String> {
    let branch = git(&["symbolic-ref", "HEAD"]);
    // A packed branch has no file, but the log still grows with each commit.
    for name in ["HEAD", "logs/HEAD", "reftable"].into_iter().chain(branch.as_deref()) {
        let path = git(&["rev-parse", "--git-path", name])?;
        // Cargo takes a missing file for one that always changes.
        if Path::new(&path).exists() {
            println!("cargo::rerun-if-changed={path}");
        }
    }
    git(&["rev-parse", "--verify", "HEAD"])
}

/// Asks this project's repository, and never one that a copy of the sources happens to lie in.
fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").arg("--git-dir=../.git").args(arguments).output().ok()?;
    let text = String::from_utf8(output.stdout).ok().filter(|_| output.status.success())?;
    Some(text.trim_end().to_owned())
}
