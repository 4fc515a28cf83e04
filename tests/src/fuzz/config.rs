//! The property of config files.

use std::collections::HashSet;
use std::io;
use std::net::Ipv4Addr;
use std::path::Path;

use ib2roce_core::Flow;
use ib2roce_settings::{Host, Settings};

/// A machine whose files are called `0`, `1` and so on, and that knows one host and one service.
struct Machine(Vec<Vec<u8>>);

impl Host for Machine {
    fn address(&self, name: &str) -> Option<Ipv4Addr> {
        (name == "prices").then_some(Ipv4Addr::new(239, 9, 9, 9))
    }

    fn port(&self, service: &str) -> Option<u16> {
        (service == "feed").then_some(9000)
    }

    fn read(&self, path: &Path, most: usize) -> io::Result<Vec<u8>> {
        let index = path.file_name().and_then(|name| name.to_str()?.parse::<usize>().ok());
        let bytes = index.and_then(|index| self.0.get(index)).ok_or(io::ErrorKind::NotFound)?;
        Ok(bytes[..most.min(bytes.len())].to_vec())
    }

    fn list(&self, _: &Path, most: usize) -> io::Result<Vec<String>> {
        Ok((0..self.0.len().min(most)).map(|index| index.to_string()).collect())
    }
}

/// Form feeds cut the input into files. What loads is valid, has a section for each feed, means the
/// same in UTF-16 with CRLF, and can have a group removed and added to its feed again as it was
/// typed.
pub fn config(input: &[u8]) {
    let files: Vec<_> = input.split(|&byte| byte == 0x0c).map(<[u8]>::to_vec).collect();
    let load = |files| Settings::from_file_on("0", Machine(files));
    let Ok(mut settings) = load(files.clone()) else { return };
    assert_eq!(settings.config.validate(), Ok(()));
    assert!(settings.warnings.len() <= 101 && !settings.stat_interval.is_zero());
    let feeds: HashSet<_> = settings.config.feeds.iter().map(|feed| feed.name).collect();
    assert!(
        settings.config.groups.iter().all(|it| it.feed.is_default() != feeds.contains(&it.feed))
    );

    // Several files may be read so often that UTF-16 takes them over the limit on size.
    if let ([only], Ok(text)) = (&files[..], str::from_utf8(input)) {
        let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let saved = load(vec![text.encode_utf16().flat_map(u16::to_le_bytes).collect()]);
        let saved = saved.unwrap_or_else(|error| panic!("{error:#} in {}", only.escape_ascii()));
        assert_eq!((&saved.config, saved.features()), (&settings.config, settings.features()));
    }
    if let Some(&group) = settings.config.groups.last() {
        let typed = settings.typed(group.address()).expect("every group has its text").to_owned();
        assert_eq!(settings.remove_group(&typed).ok(), Some(group));
        let again = settings.add_groups(&typed, Flow::Both, group.feed).expect("there is room");
        let again: Vec<_> = again.iter().map(|it| (it.address(), it.port, it.feed)).collect();
        assert_eq!(again, [(group.address(), group.port, group.feed)]);
    }
}
