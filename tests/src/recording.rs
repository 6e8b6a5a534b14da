//! Runs the release binary.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::OnceLock;

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::folded::MIN_SAMPLES;
use crate::{Folded, running, scratch, succeed, target_dir};

/// Names the binary to test. Without it, the tests build one.
pub const BINARY_VARIABLE: &str = "BPFPROF_TEST_BINARY";

/// Lists the features of the kernel that bpfprof is to do without.
pub const FEATURES_VARIABLE: &str = "BPFPROF_TEST_WITHOUT";

pub fn binary() -> &'static Path {
    static BINARY: OnceLock<PathBuf> = OnceLock::new();
    BINARY.get_or_init(|| {
        assert!(
            rustix::process::geteuid().is_root(),
            "CANNOT RUN HERE: these tests need root; use `cargo xtask test`"
        );
        std::env::var_os(BINARY_VARIABLE).map(PathBuf::from).unwrap_or_else(|| {
            let mut cargo = Command::new(env!("CARGO"));
            succeed(
                cargo
                    .args(["build", "--release", "--package", "bpfprof"])
                    .current_dir(env!("CARGO_MANIFEST_DIR")),
            );
            target_dir().join("release/bpfprof")
        })
    })
}

/// Returns a command for `program`, with none of the variables that change what bpfprof does.
pub fn plain(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    for variable in ["SUDO_UID", "SUDO_GID", "SUDO_USER", "DEBUGINFOD_URLS", "BPFPROF_LOG"] {
        command.env_remove(variable);
    }
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"OTEL_"))
    {
        command.env_remove(name);
    }
    for proxy in ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"] {
        command.env_remove(proxy).env_remove(proxy.to_lowercase());
    }
    // SAFETY: setting a disposition is safe between fork and exec. Under nohup it would be ignored.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGHUP, libc::SIG_DFL);
            Ok(())
        });
    }
    command.stdin(Stdio::null());
    command
}

pub fn bpfprof(arguments: &[&str]) -> Command {
    let mut command = plain(binary());
    command.args(arguments);
    command
}

/// Runs a recording to its end.
#[track_caller]
pub fn record(arguments: &[&str]) -> Recorded {
    Recorder::start(arguments).wait()
}

/// A recording under way.
pub struct Recorder {
    pub child: Child,
    messages: BufReader<ChildStderr>,
    earlier_messages: String,
    folder: Option<TempDir>,
}

impl Recorder {
    /// Returns once sampling has started.
    #[track_caller]
    pub fn start(arguments: &[&str]) -> Self {
        Self::start_with(bpfprof(&[]), arguments)
    }

    /// Like [`Self::start`], where `command` runs bpfprof, perhaps through other programs.
    ///
    /// Debug messages are turned on by `BPFPROF_LOG` and not by `-v`, which would load a BPF program
    /// that users do not run.
    #[track_caller]
    pub fn start_with(mut command: Command, arguments: &[&str]) -> Self {
        let folder = scratch();
        std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o777))
            .unwrap();
        command
            .env("BPFPROF_LOG", "debug")
            .args("-o out.folded -o out.svg -o out.pb.gz --summary out.json".split(' '))
            .args(arguments);
        let mut child = command
            .current_dir(&folder)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let messages = BufReader::new(child.stderr.take().unwrap());
        let mut recorder =
            Self { child, messages, earlier_messages: String::new(), folder: Some(folder) };
        recorder.wait_for_message("sampling has started");
        recorder
    }

    /// Returns once bpfprof has printed a line that has `words`.
    #[track_caller]
    pub fn wait_for_message(&mut self, words: &str) {
        while !self.earlier_messages.contains(words) {
            let length = self.messages.read_line(&mut self.earlier_messages).unwrap();
            assert!(length > 0, "no {words} in {}", self.earlier_messages);
        }
    }

    /// Returns the pids of bpfprof's children that run this worker.
    pub fn workers(&self, subcommand: &str) -> Vec<String> {
        let read = |path: PathBuf| std::fs::read_to_string(path).unwrap_or_default();
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap();
        let children =
            String::from_iter(threads.flatten().map(|thread| read(thread.path().join("children"))));
        let is_worker =
            |pid: &&str| read(format!("/proc/{pid}/cmdline").into()).contains(subcommand);
        children.split_whitespace().filter(is_worker).map(str::to_owned).collect()
    }

    pub fn signal(&self, signal: Signal) {
        running::signal(&self.child, signal);
    }

    #[track_caller]
    pub fn stop(self) -> Recorded {
        self.signal(Signal::INT);
        self.wait()
    }

    #[track_caller]
    pub fn wait(self) -> Recorded {
        self.wait_for_status(0)
    }

    #[track_caller]
    pub fn wait_for_status(mut self, status: i32) -> Recorded {
        let mut messages = std::mem::take(&mut self.earlier_messages);
        self.messages.read_to_string(&mut messages).unwrap();
        assert_eq!(self.child.wait().unwrap().code(), Some(status), "{messages}");
        let folder = self.folder.take().unwrap();
        let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
        let summary = serde_json::from_str(&read("out.json")).unwrap();
        Recorded { folded: Folded { text: read("out.folded") }, summary, messages, folder }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Recorded {
    pub folded: Folded,
    pub summary: Value,
    /// What bpfprof wrote to standard error.
    pub messages: String,
    pub folder: TempDir,
}

impl Recorded {
    pub fn profile(&self) -> String {
        self.folder.path().join("out.pb.gz").to_str().unwrap().to_owned()
    }

    /// Returns the stored profile as `report` folds it with these options.
    #[track_caller]
    pub fn view(&self, options: &[&str]) -> Folded {
        Folded {
            text: succeed(
                bpfprof(&["report", &self.profile(), "--format", "folded"]).args(options),
            ),
        }
    }

    /// Returns one number of the summary, as in `shares/kernel`. A share needs enough samples.
    #[track_caller]
    pub fn figure(&self, path: &str) -> f64 {
        if ["complete_stacks", "named_frames"].contains(&path) || path.contains("share") {
            assert!(self.samples() >= MIN_SAMPLES, "too few samples for {path}: {}", self.summary);
        }
        let value = self.summary.pointer(&format!("/{path}")).and_then(Value::as_f64);
        value.unwrap_or_else(|| panic!("no {path} in {}", self.summary))
    }

    /// Asserts that at least this share of the stacks is complete.
    #[track_caller]
    pub fn assert_complete(&self, share: f64) {
        let (found, errors) = (self.figure("complete_stacks"), &self.summary["unwind_errors"]);
        let broken = self.folded.only(&["[broken stack]"]);
        assert!(
            found >= share,
            "only {found:.3} of {} stacks are complete: {errors}\n{broken}",
            self.samples()
        );
    }

    pub fn mebibytes(&self) -> f64 {
        self.figure("overhead/peak_rss_bytes") / f64::from(1 << 20)
    }

    pub fn samples(&self) -> u64 {
        self.figure("samples") as u64
    }

    pub fn warning(&self, code: &str) -> Option<&str> {
        self.summary["warnings"].as_array()?.iter().find(|warning| warning["code"] == code)?["message"]
            .as_str()
    }

    /// Returns one of the BPF program's counters from the debug messages, such as `sent`.
    pub fn total(&self, name: &str) -> u64 {
        let totals = self.messages.lines().find(|line| line.contains("Totals")).unwrap();
        totals
            .split_once(&format!(" {name}: "))
            .unwrap()
            .1
            .split([',', ' '])
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }
}
