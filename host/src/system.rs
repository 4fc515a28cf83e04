//! Reading `/proc` and `/sys`, or a copy of them.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;

/// `/proc/interrupts` of a thousand CPUs fits.
const LARGEST_FILE: u64 = 64 << 20;
/// The kernel's own limit.
const MOST_CPUS: usize = 8192;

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

    /// The host whose `proc`, `sys` and `etc` are in `root`.
    pub fn at(root: impl Into<PathBuf>) -> System {
        System { root: root.into() }
    }

    /// The text of the file at `path`, which has no leading slash, without its final newline.
    pub fn read(&self, path: &str) -> Option<String> {
        let (path, mut bytes) = (self.root.join(path), Vec::new());
        // A pipe would never open.
        path.is_file().then_some(())?;
        File::open(path).ok()?.take(LARGEST_FILE).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim_end().to_owned())
    }

    /// The names in a folder, with numbers in their natural order.
    pub fn list(&self, path: &str) -> Vec<String> {
        let entries = fs::read_dir(self.root.join(path)).into_iter().flatten();
        let mut names: Vec<_> =
            entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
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
        let words = line.split_whitespace().take_while(|&word| word != "--");
        let pairs = words.map(|word| word.split_once('=').unwrap_or((word, "")));
        let named = pairs.filter(|(key, _)| key.replace('-', "_") == name);
        named.last().map(|(_, value)| value.trim_matches('"').to_owned())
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

/// The CPUs in a list such as `2,4-6` or `2 4-6`, in order. Other words, such as the flags of
/// `isolcpus` or `(null)`, are passed over.
pub fn parse_cpus(text: &str) -> Vec<usize> {
    let mut listed = [false; MOST_CPUS];
    for part in text.split([',', ' ']) {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        if let (Ok(first), Ok(last)) = (first.parse::<usize>(), last.parse())
            && let Some(range) = listed.get_mut(first..=last)
        {
            range.fill(true);
        }
    }
    (0..MOST_CPUS).filter(|&cpu| listed[cpu]).collect()
}

/// CPUs as the kernel lists them, such as `2,4-6`.
pub fn cpu_list(cpus: &[usize]) -> String {
    let mut cpus = cpus.to_vec();
    cpus.sort_unstable();
    cpus.dedup();
    let runs = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_lists_are_read_leniently_and_written_as_the_kernel_does() {
        assert_eq!(cpu_list(&parse_cpus("managed_irq,domain,7,2-4 5,9")), "2-5,7,9");
        for nothing in ["", "(null)", "4-2", "0-99999999999", "1-18446744073709551615"] {
            assert_eq!(parse_cpus(nothing), [], "{nothing}");
        }
    }
}
