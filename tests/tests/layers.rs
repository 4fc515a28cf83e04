//! Imports point one way, inside `core` and `backend-verbs`.

use std::fs;
use std::path::{Path, PathBuf};

/// The names that follow `crate::` in the code of `path`, tests and comments aside.
fn imports(path: &Path) -> Vec<(PathBuf, String)> {
    if path.file_stem().is_some_and(|stem| stem == "tests") {
        return Vec::new();
    } else if path.is_dir() {
        return fs::read_dir(path).unwrap().flat_map(|it| imports(&it.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code: String = code.lines().filter(|line| !line.trim().starts_with("//")).collect();
    let name = |text: &str| {
        text.trim().split(|it: char| !it.is_alphanumeric() && it != '_').next().unwrap().to_owned()
    };
    let paths = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    paths.map(name).filter(|it| !it.is_empty()).map(|it| (path.to_owned(), it)).collect()
}

/// Checks that no module of `source` uses one that comes later in `layers`.
fn check(source: &str, layers: &[&str]) {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(source);
    let root = fs::read_to_string(source.join("lib.rs")).unwrap();
    // A name that the root re-exports belongs to the module that it comes from.
    let layer_of = |name: &str| {
        let exports = root.split("pub use ").skip(1).map(|it| it.split(';').next().unwrap());
        let mut exports = exports.map(|it| it.split(|c: char| !c.is_alphanumeric() && c != '_'));
        let export = exports.find(|words| words.clone().any(|word| word == name));
        let module = export.and_then(|mut words| words.find(|&it| it != "crate")).unwrap_or(name);
        layers.iter().position(|&layer| layer == module)
    };
    let mut seen = 0;
    for (level, layer) in layers.iter().enumerate() {
        let path = Some(source.join(layer)).filter(|it| it.is_dir());
        for (file, name) in imports(&path.unwrap_or(source.join(format!("{layer}.rs")))) {
            // Released names are re-exported at their old paths.
            if name != "compat" {
                let used = layer_of(&name);
                assert!(used.is_some_and(|it| it <= level), "{} uses {name}", file.display());
                seen += 1;
            }
        }
    }
    assert!(seen > 20, "only {seen} imports were found");
}

#[test]
fn core_is_in_layers() {
    let basics = ["time", "counter", "drop_reason", "wire", "side"];
    let rest = ["verbs", "config", "protocol", "telemetry", "forward", "control", "translate"];
    check("core/src", &[&basics[..], &rest].concat());
}

#[test]
fn the_verbs_backend_is_in_layers() {
    check("backend-verbs/src", &["sys", "device", "queue", "port"]);
}
