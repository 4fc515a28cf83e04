//! What a forwarded packet costs with the mlx5 driver included. `tests/mlx5/bench` runs this.

use std::path::Path;
use std::process::ExitCode;
use std::{env, fs};

use ib2roce_tests::guest::project;
use ib2roce_tests::mlx5::Forwarder;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const GROUPS: u32 = 200;
/// New processes for each round, so that no lucky layout decides.
const ROUNDS: usize = 3;
const PASSES: usize = 3;
const FIGURES: &str = "tests/mlx5/instructions";

struct Case {
    name: &'static str,
    size: u32,
    /// The packets of a burst and the number of bursts, when timed and when counted.
    timed: (u32, u32),
    counted: (u32, u32),
}

const CASES: [Case; 3] = [
    Case { name: "saturated-1024", size: 1024, timed: (768, 200), counted: (256, 1) },
    Case { name: "saturated-64", size: 64, timed: (768, 200), counted: (256, 1) },
    Case { name: "one-at-a-time-1024", size: 1024, timed: (1, 32768), counted: (1, 64) },
];

/// The first is what the others' times are compared with.
const PROGRAMS: [&str; 4] = ["verbs-floor", "direct-floor", "verbs", "direct"];

fn start(program: &str, binary: &Path) -> Forwarder {
    let forwarder = if let Some(floor) = program.strip_suffix("-floor") {
        Forwarder::floor(floor, GROUPS)
    } else {
        let path: &[&str] = if program == "direct" { &["-e", "direct"] } else { &[] };
        let bridge = Forwarder::bridge(binary, &[&["-k", "1"], path].concat(), GROUPS, &[]);
        assert_eq!(bridge.paths(), [program; 2]);
        bridge
    };
    // Once it has forwarded, it has chosen its CPU. All get the same one instead.
    forwarder.measure("time", 1024, 768, 1);
    let allowed = sched_getaffinity(Pid::this()).unwrap();
    let mut last = CpuSet::new();
    last.set((0..CpuSet::count()).rfind(|&cpu| allowed.is_set(cpu) == Ok(true)).unwrap()).unwrap();
    for thread in fs::read_dir(format!("/proc/{}/task", forwarder.pid())).unwrap().flatten() {
        if fs::read_to_string(thread.path().join("comm")).is_ok_and(|it| it != "mlx5model\n") {
            let id = thread.file_name().to_str().unwrap().parse().unwrap();
            sched_setaffinity(Pid::from_raw(id), &last).unwrap();
        }
    }
    forwarder
}

/// For each case, the instructions of a packet: all, and the provider's.
fn count(program: &str, binary: &Path) -> [[f64; 2]; CASES.len()] {
    let forwarder = start(program, binary);
    CASES.map(|Case { size, counted: (burst, rounds), .. }| {
        let counts = forwarder.measure("count", size, burst, rounds);
        ["instructions", "provider_instructions"].map(|key| counts[key].as_f64().unwrap())
    })
}

/// The nanoseconds of each program in one pass, and whether they were taken by page faults.
type Pass = [(f64, bool); PROGRAMS.len()];

/// The passes of each case. Programs take turns, as a shared host's speed changes by the second.
fn time(binary: &Path) -> [Vec<Pass>; CASES.len()] {
    let signal = |forwarder: &Forwarder, signal| kill(forwarder.pid(), signal).unwrap();
    let mut passes = CASES.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        let forwarders = PROGRAMS.map(|program| {
            let forwarder = start(program, binary);
            signal(&forwarder, Signal::SIGSTOP);
            forwarder
        });
        for at in (0..PASSES).flat_map(|_| 0..CASES.len()) {
            let Case { size, timed: (burst, rounds), .. } = CASES[at];
            passes[at].push(forwarders.each_ref().map(|forwarder| {
                signal(forwarder, Signal::SIGCONT);
                let time = forwarder.measure("time", size, burst, rounds);
                signal(forwarder, Signal::SIGSTOP);
                (time["nanoseconds"].as_f64().unwrap(), time["by_faults"] == 1)
            }));
        }
    }
    passes
}

fn least_and_median(values: impl Iterator<Item = f64>) -> (f64, f64) {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    (values[0], values[values.len() / 2])
}

fn print_table(binary: &Path) {
    let counts = PROGRAMS.map(|program| count(program, binary));
    println!(
        "| Case | Program | Instructions | The provider's | Least ns | Median ns | Over the verbs floor |"
    );
    println!("|---|---|---|---|---|---|---|");
    for (case, passes) in time(binary).iter().enumerate() {
        for (at, program) in PROGRAMS.iter().enumerate() {
            let [all, provider] = counts[at][case];
            let (least, median) = least_and_median(passes.iter().map(|pass| pass[at].0));
            let (_, ratio) = least_and_median(passes.iter().map(|pass| pass[at].0 / pass[0].0));
            let rough = if passes[0][at].1 { " (rough)" } else { "" };
            print!("| {} | {program} | {all:.0} | {provider:.0} ", CASES[case].name);
            println!("| {least:.1} | {median:.1} | {ratio:.2}{rough} |");
        }
    }
}

/// The counts of both paths, by the names that they have in the file of figures.
fn figures(binary: &Path) -> Vec<(String, u32)> {
    let of_path = |path| {
        let cases = CASES.iter().zip(count(path, binary));
        cases.map(move |(case, [all, _])| (format!("{path} {}", case.name), all.round() as u32))
    };
    ["verbs", "direct"].into_iter().flat_map(of_path).collect()
}

fn check(binary: &Path) -> ExitCode {
    let text = fs::read_to_string(project(FIGURES)).unwrap();
    let mut status = ExitCode::SUCCESS;
    for (name, now) in figures(binary) {
        let figure = |line: &str| line.strip_prefix(&name)?.strip_prefix(' ')?.parse().ok();
        let committed: u32 = text.lines().find_map(figure).expect("a figure: run with --accept");
        println!("{name}: {now} instructions a packet; the committed figure is {committed}");
        if now * 10 > committed * 11 {
            eprintln!("{name}: that is over a tenth more: find the cause, or run with --accept");
            status = ExitCode::FAILURE;
        }
    }
    status
}

fn accept(binary: &Path) {
    let line = |(name, count): (String, u32)| format!("{name} {count}\n");
    let text: String = figures(binary).into_iter().map(line).collect();
    print!("{text}");
    fs::write(project(FIGURES), text).unwrap();
}

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["--check", binary] => return check(binary.as_ref()),
        ["--accept", binary] => accept(binary.as_ref()),
        [binary] if !binary.starts_with('-') => print_table(binary.as_ref()),
        _ => {
            eprintln!("usage: tests/mlx5/bench [--check | --accept] BINARY");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}
