//! docs/deployment.md as it is written, with the real package, systemd and OpenSM in the guest.

#![cfg(feature = "verbs")]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, thread};

use ib2roce_tests::guest::{project, softib_runner, succeed};

const PAGE: &str = include_str!("../../docs/deployment.md");

/// The guest plays all hosts, each with ports of its own.
const HOSTS: [(&str, &str); 5] = [
    ("--roce mlx5_1", "--roce rxe_b2"),
    ("mcsender --device mlx5_0", "on 1 mcsender --device softib1"),
    ("device mlx5_0", "device softib0"),
    ("roce mlx5_1", "roce rxe_b1"),
    ("systemctl restart opensm", "restart_opensm"),
];

/// The guest is root, has the libraries without a record of their packages, and may stand still for
/// seconds when its host is busy. The InfiniBand host's port is narrower than the bridge's, so it
/// can join only a group that is predefined.
const PRELUDE: &str = r#"
# fabric: manual
fabric mtus=4096,2048
restart_opensm() {
    restart_manager --Pconfig /etc/opensm/partitions.conf
    within 60 logged sm 'SUBNET UP' && settle && within 60 carrier 0 && within 60 carrier 1
}
set -ex -o pipefail
trap '[ $? = 0 ] || journalctl --unit ib2roce' EXIT
cd /tmp
export PATH=/usr/sbin:/usr/bin:$PATH SYSTEMD_PAGER= SYSTEMD_COLORS=0 DPKG_COLORS=never
mkdir -p /etc/opensm /var/lib/dpkg /run/systemd/system/ib2roce.service.d
printf '[Service]\nWatchdogSec=1min\n' >/run/systemd/system/ib2roce.service.d/emulated.conf
sudo() { "$@"; }
dpkg() { /bin/dpkg --force-depends --force-bad-path "$@"; }
apt() { dpkg --install "$2"; }
"#;

/// The page leaves this direction to the reader.
const SWAPPED: &str = "to_ib 239.1.2.3\n";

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
    HOSTS.iter().fold(script.collect(), |script: String, (page, guest)| {
        assert!(script.contains(page), "the page no longer says {page}");
        script.replace(page, guest)
    })
}

fn package(out: &Path, release: &str) -> PathBuf {
    let mut build = Command::new(project("packaging/build"));
    succeed(build.args(["--only", "deb", "--release", release, "--out"]).arg(out)).trim_end().into()
}

/// `tests/run` skips this name where the module cannot be built.
mod softib {
    #[test]
    fn the_page_ends_with_traffic_and_the_package_upgrades_and_goes_cleanly() {
        super::follow_the_page();
    }
}

fn follow_the_page() {
    let folder = tempfile::tempdir().unwrap();
    let next = folder.path().join("next.deb");
    let [first, second] = thread::scope(|scope| {
        let folder = folder.path();
        let builds = ["1", "2"].map(|release| scope.spawn(move || package(folder, release)));
        builds.map(|build| build.join().unwrap())
    });
    fs::rename(second, &next).unwrap();
    let script = folder.path().join("page.sh");
    let parts = [PRELUDE, &commands(), SWAPPED, include_str!("../guest/package-life")];
    fs::write(&script, parts.concat()).unwrap();

    let mut guest = softib_runner(2);
    for program in ["dpkg", "dpkg-deb", "dpkg-split", "tar", "install", "curl"] {
        guest.args(["--with", program]);
    }
    for package in [first, next] {
        guest.arg("--deb").arg(package);
    }
    let output = succeed(guest.arg("--systemd").arg(script));

    assert!(!output.contains("PROBLEM"));
    assert!(output.contains(r#"Status: "bridging 1 group""#));
    let forwarded = output.lines().find(|line| {
        line.starts_with("ib2roce_forwarded_packets_total") && line.contains(r#"side="ib""#)
    });
    assert!(forwarded.unwrap().rsplit(' ').next().unwrap().parse::<u64>().unwrap() >= 100);
    assert!(output.lines().any(|line| line.contains("239.1.2.4") && line.contains("Join")));
}
