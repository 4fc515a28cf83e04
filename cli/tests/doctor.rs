//! `doctor` on made-up hosts.

mod common;

use std::fs;

use common::{BINARY, Outcome, Site, outcome};
use serde_json::{Value, json};

/// Two nodes of four CPUs, set up for workers on 6 and 7. `@` stands for a common prefix.
const TUNED: &str = "\
proc/cmdline = quiet nohz_full=6-7
proc/self/status = CapEff:\t0000000000000000|Cpus_allowed_list:\t0-5
proc/self/limits = Max locked memory         unlimited            unlimited            bytes
proc/1/comm = systemd
proc/1/status = Cpus_allowed_list:\t0-5
proc/irq/40/effective_affinity_list = 4
proc/irq/40/smp_affinity_list = 0-7
proc/sys/kernel/numa_balancing = 0
proc/sys/kernel/sched_rt_period_us = 1000000
proc/sys/kernel/sched_rt_runtime_us = -1
proc/net/fib_trie = -- 10.0.0.5|/32 host LOCAL|-- 10.0.0.255|/32 link BROADCAST
proc/net/route = Iface Destination Gateway|ib0 0000000A 00000000 0001 0 0 0 00FFFFFF 0 0 0
sys/devices/system/node/online = 0-1
sys/devices/system/clocksource/clocksource0/current_clocksource = tsc
sys/kernel/mm/transparent_hugepage/enabled = always [madvise] never
@cpu/online = 0-7
@cpu/nohz_full = 6-7
@cpu/isolated = 6-7
@cpu/cpu6/topology/thread_siblings_list = 6
@cpu/cpu7/topology/thread_siblings_list = 7
@cpu/cpu6/cpufreq/scaling_governor = performance
@cpu/cpu7/cpuidle/state2/latency = 170
@cpu/cpu7/cpuidle/state2/disable = 1
@mlx5_0/device/local_cpulist = 4-7
@mlx5_0/ports/1/link_layer = InfiniBand
@mlx5_0/ports/1/state = 4: ACTIVE
@mlx5_0/ports/1/gids/0 = fe80:0000:0000:0000:0002:c903:0000:0001
@mlx5_1/device/local_cpulist = 4-7
@mlx5_1/ports/1/link_layer = Ethernet
@mlx5_1/ports/1/state = 4: ACTIVE
@mlx5_1/ports/1/gids/3 = 0000:0000:0000:0000:0000:ffff:0a01:0005
@mlx5_1/ports/1/gid_attrs/types/3 = RoCE v2
@mlx5_1/ports/1/gid_attrs/ndevs/3 = eth2
sys/class/net/ib0/address = 00:00:10:49:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:00:01
@mlx5_0/ports/1/pkeys/0 = 0xffff
@mlx5_0/ports/1/pkeys/1 = 0x0000
proc/meminfo = MemTotal: 8000000 kB
sys/class/net/ib0/broadcast = 00:ff:ff:ff:ff:12:40:1b:ff:ff:00:00:00:00:00:00:ff:ff:ff:ff
sys/class/net/ib0/flags = 0x1003
sys/class/net/ib0/mtu = 2044
sys/class/net/eth2/mtu = 9000";

