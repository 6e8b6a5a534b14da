//! Measures what the JVM's frames cost: in the kernel against native ones, and in memory.

use std::path::Path;

use anyhow::Result;
use bpfprof_tests::java::{Javac, Jdk};
use bpfprof_tests::{Running, within};

use super::{Args, cost, spread, walker};
use crate::shell::{CommandExt, command};

const FRAMES: u32 = 60;
const MAX_ADDED_MEBIBYTES: f64 = 20.0;

/// Each frame is a compiled method of its own, and none is inlined.
fn source() -> String {
    let step = |number| {
        format!(
            "static void step{number}(boolean stays) {{ step{}(stays); sink++; }}\n",
            number + 1
        )
    };
    format!(
        "public class Deep {{ static volatile int sink;
        {}
        static void step{FRAMES}(boolean stays) {{ if (stays) {{ System.out.println(); while (true) sink++; }} }}
        public static void main(String[] none) {{ for (int left = 99999; ; left--) step1(left == 0); }} }}",
        String::from_iter((1..FRAMES).map(step))
    )
}

pub fn compare(args: &Args, binary: &Path) -> Result<()> {
    let (ours, folder, home) =
        (binary.display().to_string(), tempfile::tempdir()?, Jdk::DEBIAN.home());
    std::fs::write(folder.path().join("Deep.java"), source())?;
    command(&format!("{home}/bin/javac Deep.java")).current_dir(&folder).run()?;
    let (java, here) = (format!("{home}/bin/java"), within(&folder, "."));
    let start = || {
        walker::on_first_cpu(&[
            &java,
            "-XX:-UsePerfData",
            "-Xbatch",
            "-XX:-Inline",
            "-cp",
            &here,
            "Deep",
        ])
    };
    spread::heading("BPF time a sample, ns", "runtime", "native");
    walker::compare_with_native(args, binary, "Java", FRAMES, start)?;

    let mebibytes = |load: Running| {
        let script = format!("{ours} -d {} -p {}", 2 * args.seconds, load.pid());
        anyhow::Ok(cost::measure(&script, folder.path())?.0.peak_bytes as f64 / cost::MEBIBYTE)
    };
    let javac = Javac::unpack();
    let compiling = || Running::start("sh", &["-c", &format!("echo; {}", javac.script(""))]);
    spread::heading("MiB that javac adds to a recording of a native program", "added", "allowed");
    let round = |_| {
        Ok((mebibytes(compiling())? - mebibytes(walker::native_load(FRAMES))?, MAX_ADDED_MEBIBYTES))
    };
    let pairs: Vec<(f64, f64)> = (0..args.rounds).map(round).collect::<Result<_>>()?;
    spread::row("memory", &pairs, Some(1.0));
    Ok(())
}
