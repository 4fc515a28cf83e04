//! `ib2roce translate` on 1 GB of 4 KiB multicast frames, from the page cache to `/dev/null`.

use std::fs::File;
use std::process::Command;
use std::time::{Duration, Instant};

use ib2roce_capture::Writer;
use ib2roce_core::Group;
use ib2roce_core::verbs::{LinkLayer, Path, Qpn};
use ib2roce_core::wire::{Deth, Frame, Source};
use nix::sys::resource::{UsageWho, getrusage};

const FRAMES: u32 = 240_000;
const ROUNDS: usize = 3;

fn main() {
    println!(
        "{FRAMES} frames of 4096 bytes to 200 groups. The median of {ROUNDS} rounds.\n\n| To | MB/s | Peak memory, MiB |\n|---|---|---|"
    );
    for (to, from) in [("ib", LinkLayer::Ethernet), ("roce", LinkLayer::InfiniBand)] {
        let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        write_capture(file.as_file(), from);
        let mut times = [(); ROUNDS].map(|()| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_ib2roce"));
            let began = Instant::now();
            let output = command
                .args(["translate", "--json", "--to", to])
                .arg(file.path())
                .arg("/dev/null")
                .output()
                .unwrap();
            let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
            assert_eq!(report["forwarded"], FRAMES, "a dropped frame costs less");
            began.elapsed()
        });
        times.sort();
        let rate =
            file.as_file().metadata().unwrap().len() as f64 / 1e6 / times[ROUNDS / 2].as_secs_f64();
        println!(
            "| {to} | {rate:.0} | {} |",
            getrusage(UsageWho::RUSAGE_CHILDREN).unwrap().max_rss() / 1024
        );
    }
}

fn write_capture(file: &File, link_layer: LinkLayer) {
    let mut source = Source::default();
    let mut path = Path::default();
    source.gid = "192.0.2.1".parse().unwrap();
    path.qpn = Qpn::MULTICAST;
    path.qkey = Deth::UDP_QKEY;
    let mut writer = Writer::new(file, link_layer).unwrap();
    let mut bytes = Vec::new();
    for number in 0..FRAMES {
        source.psn = number;
        path.gid = Group::new([239, 1, 0, (number % 200) as u8].into()).unwrap().gid(link_layer);
        bytes.clear();
        Frame::multicast(link_layer, &source, &path, None, &[number as u8; 4096])
            .unwrap()
            .emit(&mut bytes);
        writer.write(Duration::from_micros(number.into()), &bytes).unwrap();
    }
    writer.finish().unwrap();
}
