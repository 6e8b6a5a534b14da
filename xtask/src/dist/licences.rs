//! Collects the licence notices of everything that is built into the binary.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::build::Architecture;
use crate::shell::{CommandExt, cargo};

const PREFACE: &str = "\
bpfprof includes the Rust standard library (MIT OR Apache-2.0, copyright The Rust Project
Contributors), musl (MIT, copyright Rich Felker and others), on x86-64 four memory functions of LLVM
libc (Apache-2.0 WITH LLVM-exception), and the packages below. The source of each package,
inferno's (CDDL-1.0) among them, is published unchanged as a crate of that name and version.

";

pub fn of_dependencies(architecture: Architecture) -> Result<String> {
    let mut linked = BTreeSet::new();
    for (package, target) in
        [("bpfprof", &*architecture.static_target()), ("profiler-ebpf", "bpfel-unknown-none")]
    {
        let tree = format!(
            "tree --locked --package {package} --target {target} --edges normal,no-proc-macro --prefix none"
        );
        linked.extend(
            cargo(&tree).read()?.lines().map(|line| line.trim_end_matches(" (*)").to_owned()),
        );
    }
    let metadata: Value =
        serde_json::from_str(&cargo("metadata --locked --format-version 1").read()?)?;
    let mut text = PREFACE.to_owned();
    // Many packages share one licence text, which is then printed once.
    let mut notices = BTreeMap::<String, Vec<String>>::new();
    for package in metadata["packages"].as_array().context("cargo lists no packages")? {
        let field = |key: &str| package[key].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        if !linked.contains(&name) {
            continue;
        }
        writeln!(text, "{name}: {}", field("license"))?;
        for file in Path::new(field("manifest_path")).with_file_name("").read_dir()?.flatten() {
            let file_name = file.file_name().to_string_lossy().to_uppercase();
            if ["LICEN", "COPYING", "NOTICE"].iter().any(|start| file_name.starts_with(start))
                && let Ok(notice) = std::fs::read_to_string(file.path())
            {
                notices.entry(notice).or_default().push(name.clone());
            }
        }
    }
    for (notice, packages) in notices {
        write!(text, "\n==== {}\n\n{notice}", packages.join(", "))?;
    }
    Ok(text)
}
