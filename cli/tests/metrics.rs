//! `--metrics` on `sim --live`, as a scraper sees it, and what Prometheus makes of it.

mod common;

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use common::{Bridge, Site, TEST_TIMEOUT, outcome, until};
use ib2roce_core::stats::DropReason;
use serde_json::Value;

/// The status and the body.
fn get(address: &str, path: &str) -> (u16, String) {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    let response = io::read_to_string(stream).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head[9..12].parse().unwrap(), body.to_owned())
}

/// The address that a program has logged between these words.
fn logged_address(program: &Bridge, before: &str, after: char) -> String {
    until("the address to be logged", || {
        Some(program.output().split_once(before)?.1.split_once(after)?.0.to_owned())
    })
}

/// The sum of the series of `ib2roce_NAME` whose labels include these.
fn sum(page: &str, name: &str, labels: &str) -> Option<f64> {
    let samples = page.lines().filter_map(|line| line.strip_prefix("ib2roce_")?.strip_prefix(name));
    let samples = samples.filter(|rest| rest.starts_with([' ', '{']) && rest.contains(labels));
    samples.map(|rest| rest.rsplit(' ').next().unwrap().parse().unwrap()).reduce(|a: f64, b| a + b)
}

struct Watched {
    address: String,
    _bridge: Bridge,
    site: Site,
}

impl Watched {
    fn start(flags: &str) -> Watched {
        let site = Site::new();
        let bridge = site.start(&format!("--metrics 127.0.0.1:0 {flags}"));
        let address = logged_address(&bridge, "metrics are at http://", '/');
        Watched { address, _bridge: bridge, site }
    }

    /// The first page on which that sum is `wanted`.
    #[track_caller]
    fn page_with(&self, name: &str, labels: &str, wanted: impl Fn(f64) -> bool) -> String {
        until(name, || {
            let (status, page) = get(&self.address, "/metrics");
            assert_eq!(status, 200);
            sum(&page, name, labels).is_some_and(&wanted).then_some(page)
        })
    }

    #[track_caller]
    fn await_health(&self, status: u16, words: &str) {
        until(words, || {
            Some(get(&self.address, "/healthz")).filter(|it| it.0 == status && it.1.contains(words))
        });
    }
}

#[test]
fn counters_agree_with_the_console_and_outlast_zap() {
    let it = Watched::start("-d mlx5_4:2 -e drop=10");
    let ib = r#"side="ib",device="mlx5_4",port="2""#;
    it.page_with("dropped_packets_total", &format!("{ib},reason=\"test_drop\""), |it| it > 0.0);
    it.site.ask("load 0");
    let (page, forwarded) = until("the counts to agree", || {
        let page = get(&it.address, "/metrics").1;
        let status = it.site.json("status");
        let console = |key| status["sides"][0][key].as_f64();
        let ours = |name| sum(&page, name, ib);
        let agree = ours("received_packets_total") == console("received")
            && ours("forwarded_packets_total") == console("forwarded")
            && ours("forwarded_bytes_total") == console("forwarded_bytes")
            && ours("group_forwarded_bytes_total") == console("forwarded_bytes")
            && ours("group_received_packets_total") == console("received");
        agree.then(|| (page, console("forwarded").unwrap()))
    });
    for reason in DropReason::ALL {
        let labels = format!("{ib},reason=\"{reason}\",intended=\"{}\"", reason.is_intended());
        assert!(sum(&page, "dropped_packets_total", &labels).is_some(), "{labels}");
    }

    it.site.ask("zap");
    // A new group shows that the page is from after the zap.
    it.site.ask("add 239.9.9.9");
    let page = it.page_with("group_joined", "239.9.9.9", |sides| sides == 2.0);
    for name in ["forwarded_packets_total", "group_received_packets_total"] {
        assert!(forwarded > 0.0 && sum(&page, name, ib).unwrap() >= forwarded, "{page}");
    }
}

