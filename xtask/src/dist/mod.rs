//! Packages the static binary, with its manual, completions and licences.

mod licences;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::build::{self, Architecture};
use crate::shell::{CommandExt, command, target_dir, workspace};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Returns the folder of the packages.
pub fn build() -> Result<PathBuf> {
    let dist = target_dir().join("dist");
    fs::create_dir_all(&dist)?;
    build::statically_for_all()?;
    let native = build::statically(Architecture::NATIVE)?.binary;
    for architecture in Architecture::ALL {
        let work = tempfile::tempdir_in(&dist)?;
        let prefix = work.path().join("package/usr");
        lay_out(&prefix, &build::statically(architecture)?.binary, &native)?;
        write(
            &prefix.join("share/doc/bpfprof/THIRD-PARTY-LICENSES"),
            licences::of_dependencies(architecture)?,
        )?;
        command("chmod -R u=rwX,go=rX").arg(work.path()).run()?;

        let name = format!("bpfprof-{VERSION}-{}-linux", architecture.gnu());
        let mut tar = command("tar --create --gzip --owner=0 --group=0 --sort=name");
        tar.arg(format!("--transform=s,^usr,{name},"))
            .arg("--file")
            .arg(dist.join(format!("{name}.tar.gz")));
        tar.arg("usr").current_dir(work.path().join("package")).run()?;

        write(&work.path().join("package/DEBIAN/control"), control(architecture))?;
        command("chmod 755").arg(work.path().join("package/DEBIAN")).run()?;
        command("dpkg-deb --build --root-owner-group -Zgzip")
            .arg(work.path().join("package"))
            .arg(&dist)
            .read()?;
    }
    Ok(dist)
}

fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    Ok(fs::write(path, content)?)
}

/// Installs the binary and its documents under `prefix`. `native` is a build that runs on this
/// machine, and generates the manual and the completions.
fn lay_out(prefix: &Path, binary: &Path, native: &Path) -> Result<()> {
    command("install -D").arg(binary).arg(prefix.join("bin/bpfprof")).run()?;
    for (shell, path) in [
        ("bash", "share/bash-completion/completions/bpfprof"),
        ("zsh", "share/zsh/vendor-completions/_bpfprof"),
        ("fish", "share/fish/vendor_completions.d/bpfprof.fish"),
    ] {
        write(&prefix.join(path), Command::new(native).args(["completions", shell]).read()?)?;
    }
    let manual = prefix.join("share/man/man1");
    fs::create_dir_all(&manual)?;
    Command::new(native).arg("manual").arg(&manual).run()?;
    command("gzip --recursive --no-name").arg(&manual).run()?;

    write(
        &prefix.join("lib/systemd/system/bpfprof.service"),
        fs::read(workspace().join("deploy/bpfprof.service"))?,
    )?;
    let documents = prefix.join("share/doc/bpfprof");
    fs::create_dir_all(&documents)?;
    let mut copy = command(
        "cp -r README.md ARCHITECTURE.md SECURITY.md docs LICENSE-MIT LICENSE-APACHE profiler-ebpf/LICENSE-GPL2",
    );
    copy.arg(&documents).current_dir(workspace()).run()?;
    let terms = "bpfprof is under LICENSE-MIT or LICENSE-APACHE, and its BPF program under LICENSE-MIT or\nLICENSE-GPL2. THIRD-PARTY-LICENSES lists what is built into it.\n";
    write(&documents.join("copyright"), terms)
}

fn control(architecture: Architecture) -> String {
    format!(
        "Package: bpfprof
Version: {VERSION}
Architecture: {}
Maintainer: The bpfprof authors
Section: devel
Priority: optional
Description: whole-system profiler
 Samples stacks with BPF and draws flame graphs, with interrupts and containers apart.
",
        architecture.debian()
    )
}
