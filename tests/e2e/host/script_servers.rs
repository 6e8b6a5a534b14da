//! Real applications under load, with py-spy and rbspy as oracles.

use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::Mutex;

use bpfprof_tests::programs::source;
use bpfprof_tests::shares::assert_hottest_agree;
use bpfprof_tests::{Folded, Recorder, Running, scratch, sh, target_dir, wait_until, within};

/// A function is known to both profilers by its plain name and the name of its file.
type Key = (String, String);

/// Reads `Shop.report (shop.py:8)` and `block in report - /app/shop.rb:8` alike. A C method has no key.
fn key_of(frame: &str) -> Option<Key> {
    let (name, place) = frame.rsplit_once(" - ").or_else(|| frame.rsplit_once(" ("))?;
    let file = place.rsplit_once(':')?.0.rsplit('/').next()?;
    // rbspy has no path for code that was evaluated from a string.
    let file = if ["shop.ru", "shop.erb"].contains(&file) { "unknown" } else { file };
    let (block, method) = name.rsplit_once(" in ").unwrap_or(("", name));
    let plain = method.rsplit(['.', '#']).next()?;
    (!name.ends_with("[c function]")).then(|| (format!("{block} {plain}"), file.into()))
}

/// `server` runs in the folder of the applications, on port `$0`, and `spy` writes folded stacks of the
/// process `$0` to the file `theirs`. Both profilers watch the same seconds.
fn assert_agrees(server: &str, evaluator: &str, spy: &str) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let folder = scratch();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    // The oracles count a thread that waits for a CPU as running, so the client that it wakes must
    // not take its CPU.
    let script = format!("cp $1/shop.* .; echo; exec taskset -c 0 {server} > log 2>&1");
    let mut command = Command::new("sh");
    command.args(["-ec", &script, &port.to_string()]).arg(source("managed")).current_dir(&folder);
    let mut server = Running::spawn(&mut command);
    wait_until("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    // The oracles miss most of the time in system calls, so a request does much more than read and write.
    let url = format!("http://127.0.0.1:{port}/items/3000");
    assert!(sh(&folder, "curl --noproxy '*' -sf $0", &[&url]).contains("<li>Item 299: 93"));
    let worker = sh("/", "cat /proc/$0/task/$0/children; echo $0", &[&server.pid()]);
    let worker = worker.split_whitespace().next().unwrap();

    let _load =
        Running::start("sh", &["-c", "echo; exec taskset -c 1 wrk -t 1 -c 4 -d 600 $0", &url]);
    let recorder = Recorder::start(&["-F", "999", "--attach", "none", "-p", worker]);
    sh(
        &folder,
        &format!("taskset -c 1 $1/{spy} > /dev/null 2>&1"),
        &[worker, &within(target_dir(), "spies/bin")],
    );
    let recorded = recorder.stop();
    bpfprof_tests::running::signal(&server.child, rustix::process::Signal::INT);
    server.child.wait().unwrap();

    recorded.assert_complete(0.99);
    let inside = recorded.folded.only(&[evaluator]);
    let with_frames =
        inside.weight_where(|frames| frames.iter().any(|frame| frame.ends_with("_[j]")));
    println!("{:.4} of {} have script frames", inside.share(with_frames), inside.total());
    assert!(inside.share(with_frames) >= 0.99, "{inside}");
    let view = ["--frames", "script", "--lines", "--interrupts", "inline"];
    let ours = recorded.view(&view);
    let text = std::fs::read_to_string(folder.path().join("theirs")).unwrap();
    assert_hottest_agree(
        (&ours, &|frame| key_of(frame.strip_suffix("_[j]")?)),
        (&Folded { text }, &key_of),
    );
}

#[test]
#[ignore = "runs with `cargo xtask test --matrix`"]
fn matrix_flask_under_gunicorn_agrees_with_py_spy() {
    let spy = "py-spy record -p $0 -d 8 -r 200 -f raw -o theirs";
    assert_agrees("gunicorn -b 127.0.0.1:$0 shop:app", "_PyEval_EvalFrameDefault", spy);
}

#[test]
#[ignore = "runs with `cargo xtask test --matrix`"]
fn matrix_sinatra_under_puma_agrees_with_rbspy() {
    // If rbspy stops the process, it finds most of its time in the next read of a socket.
    let spy = "rbspy record -p $0 -d 8 -r 200 --on-cpu --nonblocking --format collapsed --file theirs --raw-file raw";
    assert_agrees("puma -e production -t 1:1 -b tcp://127.0.0.1:$0 shop.ru", "rb_vm_exec", spy);
}
