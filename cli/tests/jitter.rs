//! `jitter`, `sim --jitter`, and the stalls and the quiet of a real worker.

mod common;

use std::fs;
use std::time::{Duration, Instant};

use common::{BINARY, Bridge, Outcome, Site, outcome, until};
use ib2roce_host::{System, parse_cpus, thread::allowed};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

/// Real runs of one CPU, to itself at a real-time priority, and beside a busy process.
const QUIET: &str = include_str!("../../tests/stored/jitter-1-quiet.json");
const SHARED: &str = include_str!("../../tests/stored/jitter-1-shared.json");

fn run(site: &Site, line: &str) -> Outcome {
    outcome(site.command(BINARY).args(line.split(' ')))
}

#[track_caller]
fn report(site: &Site, line: &str) -> Value {
    let outcome = run(site, &format!("{line} --json"));
    assert_eq!(outcome.code, Some(0), "{line}: {}", outcome.errors);
    serde_json::from_str(&outcome.out).unwrap()
}

/// Each thread's name, and its folder of `/proc`.
fn threads(process: &Bridge) -> Vec<(String, System)> {
    let tasks = fs::read_dir(format!("/proc/{}/task", process.id())).unwrap();
    let tasks = tasks.map(|entry| System::at(entry.unwrap().path()));
    tasks.filter_map(|task| Some((task.read("comm")?, task))).collect()
}

/// Stops `process` once its thread `name` spins, and returns for how many nanoseconds.
fn stop_for_a_while(process: &Bridge, name: &str) -> f64 {
    let find = || threads(process).into_iter().find(|(it, _)| it.starts_with(name));
    let (_, task) = until("the thread to start", find);
    let stat = |index| task.read("stat").unwrap().split(' ').nth(index).unwrap().to_owned();
    let spin = || {
        let jiffies = || stat(13).parse::<u64>().unwrap();
        let before = jiffies();
        until("the thread to spin", || (jiffies() > before + 2).then_some(()));
    };
    spin();
    let began = Instant::now();
    process.signal(Signal::SIGSTOP);
    until("the thread to stop", || (stat(2) == "T").then_some(()));
    std::thread::sleep(Duration::from_secs(2));
    process.signal(Signal::SIGCONT);
    let stopped = began.elapsed();
    spin();
    stopped.as_nanos() as f64
}

#[track_caller]
fn assert_within_a_tenth(measured: &Value, known: f64) {
    assert!((measured.as_f64().unwrap() / known - 1.0).abs() < 0.1, "{measured} for {known}");
}

#[test]
fn jitter_measures_a_stop_and_its_replay_agrees() {
    let site = Site::new();
    let cpu = allowed().unwrap()[0];
    let line = format!("jitter --cpus {cpu} --duration 1h --rate 1G --json --save run");
    let mut process = site.spawn(site.command(BINARY).args(line.split(' ')));
    let stopped = stop_for_a_while(&process, "ib2roce-j");
    process.signal(Signal::SIGINT);
    assert_eq!(process.exit_code(), Some(0));
    let printed: Value = serde_json::from_str(&process.output()).unwrap();
    let it = &printed["cpus"][0];
    assert_within_a_tenth(&it["worst_stall_ns"], stopped);
    assert_eq!((&it["cpu"], &it["verdict"]["cause"]), (&json!(cpu), &json!("worst_stall")));

    let replay = report(&site, "sim --jitter run --groups 1");
    assert_eq!(replay["jitter"]["worst_stall_ns"], it["worst_stall_ns"]);
    assert_eq!(replay["jitter"]["loses_packets"], true);
}

#[test]
fn cores_measures_a_stop_and_zap_forgets_it() {
    let site = Site::new();
    let bridge = site.start("-k 1");
    let stopped = stop_for_a_while(&bridge, "ib2roce-w0");
    let core = site.json("cores")["cores"][0].take();
    assert_within_a_tenth(&core["worst_stall_ns"], stopped);
    let ticks = |core: &Value| core["suspects"]["timer_ticks"].as_u64().unwrap();
    assert!(ticks(&core) > 0 && core["suspects"]["involuntary_switches"].is_u64(), "{core}");
    assert!(site.ask("cores").contains("Likeliest suspect: "));
    until("zap to forget it", || {
        site.ask("zap");
        let now = site.json("cores")["cores"][0].take();
        (now["worst_stall_ns"].as_f64()? < stopped / 2.0 && ticks(&now) < ticks(&core))
            .then_some(())
    });
}

#[test]
fn a_worker_is_pinned_and_has_no_signals_and_locked_memory() {
    let mut others = allowed().unwrap();
    let cpu = if others.len() > 1 { others.pop().unwrap() } else { others[0] };
    check_threads(cpu, &others);
}

#[test]
#[ignore = "needs two CPUs"]
fn on_two_cpus_a_worker_has_one_to_itself() {
    let mut others = allowed().unwrap();
    let cpu = others.pop().unwrap();
    assert!(!others.is_empty(), "this test needs two CPUs: add `--skip on_two_cpus`");
    check_threads(cpu, &others);
}

