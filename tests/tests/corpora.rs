//! The committed captures and fuzz corpora.

use std::fs;
use std::path::Path;

use ib2roce_tests::{frames, fuzz};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn soft_roce_frames_parse_and_emit_as_the_same_bytes() {
    let counts = ["multicast", "unicast", "sidr"].map(|name| {
        frames::assert_reemits(
            fs::File::open(root().join(format!("captures/{name}.pcap"))).unwrap(),
        )
    });
    assert_eq!(counts, [18, 18, 2]);
}

#[test]
fn every_seed_satisfies_its_fuzz_target() {
    for (name, target) in fuzz::TARGETS {
        let seeds: Vec<_> = fs::read_dir(root().join("../fuzz/seeds").join(name))
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect();
        assert!(seeds.len() >= 3, "{name} has no corpus");
        for seed in seeds {
            println!("{}", seed.display());
            target(&fs::read(seed).unwrap());
        }
    }
}
