//! Installs what a task needs, if it is missing.

use anyhow::{Result, ensure};

use crate::shell::{CommandExt, as_root, command, on_path, target_dir};

/// Something that a task needs: a program on `PATH` or an absolute path, and its Debian package.
pub type Requirement<'a> = (&'a str, &'a str);

pub const JDK: Requirement = ("/usr/lib/jvm/default-java/bin/javac", "default-jdk-headless");
pub const ERLANG: Requirement = ("/usr/bin/erlc", "erlang-base");

pub fn packages(needs: &[Requirement]) -> Result<()> {
    if needs.iter().all(|(file, _)| on_path(file)) {
        return Ok(());
    }
    // apt refuses to run twice at once. The value says whether its lists have been updated.
    static INSTALLING: std::sync::Mutex<bool> = std::sync::Mutex::new(false);
    let mut is_updated = INSTALLING.lock().expect("nothing panics under this lock");
    let missing = needs.iter().filter(|(file, _)| !on_path(file));
    let missing: Vec<&str> = missing.map(|(_, package)| *package).collect();
    if missing.is_empty() {
        return Ok(());
    }
    ensure!(
        on_path("apt-get"),
        "install your distribution's equivalents of these Debian packages: {}",
        missing.join(" ")
    );
    eprintln!("installing {}", missing.join(" "));
    if !std::mem::replace(&mut *is_updated, true) {
        as_root(&[], "apt-get").args(["update", "-qq"]).run()?;
    }
    // The tests start their own servers, so a package's service is left stopped.
    let mut install = as_root(
        &["DEBIAN_FRONTEND=noninteractive".into(), "RUNLEVEL=1".into(), "SYSTEMD_OFFLINE=1".into()],
        "apt-get",
    );
    install.args(["install", "-qq", "--yes", "--no-install-recommends"]).args(missing).read()?;
    Ok(())
}

/// Installs programs that Debian 12 lacks into a folder of `target`.
pub fn from_conda_forge(name: &str, packages: &[&str], from_pypi: &[&str]) -> Result<()> {
    let (folder, wanted) = (target_dir().join(name), [packages, from_pypi].concat().join(" "));
    let receipt = folder.join("installed");
    if std::fs::read_to_string(&receipt).is_ok_and(|installed| installed == wanted) {
        return Ok(());
    }
    ensure!(on_path("micromamba"), "install micromamba, which these come from: {wanted}");
    eprintln!("installing {wanted}");
    command("micromamba create --quiet --yes --channel conda-forge --prefix")
        .arg(&folder)
        .args(packages)
        .read()?;
    if !from_pypi.is_empty() {
        std::process::Command::new(folder.join("bin/python3"))
            .args(["-m", "pip", "install", "--quiet", "--root-user-action=ignore"])
            .args(from_pypi)
            .read()?;
    }
    Ok(std::fs::write(receipt, wanted)?)
}

/// Installs missing rustup items. `kind` is `component` or `target`.
pub fn rustup(kind: &str, names: &[&str]) -> Result<()> {
    // Two runs of rustup would spoil each other's downloads.
    static INSTALLING: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = INSTALLING.lock();
    let installed = command(&format!("rustup {kind} list --installed")).read()?;
    for name in names {
        if !installed.lines().any(|line| line.starts_with(name)) {
            command(&format!("rustup {kind} add {name}")).run()?;
        }
    }
    Ok(())
}
