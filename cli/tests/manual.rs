//! The manual's commands, config examples and links, taken from its pages and tried.

mod common;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use common::{BINARY, Bridge, Outcome, Site, outcome, until};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

#[derive(Default)]
struct Page {
    path: PathBuf,
    /// Each code block's language and text.
    blocks: Vec<(String, String)>,
    /// The code within sentences and tables.
    spans: Vec<String>,
    links: Vec<String>,
    anchors: Vec<String>,
}

impl Page {
    fn read(path: PathBuf) -> Page {
        let source = fs::read_to_string(&path).unwrap();
        let mut page = Page { path, ..Page::default() };
        let mut language = String::new();
        let mut text = String::new();
        for event in Parser::new_ext(&source, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::Start(Tag::CodeBlock(kind)) => {
                    text.clear();
                    language = match kind {
                        CodeBlockKind::Fenced(language) => language.into_string(),
                        CodeBlockKind::Indented => String::new(),
                    };
                }
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Text(part) => text += &part,
                Event::Code(part) => {
                    text += &part;
                    page.spans.push(part.into_string());
                }
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&text)),
                Event::End(TagEnd::CodeBlock) => page.blocks.push((language.clone(), text.clone())),
                _ => {}
            }
        }
        page
    }

    fn all() -> Vec<Page> {
        let docs = fs::read_dir(root().join("docs")).unwrap().map(|it| it.unwrap().path());
        let docs = docs.filter(|path| path.extension().is_some_and(|it| it == "md"));
        [root().join("README.md")].into_iter().chain(docs).map(Page::read).collect()
    }

    fn name(&self) -> &str {
        self.path.file_name().unwrap().to_str().unwrap()
    }

    /// The lines of the blocks that are typed. In a transcript, those follow a prompt.
    fn typed(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (_, text) in self.blocks.iter().filter(|it| matches!(&*it.0, "" | "sh" | "console")) {
            let prompt = if text.starts_with("$ ") { "$ " } else { "" };
            let text = text.replace("\\\n", " ");
            lines.extend(text.lines().filter_map(|it| it.strip_prefix(prompt)).map(str::to_owned));
        }
        lines
    }

    /// The blocks marked `conf`, and what a here-document writes to a config file.
    fn configs(&self) -> impl Iterator<Item = &str> {
        self.blocks.iter().filter_map(|(language, text)| match &**language {
            "conf" => Some(&**text),
            _ => Some(text.split_once(".cfg <<END\n")?.1.split_once("\nEND")?.0),
        })
    }
}

/// A heading's anchor, as GitHub makes it.
fn anchor(heading: &str) -> String {
    let kept = |c: char| c.is_alphanumeric() || " -_".contains(c);
    heading.to_lowercase().replace(|c| !kept(c), "").replace(' ', "-")
}

/// The arguments of each call of the program in a line of shell. A synopsis is no call.
fn calls(line: &str) -> Vec<Vec<String>> {
    let line = line.replace("cargo run --release -- ", "ib2roce ");
    let words = shlex::split(&line).unwrap_or_default();
    let placeholder =
        |word: &String| word.starts_with('[') || word.chars().all(|c| c.is_ascii_uppercase());
    let call = |words: &[String]| {
        let words = words.iter().skip_while(|it| *it == "sudo");
        let mut words = Vec::from_iter(words.take_while(|it| !it.starts_with('>')).cloned());
        match &**words.first()? {
            "ib2roce" | "target/release/ib2roce" => _ = words.remove(0),
            "bcom" | "mcsender" | "mclisten" => {}
            _ => return None,
        }
        (!words.is_empty() && !words.iter().any(placeholder)).then_some(words)
    };
    words.split(|it| matches!(&**it, "|" | "&" | "&&" | "||" | ";")).filter_map(call).collect()
}

fn has(words: &[String], flag: &str) -> bool {
    words.iter().any(|it| it == flag)
}

/// Gives `flag` another value, and says whether it was there.
fn replace(words: &mut [String], flag: &str, value: &str) -> bool {
    let at = words.iter().position(|it| it == flag);
    at.and_then(|at| words.get_mut(at + 1)).map(|it| *it = value.to_owned()).is_some()
}

fn set(words: &mut Vec<String>, flag: &str, value: &str) {
    if !replace(words, flag, value) {
        words.extend([flag, value].map(str::to_owned));
    }
}

#[derive(Debug, Default)]
struct Counts {
    parsed: usize,
    checked: usize,
    run: usize,
    asked: usize,
}

/// Follows one page, in a folder and with a bridge of its own.
struct Reader<'a> {
    page: &'a str,
    bridge: Option<Bridge>,
    site: Site,
    counts: &'a mut Counts,
}

