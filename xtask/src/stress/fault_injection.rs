//! Fault injection: trials that stop or kill bpfprof itself.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use bpfprof_tests::programs::{ALPHA, BETA, CROWD};
use bpfprof_tests::{Recorder, Running, bpfprof, scratch};
use rustix::process::Signal;

use super::Outcome;

/// While bpfprof is stopped, the records of mappings overflow, and then the process becomes another
/// program that is linked at the same addresses.
pub fn stopped() -> Outcome {
    let mut shell = Command::new("sh");
    let script = "echo; read go; $0 2 > /dev/null & $2 spawn 3; wait; exec $1 600";
    let mut target =
        Running::spawn(shell.args(["-c", script, &ALPHA.path(), &BETA.path(), &CROWD.path()]));
    let recorder = Recorder::start(&["-e", "cpu-clock", "-F", "4999", "-p", &target.pid()]);
    target.release();
    std::thread::sleep(Duration::from_millis(500));
    recorder.signal(Signal::STOP);
    std::thread::sleep(Duration::from_secs(5));
    recorder.signal(Signal::CONT);
    std::thread::sleep(Duration::from_secs(2));
    let recorded = recorder.stop();
    let counts =
        ["sent", "dropped", "skipped", "throttled", "multiplexed"].map(|name| recorded.total(name));
    let (due, [_, dropped, ..]) = (counts.iter().sum::<u64>(), counts);
    let (kept, lost, folded) =
        (recorded.samples(), recorded.figure("lost_samples") as u64, &recorded.folded);
    let wrong = folded.under(&["beta", "alpha_work"])
        + folded.under(&["alpha", "beta_work"])
        + folded.under(&["crowd", "alpha_work"]);
    let named_again = folded.under(&["beta", "main", "beta_work"]);
    let holds = kept + lost == due && dropped > 0 && recorded.warning("lost-mappings").is_some();
    (
        holds && wrong == 0 && named_again > 5000,
        format!(
            "{kept} kept + {lost} lost of {due} due; {wrong} wrong names, and {named_again} right after the rescan"
        ),
    )
}

/// Returns the ids of all BPF programs and maps in the kernel.
fn bpf_object_ids() -> BTreeSet<(i32, u32)> {
    const NEXT_ID_COMMANDS: [i32; 2] = [11, 12];
    let next = |command: i32, id: u32| {
        let mut request = [id, 0, 0];
        // SAFETY: the kernel writes the next id into the request, and nothing else.
        let result = unsafe {
            libc::syscall(libc::SYS_bpf, command, &raw mut request, size_of_val(&request))
        };
        (result == 0).then_some((command, request[1]))
    };
    NEXT_ID_COMMANDS
        .into_iter()
        .flat_map(|command| {
            std::iter::successors(next(command, 0), move |last| next(command, last.1))
        })
        .collect()
}

pub fn killed() -> Result<Outcome> {
    const KILLS: u32 = 100;
    let run = |folder: &tempfile::TempDir| {
        bpfprof(&[
            "-q",
            "--wakers",
            "--alloc",
            "--",
            "sh",
            "-c",
            "$0 0.15; echo done",
            &ALPHA.path(),
        ])
        .current_dir(folder)
        .stdout(Stdio::piped())
        .spawn()
    };
    let (before, start) = (bpf_object_ids(), Instant::now());
    let folder = scratch();
    run(&folder)?.wait_with_output()?;
    let (life, mut faults, mut with_output) = (start.elapsed(), Vec::new(), 0);
    for kill in 0..KILLS {
        let folder = scratch();
        let mut child = run(&folder)?;
        std::thread::sleep(life * kill / KILLS);
        child.kill()?;
        // A command that was left stopped would never close its output.
        let (sender, closed) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            sender.send(child.wait_with_output().map(|output| output.stdout))
        });
        if !closed.recv_timeout(Duration::from_secs(5)).is_ok_and(|said| {
            said.is_ok_and(|stdout| stdout.is_empty() || stdout.ends_with(b"done\n"))
        }) {
            faults.push(format!("the command did not finish at kill {kill}"));
        }
        for path in folder.path().read_dir()?.flatten().map(|entry| entry.path()) {
            let is_complete = match path.file_name().and_then(|name| name.to_str()) {
                Some("flamegraph.svg") => std::fs::read(&path)?.ends_with(b"</svg>\n"),
                Some("profile.pb.gz") => bpfprof(&["report"]).arg(&path).output()?.status.success(),
                _ => false,
            };
            with_output += 1;
            faults.extend(
                (!is_complete).then(|| format!("{} was left at kill {kill}", path.display())),
            );
        }
    }
    std::thread::sleep(Duration::from_secs(2));
    let left = bpf_object_ids().difference(&before).count();
    Ok((
        faults.is_empty() && left == 0,
        format!(
            "{KILLS} kills over {life:.2?}: {left} BPF objects left, {with_output} output files, faults: {faults:?}"
        ),
    ))
}

pub fn full_spool() -> Outcome {
    let (spooled, arrived) = bpfprof_tests::agent::drain_full_disk();
    (
        spooled > 0 && arrived == spooled,
        format!("{arrived} of {spooled} spooled intervals arrive, and then new ones"),
    )
}
