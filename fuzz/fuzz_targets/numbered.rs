#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ib2roce_tests::fuzz::numbered(input));
