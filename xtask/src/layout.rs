//! Makes the rows of each runtime's `layouts.txt`, by compiling its `layout.c` against the headers of one
//! version. The members in those tables are at the same offsets on x86-64 and on arm64.

use std::ffi::OsString;
use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::shell::{CommandExt, command, workspace};

const HEADING: &str =
    "# `cargo xtask layout` makes each row from the headers of its version. Do not edit.";

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_parser = ["python", "ruby", "perl"])]
    runtime: String,
    /// The compiler's options, such as -I with each folder of headers
    #[arg(allow_hyphen_values = true, trailing_var_arg = true, required = true)]
    options: Vec<OsString>,
}

/// Returns the numbers of a row's version, and the whole version.
fn order(row: &str) -> (Vec<u32>, String) {
    let version = row.split(' ').next().unwrap_or_default();
    (version.trim_end_matches('t').split('.').flat_map(str::parse).collect(), version.into())
}

pub fn run(args: &Args) -> Result<()> {
    let folder = workspace().join("profiler-user/crates/runtimes/src").join(&args.runtime);
    let work = tempfile::tempdir()?;
    let program = work.path().join("layout");
    // Headers define functions that refer to the runtime itself, and none of them is called.
    let mut compiler =
        command("gcc -O1 -w -ffunction-sections -fdata-sections -Wl,--gc-sections -o");
    compiler.arg(&program).arg(folder.join("layout.c")).args(&args.options).run()?;
    let new = Command::new(program).read()?;

    let path = folder.join("layouts.txt");
    let table = fs::read_to_string(&path)?;
    let others = table.lines().filter(|row| *row != HEADING && order(row) != order(&new));
    let mut rows = Vec::from_iter(others.chain([new.trim_end()]));
    rows.sort_by_key(|row| order(row));
    Ok(fs::write(path, format!("{HEADING}\n{}\n", rows.join("\n")))?)
}
