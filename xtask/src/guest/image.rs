//! A guest's initramfs: Debian packages, the static bpfprof, the tests and their programs.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bpfprof_tests::programs::{FOR_GUESTS, PREBUILT_VARIABLE};
use bpfprof_tests::recording::BINARY_VARIABLE;

use super::Guest;
use super::debian::{self, Kernel};
use crate::shell::{CommandExt, command};
use crate::{build, servers};

/// The modules that tests load, where the kernel has them as modules.
const MODULES: [&str; 1] = ["overlay"];

pub(super) fn build(
    guest: &Guest,
    kernel: &Kernel,
    packages: &Path,
    tests: &str,
) -> Result<PathBuf> {
    let architecture = guest.architecture;
    let work = tempfile::tempdir_in(debian::cache(architecture))?;
    let root = work.path().join("root");
    command("cp --archive --link").arg(packages).arg(&root).run()?;

    let built = build::statically(architecture)?;
    fs::copy(built.binary, root.join("bpfprof"))?;
    fs::copy(built.tests, root.join("e2e"))?;
    FOR_GUESTS.iter().for_each(|program| program.build(architecture.gnu(), &root.join("programs")));
    bpfprof_tests::java::compile(&root.join("programs/java"));
    if guest.has_systemd() {
        fs::copy(servers::kubelet()?, root.join("usr/bin/kubelet"))?;
    }
    copy_modules(&kernel.folder, &root.join("modules"))?;
    let settings = format!(
        "CGROUPS={}\nTESTS='{tests}'\nexport {BINARY_VARIABLE}=/bpfprof {PREBUILT_VARIABLE}=/programs\n",
        guest.cgroups
    );
    fs::write(root.join("settings"), settings)?;
    let image = debian::cache(architecture).join(format!("initramfs-{}.cpio", guest.name));
    pack(&root, include_str!("init.sh"), &image)?;
    Ok(image)
}

/// Writes the folder `root` as an initramfs whose first process is the script `init`.
pub fn pack(root: &Path, init: &str, image: &Path) -> Result<()> {
    fs::write(root.join("init"), init)?;
    fs::set_permissions(root.join("init"), PermissionsExt::from_mode(0o755))?;
    let archive = "find . | cpio --create --quiet --format=newc --owner=0:0";
    command("sh -c").arg(archive).current_dir(root).stdout(fs::File::create(image)?).run()
}

fn copy_modules(kernel: &Path, into: &Path) -> Result<()> {
    fs::create_dir(into)?;
    for module in MODULES {
        for file in
            command("find").arg(kernel).args(["-name", &format!("{module}.ko*")]).read()?.lines()
        {
            let unpacked = fs::File::create(into.join(format!("{module}.ko")))?;
            command("xz --decompress --stdout --force").arg(file).stdout(unpacked).run()?;
        }
    }
    Ok(())
}
