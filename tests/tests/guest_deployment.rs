//! docs/deployment.md as it is written, with the real package and systemd in the Soft-RoCE guest.

#![cfg(feature = "verbs")]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, thread};

const PAGE: &str = include_str!("../../docs/deployment.md");

/// The guest plays all three hosts, each with ports of its own. All four are Ethernet.
const PORTS: [(&str, &str); 4] = [
    ("--roce mlx5_1", "--roce rxe_b2"),
    ("--device mlx5_0", "--roce rxe_a1"),
    ("device mlx5_0", "device rxe_a2"),
    ("roce mlx5_1", "roce rxe_b1"),
];

/// The guest is root, has the libraries without a record of their packages, and may stand still for
/// seconds when its host is busy.
const PRELUDE: &str = r#"
set -ex -o pipefail
trap '[ $? = 0 ] || journalctl --unit ib2roce' EXIT
cd /tmp
export PATH=/usr/sbin:/usr/bin:$PATH SYSTEMD_PAGER= SYSTEMD_COLORS=0 DPKG_COLORS=never
mkdir -p /var/lib/dpkg /run/systemd/system/ib2roce.service.d
printf '[Service]\nWatchdogSec=1min\n' >/run/systemd/system/ib2roce.service.d/emulated.conf
sudo() { "$@"; }
dpkg() { /bin/dpkg --force-depends --force-bad-path "$@"; }
apt() { dpkg --install "$2"; }
"#;

/// The page's commands. The listener has a terminal of its own, where the reader watches its log.
fn commands() -> String {
    let blocks = PAGE.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let script = blocks.map(|block| match block.split(' ').nth(1) {
        Some("mclisten") => format!(
            "touch heard\n{} >>heard 2>&1 &\n\
             until grep -q 'all groups joined' heard; do kill -0 $!; sleep 0.1; done\n",
            block.trim_end()
        ),
        Some("mcsender") => format!("{block}wait $! || {{ cat heard; exit 1; }}\ncat heard\n"),
        _ => block.to_owned(),
    });
    PORTS.iter().fold(script.collect(), |script: String, (page, guest)| {
        assert!(script.contains(page), "the page no longer says {page}");
        script.replace(page, guest)
    })
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    println!("{text}{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{command:?} ended with {}", output.status);
    text
}

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn package(out: &Path, release: &str) -> PathBuf {
    let mut build = Command::new(project("packaging/build"));
    run(build.args(["--only", "deb", "--release", release, "--out"]).arg(out)).trim_end().into()
}

#[test]
fn the_page_ends_with_traffic_and_the_package_upgrades_and_goes_cleanly() {
    let folder = tempfile::tempdir().unwrap();
    let next = folder.path().join("next.deb");
    let [first, second] = thread::scope(|scope| {
        let folder = folder.path();
        let builds = ["1", "2"].map(|release| scope.spawn(move || package(folder, release)));
        builds.map(|build| build.join().unwrap())
    });
    fs::rename(second, &next).unwrap();
    let script = [PRELUDE, &commands(), include_str!("../guest/package-life")].concat();

    let mut guest = Command::new(project("tests/guest/run"));
    for program in ["dpkg", "dpkg-deb", "dpkg-split", "tar", "install", "curl"] {
        guest.args(["--with", program]);
    }
    for package in [first, next] {
        guest.arg("--deb").arg(package);
    }
    let output = run(guest.args(["--systemd", "busybox", "sh", "-c", &script]));

    assert!(!output.contains("PROBLEM"));
    assert!(output.contains(r#"Status: "bridging 1 group""#));
    let forwarded = output.lines().find(|line| {
        line.starts_with("ib2roce_forwarded_packets_total") && line.contains(r#"side="ib""#)
    });
    assert!(forwarded.unwrap().rsplit(' ').next().unwrap().parse::<u64>().unwrap() >= 100);
    assert!(output.lines().any(|line| line.contains("239.1.2.4") && line.contains("Join")));
}
