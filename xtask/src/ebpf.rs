//! Builds the BPF objects. They are committed, so that building bpfprof needs stable Rust alone.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::build::{Architecture, local_paths, remap_flags};
use crate::install;
use crate::shell::{Run, cargo, command, on_path, target_dir, workspace};

const LINKER_VERSION: &str = "0.13.0";

pub fn build() -> Result<()> {
    let llvm = install_tools()?;
    for architecture in Architecture::ALL.map(Architecture::gnu) {
        for_bpf("build", architecture)?.run()?;
        let built = build_dir(architecture).join("bpfel-unknown-none/bpf/bpfprof-bpf");
        let object = objects().join(format!("{architecture}.bpf.o"));
        Command::new(llvm.join("llvm-objcopy"))
            .arg("--strip-debug")
            .arg(built)
            .arg(&object)
            .run()?;
        let text = String::from_utf8_lossy(&fs::read(&object)?).into_owned();
        for (local, _) in local_paths()? {
            ensure!(!text.contains(&local), "{} holds the path {local}", object.display());
        }
    }
    Ok(fs::write(objects().join("source.sha256"), source_digest()?)?)
}

pub fn clippy() -> Result<()> {
    install::rustup("component", &["rust-src"])?;
    for architecture in Architecture::ALL.map(Architecture::gnu) {
        for_bpf("clippy", architecture)?.args(["--quiet", "--", "-D", "warnings"]).run()?;
    }
    Ok(())
}

fn objects() -> PathBuf {
    workspace().join("profiler-ebpf/objects")
}

fn build_dir(architecture: &str) -> PathBuf {
    target_dir().join("ebpf").join(architecture)
}

/// Returns the folder of LLVM's programs. The linker must use the same LLVM as rustc.
fn install_tools() -> Result<PathBuf> {
    install::rustup("component", &["rust-src"])?;
    let version = command("rustc -vV").read()?;
    let (_, llvm) = version.split_once("LLVM version: ").context("rustc names no LLVM version")?;
    let major = llvm.split('.').next().unwrap_or_default();
    let folder = format!("/usr/lib/llvm-{major}/bin");
    install::packages(&[(&format!("{folder}/llvm-objcopy"), &format!("llvm-{major}-dev"))])?;
    if !on_path("bpf-linker") {
        cargo(&format!("install bpf-linker --locked --version {LINKER_VERSION}"))
            .args(["--no-default-features", "--features", &format!("llvm-{major}")])
            .env("PATH", format!("{folder}:{}", std::env::var("PATH")?))
            .run()?;
    }
    Ok(folder.into())
}

fn for_bpf(verb: &str, architecture: &str) -> Result<Command> {
    let mut flags = vec![format!("--cfg=bpf_target_arch=\"{architecture}\"")];
    flags.push("-Clink-arg=--btf".into());
    flags.extend(remap_flags()?);
    let mut command = cargo(verb);
    command
        .args("--package profiler-ebpf --features program --profile bpf".split(' '))
        .args(["--target", "bpfel-unknown-none", "-Zbuild-std=core", "--target-dir"])
        .arg(build_dir(architecture))
        // The BPF target ships no `core`, and building one is an unstable feature of cargo.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    Ok(command)
}

/// Compiler flags that keep this machine's folders out of what is built.
fn source_digest() -> Result<String> {
    let mut files = Vec::new();
    let mut folders = vec![workspace().join("profiler-ebpf/src")];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.is_dir() { &mut folders } else { &mut files }.push(path);
        }
    }
    files.sort();
    let mut digest = Sha256::new();
    for file in files {
        digest.update(fs::read(file)?);
    }
    Ok(format!("{:x}\n", digest.finalize()))
}

#[test]
fn the_committed_objects_were_built_from_the_present_source() {
    let built_from = fs::read_to_string(objects().join("source.sha256")).unwrap();
    assert_eq!(built_from, source_digest().unwrap(), "run `cargo xtask build-ebpf`");
}
