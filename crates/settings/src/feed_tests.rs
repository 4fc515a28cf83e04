use ib2roce_core::{Flow, Group, RateLimit, Side};

use super::file_tests::{Folder, error, load};
use super::tests::parse;
use super::*;

/// Each group's last byte, and what `show` makes of it.
fn each<T: std::fmt::Display>(settings: &Settings, show: impl Fn(&Group) -> T) -> String {
    let show = |it: &Group| format!("{}={}", it.address().octets()[3], show(it));
    settings.config.groups.iter().map(show).collect::<Vec<_>>().join(" ")
}

fn everything(it: &Group) -> String {
    let Group { feed, format, traffic_class, priority, lane, .. } = it;
    let lane = lane.map_or("auto".to_owned(), |it| it.to_string());
    format!("{feed},{format},{traffic_class},{priority},{lane},{}", it.effective_protocol())
}

#[test]
fn a_section_starts_from_the_values_outside_and_leaves_them_alone() {
    let file = "lanes 3\ntos 8\npriority 1\nmgid IB\npin 1\nprotocol mdp3\nsource 10.0.0.0/8\n\
                max-age 5ms\nfeed a\ntos 9\npriority 2\nmgid RDMA\npin 2\nprotocol none\n\
                source 10.1.0.0/16\nmax-age 1s\nmulticast 239.0.0.1\nfeed b\nmulticast 239.0.0.2";
    let folder = Folder::default().with("a", "config b\nmulticast 239.0.0.3").with("b", file);
    let it = folder.load().unwrap();
    assert_eq!(
        each(&it, everything),
        "1=a,RDMA,9,2,2,none 2=b,IB,8,1,1,mdp3 3=default,IB,8,1,1,mdp3"
    );
    let Config { feeds, sources, max_age, pgm, .. } = &it.config;
    assert_eq!(format!("{sources:?} {max_age:?} {}", pgm.nak_priority), "[10.0.0.0/8] Some(5ms) 1");
    let feeds = feeds.iter().map(|it| format!("{} {:?} {:?}", it.name, it.sources, it.max_age));
    assert_eq!(feeds.collect::<Vec<_>>(), ["a [10.1.0.0/16] Some(1s)", "b [] None"]);
    assert_eq!(it.warnings, [""; 0]);
}

#[test]
fn a_sections_first_value_is_also_for_the_groups_above_it_unless_they_have_their_own() {
    let it = parse(
        "--lanes 2 -m 239.0.0.1 --feed a -m 239.0.0.2 -m 239.0.0.3-4/IB#7 -t 8 -l RDMA --pin 1 \
         --priority 3 --protocol mdp3 -t 9 -l IPv4 --pin auto --priority 4 --protocol mdp3 \
         -m 239.0.0.5",
    );
    assert_eq!(
        each(&it.unwrap(), everything),
        "1=default,PORT,0,0,auto,pgm 2=a,RDMA,8,3,1,mdp3 3=a,IB,7,3,1,mdp3 4=a,IB,7,3,1,mdp3 \
         5=a,IPv4,9,4,auto,mdp3"
    );
    let outside = parse("-m 239.0.0.1 --protocol mdp3 -m 239.0.0.2").unwrap();
    assert_eq!(each(&outside, Group::effective_protocol), "1=pgm 2=mdp3");
}

#[test]
fn a_group_without_a_flag_is_in_the_feed_that_it_follows() {
    let it = parse("239.0.0.1 -t 5 --feed a 239.0.0.2 -t 6 --feed b 239.0.0.3 239.0.0.4").unwrap();
    let show = |it: &Group| format!("{},{}", it.feed, it.traffic_class);
    assert_eq!(each(&it, show), "2=a,6 3=b,5 4=b,5 1=default,5");
}

#[test]
fn an_included_file_is_no_part_of_the_section_that_includes_it() {
    let folder = Folder::default()
        .with("a", "feed replay\nmulticast 239.0.0.1\nconfig *.cfg\ntos 9\nmulticast 239.0.0.5")
        .with("1.cfg", "feed one\nmulticast 239.0.0.2")
        .with("2.cfg", "max-age 5ms\nmulticast 239.0.0.3\nmulticast 239.0.0.4");
    let it = folder.load().unwrap();
    let show = |it: &Group| format!("{},{}", it.feed, it.traffic_class);
    assert_eq!(each(&it, show), "1=replay,9 2=one,0 3=default,0 4=default,0 5=replay,9");
    assert_eq!(it.config.feeds[0].max_age, None);
    let [warning] = &it.warnings[..] else { panic!("{:?}", it.warnings) };
    assert!(warning.starts_with("2.cfg:2: 239.0.0.3 is in no feed"), "{warning}");
    assert!(error(folder.with("2.cfg", "own-lane").load()).contains("2.cfg:1: `own-lane` applies"));
}

