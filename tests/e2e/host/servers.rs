//! Programs as Debian ships them, with no frame pointers.

use std::net::{TcpListener, TcpStream};
use std::process::Command;

use bpfprof_tests::{Recorded, Recorder, Running, record, scratch, sh, wait_until};

#[track_caller]
fn assert_whole(what: &str, recorded: &Recorded) {
    let complete = recorded.figure("complete_stacks");
    println!("{what}: {complete:.4} of {} stacks are complete", recorded.samples());
    assert!(
        recorded.samples() > 300 && complete >= 0.99,
        "{complete}\n{}",
        recorded.view(&["-U"]).only(&["[broken stack]"])
    );
}

/// Asserts that a server's stacks are complete under load. The script `server` must end by running
/// the server on port `$0`, and the script `load` is its client.
fn assert_complete_under_load(what: &str, server: &str, load: &str) {
    let (folder, port) =
        (scratch(), TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port());
    let mut command = Command::new("sh");
    let mut server = Running::spawn(
        command
            .args(["-ec", &format!("echo; {server} > log 2>&1"), &port.to_string()])
            .current_dir(&folder),
    );
    wait_until("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    let recorder = Recorder::start(&["-F", "999", "-p", &server.pid(), "--children"]);
    sh(&folder, load, &[&port.to_string()]);
    assert_whole(what, &recorder.stop());
    bpfprof_tests::running::signal(&server.child, rustix::process::Signal::INT);
    server.child.wait().unwrap();
}

#[test]
fn redis_under_redis_benchmark() {
    let server = "exec redis-server --bind 127.0.0.1 --port $0 --save ''";
    assert_complete_under_load(
        "Redis",
        server,
        "redis-benchmark -p $0 -q -n 60000 -t set,get,lpush,zadd",
    );
}

#[test]
fn nginx_under_wrk() {
    let server = r#"echo hello > index.html
        echo "daemon off; user root; worker_processes 1; pid pid; events {} http { access_log access; server { listen 127.0.0.1:$0; root .; } }" > conf
        exec nginx -p . -c conf -e stderr"#;
    assert_complete_under_load("nginx", server, "wrk -d 3 -t 1 -c 16 http://127.0.0.1:$0/");
}

#[test]
fn postgresql_under_pgbench() {
    let server = "bin=$(ls -d /usr/lib/postgresql/*/bin | tail -1); as_nobody='setpriv --reuid 65534 --regid 65534 --clear-groups'
        chown 65534 .; $as_nobody $bin/initdb --no-sync -A trust -U test data > log
        exec $as_nobody $bin/postgres -D data -p $0 -h 127.0.0.1 -k '' -F";
    let load = "export PGHOST=127.0.0.1 PGPORT=$0 PGUSER=test PGDATABASE=postgres
        until pg_isready -q; do sleep 0.1; done; pgbench -q -i; pgbench -T 3 -c 4";
    assert_complete_under_load("PostgreSQL", server, load);
}

#[test]
fn python_on_a_busy_script() {
    let script = "import json, re, time\nwhile time.process_time() < 2: re.findall(r'\\d+', json.dumps(sorted({str(n): [n / 3] for n in range(999)}.items())))";
    assert_whole("Python", &record(&["--", "/usr/bin/python3", "-c", script]));
}

#[test]
fn a_parallel_gcc_build() {
    let sources = bpfprof_tests::programs::source("");
    let script = "ls $0/[d-f]*.c $0/[s-v]*.c $0/*.cpp | xargs -P 4 -n 1 gcc -O2 -c -o /dev/null";
    assert_whole("gcc", &record(&["--", "sh", "-c", script, sources.to_str().unwrap()]));
}
