use std::collections::HashMap;
use std::path::Path;
use std::sync::Mutex;

use ib2roce_core::{Flow, Side};

use super::*;

/// Files by their last name, which a test may change.
#[derive(Clone, Default)]
pub(crate) struct Folder(Arc<Mutex<HashMap<String, Vec<u8>>>>);

impl Folder {
    pub(crate) fn with(self, name: &str, bytes: impl AsRef<[u8]>) -> Folder {
        self.0.lock().unwrap().insert(name.to_owned(), bytes.as_ref().to_vec());
        self
    }

    pub(crate) fn load(&self) -> Result<Settings> {
        Settings::from_file_on("a", self.clone())
    }
}

impl Host for Folder {
    fn address(&self, name: &str) -> Option<Ipv4Addr> {
        (name == "prices").then_some(Ipv4Addr::new(239, 9, 9, 9))
    }

    fn port(&self, service: &str) -> Option<u16> {
        (service == "feed").then_some(9000)
    }

    fn read(&self, path: &Path, most: usize) -> io::Result<Vec<u8>> {
        assert!(path.is_absolute(), "a daemon would not find {path:?} again");
        let files = self.0.lock().unwrap();
        let name = path.file_name().unwrap().to_str().unwrap();
        let bytes = files.get(name).ok_or(io::ErrorKind::NotFound)?;
        Ok(bytes[..most.min(bytes.len())].to_vec())
    }

    fn list(&self, _: &Path, most: usize) -> io::Result<Vec<String>> {
        Ok(self.0.lock().unwrap().keys().take(most).cloned().collect())
    }

    fn is_stream(&self, path: &Path) -> bool {
        path.ends_with("pipe")
    }
}

pub(crate) fn load(bytes: impl AsRef<[u8]>) -> Result<Settings> {
    Folder::default().with("a", bytes).load()
}

pub(crate) fn error(outcome: Result<impl std::fmt::Debug>) -> String {
    format!("{:#}", outcome.unwrap_err())
}

#[test]
fn a_file_means_the_same_however_it_was_saved_or_typed() {
    let plain = "# é\nroce -\nmax-age 5ms\nenable drop=7\nmulticast 239.1.2.3:80/IB#9\n";
    let expected = load(plain).unwrap().config;
    assert_eq!(expected.groups[0].traffic_class, 9);
    let utf16 = |order: fn(u16) -> [u8; 2]| -> Vec<u8> {
        format!("\u{feff}{plain}").encode_utf16().flat_map(order).collect()
    };
    let latin1 = plain.chars().map(|it| it as u8).collect();
    let texts = [
        format!("\u{feff}{plain}"),
        plain.replace('\n', "\r\n"),
        plain.replace('\n', "\r"),
        plain.replace('\n', " \t# a remark\n\n  "),
        plain.replace(' ', "\t \u{a0}"),
        plain.replace('=', " = ").replace("roce ", "roce = ").replace("age ", "age: "),
        plain.replace('=', " ").replace("max-age 5ms", "max_age=\"5ms\""),
        plain.replace("multicast ", "multicast-"),
        plain.to_uppercase().trim_end().to_owned(),
    ];
    let encoded = [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), latin1];
    for bytes in texts.map(String::into_bytes).into_iter().chain(encoded) {
        let it = load(&bytes).unwrap();
        assert_eq!((&it.config, it.warnings), (&expected, vec![]), "{}", bytes.escape_ascii());
    }
}

#[test]
fn what_the_c_tool_ignores_is_ignored_with_a_warning() {
    let file = "multicast 239.0.0.1 239.0.0.2\n--inbound 239.0.0.3\n239.0.0.4\n; note\n\
                disable pgm on this host\nenable drop=off\n";
    let it = load(file).unwrap();
    assert_eq!((it.config.groups.len(), it.config.pgm.track), (1, false));
    let ignored: Vec<_> =
        it.warnings.iter().map(|it| it.split(" is ignored").next().unwrap()).collect();
    assert_eq!(
        ignored.join(" "),
        "a:1: '239.0.0.2' a:2: '--inbound 239.0.0.3' a:3: '239.0.0.4' a:4: '; note' \
         a:5: 'on this host'"
    );
    assert_eq!(load(";\n".repeat(10_000)).unwrap().warnings.len(), 101);
}

