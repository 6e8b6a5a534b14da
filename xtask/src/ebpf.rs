//! Builds the BPF objects. They are committed, so that building bpfprof needs stable Rust alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use crate::build::{Architecture, local_paths, remap_flags};
use crate::install;
use crate::shell::{CommandExt, cargo, command, on_path, target_dir, workspace};

const LINKER_VERSION: &str = "0.13.0";

/// Each variant of the program: what its file name ends in, and its cargo features.
const VARIANTS: [(&str, &str); 2] = [("", "program"), ("-compat", "program,compat")];

pub fn build() -> Result<()> {
    let llvm = install_tools()?;
    for (architecture, (suffix, features)) in builds() {
        for_bpf("build", architecture, features)?.run()?;
        let built = build_dir(architecture).join("bpfel-unknown-none/bpf/bpfprof-bpf");
        let object = objects().join(format!("{architecture}{suffix}.bpf.o"));
        strip(&llvm.join("llvm-objcopy"), &built, &object)?;
        let text = String::from_utf8_lossy(&fs::read(&object)?).into_owned();
        for (local, _) in local_paths()? {
            ensure!(!text.contains(&local), "{} holds the path {local}", object.display());
        }
    }
    Ok(fs::write(objects().join("source.sha256"), inputs_digest()?)?)
}

/// Leaves out DWARF, and the lines of `.BTF.ext`. aya keeps a copy of all the lines for each function,
/// which would be most of a short recording's memory, and LLVM has no option to omit them.
fn strip(objcopy: &Path, built: &Path, stripped: &Path) -> Result<()> {
    let section = built.with_extension("btf-ext");
    let argument = format!(".BTF.ext={}", section.display());
    let run = |options: &[&str]| Command::new(objcopy).args(options).args([built, stripped]).run();
    run(&["--dump-section", &argument])?;
    let mut words: Vec<u32> = bytemuck::pod_collect_to_vec(&fs::read(&section)?);
    let [_, header_bytes, _, _, lines_start, lines_bytes, relocations_start, 0, ..] =
        &mut words[..]
    else {
        bail!("the object has CO-RE relocations, which follow its lines");
    };
    (*lines_bytes, *relocations_start) = (0, *lines_start);
    let kept_words = (*header_bytes + *lines_start) as usize / 4;
    fs::write(&section, bytemuck::cast_slice(&words[..kept_words]))?;
    run(&["--strip-debug", "--remove-section", ".rel.BTF.ext", "--update-section", &argument])
}

fn builds() -> impl Iterator<Item = (&'static str, (&'static str, &'static str))> {
    Architecture::ALL
        .into_iter()
        .flat_map(|architecture| VARIANTS.map(|variant| (architecture.gnu(), variant)))
}

pub fn clippy() -> Result<()> {
    install::rustup("component", &["rust-src"])?;
    for architecture in Architecture::ALL.map(Architecture::gnu) {
        for_bpf("clippy", architecture, "program,compat")?
            .args(["--quiet", "--", "-D", "warnings"])
            .run()?;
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
    install::packages(&[(
        &format!("/usr/lib/llvm-{major}/lib/libLLVMCore.a"),
        &format!("llvm-{major}-dev"),
    )])?;
    if !on_path("bpf-linker") {
        cargo(&format!("install bpf-linker --locked --version {LINKER_VERSION}"))
            .args(["--no-default-features", "--features", &format!("llvm-{major}")])
            .env("PATH", format!("{folder}:{}", std::env::var("PATH")?))
            .run()?;
    }
    Ok(folder.into())
}

/// Returns cargo's arguments and rustc's flags, without those that depend on this machine.
fn build_flags(architecture: &str, features: &str) -> (String, [String; 2]) {
    (
        format!(
            "--package profiler-ebpf --features {features} --profile bpf --target bpfel-unknown-none -Zbuild-std=core"
        ),
        [format!("--cfg=bpf_target_arch=\"{architecture}\""), "-Clink-arg=--btf".into()],
    )
}

fn for_bpf(verb: &str, architecture: &str, features: &str) -> Result<Command> {
    let (arguments, flags) = build_flags(architecture, features);
    let mut command = cargo(&format!("{verb} {arguments} --target-dir"));
    command
        .arg(build_dir(architecture))
        // The BPF target ships no `core`, and building one is an unstable feature of cargo.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", [&flags[..], &remap_flags()?].concat().join("\x1f"));
    Ok(command)
}

/// Returns a hash of all that the objects are built from: the sources, the versions that the lock
/// file gives to their dependencies, the cargo profiles, the flags and the linker's version.
fn inputs_digest() -> Result<String> {
    let mut files = vec![workspace().join("profiler-ebpf/Cargo.toml")];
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
    let tree = "tree --quiet --locked --package profiler-ebpf --target bpfel-unknown-none --edges normal,build --prefix none";
    for line in cargo(tree).read()?.lines() {
        // What follows the name and the version may be a local path.
        line.split(' ').take(2).for_each(|word| digest.update(word));
    }
    let manifest: toml::Table = fs::read_to_string(workspace().join("Cargo.toml"))?.parse()?;
    let mut profiles = ["release", "bpf"].map(|name| manifest["profile"][name].clone());
    // These overrides are all for packages that only userspace depends on.
    profiles[0].as_table_mut().context("no release profile")?.remove("package");
    digest.update(serde_json::to_string(&profiles)?);
    for (architecture, (_, features)) in builds() {
        let (arguments, flags) = build_flags(architecture, features);
        digest.update(arguments + &flags.concat());
    }
    digest.update(LINKER_VERSION);
    Ok(format!("{:x}\n", digest.finalize()))
}

#[test]
fn the_committed_objects_were_built_from_the_present_inputs() {
    let built_from = fs::read_to_string(objects().join("source.sha256")).unwrap();
    assert_eq!(built_from, inputs_digest().unwrap(), "run `cargo xtask build-ebpf`");
}
