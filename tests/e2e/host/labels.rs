//! Go's pprof labels and OpenTelemetry's trace context.

use bpfprof_tests::agent::Agent;
use bpfprof_tests::labels::{assert_jobs, assert_labelled, assert_spans, record_running};
use bpfprof_tests::programs::{Go, LABELS, Program, TRACED};
use bpfprof_tests::pyroscope::Server;
use bpfprof_tests::{
    Recorder, Running, bpfprof, record, scratch, succeed, test_with_each_go, text, wait_until,
    within,
};

test_with_each_go!(two_handlers_of_a_server_have_their_shares);
fn two_handlers_of_a_server_have_their_shares(go: Go) {
    let server = Running::start(&Program::new("server", "server.go", "").built_by(go).path(), &[]);
    let recorded =
        record(&["-F", "1999", "-d", "2", "--group-by", "label:handler", "-p", &server.pid()]);
    let [search, cart] =
        ["search", "cart"].map(|name| recorded.folded.under(&[&format!("[handler={name}]")]));
    let share = search as f64 / (search + cart) as f64;
    println!("{go:?}: {search} to {cart}");
    assert!((0.71..0.79).contains(&share), "{}", recorded.folded);
    let only = |conditions: &[&str]| {
        recorded.view(&Vec::from_iter(conditions.iter().flat_map(|one| ["--where", one]))).total()
    };
    assert_eq!(
        [only(&["handler=cart"]), only(&["handler=cart", "handler=search"])],
        [cart, search + cart]
    );
    assert_eq!(
        [only(&["handler=cart", "process=server"]), only(&["handler=cart", "process=other"])],
        [cart, 0]
    );
    assert_eq!(only(&["handler="]), recorded.samples() - search - cart);
}

test_with_each_go!(a_stripped_or_externally_linked_program_has_its_labels);
fn a_stripped_or_externally_linked_program_has_its_labels(go: Go) {
    for (name, flags) in [
        ("labels-stripped", "-ldflags=-s"),
        ("labels-pie", "-buildmode=pie -ldflags=-linkmode=external"),
    ] {
        let program = Program::new(name, "labels.go", flags).built_by(go);
        assert_jobs(&record_running(&Running::start(&program.path(), &[])));
    }
}

#[test]
fn an_odd_label_stays_text_and_go_tool_pprof_reads_the_others() {
    let running = Running::start(&LABELS.path(), &[]);
    let recorded = record_running(&running);
    assert_labelled(&recorded, "long", &[("main.few", Some(&format!("{}…", "x".repeat(128))))]);
    let pid = running.pid();
    assert_labelled(&recorded, "pid", &[("main.many", Some(&pid))]);
    let by_pid = recorded.view(&["-U", "--group-by", "pid,label:pid"]);
    assert!(
        by_pid.under(&[&format!("[pid {pid}]"), "[pid=own: <b>?]", "main.few"]) > 20,
        "{by_pid}"
    );

    let mut pprof = Go::New.command();
    let traces = succeed(pprof.args([
        "tool",
        "pprof",
        "-traces",
        "-tagfocus=job=many",
        &recorded.profile(),
    ]));
    assert!(traces.contains("main.many") && !traces.contains("main.few"), "{traces}");
    let misspelt =
        bpfprof(&["report", &recorded.profile(), "--where", "job=fwe"]).output().unwrap();
    assert!(text(&misspelt.stderr).contains("among its values are few, many"));
    let misspelt =
        bpfprof(&["report", &recorded.profile(), "--group-by", "label:jbo"]).output().unwrap();
    let message = text(&misspelt.stderr);
    assert!(
        message.contains("no sample has the label jbo") && message.contains(" job,"),
        "{message}"
    );
}

#[test]
fn a_context_in_a_library_that_is_loaded_later_is_read() {
    let program = Program::new("traced-host", "traced.c", "-DWITHOUT_VARIABLE").path();
    for (name, flags) in [
        ("traced.so", "-shared -fPIC -DLIBRARY"),
        ("traced-descriptors.so", "-shared -fPIC -DLIBRARY -mtls-dialect=gnu2"),
    ] {
        let library = Program::new(name, "traced.c", flags).path();
        let mut running = Running::start(&program, &[&library]);
        let recorder =
            Recorder::start(&["-e", "cpu-clock", "-F", "999", "-d", "1.5", "-p", &running.pid()]);
        running.release();
        assert_spans(&recorder.wait());
    }
}

#[test]
fn pyroscope_gets_the_labels_and_the_span_but_not_the_trace() {
    let (server, folder) = (Server::start(), scratch());
    let targets = [LABELS, TRACED].map(|program| Running::start(&program.path(), &[]));
    let pids = targets.each_ref().map(Running::pid).join(",");
    let options = [
        "--interval",
        "500ms",
        "-F",
        "199",
        "-p",
        &pids,
        "--push",
        &server.url,
        "--spool-dir",
        &within(&folder, ""),
    ];
    let agent = Agent::start(bpfprof(&[]), &options);
    wait_until("several arrive", || agent.metric("bpfprof_pushed_intervals_total") >= 2.0);
    agent.stop();
    let mut found = std::collections::BTreeSet::new();
    for series in server.taken_series() {
        let labels = series.pprof.samples.iter().flat_map(|sample| &sample.labels);
        found.extend(
            labels.map(|label| format!("{}={}", series.text(label.key), series.text(label.text))),
        );
    }
    assert!(
        found.contains("job=few") && found.contains(&format!("span_id={}", "b2".repeat(8))),
        "{found:?}"
    );
    assert!(!found.iter().any(|label| label.starts_with("trace_id")), "{found:?}");
}
