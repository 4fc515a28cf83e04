//! `scripts/measure --paths`, against a stand-in for `ib2roce` that loses nothing.

use std::fs;
use std::process::Command;

/// Its bridge falls back on RoCE if its first option is `--failing`.
const STAND_IN: &str = r#"
cd "$(dirname "$0")"
case $2 in
-x)
    case $* in
    *'--failing -e direct'*)
        echo direct verbs >paths
        echo 'mlx5_1:1 cannot use the direct path (a cause): using verbs' >&2 ;;
    *'-e direct'*) echo direct direct >paths ;;
    *'-y direct'*) echo verbs verbs >paths ;;
    esac
    echo all groups joined >&2
    read -r _ ;;
mcsender)
    echo >closed
    printf '{\n  "sent": 9,\n  "bytes": 9216,\n  "packets_per_second": 9\n}\n' ;;
mclisten)
    echo all groups joined >&2
    read -r _ <closed
    printf '{\n  "received": 9\n}\n' ;;
ctl) printf '{"sides":[{"side":"ib","path":"%s"},{"side":"roce","path":"%s"}]}' $(cat paths) ;;
esac"#;

/// The last cell of each row of results, and the whole report.
fn measure(bridge: &str) -> (Vec<String>, String) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("stand-in"), STAND_IN).unwrap();
    assert!(Command::new("mkfifo").arg(folder.path().join("closed")).status().unwrap().success());
    let via = |role| format!("--{role}-via=sh {}/stand-in", folder.path().display());
    let output = Command::new("sh")
        .args(["-c", include_str!("../../scripts/measure"), "measure", "--bridge", bridge])
        .args("--paths verbs,direct --sender x --listener x".split(' '))
        .args("--sizes 1024 --seconds 1 --max-rate 9".split(' '))
        .args(["sender", "listener", "bridge"].map(via))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report = String::from_utf8(output.stdout).unwrap();
    let rows = report.lines().filter(|line| line.starts_with("| 1024 | 9 |"));
    (rows.map(|row| row.split('|').nth(11).unwrap().trim().to_owned()).collect(), report)
}

#[test]
fn each_path_gets_its_rows() {
    assert_eq!(measure("-k 1").0, ["verbs", "direct"]);
}

#[test]
fn a_fallback_shows_with_its_cause() {
    let (paths, report) = measure("--failing");
    assert_eq!(paths, ["verbs", "direct/verbs"]);
    assert!(report.contains("- A port cannot use the direct path (a cause)"), "{report}");
}
