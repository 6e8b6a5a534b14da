//! A running agent, and the outage that both the tests and the benchmark put one through.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;

use prost::Message;
use rustix::process::Signal;

use crate::disk::SmallDisk;
use crate::programs::ALPHA;
use crate::pyroscope::{DOWN, Server, proto};
use crate::{Running, running, scratch, wait_until};

pub struct Agent {
    pub child: Child,
    messages: BufReader<ChildStderr>,
    address: String,
}

impl Agent {
    /// Starts an agent with `command`, which must run bpfprof. Returns once it is sampling.
    pub fn start(mut command: Command, arguments: &[&str]) -> Self {
        command.args(["agent", "--metrics", "127.0.0.1:0"]).args(arguments);
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let (mut messages, mut text) =
            (BufReader::new(child.stderr.take().unwrap()), String::new());
        while !text.contains("note: profiling ") {
            assert!(messages.read_line(&mut text).unwrap() > 0, "{text}");
        }
        let address = text.split_once("http://").unwrap().1.split('/').next().unwrap().into();
        Self { child, messages, address }
    }

    pub fn metric(&self, series: &str) -> f64 {
        let mut socket = std::net::TcpStream::connect(&self.address).unwrap();
        socket.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
        let page = std::io::read_to_string(socket).unwrap();
        page.lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
            .unwrap_or_else(|| panic!("no {series} in {page}"))
    }

    /// Stops the agent, and returns what it printed.
    pub fn stop(mut self) -> String {
        running::signal(&self.child, Signal::TERM);
        let mut text = String::new();
        self.messages.read_to_string(&mut text).unwrap();
        assert!(self.child.wait().unwrap().success(), "{text}");
        text
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Returns the profiles in an agent's folder, the oldest first. One that the agent removes
/// meanwhile is skipped.
pub fn kept(folder: &Path) -> Vec<proto::Profile> {
    let read = |path: std::path::PathBuf| {
        let mut bytes = Vec::new();
        flate2::read::GzDecoder::new(std::fs::File::open(path).ok()?)
            .read_to_end(&mut bytes)
            .unwrap();
        proto::Profile::decode(&*bytes).ok()
    };
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut profiles = Vec::from_iter(
        paths.filter(|path| path.to_str().unwrap().ends_with("Z.pb.gz")).filter_map(read),
    );
    profiles.sort_by_key(|profile| profile.time_nanos);
    profiles
}

/// Stops the server, and meanwhile kills the agent and starts another. Asserts that every finished
/// interval then arrives, once and in order, and returns how many there were.
pub fn survive_outage(binary: &Path, interval: &str, outage: Duration) -> usize {
    let (server, folder, target) =
        (Server::start(), scratch(), Running::start(&ALPHA.path(), &["600"]));
    let options = [
        "--interval",
        interval,
        "-F",
        "99",
        "-p",
        &target.pid(),
        "--push",
        &server.url,
        "--output-dir",
        folder.path().to_str().unwrap(),
    ];
    let start = || Agent::start(crate::recording::plain(binary), &options);
    let first = start();
    wait_until("an interval arrives", || first.metric("bpfprof_pushed_intervals_total") > 0.0);
    server.answer_with(DOWN);
    std::thread::sleep(outage / 2);
    drop(first);
    let second = start();
    std::thread::sleep(outage / 2);
    assert!(
        second.metric("bpfprof_spooled_intervals") >= 3.0
            && second.metric("bpfprof_push_retries_total") >= 1.0
    );
    server.answer_with(200);
    wait_until("the spool is empty", || second.metric("bpfprof_spooled_intervals") == 0.0);
    let messages = second.stop();
    assert!(messages.contains("0 left in the spool, 0 dropped"), "{messages}");

    let (taken, finished) = (server.taken(), kept(folder.path()));
    assert!(taken.is_sorted_by(|a, b| a < b), "{taken:?}");
    assert!(
        finished
            .iter()
            .all(|profile| profile.samples.is_empty() || taken.contains(&profile.time_nanos)),
        "{taken:?}"
    );
    finished.len()
}

/// Fills a small disk with a spool during an outage, and then starts an agent on it while the server is
/// up. Returns how many intervals were spooled, and how many of those the server then got.
pub fn drain_full_disk() -> (usize, usize) {
    let (server, folder, target) =
        (Server::start(), scratch(), Running::start(&ALPHA.path(), &["600"]));
    let disk = SmallDisk::mount(folder.path(), "24k");
    let options = [
        "--interval",
        "200ms",
        "-F",
        "99",
        "-p",
        &target.pid(),
        "--push",
        &server.url,
        "--spool-dir",
        &disk.path,
    ];
    let start = || Agent::start(crate::bpfprof(&[]), &options);
    server.answer_with(503);
    let first = start();
    wait_until("the disk is full", || {
        first.metric("bpfprof_dropped_intervals_total{reason=\"disk\"}") > 0.0
    });
    let spooled = first.metric("bpfprof_spooled_intervals") as usize;
    drop(first);
    server.answer_with(200);
    let restart = std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos() as i64;
    let second = start();
    wait_until("a new interval arrives", || server.taken().iter().any(|time| *time > restart));
    second.stop();
    (spooled, server.taken().iter().filter(|time| **time < restart).count())
}
