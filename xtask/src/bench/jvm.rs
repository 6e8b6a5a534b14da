//! Measures what the JVM's frames cost: in the kernel against native ones, and in memory.

use std::path::Path;

use anyhow::Result;
use bpfprof_tests::java::{Javac, Jdk};
use bpfprof_tests::programs::DEEP;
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
    let on_first_cpu = |line: String| Running::spawn(&mut command(&format!("taskset -c 0 {line}")));
    let java = || {
        let flags = "-XX:-UsePerfData -Xbatch -XX:-Inline";
        on_first_cpu(format!("{home}/bin/java {flags} -cp {} Deep", within(&folder, ".")))
    };
    let native = || on_first_cpu(format!("{} 86400 {}", DEEP.path(), FRAMES - 3));
    let time_of = |_load: Running| walker::nanoseconds(&ours);
    spread::heading("BPF time a sample, ns", "Java", "native");
    let round = |_| Ok((time_of(java())?, time_of(native())?));
    let pairs: Vec<(f64, f64)> = (0..args.rounds).map(round).collect::<Result<_>>()?;
    spread::row(&format!("{FRAMES} frames"), &pairs, Some(2.0));

    let mebibytes = |load: Running| {
        let script = format!("{ours} -d {} -p {}", 2 * args.seconds, load.pid());
        anyhow::Ok(cost::measure(&script, folder.path())?.0.peak_bytes as f64 / cost::MEBIBYTE)
    };
    let javac = Javac::unpack();
    let compiling = || Running::start("sh", &["-c", &format!("echo; {}", javac.script(""))]);
    spread::heading("MiB that javac adds to a recording of a native program", "added", "allowed");
    let round = |_| Ok((mebibytes(compiling())? - mebibytes(native())?, MAX_ADDED_MEBIBYTES));
    let pairs: Vec<(f64, f64)> = (0..args.rounds).map(round).collect::<Result<_>>()?;
    spread::row("memory", &pairs, Some(1.0));
    Ok(())
}
