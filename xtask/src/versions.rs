//! Installs the other versions of runtimes and of libc that the second tier tests.

use std::path::PathBuf;

use anyhow::Result;
use bpfprof_tests::builds::Build;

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
            --disable-cgi --disable-phpdbg --without-pcre-jit CFLAGS='-O0 -g0 -w'
        make --silent --jobs=$(nproc) install; strip \"$0/bin/php\" \"$0/lib/libphp.so\"";
    command("sh -ec").arg(script).arg(prefix).current_dir(folder.path()).read().map(drop)
}

/// Returns the language and the version of each of conda-forge's builds. A `t` means free-threaded.
pub fn script_builds() -> impl Iterator<Item = (&'static str, &'static str)> {
    let languages = [
        ("python", "3.8 3.9 3.10 3.11 3.12 3.13 3.13t 3.14 3.14t 3.15"),
        ("ruby", "2.7 3.1 3.2 3.3 3.4 4.0"),
        ("perl", "5.32 5.44"),
    ];
    languages
        .into_iter()
        .flat_map(|(name, versions)| versions.split(' ').map(move |version| (name, version)))
}

/// Puts each of [`script_builds`] in `target/LANGUAGE-VERSION`.
pub fn install_script_builds() -> Result<()> {
    script_builds().try_for_each(|(language, version)| {
        let package = match version.strip_suffix('t') {
            Some(number) => format!("{language}-freethreading={number}"),
            None => format!("{language}={version}"),
        };
        install::from_conda_forge(&format!("{language}-{version}"), &[&package], &[])
    })
}

/// Installs each Python, Ruby and Perl, and the servers and the other profilers that they are compared
/// under.
pub fn install_scripts() -> Result<()> {
    install_script_builds()?;
    install_web_servers()?;
    install_spies()?;
    build_python_for_musl()
}

pub fn install_web_servers() -> Result<()> {
    install::packages(&[
        ("/usr/bin/gunicorn", "gunicorn"),
        ("/usr/bin/flask", "python3-flask"),
        ("/usr/bin/puma", "puma"),
        ("/usr/share/doc/ruby-sinatra/copyright", "ruby-sinatra"),
        ("/usr/share/java/tomcat10-embed-core.jar", "libtomcat10-embed-java"),
        ("/usr/share/java/tomcat10-annotations-api.jar", "libtomcat10-java"),
    ])
}

/// Puts py-spy and rbspy in `target/spies`.
pub fn install_spies() -> Result<()> {
    install::from_conda_forge("spies", &["py-spy", "rbspy"], &[])
}

/// No package of Python for musl can be had, so the smallest one is built from Debian's source package.
fn build_python_for_musl() -> Result<()> {
    let prefix = target_dir().join("python-musl");
    if prefix.join("bin/python").exists() {
        return Ok(());
    }
    eprintln!("building Python for musl");
    install::packages(&[("make", "make"), ("musl-gcc", "musl-tools")])?;
    let folder = tempfile::tempdir()?;
    debian::source_code("python3.11", folder.path())?;
    let script =
        "./configure --quiet --prefix=\"$0\" --without-pkg-config --build=$(gcc -dumpmachine) CC=musl-gcc OPT='-O0 -w'
        printf '*static*\\nunicodedata unicodedata.c\\n' > Modules/Setup.local
        make --silent --jobs=$(nproc) python; mkdir -p \"$0/bin\" \"$0/lib\" Lib/lib-dynload
        cp -r Lib \"$0/lib/python3.11\"; strip -o \"$0/bin/python\" python";
    command("sh -ec").arg(script).arg(prefix).current_dir(folder.path()).read().map(drop)
}

/// The JDKs beside Debian's. The last is the newest that conda-forge has.
pub const JDKS: [u32; 4] = [8, 11, 21, 25];

/// Puts each of [`JDKS`] in `target/jdk-VERSION`. Their dependencies serve only graphics, and are left out.
pub fn install_jdks() -> Result<()> {
    JDKS.into_iter().try_for_each(|version| {
        install::from_conda_forge(
            &format!("jdk-{version}"),
            &["--no-deps", &format!("openjdk={version}")],
            &[],
        )
    })
}

/// Installs each JDK, Tomcat, and in `target/async-profiler` the profiler that they are compared with.
pub fn install_java() -> Result<()> {
    install_jdks()?;
    install_web_servers()?;
    install::packages(&[("mvn", "maven")])?;
    let folder = target_dir().join("async-profiler");
    if folder.join("linux-x64").exists() {
        return Ok(());
    }
    std::fs::create_dir_all(&folder)?;
    let script = "mvn --quiet --batch-mode dependency:copy -Dartifact=tools.profiler:async-profiler:4.6 -DoutputDirectory=.
        jar --extract --file async-profiler-4.6.jar";
    command("sh -ec").arg(script).current_dir(folder).read().map(drop)
}

/// Puts each of the other builds of Node, .NET and Erlang in its folder of `target`, and Elixir in `target/elixir`.
pub fn install_builds() -> Result<()> {
    for build in Build::others() {
        let packages = match build {
            Build::Node(version) => format!("nodejs={version}"),
            // Its dependencies serve only globalization, networking and tracing.
            Build::DotNet(version) => format!("--no-deps dotnet-runtime={version}"),
            Build::Erlang(version) => format!("erlang={version}"),
        };
        install::from_conda_forge(&build.name(), &Vec::from_iter(packages.split(' ')), &[])?;
    }
    install::from_conda_forge("elixir", &["elixir=1.19"], &[])
}

/// Puts .NET with its compiler, and a Python, in `target/runtimes`.
pub fn install_runtimes() -> Result<()> {
    install::from_conda_forge(
        "runtimes",
        &["dotnet-sdk=10", "dotnet-runtime=10", "python=3.12", "pip"],
        &["pyroscope-io==1.4.0"],
    )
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
