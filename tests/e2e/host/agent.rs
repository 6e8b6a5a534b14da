use std::process::Command;
use std::time::Duration;

use bpfprof_tests::agent::{Agent, kept, survive_outage};
use bpfprof_tests::container::Runtime;
use bpfprof_tests::programs::{ALPHA, BETA};
use bpfprof_tests::pyroscope::{Request, STALLED, Server};
use bpfprof_tests::recording::binary;
use bpfprof_tests::{
    Folded, Running, assert_refused, bpfprof, scratch, sh, succeed, target_dir, wait_until, within,
};
use tempfile::TempDir;

const SECRET: &str = "s3cret-word";

/// Starts an agent that pushes a busy process's profiles. Its folder and its target must outlive
/// it.
fn pushing(url: &str, options: &[&str]) -> (Agent, TempDir, Running) {
    let (folder, target, mut command) =
        (scratch(), Running::start(&ALPHA.path(), &["600"]), bpfprof(&[]));
    command.env("BPFPROF_TOKEN", SECRET);
    let usual = [
        "--interval",
        "200ms",
        "-F",
        "199",
        "-p",
        &target.pid(),
        "--push",
        url,
        "--spool-dir",
        &within(&folder, ""),
    ];
    (Agent::start(command, &[&usual, options].concat()), folder, target)
}

/// An interval's requests may arrive in any order, so those that have only interrupts are passed over.
fn first_request(server: &Server) -> Request {
    let has_task = |request: &Request| {
        request.series.iter().any(|series| series.labels["service_name"] != "interrupts")
    };
    wait_until("a request arrives", || server.requests().iter().any(has_task));
    server.requests().into_iter().find(has_task).unwrap()
}

#[test]
fn our_requests_are_like_those_of_pyroscopes_own_client() {
    let (theirs, ours, folder, runtime) =
        (Server::start(), Server::start(), scratch(), Runtime::default());
    let client = "import pyroscope, sys, time
pyroscope.configure(application_name='app', server_address=sys.argv[1], tenant_id='team', basic_auth_username='me', basic_auth_password=sys.argv[2], tags={'deployment_env': 'test'})
while time.process_time() < 0.6: pass
pyroscope.shutdown()";
    let mut python = Command::new(target_dir().join("runtimes/bin/python3"));
    succeed(
        python
            .args(["-c", client, &format!("{}/base", theirs.url), SECRET])
            .env("NO_PROXY", "127.0.0.1"),
    );

    let container = runtime.run_like_docker(BETA);
    std::fs::write(folder.path().join("password"), format!("{SECRET}\n")).unwrap();
    let options = format!(
        "--interval 500ms -F 199 --container {} --runtime-root {} --push {}/base/ --tenant team --user me --password-file {3}/password --label deployment.env=test --spool-dir {3}",
        container.id,
        runtime.root(),
        ours.url,
        folder.path().display()
    );
    let agent = Agent::start(bpfprof(&[]), &Vec::from_iter(options.split(' ')));
    let [theirs, ours] = [theirs, ours].map(|server| first_request(&server));
    agent.stop();
    let alike = |request: &Request| {
        let series = request
            .series
            .iter()
            .find(|series| series.labels["service_name"] != "interrupts")
            .unwrap();
        let kinds = series.pprof.sample_types.iter().chain(&series.pprof.period_type);
        (
            request.line.clone(),
            ["content-type", "content-encoding", "authorization", "x-scope-orgid"]
                .map(|name| request.headers[name].clone()),
            ["__name__", "deployment_env"].map(|name| series.labels[name].clone()),
            Vec::from_iter(
                kinds.map(|kind| format!("{} {}", series.text(kind.name), series.text(kind.unit))),
            ),
            Vec::from_iter(series.id.split('-').map(str::len)),
            series.pprof.time_nanos / 1_000_000_000_000_000,
            series.pprof.duration_nanos > 0 && series.pprof.period > 0,
        )
    };
    assert_eq!(alike(&ours), alike(&theirs));
    let series = ours.series.iter().find(|series| series.labels.contains_key("container")).unwrap();
    assert!(
        container.id.starts_with(&series.labels["service_name"])
            && series.labels["host"] == sh("/", "uname -n", &[]).trim()
    );
    series.folded().assert_mostly(0.8, &["main", "beta_work"]);
}

#[test]
fn every_interval_arrives_in_order_after_an_outage_and_a_kill() {
    assert!(survive_outage(binary(), "300ms", Duration::from_secs(3)) >= 6);
}

#[test]
fn a_busy_server_is_asked_again_and_a_refusal_is_reported_once_without_the_secret() {
    let server = Server::start();
    server.answer_with(429);
    let (agent, _folder, _target) = pushing(&server.url, &["-v"]);
    let first = first_request(&server);
    assert_eq!(first.headers["authorization"], format!("Bearer {SECRET}"));
    server.answer_with(503);
    wait_until("it tries again", || server.requests().len() >= 2);
    server.answer_with(401);
    wait_until("several are refused", || {
        agent.metric("bpfprof_dropped_intervals_total{reason=\"refused\"}") >= 3.0
    });
    let messages = agent.stop();
    assert!(
        messages.matches("refused a profile: 401").count() == 1 && !messages.contains(SECRET),
        "{messages}"
    );
    let (refused, busy): (Vec<_>, Vec<_>) =
        server.requests().into_iter().partition(|request| request.status == 401);
    assert!(
        busy.iter().chain(&refused[..1]).all(|request| request.series[0].id == first.series[0].id)
    );
    let keys = refused
        .iter()
        .map(|request| (request.series[0].pprof.time_nanos, &request.series[0].labels));
    assert!(keys.is_sorted_by(|a, b| a < b));
}

