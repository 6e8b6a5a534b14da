//! Builds with cargo, and finds what was built.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result};

use crate::install::{self, Requirement};
use crate::shell::{CommandExt, cargo, command, target_dir, workspace};

#[derive(Clone, Copy, PartialEq)]
pub enum Architecture {
    X86_64,
    Arm64,
}

impl Architecture {
    pub const ALL: [Self; 2] = [Self::X86_64, Self::Arm64];

    pub const NATIVE: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::X86_64 };

    pub fn gnu(self) -> &'static str {
        ["x86_64", "aarch64"][self as usize]
    }

    pub fn debian(self) -> &'static str {
        ["amd64", "arm64"][self as usize]
    }

    pub fn static_target(self) -> String {
        format!("{}-unknown-linux-musl", self.gnu())
    }
}

/// The static binary that is shipped, and the end-to-end tests, which are static too so that they
/// run in a guest.
#[derive(Clone)]
pub struct StaticBuild {
    pub binary: PathBuf,
    pub tests: PathBuf,
}

const JSON_MESSAGES: &str = "--message-format=json-render-diagnostics";
const LLVM_LIBC: Requirement = ("/usr/lib/llvm-19/lib/libllvmlibc.a", "libllvmlibc-19-dev");

/// Builds for one architecture. Only the first call runs cargo, so that a later call never waits
/// for another build.
pub fn statically(architecture: Architecture) -> Result<StaticBuild> {
    static BUILT: [OnceLock<StaticBuild>; 2] = [const { OnceLock::new() }; 2];
    let built = &BUILT[architecture as usize];
    if let Some(built) = built.get() {
        return Ok(built.clone());
    }
    let binary = last_executable(&mut shipped_binary(architecture)?)?;
    let tests = executable(&mut for_musl(
        "test --no-run --package bpfprof-tests --test e2e",
        architecture,
    )?)?;
    Ok(built.get_or_init(|| StaticBuild { binary, tests }).clone())
}

pub fn statically_for_all() -> Result<()> {
    Architecture::ALL.into_iter().try_for_each(|architecture| statically(architecture).map(drop))
}

fn shipped_binary(architecture: Architecture) -> Result<Command> {
    let mut cargo = for_musl("rustc --release --package bpfprof --bin bpfprof", architecture)?;
    // The compiler runs in the workspace's folder.
    cargo.args([JSON_MESSAGES, "--", "-Cstrip=none", "-Clink-arg=-Txtask/src/debug_sections.ld"]);
    Ok(cargo)
}

/// Returns a cargo command for musl. The only C code, of TLS and of zstd, needs next to no libc, so the GNU
/// compiler and Rust's own linker are enough.
fn for_musl(words: &str, architecture: Architecture) -> Result<Command> {
    // With full RELRO, rustc calls each function of another crate through a table, even in a static binary. `-znow` has
    // the linker protect as much as that would.
    let linking = [
        "-Clinker=rust-lld",
        "-Crelro-level=partial",
        "-Clink-arg=-znow",
        "-Clink-arg=-zpack-relative-relocs",
        "-Clink-arg=--icf=safe",
    ];
    let remaps = remap_flags()?;
    let maps = remaps.join(" ").replace("--remap-path-prefix", "-ffile-prefix-map");
    let target = architecture.static_target();
    install::rustup("target", &[&target])?;
    install::packages(&needs(architecture))?;
    let flags =
        [&linking.map(String::from)[..], &remaps, &memory_function_flags(architecture)?].concat();
    let mut command = cargo(words);
    // Either variable would take the place of the target's own flags.
    command.arg("--locked").env_remove("RUSTFLAGS").env_remove("CARGO_ENCODED_RUSTFLAGS");
    command
        .args(["--config", &format!("target.{target}.rustflags={}", serde_json::json!(flags))])
        .args(["--target", &target])
        .env(format!("CC_{target}"), format!("{}-linux-gnu-gcc", architecture.gnu()))
        .env(format!("CFLAGS_{target}"), format!("{maps} -U_FORTIFY_SOURCE"));
    Ok(command)
}

/// Returns what a static build needs.
pub fn needs(architecture: Architecture) -> Vec<Requirement<'static>> {
    let mut needs = match architecture {
        Architecture::X86_64 => vec![("x86_64-linux-gnu-gcc", "gcc-x86-64-linux-gnu")],
        Architecture::Arm64 => vec![("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu")],
    };
    needs.push(("/usr/aarch64-linux-gnu/lib/libc.a", "libc6-dev-arm64-cross"));
    needs.extend(uses_llvm_libc(architecture).then_some(LLVM_LIBC));
    needs
}

fn uses_llvm_libc(architecture: Architecture) -> bool {
    architecture == Architecture::X86_64 && architecture == Architecture::NATIVE
}

/// Returns the flags that link LLVM libc's `memcpy` and its relatives in place of musl's. On x86-64,
/// musl's take ten times as long for a short copy, which was half of the time to draw an SVG. On arm64
/// they are fast. Debian installs the library only for the machine's own architecture.
fn memory_function_flags(architecture: Architecture) -> Result<Vec<String>> {
    if !uses_llvm_libc(architecture) {
        return Ok(Vec::new());
    }
    let folder = target_dir().join("llvm-libc");
    let objects = ["memcpy.cpp.o", "memmove.cpp.o", "memcmp.cpp.o", "bcmp.cpp.o"];
    std::fs::create_dir_all(&folder)?;
    command("ar x").arg(LLVM_LIBC.0).args(objects).current_dir(&folder).run()?;
    command("ar rcD libmemory.a").args(objects).current_dir(&folder).run()?;
    Ok(vec![format!("-Lnative={}", folder.display()), "-lstatic:-bundle=memory".into()])
}

pub fn optimized_unit_tests() -> Result<PathBuf> {
    executable(&mut for_musl(
        "test --release --no-run --package bpfprof-linux",
        Architecture::NATIVE,
    )?)
}

pub fn release() -> Result<PathBuf> {
    executable(&mut cargo("build --release --package bpfprof"))
}

/// Runs a cargo command, and returns the last executable that it made.
pub fn executable(cargo: &mut Command) -> Result<PathBuf> {
    last_executable(cargo.arg(JSON_MESSAGES))
}

fn last_executable(cargo: &mut Command) -> Result<PathBuf> {
    let messages = cargo.read()?;
    let path = |line| {
        Some(serde_json::from_str::<serde_json::Value>(line).ok()?["executable"].as_str()?.into())
    };
    messages.lines().rev().find_map(path).context("cargo made no executable")
}

pub fn remap_flags() -> Result<Vec<String>> {
    let flag = |(from, to)| format!("--remap-path-prefix={from}={to}");
    Ok(local_paths()?.into_iter().map(flag).collect())
}

/// Returns the folders of this machine that must not appear in a build, each with its replacement.
/// Later entries win.
pub fn local_paths() -> Result<Vec<(String, &'static str)>> {
    let cargo_home = std::env::var("CARGO_HOME").context("run this through `cargo xtask`")?;
    let mut paths = vec![
        (workspace().display().to_string(), "bpfprof"),
        (command("rustc --print sysroot").read()?.trim().to_owned(), "rust"),
    ];
    for registry in std::fs::read_dir(Path::new(&cargo_home).join("registry/src"))? {
        paths.push((registry?.path().display().to_string(), "crates"));
    }
    Ok(paths)
}
