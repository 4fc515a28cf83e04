//! `ib2roce sim --replay` on 10 GB of UDP multicast, from the page cache, its verdict included.

use std::fs::File;
use std::process::Command;
use std::time::{Duration, Instant};

use ib2roce_capture::Writer;
use ib2roce_core::verbs::LinkLayer;
use nix::sys::resource::{UsageWho, getrusage};

const PACKETS: u64 = 10_000_000;
const PAYLOAD: u16 = 1000;
const ROUNDS: usize = 3;

fn main() {
    println!(
        "{PACKETS} packets of {PAYLOAD} bytes to 200 groups. The median of {ROUNDS} rounds.\n\n\
         | Packets a second in the capture | Replayed | Peak memory, MiB |\n|---|---|---|"
    );
    for gap in [100, 1000, 10_000] {
        let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        write_capture(file.as_file(), gap);
        let mut times = [(); ROUNDS].map(|()| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_ib2roce"));
            let began = Instant::now();
            let output = command.args(["sim", "--json", "--replay"]).arg(file.path()).output();
            let report: serde_json::Value =
                serde_json::from_slice(&output.unwrap().stdout).unwrap();
            assert_eq!(report["forwarded"], PACKETS, "a lost packet costs less");
            began.elapsed()
        });
        times.sort();
        println!(
            "| {} | {:.2} M | {} |",
            1_000_000_000 / gap,
            PACKETS as f64 / 1e6 / times[ROUNDS / 2].as_secs_f64(),
            getrusage(UsageWho::RUSAGE_CHILDREN).unwrap().max_rss() / 1024
        );
    }
}

/// The packets are `gap` nanoseconds apart.
fn write_capture(file: &File, gap: u64) {
    const GROUP_AT: usize = 33;
    let mut frame = [
        &[2; 12][..],
        &[8, 0, 0x45, 0],
        &(PAYLOAD + 28).to_be_bytes(),
        &[0, 0, 0, 0, 64, 17, 0, 0, 192, 0, 2, 1, 239, 1, 0, 0, 0, 7, 0, 9],
        &(PAYLOAD + 8).to_be_bytes(),
        &[0; 2 + PAYLOAD as usize],
    ]
    .concat();
    let mut writer = Writer::new(file, LinkLayer::Ethernet).unwrap();
    for number in 0..PACKETS {
        frame[GROUP_AT] = (number % 200) as u8;
        writer.write(Duration::from_nanos(number * gap), &frame).unwrap();
    }
    writer.finish().unwrap();
    file.sync_all().unwrap();
}