#[test]
fn a_stalled_server_holds_nothing_up_and_a_full_spool_counts_its_drops() {
    let server = Server::start();
    server.answer_with(STALLED);
    let (agent, _folder, _target) = pushing(&server.url, &["--spool-size", "1K"]);
    wait_until("some are dropped", || {
        agent.metric("bpfprof_dropped_intervals_total{reason=\"spool-full\"}") >= 3.0
    });
    assert!(
        agent.metric("bpfprof_push_retries_total") == 0.0
            && agent.metric("bpfprof_spooled_intervals") <= 4.0
    );
    assert!(agent.stop().contains("--spool-size"));
}

#[test]
fn tls_needs_a_trusted_server_and_can_show_our_own_certificate() {
    let folder = scratch();
    let script = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test \\
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE 2> log; cat cert key > both";
    sh(&folder, script, &[]);
    let script = "import http.server as h, ssl
class Take(h.BaseHTTPRequestHandler):
    def do_POST(self): self.rfile.read(int(self.headers['content-length'])); self.send_response(204); self.end_headers()
    def log_message(self, *_): pass
tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile='cert'); tls.load_cert_chain('both'); tls.verify_mode = ssl.CERT_REQUIRED
server = h.HTTPServer(('127.0.0.1', 0), Take); server.socket = tls.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True); server.serve_forever()";
    let server =
        Running::spawn(Command::new("/usr/bin/python3").args(["-c", script]).current_dir(&folder));
    let (url, both) = (format!("https://127.0.0.1:{}", server.first_line), within(&folder, "both"));
    let (agent, _spool, _target) = pushing(&url, &["--cert-file", &both]);
    wait_until("it fails", || agent.metric("bpfprof_push_retries_total") > 0.0);
    assert_eq!(agent.metric("bpfprof_pushed_intervals_total"), 0.0);
    let (agent, _spool, _target) = pushing(&url, &["--cert-file", &both, "--ca-file", &both]);
    wait_until("it succeeds", || agent.metric("bpfprof_pushed_intervals_total") > 0.0);
}

#[test]
fn the_folder_has_no_gaps_is_read_by_time_and_stays_in_bounds() {
    let folder = scratch();
    let mut target = Running::spawn(Command::new("sh").args([
        "-c",
        "echo; read go; $0 0.6; sleep 1; $1 0.6",
        &ALPHA.path(),
        &BETA.path(),
    ]));
    let path = within(&folder, "kept");
    let agent = Agent::start(
        bpfprof(&[]),
        &["--interval", "250ms", "-F", "499", "-p", &target.pid(), "--output-dir", &path],
    );
    assert_refused(
        &bpfprof(&["agent", "-p", &target.pid(), "--output-dir", &path]).output().unwrap(),
        1,
        &["another agent"],
    );
    target.release();
    target.wait();
    agent.stop();
    let profiles = kept(path.as_ref());
    assert!(
        profiles.len() >= 6
            && profiles
                .windows(2)
                .all(|pair| (pair[0].time_nanos + pair[0].duration_nanos - pair[1].time_nanos)
                    .abs()
                    < 5_000_000)
    );
    let report = |options: &[&str]| Folded {
        text: succeed(bpfprof(&["report", &path, "-o", "-"]).args(options)),
    };
    let all = report(&[]);
    assert!(
        ["alpha_work", "beta_work"]
            .iter()
            .all(|function| (260..340).contains(&all.under(&[function]))),
        "{all}"
    );
    let last_of_alpha =
        profiles.iter().rfind(|profile| profile.strings.contains(&b"alpha_work".to_vec())).unwrap();
    let between = last_of_alpha.time_nanos + last_of_alpha.duration_nanos;
    let offset = format!("{}ms", (between - profiles[0].time_nanos) / 1_000_000);
    let date = sh(
        "/",
        "date -u -d @$0 +%FT%T.%NZ",
        &[&format!("{}.{:09}", between / 1_000_000_000, between % 1_000_000_000)],
    );
    for moment in [&offset, date.trim()] {
        let [before, after] = ["--to", "--from"].map(|option| report(&[option, moment]));
        assert!(
            before.under(&["beta_work"]) == 0
                && after.under(&["beta_work"]) == all.under(&["beta_work"])
                && after.under(&["alpha_work"]) == 0
        );
    }

    sh(&path, "touch notes.pb.gz", &[]);
    let run = |limit: &[&str]| {
        succeed(
            bpfprof(&[
                "agent",
                "--interval",
                "100ms",
                "-d",
                "1",
                "--name",
                "no-such-name",
                "--output-dir",
                &path,
            ])
            .args(limit),
        )
    };
    run(&["--max-age", "700ms"]);
    assert!(report(&[]).text.is_empty() && kept(path.as_ref()).len() >= 3);
    run(&["--max-size", "1"]);
    assert_eq!(sh(&path, "ls -A | wc -l; ls notes*", &[]), "2\nnotes.pb.gz\n");
}

#[test]
fn wrong_options_are_refused_without_repeating_a_secret() {
    let refusal = |options: &[&str]| bpfprof(&["agent"]).args(options).output().unwrap();
    let output = refusal(&["--push", &format!("http://me:{SECRET}@127.0.0.1:1")]);
    assert_refused(&output, 2, &["--password-file"]);
    assert!(!bpfprof_tests::text(&output.stderr).contains(SECRET));
    assert_refused(&refusal(&[]), 2, &["--push", "--output-dir"]);
    assert_refused(
        &refusal(&["--push", "http://127.0.0.1:1", "--token-file", "/no/such"]),
        1,
        &["/no/such"],
    );
}
