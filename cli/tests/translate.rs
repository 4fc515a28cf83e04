//! `ib2roce translate` and `sim --pcap` as a user runs them, with tshark as an independent decoder.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use ib2roce_capture::Reader;
use ib2roce_core::wire::Frame;
use serde_json::{Value, json};

/// A scratch folder that holds the committed captures, in which shell commands run.
struct Shell(tempfile::TempDir);

impl Shell {
    fn new() -> Shell {
        let shell = Shell(tempfile::tempdir().unwrap());
        shell.ok(concat!("cp '", env!("CARGO_MANIFEST_DIR"), "'/../tests/captures/*.pcap ."));
        shell
    }

    fn run(&self, script: &str) -> (Option<i32>, String, String) {
        let script = format!("ib2roce() {{ \"$BINARY\" \"$@\"; }}; {script}");
        let mut command = Command::new("sh");
        let output = command
            .args(["-ec", &script])
            .env("BINARY", env!("CARGO_BIN_EXE_ib2roce"))
            .current_dir(&self.0)
            .output()
            .unwrap();
        (
            output.status.code(),
            String::from_utf8(output.stdout).unwrap(),
            String::from_utf8(output.stderr).unwrap(),
        )
    }

    #[track_caller]
    fn ok(&self, script: &str) -> String {
        let (status, out, errors) = self.run(script);
        assert_eq!(status, Some(0), "{script}: {errors}");
        out
    }

