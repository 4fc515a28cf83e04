//! Lists of CPUs, as the kernel reads and writes them.

/// The kernel's own limit.
const MAX_CPUS: usize = 8192;

/// The CPUs in a list such as `2,4-6`, `2 4-6` or `4-15:2/4`, in order. Other words, such as the
/// flags of `isolcpus` or `(null)`, are passed over.
pub fn parse_cpus(text: &str) -> Vec<usize> {
    parse(text, None)
}

/// The same, with `N` and `all` if the `last` possible CPU is known.
pub(crate) fn parse(text: &str, last: Option<usize>) -> Vec<usize> {
    let mut listed = [false; MAX_CPUS];
    let words = text.split(|c: char| c == ',' || c.is_ascii_whitespace());
    for region in words.filter(|word| !word.is_empty()).take(MAX_CPUS) {
        for cpu in cpu_range(region, last).into_iter().flatten() {
            listed[cpu] = true;
        }
    }
    (0..MAX_CPUS).filter(|&cpu| listed[cpu]).collect()
}

/// One item of a list: `FIRST[-END[:USED/GROUP]]`, which takes the first `USED` of every `GROUP`
/// CPUs in the range. `N` and `all` need the `last` possible CPU. `None` if it is malformed.
pub fn cpu_range(region: &str, last: Option<usize>) -> Option<impl Iterator<Item = usize>> {
    let number = |text: &str| if text == "N" { last } else { text.parse().ok() };
    let (range, pattern) = region.split_once(':').unwrap_or((region, "1/1"));
    let range = if range.eq_ignore_ascii_case("all") { "0-N" } else { range };
    let (first, end) = range.split_once('-').unwrap_or((range, range));
    let (used, group) = pattern.split_once('/')?;
    let [Some(first), Some(end), Some(used), Some(group)] = [first, end, used, group].map(number)
    else {
        return None;
    };
    let is_valid = first <= end && end < MAX_CPUS && group > 0 && used <= group;
    is_valid.then(|| (first..=end).filter(move |cpu| (cpu - first) % group < used))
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
        assert_eq!(parse_cpus("0-2,8,10-11\n"), [0, 1, 2, 8, 10, 11]);
        for nothing in ["", "\n", "(null)", "4-2", "0-99999999999", "1-18446744073709551615", "all"]
        {
            assert_eq!(parse_cpus(nothing), [], "{nothing}");
        }
    }

    #[test]
    fn groups_n_and_all_are_the_kernels() {
        for (list, cpus) in [
            ("4-15:2/4", "4-5,8-9,12-13"),
            ("1-9:3/4,N", "1-3,5-7,9,15"),
            ("ALL", "0-15"),
            ("all:1/8", "0,8"),
            ("0-N:1/N", "0,15"),
            ("nohz,domain,14-N", "14-15"),
            (" ,1,,\t3 ", "1,3"),
            ("0-7:0/2", ""),
            ("0-7:1/0", ""),
            ("0-7:3/2", ""),
            ("0-7:1", ""),
        ] {
            assert_eq!(cpu_list(&parse(list, Some(15))), cpus, "{list}");
        }
    }
}
