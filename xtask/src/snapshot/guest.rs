//! Runs programs in a QEMU guest until they dump core. A guest has neutral paths, needs no root, and
//! gives either architecture its real signal frames and vDSO, which qemu-user does not.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::programs::Run;
use crate::build::Architecture;
use crate::guest::debian::{self, Source};
use crate::guest::{image, qemu};
use crate::install;
use crate::shell::{CommandExt, command, target_dir};

/// The disk that carries the core files out is a sparse file of this size.
const DISK_BYTES: u64 = 8 << 30;
const TIME_LIMIT_SECONDS: u32 = 300;

/// What a run leaves in `target/snapshots`, until the next run.
pub struct Dumps {
    /// The guest's root folder, which has the files that the programs mapped.
    pub root: PathBuf,
    /// A folder with one core file for each program, under the program's name.
    pub cores: PathBuf,
}

pub fn dump_cores(architecture: Architecture, runs: &[Run]) -> Result<Dumps> {
    let folder = target_dir().join("snapshots").join(architecture.gnu());
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    let dumps = Dumps { root: folder.join("root"), cores: folder.join("cores") };
    build_root(architecture, runs, &dumps.root)?;
    boot(architecture, &folder)?;
    command("tar --extract --file disk").current_dir(&folder).run()?;
    for file in ["disk", "initramfs"] {
        fs::remove_file(folder.join(file))?;
    }
    for Run { name, .. } in runs {
        ensure!(dumps.cores.join(name).exists(), "{name} dumped no core; see the console above");
    }
    Ok(dumps)
}

fn build_root(architecture: Architecture, runs: &[Run], root: &Path) -> Result<()> {
    let mut packages = BTreeSet::from(["busybox-static"]);
    packages.extend(runs.iter().flat_map(|run| run.program.packages));
    let unpacked = debian::packages(architecture, Source::Own, &Vec::from_iter(packages))?;
    command("cp --archive --link").arg(unpacked).arg(root).run()?;

    fs::create_dir(root.join("app"))?;
    let mut commands = String::new();
    for run in runs {
        commands += &format!("{} {}\n", run.name, run.install(architecture, root)?);
    }
    Ok(fs::write(root.join("commands"), commands)?)
}

/// Boots `folder/root`, with no network, and leaves what the guest wrote in `folder/disk`.
fn boot(architecture: Architecture, folder: &Path) -> Result<()> {
    let (package, machine) = match architecture {
        Architecture::X86_64 => ("qemu-system-x86", "-m 8G"),
        // This CPU model has pointer authentication.
        Architecture::Arm64 => {
            ("qemu-system-arm", "-m 8G -M virt -cpu max,pauth-impdef=on,sve=off")
        }
    };
    install::packages(&[
        (&format!("qemu-system-{}", architecture.gnu()), package),
        ("cpio", "cpio"),
    ])?;
    let kernel = debian::kernel(
        architecture,
        Source::Own,
        &format!("linux-image-cloud-{}", architecture.debian()),
    )?;

    let initramfs = folder.join("initramfs");
    image::pack(&folder.join("root"), include_str!("init.sh"), &initramfs)?;
    fs::File::create(folder.join("disk"))?.set_len(DISK_BYTES)?;
    // The disk is NVMe because the cloud kernels have that driver built in.
    let disk = "-drive file=disk,format=raw,if=none,id=cores -device nvme,drive=cores,serial=cores";
    let mut qemu = qemu::machine(architecture, TIME_LIMIT_SECONDS, &kernel.image, &initramfs);
    qemu.args(machine.split(' ')).args(disk.split(' ')).current_dir(folder).run()
}
