//! `check --partitions`. That OpenSM takes these lines is tried in the InfiniBand guest.

mod common;

use common::{BINARY, Outcome, Site, outcome};
use serde_json::{Value, json};

fn check(site: &Site, line: &str) -> Outcome {
    outcome(site.command(BINARY).arg("check").args(line.split_whitespace()))
}

/// What OpenSM reads of the output.
fn statements(line: &str) -> Vec<String> {
    let Outcome { code, out, errors } = check(&Site::new(), line);
    assert_eq!(code, Some(0), "{errors}");
    let lines = out.lines().map(|line| line.split('#').next().unwrap().trim().to_owned());
    lines.filter(|line| !line.is_empty()).collect()
}

const FORMATS: &str = "239.1.2.1/RDMA 239.1.2.2/IPv4 239.1.2.3/IPv6 239.1.2.4:5000 239.1.2.5/IB";

#[test]
fn a_whole_file_keeps_ipoib_and_has_every_format() {
    assert_eq!(
        statements(&format!("--partitions {FORMATS}")),
        [
            "Default=0x7fff, ipoib : ALL=full;",
            "Default=0x7fff, mtu=4, rate=3, sl=0, Q_Key=0x01234567 :",
            "mgid=ff15:401b:ffff::ffff:ffff, scope=5",
            "mgid=ff12:4001:ffff::f01:201, scope=2",
            "mgid=ff15:401b:ffff::f01:202, scope=5",
            "mgid=ff15:601b:ffff::f01:203, scope=5",
            "mgid=ff15:a01b::1388:ef01:204, scope=5",
            "mgid=ff15:4001::f01:205, scope=5",
            "NONE;",
        ]
    );
}

#[test]
fn appended_lines_name_no_member_and_follow_the_partition() {
    let flags = format!("--partitions=append --ib-mtu 4096 --ib-rate 100G --ib-sl 3 {FORMATS}");
    for partition in ["-d mlx5_0/ib0.8001", "--pkey 1", "--pkey 0x8001 -d mlx5_0/ib0.8002"] {
        assert_eq!(
            statements(&format!("{flags} {partition}")),
            [
                "ib2roce=0x0001, mtu=5, rate=16, sl=3, Q_Key=0x01234567 :",
                "mgid=ff12:4001:8001::f01:201, scope=2",
                "mgid=ff15:a01b::1388:ef01:204, scope=5",
                "mgid=ff15:4001::f01:205, scope=5",
                "NONE;",
            ]
        );
    }
    let errors = check(&Site::new(), &format!("{flags} --pkey 1")).errors;
    assert!(errors.contains("239.1.2.2:4711/IPv4 is left out"), "{errors}");
}

#[test]
fn json_has_the_same_text_and_no_line_grows_with_the_groups() {
    let site = Site::new();
    let groups = (0..16_384).map(|it| format!("multicast 239.1.{}.{}\n", it / 256, it % 256));
    site.write("it.cfg", &groups.collect::<String>());
    let text = check(&site, "--partitions -c it.cfg").out;
    assert_eq!(text.matches("mgid=").count(), 16_384);
    assert!(text.lines().all(|line| line.len() <= 100));
    let it: Value =
        serde_json::from_str(&check(&site, "--partitions -c it.cfg --json").out).unwrap();
    assert_eq!(json!([it["text"], it["mtu"], it["pkey"]]), json!([text, 2048, 0xffff]));
    assert_eq!(it["groups"][1], json!({"address": "239.1.0.1", "mgid": "ff15:a01b::1267:ef01:1"}));
}

#[test]
fn what_opensm_could_not_use_is_refused() {
    for (line, cause) in [
        ("--partitions", "there are no groups"),
        ("--partitions --ib-rate 11G 239.1.2.3", "rates are 2.5G, 5G, 10G, 14G"),
        ("--partitions --pkey 0x8000 239.1.2.3", "from 0x0001 to 0x7fff"),
        ("--partitions -d - 239.1.2.3", "switched off"),
        ("--partitions --rate 10G 239.1.2.3", "cannot be used with"),
        ("--pkey 1 239.1.2.3", "--partitions"),
    ] {
        let Outcome { code, out, errors } = check(&Site::new(), line);
        assert!(code == Some(1) && out.is_empty() && errors.contains(cause), "{line}: {errors}");
    }
}
