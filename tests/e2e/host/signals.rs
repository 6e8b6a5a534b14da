//! Signals once sampling has ended, and the signal settings that bpfprof inherits.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use bpfprof_tests::http::Mock;
use bpfprof_tests::programs::ALPHA;
use bpfprof_tests::recording::{binary, plain};
use bpfprof_tests::{
    Folded, Recorder, bpfprof, running, scratch, sh, succeed, text, wait_until, within,
};
use rustix::fs::{Mode, OFlags};
use rustix::process::Signal;

use super::debug_files::prepared;

#[test]
fn a_signal_while_naming_ends_a_download_and_everything_is_written() {
    let server = Mock::start(|_, client| {
        client.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 9999999\r\n\r\n")?;
        loop {
            client.write_all(b"x")?;
            std::thread::sleep(Duration::from_millis(100));
        }
    });
    let (folder, mut command) = (prepared("strip --strip-debug app"), bpfprof(&[]));
    command.env("DEBUGINFOD_URLS", &server.address).env("DEBUGINFOD_MAXTIME", "3600");
    command.env("DEBUGINFOD_CACHE_PATH", within(&folder, "cache"));
    let mut recorder = Recorder::start_with(command, &["--", &within(&folder, "app"), "0.3"]);
    recorder.wait_for_message("debuginfod: 0 KiB of");
    let recorded = recorder.stop();
    recorded.folded.assert_mostly(0.9, &["main", "digest"]);
    assert!(recorded.messages.contains("a signal cut it short"), "{}", recorded.messages);
    assert_eq!(sh(&folder, "find cache -type f", &[]), "");
}

#[test]
fn a_signal_ends_the_wait_for_a_pipe_and_a_second_one_ends_everything() {
    for (signals, status) in [(&[Signal::TERM][..], 125), (&[Signal::INT, Signal::HUP], 129)] {
        let folder = scratch();
        sh(&folder, "mkfifo stalled.svg", &[]);
        let pipe = rustix::fs::open(
            within(&folder, "stalled.svg"),
            OFlags::RDWR | OFlags::NONBLOCK,
            Mode::empty(),
        )
        .unwrap();
        while rustix::io::write(&pipe, &[0; 4096]).is_ok() {}
        let mut command =
            bpfprof(&["-q", "-o", "stalled.svg", "-o", "kept.pb.gz", "--", &ALPHA.path(), "0.2"]);
        let child = command
            .current_dir(&folder)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        wait_until("the profile is stored", || folder.path().join("kept.pb.gz").exists());
        for signal in signals {
            running::signal(&child, *signal);
            std::thread::sleep(Duration::from_millis(200));
        }
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{}", text(&output.stderr));
        assert_eq!(
            text(&output.stderr).contains("cannot write stalled.svg: a signal"),
            signals.len() == 1
        );
        let text = succeed(bpfprof(&["report", "kept.pb.gz", "-o", "-"]).current_dir(&folder));
        Folded { text }.assert_mostly(0.9, &["main", "alpha_work"]);
    }
}

#[test]
fn a_command_has_the_signal_settings_that_it_would_have_without_us_and_its_status_arrives() {
    let with_odd_settings = |mut command: Command| {
        // SAFETY: these calls are safe between fork and exec.
        unsafe {
            command.pre_exec(|| {
                let mut blocked = std::mem::zeroed();
                for signal in [libc::SIGCHLD, libc::SIGINT, libc::SIGPIPE, libc::SIGXFSZ] {
                    libc::signal(signal, libc::SIG_IGN);
                    libc::sigaddset(&mut blocked, signal);
                }
                libc::sigprocmask(libc::SIG_BLOCK, &blocked, std::ptr::null_mut());
                Ok(())
            });
        }
        succeed(&mut command)
    };
    let (own, folder) = (["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"], scratch());
    let [mut alone, mut profiled] = [plain("env"), plain(binary())];
    alone.args(own);
    profiled.args(["-q", "--"]).args(own).current_dir(&folder);
    assert_eq!(with_odd_settings(profiled), with_odd_settings(alone));
}
