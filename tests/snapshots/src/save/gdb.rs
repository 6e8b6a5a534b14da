//! gdb as an oracle: it walks the same core file with an unwinder that shares nothing with ours.

use std::fmt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bpfprof_snapshots::{CodePosition, Frame, Snapshot, Stack};

/// Prints the address of each native frame as a profile has it. That is the return address less one,
/// except in the innermost frame, a signal frame and the frame that a signal interrupted. A system
/// call counts as a call, so its address is within its instruction too.
const PRINT_ADDRESSES: &str = "python
frame = gdb.newest_frame()
length, mnemonic = (4, 'svc') if 'aarch64' in frame.architecture().name() else (2, 'syscall')
is_exact = not frame.architecture().disassemble(frame.pc() - length)[0]['asm'].startswith(mnemonic)
while frame is not None and frame.pc() != 0:
    if frame.type() not in (gdb.INLINE_FRAME, gdb.TAILCALL_FRAME):
        is_signal = frame.type() == gdb.SIGTRAMP_FRAME
        print('address', frame.pc() - (0 if is_exact or is_signal else 1))
        is_exact = is_signal
    frame = frame.older()";

pub struct Backtrace {
    /// The lines of gdb's `backtrace`.
    text: String,
    /// Innermost first.
    addresses: Vec<u64>,
}

impl Backtrace {
    pub fn of(core: &Path, root: &Path, executable: &Path) -> Result<Self> {
        let mut gdb = Command::new("gdb-multiarch");
        gdb.args(["-nx", "-batch"]).env_remove("DEBUGINFOD_URLS");
        for setting in [
            &format!("sysroot {}", root.display()),
            &format!("debug-file-directory {}", root.join("usr/lib/debug").display()),
            "auto-load off",
            "backtrace past-main on",
            "backtrace past-entry on",
            "print frame-arguments none",
        ] {
            gdb.args(["-iex", &format!("set {setting}")]);
        }
        gdb.args(["-ex", "echo backtrace:\\n", "-ex", "backtrace", "-ex", PRINT_ADDRESSES]);
        let output = gdb.args([executable, core]).output().context("cannot start gdb-multiarch")?;
        ensure!(output.status.success(), "gdb failed: {}", String::from_utf8_lossy(&output.stderr));

        let printed = String::from_utf8_lossy(&output.stdout);
        let mut backtrace = Self { text: String::new(), addresses: Vec::new() };
        for line in printed.lines().skip_while(|line| *line != "backtrace:").skip(1) {
            match line.strip_prefix("address ") {
                Some(address) => backtrace.addresses.push(address.parse()?),
                None => backtrace.text += &format!("{line}\n"),
            }
        }
        Ok(backtrace)
    }

    /// Fails unless the native frames of `stack` are at exactly the addresses that gdb found. gdb cannot pass a
    /// JIT compiler's frames, so where there are any, only the frames inside them are compared.
    pub fn check(&self, snapshot: &Snapshot, stack: &Stack) -> Result<()> {
        let positions = self.addresses.iter().map(|address| snapshot.code_position(*address));
        let has_jit = stack.has_jit_frames();
        let positions: Vec<CodePosition> = if has_jit {
            // gdb may go on into V8's interpreter, where the replay has the function that it runs.
            let is_native =
                |frame: &&Frame| !["[jit]", "[interpreted]"].contains(&frame.module.as_str());
            positions
                .map_while(|found| found)
                .take(stack.frames.iter().take_while(is_native).count())
                .collect()
        } else {
            positions.flatten().collect()
        };
        let list = |positions: &[CodePosition]| -> String {
            positions.iter().map(|position| format!("  {position}\n")).collect()
        };
        ensure!(
            positions == stack.positions || has_jit && stack.positions.starts_with(&positions),
            "gdb finds other native frames than the replay.\ngdb:\n{}the replay:\n{}",
            list(&positions),
            list(&stack.positions)
        );
        Ok(())
    }
}

impl fmt::Display for Backtrace {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.text)
    }
}