impl Reader<'_> {
    fn outcome(&self, words: &[String]) -> Outcome {
        let capture = File::open(root().join("tests/captures/multicast.pcap")).unwrap();
        outcome(self.site.command(BINARY).args(words).stdin(capture))
    }

    fn succeed(&self, words: &[String]) {
        let Outcome { code, out, errors } = self.outcome(words);
        assert_eq!(code, Some(0), "{}: ib2roce {}\n{out}{errors}", self.page, words.join(" "));
    }

    /// Puts samples in the place of the files that a reader would have.
    fn substitute_samples(&self, words: &mut [String]) {
        for (at, word) in words.iter_mut().enumerate() {
            let name = word.rsplit('/').next().unwrap().to_owned();
            let sample = match name.rsplit_once('.') {
                _ if word.starts_with("tests/") => fs::read(root().join(&word)),
                Some((_, "cfg")) => Ok(format!("multicast 239.9.9.{at}\n").into_bytes()),
                Some((_, "pcap")) => fs::read(root().join("tests/captures/multicast.pcap")),
                Some((_, "json")) => fs::read(root().join("tests/stored/jitter-1-quiet.json")),
                _ => continue,
            };
            if !self.site.path(&name).exists() {
                fs::write(self.site.path(&name), sample.unwrap()).unwrap();
            }
            *word = name;
        }
    }

    /// Has the arguments parsed, and nothing run. A sentence may name a flag without its value.
    fn parse(&mut self, mut words: Vec<String>, whole: bool) {
        words.push("--help".into());
        if whole || !self.outcome(&words).errors.contains("a value is required") {
            self.succeed(&words);
        }
        self.counts.parsed += 1;
    }

    fn run(&mut self, words: &[String]) {
        self.succeed(words);
        self.counts.run += 1;
    }

    fn ask(&mut self, mut words: Vec<String>) {
        self.bridge.get_or_insert_with(|| {
            self.site.write("groups", "multicast 239.8.8.8\n");
            self.site.start("--config groups --recorder live.rec")
        });
        replace(&mut words, "--socket", "socket");
        // These two fail for a moment on a machine that is slow.
        if has(&words, "health") || has(&words, "report") {
            until(&words.join(" "), || (self.outcome(&words).code == Some(0)).then_some(()));
        } else {
            self.succeed(&words);
        }
        self.counts.asked += 1;
    }

    fn start_and_stop(&mut self, mut words: Vec<String>) {
        let site = Site::new();
        set(&mut words, "--socket", site.socket().to_str().unwrap());
        replace(&mut words, "--metrics", "off");
        let mut bridge = site.spawn(self.site.command(BINARY).args(&words).stdin(Stdio::piped()));
        until(&words.join(" "), || (site.ctl("status").code == Some(0)).then_some(()));
        bridge.signal(Signal::SIGTERM);
        assert_eq!(bridge.exit_code(), Some(0), "{}: {words:?}", self.page);
        self.counts.run += 1;
    }

    /// Does as much with a call as can be done without hardware. One that is not `whole` comes from
    /// a sentence, and may lack its arguments.
    fn follow(&mut self, mut words: Vec<String>, whole: bool) {
        self.substitute_samples(&mut words);
        match &*words[0].clone() {
            "--version" | "--help" => self.run(&words),
            first if !first.starts_with(char::is_alphabetic) => {
                words.insert(0, "check".into());
                self.succeed(&words);
                self.counts.checked += 1;
            }
            "ctl" | "bcom" => self.ask(words),
            _ if !whole => self.parse(words, false),
            "top" => {
                set(&mut words, "--interval", "100ms");
                words.extend((!has(&words, "--once")).then(|| "--once".into()));
                self.ask(words);
            }
            "report" if words.iter().any(|it| it.ends_with(".rec")) => self.run(&words),
            "report" if has(&words, "--at") => {
                words.push("tests/stored/recorder-1.rec".into());
                self.follow(words, whole);
            }
            "report" => self.ask([words, vec!["live.rec".into()]].concat()),
            "sim" if has(&words, "--live") => self.start_and_stop(words),
            "sim" if has(&words, "--modes") || has(&words, "--replay") => self.run(&words),
            "capture" => {
                set(&mut words, "--duration", "10ms");
                replace(&mut words, "-w", "captured");
                self.ask(words);
            }
            "sim" => {
                self.parse(words.clone(), true);
                if !replace(&mut words, "--soak", "1") {
                    set(&mut words, "--duration", "1ms");
                }
                self.run(&words);
            }
            "jitter" if !has(&words, "--compare") => {
                self.parse(words.clone(), true);
                let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
                let cpu = (0..CpuSet::count()).find(|&cpu| allowed.is_set(cpu).unwrap()).unwrap();
                set(&mut words, "--cpus", &cpu.to_string());
                set(&mut words, "--duration", "100ms");
                self.run(&words);
            }
            "check" | "doctor" | "jitter" | "translate" => self.run(&words),
            _ => self.parse(words, true),
        }
    }
}

