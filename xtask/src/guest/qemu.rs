//! Boots a guest, with no network and without KVM.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};

use super::Guest;
use crate::build::Architecture;
use crate::shell::command;

const MAX_BOOTS: u32 = 3;
const TIME_LIMIT_SECONDS: u32 = 600;

/// Shows the console, and returns whether tests ran and all of them passed.
pub fn boot(guest: &Guest, kernel: &Path, image: &Path) -> Result<bool> {
    for _ in 0..MAX_BOOTS {
        match boot_once(guest, kernel, image)? {
            Some(passed) => return Ok(passed),
            None => println!("BOOTING AGAIN: the guest's kernel died of a stray int3"),
        }
    }
    Ok(false)
}

/// Returns `None` if the guest's kernel died of an `int3`. The kernel patches its own code through
/// one, and an emulated CPU can still run that instruction after it has been removed.
fn boot_once(guest: &Guest, kernel: &Path, image: &Path) -> Result<Option<bool>> {
    let console = match guest.architecture {
        Architecture::X86_64 => "ttyS0",
        Architecture::Arm64 => "ttyAMA0",
    };
    let mut qemu = command(&format!(
        "timeout {TIME_LIMIT_SECONDS} qemu-system-{} {} -m 3G -nic none -display none -monitor none -serial stdio -no-reboot",
        guest.architecture.gnu(),
        guest.machine
    ));
    qemu.arg("-kernel").arg(kernel).arg("-initrd").arg(image);
    qemu.args(["-append", &format!("console={console} quiet loglevel=3 panic=-1 mitigations=off")]);
    let mut child = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let (mut ran, mut passed, mut stray_trap) = (false, false, false);
    for line in BufReader::new(child.stdout.take().context("QEMU has no console")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        ran |= line.starts_with("test result: ok") && !line.contains(" 0 passed");
        passed |= line == "guest status 0";
        stray_trap |= line.contains("int3: 0000");
        println!("{line}");
    }
    let passed = child.wait()?.success() && ran && passed;
    Ok((passed || !stray_trap).then_some(passed))
}
