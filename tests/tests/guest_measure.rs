//! `scripts/measure`: under busybox on Soft-RoCE, and its search against limits that are known.

use std::fs;
use std::process::Command;

/// Runs the script. Returns its status, the cells of its first row and its whole report.
fn measure(arguments: &[&str]) -> (Option<i32>, Vec<String>, String) {
    let output = Command::new("sh")
        .args(["-c", include_str!("../../scripts/measure"), "measure"])
        .args(["--sizes", "1024", "--seconds", "1"])
        .args(arguments)
        .output()
        .unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    println!("{}{report}", String::from_utf8_lossy(&output.stderr));
    let cells = report.lines().nth(2).unwrap().split('|').skip(1);
    (output.status.code(), cells.map(|cell| cell.trim().to_owned()).collect(), report)
}

/// A prefix that stands in for `ib2roce`, where the sender, the bridge and the listener each manage
/// the rate that an argument gives. Its folder holds the counts of the last trial.
const MODEL: &str = r#"
cd "$(dirname "$0")"
least() { echo $(($1 < $2 ? $1 : $2)); }
case $5 in
mcsender)
    rate=${*} && rate=${rate##*sendrate=} && rate=${rate%% *}
    sent=$(least "$rate" "$1") && forwarded=$(least "$sent" "$2")
    read -r total full <counts
    echo $((total + forwarded)) $((full + sent - forwarded)) >counts
    least "$forwarded" "$3" >received
    printf '{\n  "sent": %s,\n  "bytes": %s,\n' "$sent" $((sent * 1024))
    printf '  "packets_per_second": %s,\n  "seconds_behind": %s\n}\n' "$sent" $((sent < rate)) ;;
mclisten)
    echo all groups joined >&2
    printf '{\n  "received": %s,\n  "latency": {\n    "p50_ns": 2500\n  }\n}\n' "$(cat received)" ;;
ctl)
    printf '{"sides":[{"side":"ib","forwarded":%s,"dropped":{},"out_of_buffer":%s},' $(cat counts)
    printf '{"side":"roce","forwarded":0,"dropped":{"own_echo":%s}}]}' $(cut -d' ' -f1 counts) ;;
esac"#;

#[test]
fn the_search_finds_the_least_limit_and_names_it() {
    let cases = [
        ("600 900 900", "sender: "),
        ("900 600 900", "bridge (out_of_buffer): "),
        ("900 900 600", "listener or its network: "),
    ];
    let check = |limits, cause| {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("model"), MODEL).unwrap();
        fs::write(folder.path().join("counts"), "0 0\n").unwrap();
        let pipe = folder.path().join("received");
        assert!(Command::new("mkfifo").arg(pipe).status().unwrap().success());
        let via = format!("sh {}/model {limits}", folder.path().display());
        let prefixes = ["sender", "listener", "bridge"].map(|role| format!("--{role}-via={via}"));
        let plain = "--sender x --listener x --socket x --max-rate 1000 --precision 20".split(' ');
        let arguments: Vec<_> = plain.chain(prefixes.iter().map(String::as_str)).collect();
        let (status, row, _) = measure(&arguments);
        let [rate, share] = [&row[1], &row[4]].map(|cell| cell.parse::<u32>().unwrap());
        assert_eq!((status, share, &*row[5]), (Some(0), rate.div_ceil(2), "2.5"));
        assert!((480..=600).contains(&rate) && row[3].starts_with(cause), "{row:?}");
    };
    std::thread::scope(|scope| {
        cases.into_iter().for_each(|(limits, cause)| _ = scope.spawn(move || check(limits, cause)));
    });
}

#[cfg(feature = "verbs")]
#[test]
fn it_measures_a_real_bridge_and_leaves_nothing_behind() {
    let across = |bridge: &str, rate: &str| {
        let bridge = format!("--bridge=-d rxe_a2 -r rxe_b1 -e buffers=256 {bridge}");
        let sender = "--sender=-r rxe_a1 -e buffers=256 --window 1024";
        let listener = "--listener=-r rxe_b2 -e buffers=256 --max-streams 1";
        measure(&[&bridge, sender, listener, "--steps", "1", "--max-rate", rate])
    };
    ib2roce_tests::guest::in_guest_with_bridge(|| {
        let (status, row, report) = across("", "2");
        for port in ["rxe_a1:1", "rxe_a2:1", "rxe_b1:1", "rxe_b2:1"] {
            assert!(report.contains(port), "the report does not name {port}");
        }
        if status == Some(0) {
            assert_eq!(row[..5], ["1024", "2", "0.000", "--max-rate", "1"]);
            assert!(row[9].parse::<f64>().unwrap() > 0.0, "no latency");
        } else {
            // A loaded machine can hold the sender up, but must cost no packet.
            assert!(row[3].starts_with("sender: ") && row[3].contains("no loss"), "{row:?}");
        }

        let (status, row, _) = across("-e drop=2", "20");
        assert_eq!((status, &*row[1]), (Some(1), "none"));
        assert!(row[3].starts_with("bridge (test_drop): lost "), "{row:?}");

        let mut files = fs::read_dir("/tmp").unwrap().flatten();
        assert!(!files.any(|file| file.file_name().to_string_lossy().contains("measure")));
        assert!(!Command::new("pidof").arg("ib2roce").status().unwrap().success());
    });
}
