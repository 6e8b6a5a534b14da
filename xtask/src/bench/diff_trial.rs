//! `diff` on real pairs of recordings, with and without a change.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use bpfprof_tests::programs::MIX;
use serde_json::Value;

use crate::shell::CommandExt;

const PAIRS: usize = 20;

/// Returns the functions that `diff` flags when `parse` is made `factor` times as slow.
fn flagged(binary: &Path, factor: &str) -> Result<Vec<String>> {
    let folder = tempfile::tempdir()?;
    let run = |words: &str| Command::new(binary).args(words.split(' ')).current_dir(&folder).read();
    for (name, factor) in [("before", "1"), ("after", factor)] {
        // Two seconds at this rate give 60,000 samples.
        run(&format!("-q -e cpu-clock -F 30011 -o {name}.pb.gz -- {} 2 {factor}", MIX.path()))?;
    }
    let summary: Value =
        serde_json::from_str(&run("diff before.pb.gz after.pb.gz -o table.txt --summary -")?)?;
    let significant = summary["functions"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|function| function["significant"] == true);
    Ok(significant.filter_map(|function| function["name"].as_str().map(str::to_owned)).collect())
}

pub fn run(binary: &Path) -> Result<()> {
    println!("\ndiff, on {PAIRS} pairs of about 60,000 samples a side");
    for (factor, right, what, target) in [
        ("1.1", &["parse"][..], "named parse alone, made 10% slower", 18),
        ("1", &[], "flagged nothing, with no change", 19),
    ] {
        let found: Vec<Vec<String>> =
            (0..PAIRS).map(|_| flagged(binary, factor)).collect::<Result<_>>()?;
        let wrong = Vec::from_iter(found.iter().filter(|flagged| *flagged != right));
        let count = PAIRS - wrong.len();
        let verdict = super::spread::verdict(target as f64, count >= target);
        println!("  {count} {what}{verdict}  others: {wrong:?}");
    }
    Ok(())
}