/// Each line is a path and its text, in which `|` ends a line.
fn plant(site: &Site, files: &str) {
    for line in files.lines() {
        let (path, text) = line.split_once(" = ").unwrap();
        let path = path.replace("@cpu", "sys/devices/system/cpu");
        let path = site.path(&path.replace('@', "sys/class/infiniband/"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.replace('|', "\n") + "\n").unwrap();
    }
}

fn doctor(site: &Site, flags: &str) -> Outcome {
    outcome(site.command(BINARY).arg("doctor").args(flags.split_whitespace()))
}

/// The findings on the tuned host with `changes`.
fn findings(changes: &str, flags: &str) -> Vec<Value> {
    let site = Site::new();
    [TUNED, changes].into_iter().for_each(|files| plant(&site, files));
    let Outcome { code, out, errors } = doctor(&site, &format!("--sysroot . --json {flags}"));
    assert_eq!(code, Some(0), "{errors}");
    serde_json::from_str::<Value>(&out).unwrap()["findings"].as_array().unwrap().clone()
}

/// The finding of one `check`, as `status: summary`.
fn verdict(check: &str, changes: &str, flags: &str) -> String {
    let it = findings(changes, flags).into_iter().find(|it| it["check"] == check).unwrap();
    format!("{}: {}", it["status"], it["summary"]).replace('"', "")
}

/// The findings that have a fix, as `check status: fix`.
fn complaints(changes: &str, flags: &str) -> Vec<String> {
    let findings = findings(changes, flags);
    let findings = findings.iter().filter(|it| !it["fix"].is_null());
    let line = |it: &Value| format!("{} {}: {}", it["check"], it["status"], it["fix"]);
    findings.map(|it| line(it).replace('"', "")).collect()
}

#[test]
fn a_tuned_host_passes_and_each_flaw_gets_its_own_fix() {
    let flags = "-k 2 --cpus 6,7 --realtime 10 --ib-mtu 4096";
    let open = findings("", flags).into_iter().filter(|it| it["status"] != "ok");
    // No file has that count.
    assert_eq!(open.map(|it| it["check"].clone()).collect::<Vec<_>>(), ["pkey_violations"]);
    let cases = "\
@cpu/nohz_full = 2,6;proc/cmdline = rcu_nocbs=6-N > nohz_full warning: boot with nohz_full=2,6-7
@cpu/isolated = 6 > isolcpus warning: boot with isolcpus=managed_irq,domain,6-7
proc/irq/40/effective_affinity_list = 7 > irq_affinity warning: boot with irqaffinity=0-5
@cpu/cpu6/topology/thread_siblings_list = 2,6 > smt warning: isolate CPU 2
@cpu/cpu6/topology/thread_siblings_list = 6-7 > smt warning: name one CPU of each core
@cpu/cpu6/cpufreq/scaling_governor = powersave > governor warning: cpupower -c 6 frequency-set
@cpu/cpu7/cpuidle/state2/disable = 0 > idle_states warning: cpupower -c 7 idle-set
sys/devices/system/clocksource/clocksource0/current_clocksource = hpet > clocksource warning
proc/sys/kernel/numa_balancing = 1 > numa_balancing warning: sysctl kernel.numa_balancing=0
proc/sys/kernel/sched_rt_runtime_us = 950000 > rt_throttling warning: sysctl
@mlx5_1/device/local_cpulist = 0-3 > numa_node warning: move the adapters
@mlx5_1/device/local_cpulist = 4-5 > numa_node warning: choose --cpus from 4-5
sys/kernel/mm/transparent_hugepage/enabled = always [never] > huge_pages warning: echo madvise
proc/self/limits = Max locked memory 8388608 unlimited bytes > memlock problem: ulimit -l
@mlx5_0/ports/1/state = 2: INIT > port_state problem: start a subnet manager
@mlx5_1/ports/1/state = 1: DOWN > port_state problem: check its cable
sys/class/net/eth2/mtu = 1500 > mtu warning: ip link set eth2 mtu 4200
proc/meminfo = MemTotal: 500000 kB > memory problem: use fewer lanes
sys/class/net/ib0/flags = 0x1002;proc/net/route = Iface > ipoib_address problem: ip link set ib0 up
sys/class/net/eth2/flags = 0x1002 > roce_version problem: ip link set eth2 up
sys/class/net/ib0/carrier = 0 > ipoib_address problem: its partition needs this port
@mlx5_0/ports/1/pkeys/0 = 0x8001 > partition problem: make the port a full member of 0x7fff
@mlx5_0/ports/1/pkeys/0 = 0x7fff > partition warning: make the port a full member of 0x7fff
@mlx5_1/ports/1/gid_attrs/types/3 = IB/RoCE v1 > roce_version problem: switch RoCEv2 on
@mlx5_1/ports/1/gids/3 = fe80::1 > roce_version problem: ip address add ADDRESS/PREFIX dev eth2
proc/net/fib_trie = Main: > ipoib_address problem: ip address add ADDRESS/PREFIX dev ib0";
    for (change, expected) in cases.lines().map(|line| line.split_once(" > ").unwrap()) {
        let found = complaints(&change.replace(';', "\n"), flags);
        assert!(found.len() == 1 && found[0].starts_with(expected), "{change}: {found:?}");
    }
}

#[test]
fn an_untuned_kernel_gets_its_boot_parameters_and_systemds_affinity() {
    let untuned =
        "@cpu/nohz_full = (null)\n@cpu/isolated = \nproc/1/status = Cpus_allowed_list: 0-7";
    let found = complaints(untuned, "-k 1 --cpus 7");
    assert_eq!(found[1], "rcu_nocbs warning: boot with rcu_nocbs=7");
    assert!(found[3].starts_with("cpu_affinity warning: set CPUAffinity=0-6 in"), "{found:?}");
    let set = format!("{untuned}\netc/systemd/system.conf.d/a.conf = [Manager]|CPUAffinity=0 1-5");
    assert!(complaints(&set, "-k 1 --cpus 7")[3].starts_with("cpu_affinity warning: reboot"));
}

#[test]
fn it_judges_what_the_flags_and_config_files_choose() {
    assert!(complaints("", "-k 1")[0].ends_with("as in --cpus 6-7"));
    assert!(complaints("", "-k 1 --cpus 9")[0].starts_with("cpus problem: choose --cpus from 0-7"));
    let found = complaints("bridge.cfg = cores 1|cpus 6|roce mlx5_9", "-c bridge.cfg");
    assert!(found.iter().any(|it| it.starts_with("port_state problem")), "{found:?}");
    assert!(!found.iter().any(|it| it.starts_with("cpus")), "{found:?}");
}

#[test]
fn every_form_of_the_kernels_cpu_lists_is_read() {
    let rcu = |list: &str, cpu: u32| {
        let host = "@cpu/nohz_full = \n@cpu/possible = 0-15\n@cpu/online = 0-13";
        let flags = format!("-k 1 --cpus {cpu}");
        let found = complaints(&format!("{host}\nproc/cmdline = rcu_nocbs={list} quiet"), &flags);
        found.into_iter().find(|it| it.starts_with("rcu_nocbs"))
    };
    for list in ["4-15:2/4", "all", "ALL:2/4", "5-N", "\"1 5\""] {
        assert_eq!(rcu(list, 5), None, "{list}");
    }
    // The fix takes nothing away.
    assert_eq!(rcu("4-N:2/4", 6).unwrap(), "rcu_nocbs warning: boot with rcu_nocbs=4-6,8-9,12-13");
    assert!(rcu("N", 13).is_some(), "N is the last possible CPU, not the last online one");

    for (flags, status) in [("", "ok"), ("managed_irq,domain,", "ok"), ("nohz,", "WARNING")] {
        let site = Site::new();
        plant(&site, &format!("@cpu/online = 0-7\nproc/cmdline = isolcpus={flags}1-N:1/2"));
        let out = doctor(&site, "--sysroot . -k 1 --cpus 5").out;
        assert!(out.contains(&format!("{status:8}isolcpus")), "{flags}: {out}");
    }
}

#[test]
fn the_mtu_is_the_bridges_and_never_ipoibs() {
    assert!(verdict("mtu", "", "").starts_with("unknown"));
    assert_eq!(verdict("mtu", "", "--ib-mtu 4096"), "ok: both sides carry 4096 bytes");
    assert!(verdict("mtu", "", "--ib-mtu 1024").contains("mlx5_0:1 only 1024"));
    let vlan = "@mlx5_1/ports/1/gid_attrs/ndevs/3 = eth2.7\nsys/class/net/eth2.7/mtu = 1500";
    assert!(verdict("mtu", vlan, "--ib-mtu 4096").contains("mlx5_1:1 only 1024"));
}

#[test]
fn it_names_the_bridges_address_or_says_that_the_files_do_not_tell() {
    let link_local = "@mlx5_1/ports/1/gids/1 = ::ffff:169.254.0.1\n\
                      @mlx5_1/ports/1/gid_attrs/types/1 = RoCE v2\n\
                      @mlx5_1/ports/1/gid_attrs/ndevs/1 = eth2";
    let found = verdict("roce_version", link_local, "");
    assert_eq!(found, "ok: mlx5_1:1 has RoCEv2 for 10.1.0.5, on eth2");

    let routes = |other: &str| {
        let own = "ib0 0000000A 00000000 0001 0 0 0 00FFFFFF";
        verdict("ipoib_address", &format!("proc/net/route = eth2 {other}|{own}"), "")
    };
    assert_eq!(routes("0000000A 00000000 0001 0 0 0 000000FF"), "ok: ib0 has 10.0.0.5");
    assert!(routes("0000000A 00000000 0001 0 0 0 00FFFFFF").starts_with("unknown"));
    assert!(verdict("ipoib_address", "proc/net/route = Iface", "").starts_with("unknown"));
}

#[test]
fn nothing_of_this_host_enters_the_verdict_on_a_sysroot() {
    let site = Site::new();
    plant(&site, "@cpu/online = 0-63");
    let bare = doctor(&site, "--sysroot .").out;
    for check in ["rcu_nocbs", "numa_balancing", "huge_pages", "memlock", "memory", "port_state"] {
        assert!(bare.contains(&format!("unknown {check}")), "{bare}");
    }
    for folder in ["proc", "etc", "sys/class", "sys/kernel"] {
        std::os::unix::fs::symlink(format!("/{folder}"), site.path(folder)).unwrap();
    }
    assert_eq!(doctor(&site, "--sysroot .").out, bare);
}

#[test]
fn it_works_on_this_host_and_on_one_that_tells_almost_nothing() {
    let site = Site::new();
    assert!(doctor(&site, "--sysroot .").errors.contains("lists no CPU"));
    plant(&site, "@cpu/online = 0-1");
    for flags in ["--sysroot .", ""] {
        let Outcome { code, out, .. } = doctor(&site, flags);
        assert!(code == Some(0) && out.contains("Nothing was changed"), "{out}");
    }
    let report: Value = serde_json::from_str(&doctor(&site, "--sysroot . --json").out).unwrap();
    assert_eq!(report["cpus"], json!([1]));
    assert_eq!(report["findings"][5]["status"], "unknown");
}
