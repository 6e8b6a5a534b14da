//! Fetches and unpacks Debian packages for a guest, from the sources that this machine uses. They
//! have an apt state of their own, so the machine's is untouched.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::build::Architecture;
use crate::shell::{CommandExt, command, target_dir};

pub struct Kernel {
    pub image: PathBuf,
    /// The folder that holds `lib/modules`.
    pub folder: PathBuf,
}

pub fn cache(architecture: Architecture) -> PathBuf {
    target_dir().join("guests").join(architecture.debian())
}

/// Where packages come from.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    /// This machine's own sources, which are Debian 12's.
    Own,
    /// Debian 11, from the server of those sources.
    Bullseye,
    /// The source packages of Debian 12.
    Code,
}

impl Source {
    /// Returns the text of a `sources.list`, or `None` for this machine's own.
    fn list(self) -> Result<Option<String>> {
        let (kind, suite) = match self {
            Self::Own => return Ok(None),
            Self::Bullseye => ("deb", "bullseye"),
            Self::Code => ("deb-src", "bookworm"),
        };
        let servers = command("apt-get indextargets --no-release-info --format $(REPO_URI)")
            .arg("Release: bookworm")
            .read()?;
        let server =
            servers.lines().next().context("the tests need Debian 12's package sources")?;
        let keys = "/usr/share/keyrings/debian-archive-keyring.gpg";
        Ok(Some(format!("{kind} [signed-by={keys}] {server} {suite} main\n")))
    }
}

fn apt(architecture: Architecture, source: Source, program: &str) -> Result<Command> {
    let state = cache(architecture).join(["apt", "apt-bullseye", "apt-source"][source as usize]);
    let list = source.list()?;
    let with_options = |program: &str| {
        let mut apt = command(program);
        for option in [
            format!("APT::Architecture={}", architecture.debian()),
            format!("APT::Architectures={}", architecture.debian()),
            format!("Dir::State={}", state.display()),
            format!("Dir::State::status={}/status", state.display()),
            format!("Dir::Cache={}", state.display()),
            "APT::Sandbox::User=root".into(),
            "Debug::NoLocking=true".into(),
        ] {
            apt.args(["-o", &option]);
        }
        if list.is_some() {
            let own_list = format!("Dir::Etc::sourcelist={}/sources.list", state.display());
            apt.args(["-o", &own_list, "-o", "Dir::Etc::sourceparts=-"]);
        }
        apt
    };
    static UPDATED: std::sync::Mutex<Vec<PathBuf>> = std::sync::Mutex::new(Vec::new());
    let mut updated = UPDATED.lock().expect("nothing panics under this lock");
    if !updated.contains(&state) {
        fs::create_dir_all(state.join("lists/partial"))?;
        fs::write(state.join("status"), "")?;
        fs::write(state.join("sources.list"), list.as_deref().unwrap_or_default())?;
        with_options("apt-get").args(["update", "-qq"]).run()?;
        updated.push(state.clone());
    }
    Ok(with_options(program))
}

/// Returns a cached folder called `name`, into which the packages that `download` fetches are
/// unpacked.
fn unpacked(
    architecture: Architecture,
    source: Source,
    name: &str,
    download: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let folder = cache(architecture).join(if source == Source::Own {
        name.into()
    } else {
        format!("bullseye-{name}")
    });
    if !folder.exists() {
        fs::create_dir_all(cache(architecture))?;
        let work = tempfile::tempdir_in(cache(architecture))?;
        let root = work.path().join("root");
        fs::create_dir_all(work.path().join("partial"))?;
        download(work.path())?;
        for entry in fs::read_dir(work.path())? {
            let package = entry?.path();
            if package.extension().is_some_and(|ending| ending == "deb") {
                command("dpkg-deb --extract").arg(package).arg(&root).run()?;
            }
        }
        for unused in ["doc", "man", "locale"] {
            let _ = fs::remove_dir_all(root.join("usr/share").join(unused));
        }
        fs::rename(root, &folder)?;
    }
    Ok(folder)
}

/// Returns a folder with the packages and all their dependencies unpacked in it.
pub fn packages(architecture: Architecture, source: Source, names: &[&str]) -> Result<PathBuf> {
    unpacked(architecture, source, &names.join("+"), |into| {
        let mut apt = apt(
            architecture,
            source,
            "apt-get install -qq --download-only --no-install-recommends",
        )?;
        apt.args(["-o", &format!("Dir::Cache::archives={}", into.display())]).args(names).run()
    })
}

pub fn kernel(architecture: Architecture, source: Source, meta_package: &str) -> Result<Kernel> {
    let folder = unpacked(architecture, source, meta_package, |into| {
        let depends = apt(architecture, source, "apt-cache depends")?.arg(meta_package).read()?;
        let package = depends.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        let package = package.with_context(|| {
            format!("no {meta_package}: the guests need Debian 12's package sources")
        })?;
        apt(architecture, source, "apt-get download -qq")?.arg(package).current_dir(into).run()
    })?;
    let mut files = fs::read_dir(folder.join("boot"))?.flatten();
    let image = files.find(|file| file.file_name().to_string_lossy().starts_with("vmlinuz"));
    Ok(Kernel { image: image.context("the kernel's package has no vmlinuz")?.path(), folder })
}

/// Unpacks the upstream source code of a package into `folder`.
pub fn source_code(package: &str, folder: &Path) -> Result<()> {
    let download = "apt-get source -qq --download-only --tar-only";
    apt(Architecture::NATIVE, Source::Code, download)?.arg(package).current_dir(folder).read()?;
    let unpack = "tar --extract --strip-components=1 --file *.orig.tar.?z";
    command("sh -c").arg(unpack).current_dir(folder).run()
}