#[test]
fn the_commands_work() {
    let mut counts = Counts::default();
    // The guest follows the deployment page, with devices and systemd.
    for page in Page::all().iter().filter(|page| page.name() != "deployment.md") {
        let site = Site::new();
        let mut reader = Reader { page: page.name(), bridge: None, site, counts: &mut counts };
        for (lines, whole) in [(&page.typed(), true), (&page.spans, false)] {
            lines.iter().flat_map(|it| calls(it)).for_each(|words| reader.follow(words, whole));
        }
    }
    let Counts { parsed, checked, run, asked } = counts;
    assert!(parsed >= 30 && checked >= 3 && run >= 20 && asked >= 15, "{counts:?}");
}

#[test]
fn the_config_examples_pass_check() {
    let mut found = 0;
    for page in Page::all() {
        for config in page.configs() {
            let site = Site::new();
            let config = config.replace("/etc/rdma/", "");
            for included in config.lines().filter_map(|line| line.strip_prefix("config ")) {
                site.write(included, "multicast 239.9.9.9\n");
            }
            site.write("example", &config);
            let Outcome { code, errors, .. } =
                outcome(site.command(BINARY).args(["check", "-c", "example"]));
            assert_eq!(code, Some(0), "{}: {errors}\n{config}", page.name());
            found += 1;
        }
    }
    assert!(found >= 3, "only {found} examples");
}

/// Whether the file exists, and has a heading for the anchor unless that is empty.
fn resolves(path: PathBuf, anchor: &str) -> bool {
    path.exists() && (anchor.is_empty() || has(&Page::read(path).anchors, anchor))
}

/// The project's files under `folder`, without build output and the fuzzers' inputs.
fn files(folder: &Path) -> Vec<PathBuf> {
    let skipped = |path: &PathBuf| {
        ["target", "corpus", "artifacts", ".git"].iter().any(|name| path.ends_with(name))
    };
    let paths = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    let paths = paths.filter(|path| !skipped(path) && !path.is_symlink());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// Each `docs/PAGE.md` in a text, as the page's file name and the anchor that follows it, if any.
fn pages_named(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split("docs/").skip(1).filter_map(|rest| {
        let is_part = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_.#".contains(c);
        let link = rest.split(|c| !is_part(c)).next()?.trim_end_matches('.');
        Some(link.split_once('#').unwrap_or((link, ""))).filter(|it| it.0.ends_with(".md"))
    })
}

#[test]
fn the_links_resolve() {
    let mut found = 0;
    let mut broken = Vec::new();
    for page in Page::all() {
        for link in page.links.iter().filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let path = page.path.with_file_name(if file.is_empty() { page.name() } else { file });
            if !resolves(path, anchor) {
                broken.push(format!("{}: {link}", page.name()));
            }
            found += 1;
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
    assert!(found >= 100, "only {found} links");
}

#[test]
fn the_pages_that_code_and_packaging_name_exist() {
    let mut found = 0;
    let mut broken = Vec::new();
    for file in files(root()) {
        let text = fs::read_to_string(&file).unwrap_or_default();
        for (page, anchor) in pages_named(&text).filter(|_| !file.ends_with("README.md")) {
            if !resolves(root().join("docs").join(page), anchor) {
                broken.push(format!("{}: {page} {anchor}", file.display()));
            }
            found += 1;
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
    assert!(found >= 10, "only {found} mentions");
}

#[test]
fn the_source_paths_in_the_manual_exist() {
    let is_source_path = |span: &&String| {
        let top = span.split_once('/').map_or("", |it| it.0);
        let is_literal = !span.contains([' ', '*', '{']);
        is_literal && !["", ".", "..", "target"].contains(&top) && root().join(top).is_dir()
    };
    let pages = Page::all();
    let paths = Vec::from_iter(pages.iter().flat_map(|page| &page.spans).filter(is_source_path));
    let missing = Vec::from_iter(paths.iter().filter(|path| !root().join(path).exists()));
    assert!(missing.is_empty(), "{missing:#?}");
    assert!(paths.len() >= 20, "only {} paths", paths.len());
}

#[test]
fn the_readme_lists_every_page() {
    let pages = Page::all();
    let (readme, docs) = pages.split_first().unwrap();
    for page in docs {
        assert!(has(&readme.links, &format!("docs/{}", page.name())), "{}", page.name());
    }
    assert!(docs.len() >= 15);
}

#[test]
fn the_manual_lists_every_command() {
    let page = Page::read(root().join("docs/operating.md"));
    let site = Site::new();
    let _bridge = site.start("");
    let help = site.json("help");
    let commands = help["commands"].as_array().unwrap();
    for name in commands.iter().map(|it| it["name"].as_str().unwrap()) {
        assert!(page.spans.iter().any(|it| it.split(' ').next() == Some(name)), "{name}");
    }
    assert!(commands.len() >= 20);
}