#[test]
fn a_pattern_reads_the_visible_files_that_match_in_order_unless_a_file_has_its_name() {
    let group = |last| format!("multicast 239.0.0.{last}");
    let files = ["z.cfg", "b.cfg", "m.cfg", ".#b.cfg", "b.cfg~", "[b].cfg"].into_iter().zip(1..);
    let folder = files.fold(Folder::default(), |it, (name, last)| it.with(name, group(last)));
    let with = |line: &str| folder.clone().with("a", line).load();
    let typed = |line| each(&with(line).unwrap(), |_| "");
    assert_eq!(typed("config *.cfg"), "6= 2= 3= 1=");
    assert_eq!(typed("config [mz].cf?"), "3= 1=");
    assert_eq!(typed("config [b].cfg"), "6=");
    assert_eq!(with("config *.x").unwrap().warnings, ["a:1: no config file matches \"*.x\""]);
    assert!(error(with("config [x.cfg")).contains("a:1: bad pattern"));
    assert!(error(with(&"config *.x\n".repeat(30_000))).contains("more than 200000 files"));
    folder.clone().with("\x1b[2J.cfg", "");
    assert!(error(with("config *.cfg")).contains("\"\\u{1b}[2J.cfg\" has a control character"));
}

#[test]
fn a_range_stands_for_each_of_its_groups() {
    let typed = |text: &str| {
        let it = load(format!("roce-to-ib {text}")).unwrap();
        assert!(it.config.groups.iter().all(|it| it.flow == Flow::From(Side::Roce)));
        let show = |it: &Group| format!("{it}#{}", it.traffic_class);
        it.config.groups.iter().map(show).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(typed("239.0.0.1-2:feed"), "239.0.0.1:9000/PORT#0 239.0.0.2:9000/PORT#0");
    assert_eq!(typed("239.0.0.7-7"), "239.0.0.7:4711/PORT#0");
    assert_eq!(
        typed("239.0.0.255-239.0.1.0:65534-65535/IB#9"),
        "239.0.0.255:65534/IB#9 239.0.1.0:65535/IB#9"
    );
    let most = load("ib-to-roce 239.0.0.0-239.0.63.255").unwrap().config.groups;
    assert_eq!((most.len(), most[0].flow), (Config::MAX_GROUPS, Flow::From(Side::Ib)));
}

#[test]
fn a_rate_limit_is_a_wire_rate_or_packets() {
    let limit = |text| values::rate_limit(text).map(|it: RateLimit| it.to_string()).ok();
    for (text, meant) in [
        ("2G", "2G"),
        ("2.5g", "2500M"),
        ("500Mb/s", "500M"),
        ("2000000000", "2G"),
        ("2000bps", "2K"),
        ("2000pps", "2000pps"),
        ("2 KPPS", "2000pps"),
        ("1.5Mpps", "1500000pps"),
    ] {
        assert_eq!(limit(text).as_deref(), Some(meant), "{text}");
    }
    for bad in ["", "0", "0pps", "0.4pps", "2000", "2GB", "2,5G", "-1G", "4T", "1e9", "2ppsb", "G"]
    {
        assert_eq!(limit(bad), None, "{bad}");
    }
}

#[test]
fn each_feed_with_its_own_lane_adds_one_unless_the_total_is_given() {
    let own = "--feed a --own-lane -m 239.0.0.1 --feed b --rate-limit 1G -m 239.0.0.2";
    let lanes = |line: &str| {
        let it = parse(&format!("{line} {own}")).unwrap();
        (it.config.lanes, it.warnings.iter().any(|it| it.contains("is raised to")))
    };
    assert_eq!(lanes("-k 2"), (4, false));
    assert_eq!(lanes("--lanes 2"), (2, false));
    assert_eq!(lanes("--lanes 2 239.0.0.3"), (3, true));
    assert_eq!(lanes("--lanes 5 239.0.0.3"), (5, false));
    assert_eq!(parse("--feed empty --own-lane").unwrap().config.lanes, 1);
}

#[test]
fn a_tool_takes_a_bridges_feeds_without_their_lanes() {
    let command = clap::Command::new("tool").no_binary_name(true).args(tool_arguments());
    let line = "-m 239.0.0.1 --feed a --rate-limit 1G --own-lane -m 239.0.0.2";
    let it = Settings::for_tool(&command.get_matches_from(line.split(' ')), Role::Sender).unwrap();
    assert_eq!((it.config.lanes, each(&it, |it| it.feed)), (1, "1=default 2=a".to_owned()));
    assert!(it.warnings[0].contains("rate-limit and own-lane have no effect"));
}

#[test]
fn an_empty_feed_and_a_setting_of_the_whole_bridge_in_a_section_get_a_warning() {
    let it = load("feed a\nttl 4\nfeed b\nmulticast 239.0.0.1").unwrap();
    let [ttl, empty] = &it.warnings[..] else { panic!("{:?}", it.warnings) };
    assert!(ttl.starts_with("a:2: `ttl` applies to the whole bridge") && it.config.ttl == 4);
    assert!(empty.starts_with("a:1: feed a has no groups"), "{empty}");
    assert_eq!(parse("--feed a 239.0.0.1 -x --ttl 4").unwrap().warnings, [""; 0]);
}

#[test]
fn a_mistake_in_a_feed_is_refused_with_its_places_and_remedy() {
    let own = |it| format!("feed f{it}\nown-lane\nmulticast 239.0.0.{it}\n");
    for (file, cause) in [
        ("\nfeed a/b", "a:2: \"a/b\" cannot name a feed"),
        ("feed prices a", "a:1: 'a' follows the value of `feed`"),
        ("feed Default", "a:1: 'Default' is the feed of the groups outside"),
        ("feed x\nfeed y\nfeed x", "a:3: feed x already has a section (a:1)"),
        ("rate-limit 2G", "a:1: `rate-limit` applies to a feed: put `feed NAME`"),
        ("feed x\nown-lane no", "a:2: 'no' follows"),
        ("feed x\nrate-limit 2000", "a:2: '2000' needs a unit: write 2000pps"),
        ("feed x\nprotocol pgm\nprotocol mdp3", "a:3: feed x already has the protocol pgm"),
        ("protocol itch", "a:1: \"itch\" is not a protocol"),
        ("feed x\nport 5000", "a:2: `port` is the bridge's port for NAKs"),
        ("\nfeed x\nmax-age 1us", "a:2: a maximum age of 1µs"),
        ("max-age 5ms\nfeed x\nmax-age 0", "a:2: a feed cannot switch off"),
        ("roce-to-id 239.0.0.1", "Did you mean 'roce-to-ib'?"),
        ("multicast 239.0.0.9-1", "a:1: bad group '239.0.0.9-1': the range runs backward"),
        ("multicast 239.0.0.1-256", "as in 224.0.31.1-150"),
        ("multicast 239.0.0.1-1.9", "as in 224.0.31.1-150"),
        ("multicast 239.0.0.1-010", "as in 224.0.31.1-150"),
        ("multicast 224.0.0.0-239.255.255.255", "the range has 268435456 addresses"),
        ("multicast 239.255.255.255-240.0.0.0", "240.0.0.0 is not a multicast address"),
        ("multicast 239.0.0.1-3:1-2", "3 addresses and 2 ports"),
        ("multicast 239.0.0.1-2:2-1", "the ports run backward"),
        ("multicast 239.0.0.1:1-2", "needs a range of addresses"),
        (
            "feed x\nmulticast 239.0.0.1-9\nfeed y\nmulticast 239.0.0.9-20",
            "a:4: group 239.0.0.9 is given twice: the address alone identifies a group, so keep \
             one. The first is in feed x, from a:2",
        ),
        (
            "pin 0\nmulticast 239.0.0.1\nfeed x\nown-lane\nmulticast 239.0.0.2",
            "a:3 and a:2: feed x has lane 0 to itself",
        ),
        (
            "\nfeed x\nown-lane\npin 0\nmulticast 239.0.0.1\npin 1\nmulticast 239.0.0.2",
            "a:2: feed x has one lane to itself",
        ),
        (&(0..=255).map(own).collect::<String>(), "256 feeds have rate-limit or own-lane"),
        (&(0..20_000).map(|it| format!("feed f{it}\n")).collect::<String>(), "a:16385: there are"),
    ] {
        assert!(error(load(file)).contains(cause), "{file}: {}", error(load(file)));
    }
    for flag in ["--feed", "--protocol", "--feed a --rate-limit", "--roce-to-ib"] {
        let message = error(parse(&format!("{flag} \x1b[2J:1:1")));
        assert!(!message.contains(char::is_control), "{message:?}");
    }
}

#[test]
fn a_range_is_added_to_a_feed_and_removed_at_run_time_and_an_error_changes_nothing() {
    let file = "max-groups 4\nlanes 2\nfeed prices\nmulticast 239.0.0.9\ntos 8\npriority 3\n\
                mgid IB\npin 1\nprotocol mdp3";
    let mut it = load(file).unwrap();
    let before = it.config.clone();
    let mut add = |text, feed: &str| it.add_groups(text, Flow::Both, feed.parse().unwrap());
    assert!(error(add("239.0.0.1", "price")).contains("Did you mean 'prices'?"));
    assert!(error(add("239.0.0.8-9", "prices")).contains("given twice"));
    assert!(error(add("239.0.0.1-4", "prices")).contains("the limit is 4"));
    let added = add("239.0.0.1-2", "prices").unwrap();
    assert_eq!(added.iter().map(everything).collect::<Vec<_>>(), ["prices,IB,8,3,1,mdp3"; 2]);
    assert!(error(it.add_group("239.0.0.3-4", Flow::Both)).contains("is a range"));
    assert!(error(it.remove_group("239.0.0.1-2")).contains("is a range"));
    assert!(error(it.remove_groups("239.0.0.1-3")).contains("there is no group 239.0.0.3"));
    assert_eq!(it.remove_groups("239.0.0.1-2").unwrap(), added);
    assert_eq!((&it.config, it.typed(added[0].address())), (&before, None));
}
