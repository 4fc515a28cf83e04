//! Reading `/proc` and `/sys`, or a copy of them.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::dir::Dir;
use nix::fcntl::{self, OFlag, OpenHow, ResolveFlag};
use nix::sys::stat::Mode;
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};

use crate::cpus::{self, parse_cpus};

/// `/proc/interrupts` of a thousand CPUs fits.
const LARGEST_FILE: u64 = 64 << 20;

const POSSIBLE: &str = "sys/devices/system/cpu/possible";
const ONLINE: &str = "sys/devices/system/cpu/online";

/// A host's files. What cannot be read is `None` or empty: kernels differ in what they tell.
#[derive(Clone, Debug)]
pub struct System {
    root: PathBuf,
}

impl System {
    /// This host.
    pub fn real() -> System {
        System::at("/")
    }

    /// The host whose `proc`, `sys` and `etc` are in `root`. No link leads out of it.
    pub fn at(root: impl Into<PathBuf>) -> System {
        System { root: root.into() }
    }

    /// Whether it is the host that this process runs on, as this process sees it.
    pub fn is_real(&self) -> bool {
        self.root == Path::new("/")
    }

    fn open(&self, path: &str, flags: OFlag) -> Option<OwnedFd> {
        let flags = flags | OFlag::O_CLOEXEC;
        if self.is_real() {
            return fcntl::open(&self.root.join(path), flags, Mode::empty()).ok();
        }
        let root = fcntl::open(&self.root, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).ok()?;
        let how = OpenHow::new().flags(flags).resolve(ResolveFlag::RESOLVE_IN_ROOT);
        let file = fcntl::openat2(root, path, how).ok()?;
        // In a `proc` that is mounted there, these two are this process's own.
        let is_own = ["proc/self/", "proc/net/"].iter().any(|it| path.starts_with(it))
            && fstatfs(&file).ok()?.filesystem_type() == PROC_SUPER_MAGIC;
        (!is_own).then_some(file)
    }

