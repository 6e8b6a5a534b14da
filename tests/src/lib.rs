//! The harness of the end-to-end tests: programs whose profile is known, a way to record them with
//! the release binary, and containers to put them in.

pub mod agent;
pub mod browser;
pub mod builds;
pub mod cgroup;
pub mod container;
pub mod disk;
pub mod folded;
pub mod heap;
pub mod http;
pub mod java;
pub mod labels;
pub mod managed;
pub mod otlp;
pub mod pprof;
pub mod programs;
pub mod pyroscope;
pub mod recording;
pub mod running;
pub mod scripts;
pub mod shares;
pub mod terminal;

pub use folded::Folded;
pub use recording::{Recorded, Recorder, bpfprof, record};
pub use running::Running;

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

pub fn target_dir() -> PathBuf {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    workspace.join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

pub fn in_guest() -> bool {
    std::env::var_os(programs::PREBUILT_VARIABLE).is_some()
}

/// Returns the size of a workload: the first number on the host, and the second in a guest, where
/// emulation makes everything slower. The bounds that a test asserts are the same in both.
pub fn workload(on_host: f64, emulated: f64) -> String {
    if in_guest() { emulated } else { on_host }.to_string()
}

/// Creates a temporary folder that other users can read.
pub fn scratch() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).unwrap();
    folder
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Runs a program that must succeed, and returns its standard output.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output();
    let output = output.unwrap_or_else(|error| {
        panic!("CANNOT RUN HERE: {command:?}: {error}; use `cargo xtask test`")
    });
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, text(&output.stderr));
    text(&output.stdout)
}

/// Asserts that bpfprof refused with one error that has each of `words`, and did not sample.
#[track_caller]
pub fn assert_refused(output: &Output, status: i32, words: &[&str]) {
    let message = text(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{message}");
    assert!(message.starts_with("error: ") && message.matches("error: ").count() == 1, "{message}");
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} in {message}");
    assert!(!message.contains("Sampled") && output.stdout.is_empty(), "{message}");
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(180);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Runs a shell script in `folder`, which must succeed. `$0`, `$1` and so on are the `words`.
#[track_caller]
pub fn sh(folder: impl AsRef<Path>, script: &str, words: &[&str]) -> String {
    succeed(Command::new("sh").args(["-ec", script]).args(words).current_dir(folder))
}

/// Returns the path of `name` in `folder`, as text for an argument.
pub fn within(folder: impl AsRef<Path>, name: &str) -> String {
    folder.as_ref().join(name).to_str().unwrap().to_owned()
}

/// Returns 64 random hexadecimal digits, as in a container's id.
pub fn random_id() -> String {
    let mut bytes = [0; 32];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::INSECURE).unwrap();
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
