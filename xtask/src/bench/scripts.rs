//! Measures what Python's frames cost: in the kernel against native ones, and in all against py-spy.

use std::path::Path;

use anyhow::Result;
use bpfprof_tests::Running;

use super::{Args, cost, spread, walker};
use crate::shell::target_dir;

const FRAMES: u32 = 30;
const HERTZ: u32 = 100;
/// Each frame is a function of its own, and every third is in another file than its caller. The
/// functions of a file share its path, as those of a module do.
const SCRIPT: &str = r#"import sys
last = int(sys.argv[1]) - 2
for n in range(last + 1):
    body = f"step_{n + 1}()" if n < last else "print(flush=True)\n while True: pass"
    exec(compile(f"def step_{n}():\n {body}", sys.intern(f"/app/module_{n // 3}.py"), "exec"))
step_0()"#;

fn python() -> Running {
    walker::on_first_cpu(&["/usr/bin/python3.11", "-c", SCRIPT, &FRAMES.to_string()])
}

pub fn compare(args: &Args, binary: &Path) -> Result<()> {
    let ours = binary.display().to_string();
    spread::heading("BPF time a sample, ns", "runtime", "native");
    walker::compare_with_native(args, binary, "Python", FRAMES, python)?;

    let (load, spy) = (python(), target_dir().join("spies/bin/py-spy"));
    let (pid, seconds) = (load.pid(), 6 * args.seconds);
    let seconds_of = |command: String| {
        let script = format!("{command} -d {seconds} -p {pid} -o out.svg > /dev/null");
        let (cost, _) = cost::measure(&script, tempfile::tempdir()?.path())?;
        anyhow::Ok(cost.seconds())
    };
    spread::heading(&format!("{seconds} s of Python at {HERTZ} Hz"), "bpfprof", "py-spy");
    let round = |_| {
        let theirs = seconds_of(format!("{} record --native -r {HERTZ}", spy.display()))?;
        Ok((seconds_of(format!("{ours} -F {HERTZ}"))?, theirs))
    };
    let pairs: Vec<(f64, f64)> = (0..args.rounds).map(round).collect::<Result<_>>()?;
    spread::row("seconds of CPU, BPF included", &pairs, Some(0.25));
    Ok(())
}