    /// The text of the file at `path`, which has no leading slash, without its final newline.
    pub fn read(&self, path: &str) -> Option<String> {
        // A pipe would never open.
        File::from(self.open(path, OFlag::O_PATH)?).metadata().ok()?.is_file().then_some(())?;
        let file = File::from(self.open(path, OFlag::O_RDONLY)?);
        let mut bytes = Vec::new();
        file.take(LARGEST_FILE).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim_end().to_owned())
    }

    /// The names in a folder, with numbers in their natural order.
    pub fn list(&self, path: &str) -> Vec<String> {
        let folder = self.open(path, OFlag::O_DIRECTORY).and_then(|fd| Dir::from_fd(fd).ok());
        let entries = folder.into_iter().flatten().map_while(Result::ok);
        let mut names: Vec<_> =
            entries.filter_map(|it| Some(it.file_name().to_str().ok()?.to_owned())).collect();
        names.retain(|name| name != "." && name != "..");
        names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        names
    }

    /// The CPUs that a file lists.
    pub fn cpus(&self, path: &str) -> Option<Vec<usize>> {
        self.read(path).map(|text| parse_cpus(&text))
    }

    /// What follows `name` on its line, in a file such as `proc/self/status`.
    pub fn field(&self, path: &str, name: &str) -> Option<String> {
        let text = self.read(path)?;
        text.lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
    }

    /// The word in brackets, in a file that reads like `always [madvise] never`.
    pub fn selected(&self, path: &str) -> Option<String> {
        Some(self.read(path)?.split_once('[')?.1.split_once(']')?.0.to_owned())
    }

    /// The value of a parameter on the kernel's command line, which is empty for a bare one.
    pub fn boot_parameter(&self, name: &str) -> Option<String> {
        let line = self.read("proc/cmdline")?;
        let mut quoted = false;
        let words = line.split(|c: char| {
            quoted ^= c == '"';
            c.is_ascii_whitespace() && !quoted
        });
        let words = words.take_while(|&word| word != "--").map(|word| word.trim_matches('"'));
        let pairs = words.map(|word| word.split_once('=').unwrap_or((word, "")));
        let named = pairs.filter(|(key, _)| key.replace('-', "_") == name);
        named.last().map(|(_, value)| value.trim_matches('"').to_owned())
    }

    /// The CPUs that a parameter on the kernel's command line lists.
    pub fn boot_cpus(&self, name: &str) -> Vec<usize> {
        let last = [POSSIBLE, ONLINE].iter().find_map(|path| self.cpus(path)?.pop());
        cpus::parse(&self.boot_parameter(name).unwrap_or_default(), last)
    }

    /// The most bytes that this process can have resident: the host's memory, or less if a cgroup
    /// of version 2 says so.
    pub fn memory_limit(&self) -> Option<u64> {
        let total = self.field("proc/meminfo", "MemTotal:");
        let total = total.and_then(|it| it.strip_suffix(" kB")?.parse::<u64>().ok());
        let own = self.field("proc/self/cgroup", "0::").unwrap_or_default();
        let cgroups = Path::new(&own).ancestors().take(64).filter_map(|cgroup| {
            self.read(&format!("sys/fs/cgroup{}/memory.max", cgroup.display()))?.parse().ok()
        });
        cgroups.chain(total.map(|kibibytes| kibibytes.saturating_mul(1024))).min()
    }

    /// The NUMA node of `cpu`.
    pub fn node_of(&self, cpu: usize) -> Option<usize> {
        let names = self.list(&format!("sys/devices/system/cpu/cpu{cpu}"));
        names.iter().find_map(|name| name.strip_prefix("node")?.parse().ok())
    }

    /// Whether it has several NUMA nodes.
    pub fn is_numa(&self) -> bool {
        self.cpus("sys/devices/system/node/online").is_some_and(|nodes| nodes.len() > 1)
    }

    /// The microseconds of each period, a second as a rule, in which real-time threads are kept
    /// from running.
    pub fn realtime_throttle(&self) -> Option<u64> {
        let micros = |name| self.read(&format!("proc/sys/kernel/sched_rt_{name}_us"))?.parse().ok();
        // No limit is -1.
        u64::checked_sub(micros("period")?, micros("runtime")?).filter(|&gap| gap > 0)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn host(files: &[(&str, &str)]) -> (tempfile::TempDir, System) {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let system = System::at(root.path());
        (root, system)
    }

    #[test]
    fn a_boot_parameter_may_be_quoted_and_n_is_the_last_possible_cpu() {
        let line = r#"a=1 rcu-nocbs="1 3-N" "b=4 5" a=2 -- a=3"#;
        let (_root, system) = host(&[("proc/cmdline", line), (POSSIBLE, "0-7")]);
        assert_eq!(system.boot_cpus("rcu_nocbs"), [1, 3, 4, 5, 6, 7]);
        assert_eq!([system.boot_cpus("a"), system.boot_cpus("b")], [vec![2], vec![4, 5]]);
    }

    #[test]
    fn an_absolute_link_stays_within_the_root() {
        let (root, system) = host(&[("usr/text", "inside")]);
        for (name, target) in [("in", "/usr/text"), ("out", "/proc"), ("up", "../../../../proc")] {
            std::os::unix::fs::symlink(target, root.path().join(name)).unwrap();
        }
        assert_eq!(system.read("in").as_deref(), Some("inside"));
        assert_eq!([system.read("out/cmdline"), system.read("up/cmdline")], [None, None]);
        assert_eq!([system.list("out"), system.list("usr")], [vec![], vec!["text"]]);
    }

    #[test]
    fn the_memory_limit_is_the_least_of_the_host_and_every_enclosing_cgroup() {
        let (root, system) = host(&[
            ("proc/meminfo", "MemTotal:       8 kB"),
            ("proc/self/cgroup", "1:cpu:/other\n0::/a/b"),
            ("sys/fs/cgroup/a/b/memory.max", "max"),
        ]);
        assert_eq!(system.memory_limit(), Some(8192));
        fs::write(root.path().join("sys/fs/cgroup/a/memory.max"), "4096").unwrap();
        assert_eq!(system.memory_limit(), Some(4096));
    }
}
