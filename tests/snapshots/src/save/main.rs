//! `save-snapshot NAME CORE ROOT` turns a core file into a snapshot. `cargo xtask snapshot` runs it.
//!
//! It writes `saved/NAME-ARCHITECTURE.snapshot` only if the replay gives the expected stack, gdb finds
//! the same native frames, and nothing of this machine is in the snapshot.

mod core_file;
mod gdb;
mod minimize;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bpfprof_snapshots::{ExpectedStack, expected_path, leaks, replay, saved_folder};

fn main() -> Result<()> {
    let arguments: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [name, core, root] = &arguments[..] else { bail!("usage: save-snapshot NAME CORE ROOT") };
    save(&name.to_string_lossy(), core, root)
        .with_context(|| format!("cannot save a snapshot of {}", core.display()))
}

fn save(name: &str, core: &Path, root: &Path) -> Result<()> {
    let core_file::Process { mut snapshot, executable } = core_file::import(core, root)?;
    let name = format!("{name}-{}", snapshot.architecture.name());
    let backtrace = gdb::Backtrace::of(core, root, &executable)?;

    let expected_path = expected_path(&name);
    let expected = fs::read_to_string(&expected_path).with_context(|| {
        format!(
            "write the expected stack in {}, from the program's source. gdb finds:\n{backtrace}",
            expected_path.display()
        )
    })?;
    let stack = replay(&snapshot)?;
    ExpectedStack::parse(&expected).check(&stack).with_context(|| {
        format!("the stack of {name} is not the expected one. gdb finds:\n{backtrace}")
    })?;
    backtrace.check(&snapshot, &stack)?;

    minimize::minimize(&mut snapshot, &stack)?;
    let variables = std::env::vars_os()
        .map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()));
    leaks::check(&snapshot, &leaks::private_texts(variables))
        .context("build and run the program with neutral paths and an empty environment")?;

    let stored = snapshot.encode()?;
    fs::write(saved_folder().join(format!("{name}.snapshot")), &stored)?;
    println!("saved {name}: {} frames, {} KiB", stack.frames.len(), stored.len().div_ceil(1024));
    Ok(())
}