    #[track_caller]
    fn outcomes(&self, arguments: &str) -> Value {
        serde_json::from_str::<Value>(&self.ok(&format!("ib2roce translate --json {arguments}")))
            .unwrap()["fates"]
            .take()
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    /// What `describe` says of each frame, after its time.
    fn frames(&self, name: &str, describe: impl Fn(Frame<'_>) -> String) -> Vec<String> {
        let file = self.read(name);
        let mut reader = Reader::new(&file[..]).unwrap();
        std::iter::from_fn(|| {
            reader
                .next_record()
                .unwrap()
                .map(|it| format!("{:?} {}", it.time(), describe(it.frame().unwrap())))
        })
        .collect()
    }
}

#[test]
fn there_and_back_keeps_time_group_payload_opcode_pad_immediate_and_qkey() {
    let shell = Shell::new();
    assert_eq!(shell.outcomes("--to ib multicast.pcap ib.pcap"), json!({ "forwarded": 18 }));
    let report = shell.ok("ib2roce translate --to roce ib.pcap back.pcap");
    assert!(
        report.starts_with("18 of 18 packets forwarded")
            && report.contains("18 carry the hop-limit marker"),
        "{report}"
    );
    let kept = |it: Frame<'_>| {
        format!(
            "{:?}",
            (
                it.gids().unwrap().1,
                it.payload(),
                it.bth().opcode(),
                it.bth().pad_count(),
                it.immediate(),
                it.deth().unwrap().qkey()
            )
        )
    };
    assert_eq!(shell.frames("back.pcap", kept), shell.frames("multicast.pcap", kept));
    assert_eq!(
        shell.outcomes("--to roce --filter-bridged ib.pcap /dev/null"),
        json!({ "bridged_marker": 18 })
    );
}

#[test]
fn groups_and_filters_are_obeyed() {
    let shell = Shell::new();
    shell.ok("ib2roce translate --to ib -l IPv6 multicast.pcap ib.pcap");
    for (arguments, outcomes) in [
        ("--to ib multicast.pcap /dev/null 239.1.1.1", json!({ "forwarded": 18 })),
        ("--to ib -m 239.1.1.2 multicast.pcap /dev/null", json!({ "unknown_group": 18 })),
        ("--to ib -i 239.1.1.1 multicast.pcap /dev/null", json!({ "wrong_direction": 18 })),
        ("--to ib --peer 192.0.2.1 multicast.pcap /dev/null", json!({ "bridged_peer": 18 })),
        ("--to ib --source 10.0.0.0/8 multicast.pcap /dev/null", json!({ "foreign_source": 18 })),
        ("--to ib --mtu 256 multicast.pcap /dev/null", json!({ "forwarded": 16, "too_big": 2 })),
        ("--to ib unicast.pcap /dev/null", json!({ "not_multicast": 18 })),
        ("--to ib sidr.pcap /dev/null", json!({ "not_multicast": 2 })),
        ("--to roce multicast.pcap /dev/null", json!({ "wrong_fabric": 18 })),
        ("--to roce ib.pcap /dev/null", json!({ "forwarded": 18 })),
        ("--to roce -m 239.1.1.1 ib.pcap /dev/null", json!({ "unknown_group": 18 })),
        ("--to roce -m 239.1.1.1/IPv6 ib.pcap /dev/null", json!({ "forwarded": 18 })),
    ] {
        assert_eq!(shell.outcomes(arguments), outcomes, "{arguments}");
    }
}

#[test]
fn what_is_damaged_or_unsupported_is_counted_and_skipped() {
    let shell = Shell::new();
    let seed = |name: &str| {
        fs::read(format!("{}/../fuzz/seeds/frame/{name}", env!("CARGO_MANIFEST_DIR")))
            .unwrap()
            .split_off(1)
    };
    let good = seed("roce-v2");
    let mut bad = seed("roce-v2");
    let mut arp = seed("roce-v2");
    bad[62] = b'j';
    arp[13] = 6;
    let mut file = shell.read("multicast.pcap")[..24].to_vec();
    for frame in [
        &bad[..],
        &arp,
        &good[..60],
        &seed("roce-v2-ipv6"),
        &seed("roce-v1"),
        &seed("other-qkey"),
        &good,
    ] {
        file.extend(
            [0, 0, frame.len() as u32, 200]
                .map(u32::to_le_bytes)
                .as_flattened()
                .iter()
                .chain(frame),
        );
    }
    fs::write(shell.0.path().join("mixed.pcap"), file).unwrap();
    let expected = json!({ "bad_crc": 1, "other_traffic": 1, "truncated": 1, "unsupported": 2, "wrong_qkey": 1, "forwarded": 1 });
    assert_eq!(shell.outcomes("--to ib mixed.pcap out.pcap"), expected);
    assert_eq!(
        shell.frames("out.pcap", |it| it.payload().escape_ascii().to_string()),
        ["0ns hello"]
    );

    let text = shell.ok("ib2roce translate --to ib --explain mixed.pcap /dev/null");
    let lines: Vec<_> = text.lines().collect();
    assert_eq!(lines[0], "1 0.000000000: bad_crc (bad ICRC)");
    assert!(
        lines[3].starts_with("4 0.000000000 RoCEv2 2001:db8::1 > ff05::1:3 hops=64")
            && lines[3].contains(": unsupported (")
    );
    let headers = "RoCEv2 192.0.2.1 > 239.1.2.3 hops=64 class=0 opcode=0x64 pkey=0xffff qp=0xffffff psn=1 from_qp=0x123 qkey=0x01234567 length=5";
    assert_eq!(lines[6], format!("7 0.000000000 {headers}: forwarded to ff15:a01b::1267:ef01:203"));

    let text = shell.ok("ib2roce translate --to ib --explain --json mixed.pcap /dev/null");
    let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(
        (&lines[1]["why"], &lines[6]["sent"]["marked"], &lines[7]["packets"]),
        (&json!("not RDMA: EtherType 0x806"), &json!(true), &json!(7))
    );
}

#[test]
fn pipes_and_gzip_give_the_same_file() {
    let shell = Shell::new();
    shell.ok("ib2roce translate --to ib multicast.pcap plain.pcap");
    let (status, _, report) =
        shell.run("gzip <multicast.pcap | ib2roce translate --to ib - - | cat >piped.pcap");
    assert!(status == Some(0) && report.starts_with("18 of 18"), "{report}");
    assert_eq!(shell.read("piped.pcap"), shell.read("plain.pcap"));
}

#[test]
fn a_report_that_nobody_reads_to_its_end_costs_no_packet() {
    let shell = Shell::new();
    shell.ok("ib2roce sim --pcap . --size 64 --rate 1G --duration 2ms; ib2roce translate --to ib roce.pcap whole.pcap");
    shell.ok("ib2roce translate --to ib --explain roce.pcap head.pcap | head -1");
    assert!(shell.read("head.pcap") == shell.read("whole.pcap"));
}

#[test]
fn a_live_capture_is_explained_as_it_comes_and_ends_well_on_ctrl_c() {
    let shell = Shell::new();
    let mut command = Command::new(env!("CARGO_BIN_EXE_ib2roce"));
    command.args(["translate", "--to", "ib", "--explain", "-", "live.pcap"]).current_dir(&shell.0);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut pipe = child.stdin.take().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    pipe.write_all(&shell.read("multicast.pcap")).unwrap();
    assert!(lines.nth(17).unwrap().unwrap().starts_with("18 "));
    assert_eq!(shell.frames("live.pcap", |_| String::new()).len(), 18);
    shell.ok(&format!("kill -INT {}", child.id()));
    assert_eq!(lines.next().unwrap().unwrap(), "18 of 18 packets forwarded");
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_cut_off_file_keeps_what_came_before_and_says_where_it_broke() {
    let shell = Shell::new();
    let (status, report, error) = shell
        .run("head -c 300 multicast.pcap >cut.pcap; ib2roce translate --to ib cut.pcap out.pcap");
    assert!(status == Some(1) && report.starts_with("3 of 3"), "{report}");
    assert!(
        error.contains("cut.pcap")
            && error.contains("it breaks at byte 278, after 3 whole packets: the file is cut off"),
        "{error}"
    );
    assert_eq!(shell.frames("out.pcap", |_| String::new()).len(), 3);
}

#[test]
fn no_mistake_costs_a_file() {
    let shell = Shell::new();
    let before = shell.read("multicast.pcap");
    shell.ok("ln multicast.pcap hard; ln -s multicast.pcap soft; echo text >notes");
    for (arguments, cause) in [
        ("multicast.pcap ./multicast.pcap", "it is the input"),
        ("multicast.pcap hard", "it is the input"),
        ("multicast.pcap soft", "it is the input"),
        ("- multicast.pcap <multicast.pcap", "it is the input"),
        ("multicast.pcap - >>multicast.pcap", "it is the input"),
        ("missing multicast.pcap", "cannot read missing: No such file"),
        ("notes multicast.pcap", "it is not a capture"),
        (". multicast.pcap", "Is a directory"),
        ("-m 10.0.0.1 unicast.pcap multicast.pcap", "not a multicast address"),
        ("multicast.pcap /dev/full", "cannot write /dev/full: No space left"),
    ] {
        let (status, _, error) = shell.run(&format!("ib2roce translate --to ib {arguments}"));
        assert!(status == Some(1) && error.contains(cause), "{arguments}: {error}");
        assert_eq!(shell.read("multicast.pcap"), before, "{arguments}");
    }
}

/// They fail without tshark, so they run only when asked for, as `tests/run` does.
mod tshark {
    use super::*;

    /// The `fields` of each packet. Its guesses at the payload would call short ones malformed.
    fn fields(shell: &Shell, file: &str, fields: &str) -> Vec<String> {
        let fields: String = fields.split(' ').map(|field| format!(" -e {field}")).collect();
        let options = "--disable-heuristic mellanox_eoib --disable-heuristic eth_over_ib -o ip.check_checksum:TRUE -T fields -E separator=/s -E occurrence=f";
        shell
            .ok(&format!("tshark -r {file} {options}{fields} -e _ws.malformed"))
            .lines()
            .map(|line| line.trim_end().to_owned())
            .collect()
    }

    const TRANSPORT: &str = "frame.time_epoch infiniband.bth.opcode infiniband.bth.padcnt infiniband.bth.destqp infiniband.deth.q_key infiniband.immdt data.data";

    #[test]
    #[ignore = "needs tshark"]
    fn reads_what_translate_writes() {
        let shell = Shell::new();
        shell.ok("editcap -F pcapng multicast.pcap in.pcapng; ib2roce translate --to ib -t 106 in.pcapng ib.pcap");
        shell.ok("ib2roce translate --to roce --ttl 9 -t 8 ib.pcap roce.pcap");
        let original = fields(&shell, "multicast.pcap", TRANSPORT);
        assert!(
            original.len() == 18
                && original[14].contains(" 101 3 0xffffff 0x0000000001234567 11223344 0001020304"),
            "{original:#?}"
        );
        assert_eq!(
            [fields(&shell, "ib.pcap", TRANSPORT), fields(&shell, "roce.pcap", TRANSPORT)],
            [&original[..]; 2]
        );
        let ib = fields(
            &shell,
            "ib.pcap",
            "infiniband.lrh.lnh infiniband.grh.dgid infiniband.grh.hoplmt infiniband.grh.tclass",
        );
        assert_eq!(ib, ["0x03 ff15:a01b::1267:ef01:101 1 106"; 18]);
        let roce = fields(
            &shell,
            "roce.pcap",
            "eth.dst ip.dst ip.ttl ip.dsfield ip.checksum.status udp.dstport",
        );
        assert_eq!(roce, ["01:00:5e:01:01:01 239.1.1.1 9 0x08 1 4791"; 18]);
    }

    #[test]
    #[ignore = "needs tshark"]
    fn reads_what_the_simulator_writes() {
        let shell = Shell::new();
        let report: Value = serde_json::from_str(
            &shell.ok("ib2roce sim --pcap out --rate 1G --size 1001 --groups 1 --json"),
        )
        .unwrap();
        let [from_ib, from_roce] =
            [0, 1].map(|at| report["directions"][at]["forwarded"].as_u64().unwrap() as usize);
        let census = |file, names: &str, kinds: [&str; 2]| {
            let lines = fields(
                &shell,
                file,
                &format!("{names} infiniband.bth.opcode infiniband.bth.padcnt"),
            );
            (
                kinds.map(|kind| {
                    lines.iter().filter(|line| **line == format!("{kind} 100 3")).count()
                }),
                lines.len(),
            )
        };
        let ib = [
            "fe80::2:c903:c000:232 ff15:a01b::1267:ef01:0 0 1028",
            "fe80::2:c903:c000:201 ff15:a01b::1267:ef01:0 1 1028",
        ];
        let roce = ["198.51.100.1 239.1.0.0 1 1 1036", "198.51.100.50 239.1.0.0 64 1 1036"];
        let expected = ([from_ib, from_roce], from_ib + from_roce);
        assert!(from_ib > 100);
        assert_eq!(
            census(
                "out/ib.pcap",
                "infiniband.grh.sgid infiniband.grh.dgid infiniband.grh.hoplmt infiniband.grh.paylen",
                ib
            ),
            expected
        );
        assert_eq!(
            census("out/roce.pcap", "ip.src ip.dst ip.ttl ip.checksum.status udp.length", roce),
            expected
        );
    }
}
