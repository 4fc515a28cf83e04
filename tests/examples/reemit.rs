//! Checks that every frame of each capture named parses, with valid CRCs, and emits as the same bytes.

fn main() {
    for path in std::env::args().skip(1) {
        let frames = ib2roce_tests::frames::assert_reemits(
            std::fs::File::open(&path).expect("a readable file"),
        );
        assert!(frames > 0, "{path} is empty");
        println!("{path}: {frames} frames");
    }
}
