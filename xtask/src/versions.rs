//! Installs the other versions of runtimes and of libc that the second tier tests.

use std::path::PathBuf;

use anyhow::Result;

use crate::build::Architecture;
use crate::guest::debian::{self, Source};
use crate::install;
use crate::shell::{CommandExt, command, target_dir};

/// Puts each PHP in `target/php-VERSION`.
pub fn install_php() -> Result<()> {
    for version in ["8.0", "8.1", "8.5"] {
        install::from_conda_forge(&format!("php-{version}"), &[&format!("php={version}")], &[])?;
    }
    build_thread_safe_php()
}

/// Neither Debian nor conda-forge has a thread-safe PHP, so the smallest one is built from Debian's
/// source package, and stripped as a distribution's is.
fn build_thread_safe_php() -> Result<()> {
    let prefix = target_dir().join("php-zts");
    let library = prefix.join("lib/libphp.so");
    if library.exists() {
        return Ok(());
    }
    eprintln!("building a thread-safe PHP");
    install::packages(&[("make", "make"), ("pkg-config", "pkg-config")])?;
    let folder = tempfile::tempdir()?;
    debian::source_code("php8.2", folder.path())?;
    let script =
        "./configure --quiet --prefix=\"$0\" --enable-zts --enable-embed=shared --disable-all \\
            --disable-cgi --disable-phpdbg --without-pcre-jit CFLAGS='-O0 -g0'
        make --silent --jobs=$(nproc) install; strip \"$0/bin/php\" \"$0/lib/libphp.so\"";
    command("sh -ec").arg(script).arg(prefix).current_dir(folder.path()).read().map(drop)
}

/// Unpacks the libcs of the test of thread-locals, and returns the variables that name their folders.
pub fn libc_folders() -> Result<Vec<(String, PathBuf)>> {
    install::packages(&[
        ("qemu-aarch64", "qemu-user"),
        ("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"),
        ("/usr/aarch64-linux-gnu/lib/libc.a", "libc6-dev-arm64-cross"),
    ])?;
    let libcs = [
        ("MUSL", Source::Own, "musl"),
        ("GLIBC", Source::Own, "libc6"),
        ("OLD_GLIBC", Source::Bullseye, "libc6"),
    ];
    let mut folders = Vec::new();
    for architecture in Architecture::ALL {
        for (name, source, package) in libcs {
            let variable = format!("BPFPROF_TEST_{name}_{}", architecture.gnu());
            folders.push((variable, debian::packages(architecture, source, &[package])?));
        }
    }
    Ok(folders)
}