#[test]
fn a_bad_line_is_refused_with_its_place_and_remedy() {
    for (file, cause) in [
        ("\r\n\r\ntos", "a:3: `tos` needs a value: write `tos BYTE`"),
        ("tos # 8", "needs a value"),
        ("multi 239.1.2.3", "Did you mean 'multicast'?"),
        ("cores4", "Did you mean 'cores'?"),
        ("pgm_nak on", "write `enable pgm_nak`"),
        ("mgid PROT", "Did you mean 'PORT'?"),
        ("enable buffers 500 000", "write a number without spaces"),
        ("enable buffers 500k", "'500k' is not a number"),
        ("enable 239.1.2.3", "there is no feature"),
        ("cpus 2 4", "'4' follows the value of `cpus`"),
        ("socket \"/run/a b", "no closing quote"),
        ("tos \x1b[2J", "control character '\\u{1b}'"),
        ("t\0o\0s\0", "is not text"),
        ("inbound prices\noutbound 239.9.9.9", "a:2: group 239.9.9.9 is given twice"),
        (&"x".repeat(5000), "longer than 4096 bytes"),
    ] {
        assert!(error(load(file)).contains(cause), "{file}: {}", error(load(file)));
    }
}

#[test]
fn files_nest_and_repeat_within_limits() {
    let folder = Folder::default().with("a", "config b\nmulticast 239.0.0.1\nconfig b\ntos 2");
    let it = folder.clone().with("b", "tos 1\nverbose").load().unwrap();
    assert_eq!((it.config.groups[0].traffic_class, it.traffic_class, it.log_level), (1, 2, 7));
    let cycle = error(folder.with("b", "\nconfig ./a").load());
    assert_eq!(cycle, "a:1: b:2: ./a includes itself: remove this line");

    let chain = |length, times| {
        let start = Folder::default().with("a", "config 0").with(&format!("{length}"), "");
        let link = |it: i32| format!("config {}\n", it + 1).repeat(times);
        (0..length).fold(start, |folder, it| folder.with(&it.to_string(), link(it))).load()
    };
    assert!(error(chain(15, 1)).contains("more than 16 deep"));
    assert!(error(chain(10, 10)).contains("more than 20000 config files"));
    assert!(error(load(vec![b'#'; (8 << 20) + 1])).contains("8 MiB"));
}

#[test]
fn a_reload_reads_the_files_as_they_are_now() {
    let folder = Folder::default().with("a", "multicast 239.0.0.1");
    let mut first = folder.load().unwrap();
    first.add_group("239.0.0.7", Flow::Both).unwrap();
    let folder = folder.with("a", "inbound prices:feed");
    let second = first.reload().unwrap();
    let [group] = second.config.groups[..] else { panic!("{second:?}") };
    assert_eq!((group.port, group.flow), (9000, Flow::From(Side::Ib)));
    assert_eq!(second.typed(group.address()), Some("prices:feed"));

    let piped = folder.with("a", "config pipe").with("pipe", "").load().unwrap();
    assert!(error(piped.reload()).contains("cannot be read again"));
    assert!(error(Settings::default().reload()).contains("no config file"));
}

#[test]
fn groups_come_and_go_at_run_time_and_an_error_changes_nothing() {
    let mut it = load("max-groups 2\ntos 5\nmulticast prices").unwrap();
    let before = it.config.clone();
    assert!(error(it.add_group("239.9.9.9:1", Flow::Both)).contains("given twice"));
    assert!(error(it.remove_group("239.0.0.1")).contains("there is no group 239.0.0.1"));
    let added = it.add_group("239.0.0.1:80", Flow::Both).unwrap();
    assert!(error(it.add_group("239.0.0.2", Flow::Both)).contains("the limit is 2 groups"));
    assert_eq!((added.traffic_class, it.remove_group("239.0.0.1").unwrap()), (5, added));
    assert_eq!((&it.config, it.typed(added.address())), (&before, None));
    assert_eq!(it.remove_group("239.9.9.9").unwrap(), before.groups[0]);
}
