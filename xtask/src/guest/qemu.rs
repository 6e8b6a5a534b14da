//! Boots a guest, with no network and without KVM.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::{Guest, Threads};
use crate::build::Architecture;
use crate::shell::command;

const TIME_LIMIT_SECONDS: u32 = 900;

/// Returns the command that boots a kernel with an initramfs, and is stopped after `seconds`. The console is its standard output.
pub fn machine(architecture: Architecture, seconds: u32, kernel: &Path, image: &Path) -> Command {
    let console = match architecture {
        Architecture::X86_64 => "ttyS0",
        Architecture::Arm64 => "ttyAMA0",
    };
    let mut qemu = command(&format!(
        "timeout {seconds} qemu-system-{} -nic none -display none -monitor none -serial stdio -no-reboot",
        architecture.gnu()
    ));
    qemu.arg("-kernel").arg(kernel).arg("-initrd").arg(image).stdin(Stdio::null());
    qemu.args(["-append", &format!("console={console} quiet loglevel=3 panic=-1 mitigations=off")]);
    qemu
}

/// Shows the console, and returns whether tests ran and all of them passed.
pub(super) fn boot(guest: &Guest, kernel: &Path, image: &Path) -> Result<bool> {
    let threads = match guest.threads {
        Threads::One => "single",
        Threads::ForEachCpu => "multi",
    };
    let mut qemu = machine(guest.architecture, TIME_LIMIT_SECONDS, kernel, image);
    qemu.args(guest.machine.split(' ')).args([
        "-accel",
        &format!("tcg,thread={threads}"),
        "-m",
        "3G",
    ]);
    let mut child = qemu.stdout(Stdio::piped()).spawn()?;
    let (mut ran, mut passed) = (false, false);
    for line in BufReader::new(child.stdout.take().context("QEMU has no console")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        ran |= line.starts_with("test result: ok") && !line.contains(" 0 passed");
        passed |= line == "guest status 0";
        println!("{}: {line}", guest.name);
    }
    Ok(child.wait()?.success() && ran && passed)
}