#[test]
fn groups_beyond_the_cap_are_only_counted() {
    let it = Watched::start("--groups 10 --metrics-groups 3");
    let page = it.page_with("ready", "", |ready| ready == 1.0);
    let values = ["groups", "omitted_groups", "group_joined", "joined_groups"];
    assert_eq!(values.map(|name| sum(&page, name, "").unwrap()), [10.0, 7.0, 6.0, 20.0]);
}

#[test]
fn feeds_have_series_beyond_the_cap_and_they_agree_with_the_console() {
    let it = Watched::start(
        "--metrics-groups 1 --feed a --protocol mdp3 -o 239.1.0.1-5 \
         --feed b --protocol moldudp64 -o 239.2.0.1-5",
    );
    it.page_with("latency_seconds_count", "", |samples| samples > 0.0);
    it.site.ask("fault loss roce 1h");
    for feed in ["a", "b"] {
        it.page_with("feed_missed_numbers", &format!("feed=\"{feed}\""), |missed| missed > 0.0);
    }
    it.site.ask("load 0");
    until("the counts to agree", || {
        let page = get(&it.address, "/metrics").1;
        let console = it.site.json("feeds");
        let agrees = |feed: &Value| {
            let ours = |name| sum(&page, name, &format!("feed={}", feed["name"]));
            ours("feed_received_packets_total") == feed["received"].as_f64()
                && ours("feed_gaps_total") == feed["gaps"].as_f64()
                && ours("feed_missed_numbers") == feed["missed"].as_f64()
                && ours("feed_joined_groups") == Some(5.0)
        };
        console["feeds"].as_array().unwrap().iter().all(agrees).then_some(())
    });
}

#[test]
fn health_fails_for_this_hosts_ailments_only() {
    let it = Watched::start("");
    it.page_with("ready", "", |ready| ready == 1.0);
    it.site.ask("fault refused-joins 1h");
    it.await_health(200, "not_joined");
    it.site.ask("fault port-flap roce 1h");
    it.await_health(503, "port_down: the RoCE port");
    let page = it.page_with("port_up", "roce", |up| up == 0.0);
    assert_eq!(sum(&page, "healthy", ""), Some(0.0));
    assert_eq!(sum(&page, "ailments", "port_down"), Some(1.0));
}

#[test]
fn a_hung_worker_is_reported_and_holds_up_no_scrape() {
    let it = Watched::start("");
    it.page_with("forwarded_packets_total", "", |count| count > 0.0);
    it.site.ask("fault stall 1h");
    it.await_health(503, "worker_hung");
    it.page_with("ailments", "worker_hung", |count| count == 1.0);
}

#[test]
fn standby_leases_and_a_second_active_bridge_show() {
    let it = Watched::start("--peer 198.51.100.2");
    it.site.ask("standby");
    it.await_health(200, "Standby");
    it.page_with("active", "", |active| active == 0.0);
    it.site.ask("activate 1h");
    let page = it.page_with("lease_seconds", "", |left| (3000.0..=3600.0).contains(&left));
    let values = ["active", "activations_total", "active_peer_packets_total"];
    assert_eq!(values.map(|name| sum(&page, name, "").unwrap()), [1.0, 1.0, 0.0]);
    it.site.ask("fault peer 1h");
    it.page_with("active_peer_packets_total", "roce", |count| count > 0.0);
}

#[test]
fn a_port_that_is_taken_stops_start_up() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let site = Site::new();
    let address = taken.local_addr().unwrap();
    let mut bridge = site.spawn(&mut site.live(&format!("--metrics {address}")));
    assert_eq!(bridge.exit_code(), Some(1));
    let complaint = format!("cannot serve metrics on {address}: Address already in use");
    assert!(bridge.output().contains(&complaint) && bridge.output().contains("--metrics"));
    assert!(!site.socket().exists());
}

fn packaged(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../packaging").join(name)
}