/// Starts a bridge with its worker on `cpu`, which must leave its other threads on `others`.
fn check_threads(cpu: usize, others: &[usize]) {
    let site = Site::new();
    let bridge = site.start(&format!("-k 1 --cpus {cpu}"));
    assert!(threads(&bridge).len() >= 4);
    for (name, task) in threads(&bridge) {
        let field = |name| task.field("status", name).unwrap();
        let cpus = parse_cpus(&field("Cpus_allowed_list:"));
        if name != "ib2roce-w0" {
            assert_eq!(cpus, others, "{name}");
            continue;
        }
        // SIGKILL, SIGSTOP and the C library's own cannot be blocked.
        let open = u64::from_str_radix(&field("SigBlk:"), 16).unwrap().count_zeros();
        assert!(cpus == [cpu] && open <= 5, "{cpus:?} {open}");
        let locked: u32 = field("VmLck:").trim_end_matches(" kB").parse().unwrap();
        if locked < 1024 {
            until("a warning", || bridge.output().contains("cannot lock").then_some(()));
        }
    }
}

#[test]
fn compare_tells_a_quiet_cpu_from_a_shared_one_and_names_the_switches() {
    let site = Site::new();
    site.write("quiet", QUIET);
    site.write("shared", &SHARED.replace(r#""nohz_full":null"#, r#""nohz_full":"2-3""#));
    let it = report(&site, "jitter --compare shared quiet");
    assert_eq!((&it["quieter"], &it["suspect"]), (&json!("B"), &json!("involuntary_switches")));
    assert_eq!(report(&site, "jitter --compare quiet quiet")["quieter"], Value::Null);
    let text = run(&site, "jitter --compare quiet shared").out;
    assert!(text.lines().all(|line| line.chars().count() <= 80), "{text}");
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for words in ["A is quieter", "in B is involuntary switches", "* nohz_full - 2-3"] {
        assert!(text.contains(words), "{words}: {text}");
    }
}

/// Saves, as `run`, stalls of (start, length) in milliseconds.
fn save_stalls(site: &Site, stalls: &[(u64, u64)]) {
    let mut run: Value = serde_json::from_str(QUIET).unwrap();
    let nanos = |millis: u64| millis * 1_000_000;
    let trace =
        stalls.iter().map(|&(at, length)| json!({"at_ns": nanos(at), "length_ns": nanos(length)}));
    run["cpus"][0]["trace"] = trace.collect();
    run["cpus"][0]["worst_stall_ns"] = json!(stalls.iter().map(|it| nanos(it.1)).max());
    run["duration_ns"] = json!(nanos(1000));
    site.write("run", &run.to_string());
}

#[test]
fn the_replay_agrees_with_the_verdict() {
    let site = Site::new();
    // At 80G, a ring holds 13.7 ms, and a backlog takes four times its stall to drain.
    let cases: [(&[_], _); 4] = [
        (&[(500, 13)], json!(null)),
        (&[(500, 15)], json!("worst_stall")),
        (&[(100, 8), (150, 8)], json!(null)),
        (&[(100, 8), (112, 8)], json!("stalls_add_up")),
    ];
    for (stalls, cause) in cases {
        save_stalls(&site, stalls);
        let judged = report(&site, "jitter --compare run run --rate 80G");
        assert_eq!(judged["runs"][0]["cpus"][0]["verdict"]["cause"], cause, "{stalls:?}");
        let replay = report(&site, "sim --jitter run --rate 80G --groups 1");
        assert_eq!(replay["dropped"] == 0, cause.is_null(), "{stalls:?}");
    }
}

#[test]
fn the_replay_says_how_many_lanes_would_help_or_that_none_would() {
    let site = Site::new();
    // 2,500 packets, for rings of 1,000.
    save_stalls(&site, &[(300, 10)]);
    let replay = |flags| {
        let line = format!("sim --jitter run --rate 8340M --buffers 2000 {flags}");
        report(&site, &line)["jitter"].take()
    };
    assert_eq!(replay("--groups 6")["lanes_needed"], 3);
    assert_eq!(replay("--groups 6 --duration 30ms")["lanes_needed"], 3);
    for flags in ["--groups 1", "--groups 2"] {
        assert_eq!(replay(flags)["lanes_needed"], Value::Null);
    }
    let hot = report(&site, "sim --jitter run --rate 1G --buffers 2000 --workload market");
    assert!(hot["jitter"]["advice"].as_str().unwrap().contains("one hot group"), "{hot}");
}

#[test]
fn a_newer_or_damaged_file_is_refused() {
    let site = Site::new();
    save_stalls(&site, &[(10, 5), (12, 5)]);
    let cases = [
        (fs::read_to_string(site.path("run")).unwrap(), "overlap"),
        (r#"{"format":"ib2roce-jitter","version":2}"#.to_owned(), "use a newer ib2roce"),
        (QUIET[..QUIET.len() / 2].to_owned(), "is damaged"),
        (QUIET.replace("ib2roce-jitter", "other"), "is damaged"),
        (String::new(), "is damaged"),
    ];
    for (text, complaint) in cases {
        site.write("bad", &text);
        for line in ["sim --jitter bad", "jitter --compare bad bad"] {
            let Outcome { code, errors, .. } = run(&site, line);
            assert!(code == Some(1) && errors.contains(complaint), "{line}: {errors}");
        }
    }
}

#[test]
fn a_run_that_cannot_start_says_why_and_keeps_the_saved_one() {
    let site = Site::new();
    site.write("old", QUIET);
    let cases = [
        ("--cpus 1023 --save old", "cannot run on CPU 1023"),
        ("--duration 1h --save missing/run", "cannot write missing/run"),
        ("--duration 0", "over 0"),
    ];
    for (flags, complaint) in cases {
        let Outcome { code, errors, .. } = run(&site, &format!("jitter {flags}"));
        assert!(code == Some(1) && errors.contains(complaint), "{flags}: {errors}");
    }
    assert_eq!(fs::read_to_string(site.path("old")).unwrap(), QUIET);
}