#[track_caller]
fn assert_accepted(promtool: &mut Command) {
    let outcome = outcome(promtool);
    assert_eq!(outcome.code, Some(0), "{}{}", outcome.out, outcome.errors);
}

#[test]
#[ignore = "needs prometheus"]
fn promtool_accepts_the_rules_and_their_tests() {
    let [rules, tests] =
        ["yml", "test.yml"].map(|end| packaged(&format!("prometheus/ib2roce.rules.{end}")));
    assert_accepted(Command::new("promtool").args(["check", "rules", "--lint-fatal"]).arg(rules));
    assert_accepted(Command::new("promtool").args(["test", "rules"]).arg(tests));
}

/// The dashboard's queries, with its variables filled in as Grafana would.
fn dashboard_queries() -> Vec<String> {
    let text = std::fs::read_to_string(packaged("grafana/ib2roce.json")).unwrap();
    let filled = [("$instance", ".+"), ("$__rate_interval", "1m"), ("$__range", "1h")]
        .into_iter()
        .fold(text.clone(), |text, (name, value)| text.replace(name, value));
    let dashboard: Value = serde_json::from_str(&filled).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.filter_map(|panel| panel["targets"].as_array()).flatten();
    let mut queries: Vec<_> = targets.map(|it| it["expr"].as_str().unwrap().to_owned()).collect();
    assert_eq!(queries.len(), text.matches("\"expr\"").count());
    let variable = dashboard["templating"]["list"][1]["query"].as_str().unwrap();
    queries.push(variable.split(['(', ',']).nth(1).unwrap().to_owned());
    queries
}

/// Whether Prometheus has a number for `query`.
fn has_data(prometheus: &str, query: &str) -> bool {
    let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
    let (status, body) = get(prometheus, &format!("/api/v1/query?query={encoded}"));
    // 503 is its answer while it starts.
    assert!(status == 200 || status == 503, "{query}: {body}");
    let answer: Value = serde_json::from_str(&body).unwrap_or_default();
    answer["data"]["result"].as_array().into_iter().flatten().any(|it| it["value"][1] != "NaN")
}

#[test]
#[ignore = "needs prometheus"]
fn prometheus_scrapes_the_bridge_and_answers_every_query_of_the_dashboard() {
    let it = Watched::start("-e drop=10");
    let rules = packaged("prometheus/ib2roce.rules.yml");
    let config = serde_json::json!({
        "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
        "rule_files": [rules],
        "scrape_configs": [{ "job_name": "ib2roce", "static_configs": [{ "targets": [it.address] }] }],
    });
    it.site.write("prometheus.yml", &config.to_string());
    let mut command = Command::new("prometheus");
    command.current_dir(it.site.path("")).args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:0",
    ]);
    let server = it.site.spawn(&mut command);
    let prometheus = logged_address(&server, "\"Listening on\" address=", '\n');

    it.page_with("forwarded_packets_total", "", |count| count > 0.0);
    it.site.ask("fault stall 50ms");
    it.site.ask("fault loss ib 1h");
    it.site.ask("activate 1h");
    it.page_with("headroom_ratio", "", |ratio| ratio > 0.0);
    let page = it.page_with("lease_seconds", "", |left| left > 0.0);
    it.site.write("page", &page);
    let file = std::fs::File::open(it.site.path("page")).unwrap();
    assert_accepted(Command::new("promtool").args(["check", "metrics"]).stdin(file));

    // The rules' own tests make their series up, and so would not notice a change of name.
    let rules = std::fs::read_to_string(rules).unwrap();
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let used = words.filter(|word| word.starts_with("ib2roce_")).map(str::to_owned);
    let alert = r#"ALERTS{alertname="Ib2roceStreamGaps",side="ib",alertstate="firing"}"#;
    for query in dashboard_queries().into_iter().chain(used).chain([alert.to_owned()]) {
        until(&query, || has_data(&prometheus, &query).then_some(()));
    }
}
