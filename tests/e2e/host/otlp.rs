//! The export over OTLP, to a real Collector and to a server that answers as a test tells it to.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bpfprof_tests::agent::{Agent, kept};
use bpfprof_tests::http::Mock;
use bpfprof_tests::otlp::{Collector, Sample};
use bpfprof_tests::programs::{ALPHA, CROWD, LABELS, TRACED};
use bpfprof_tests::{
    Folded, Running, assert_refused, bpfprof, record, scratch, sh, succeed, wait_until, within,
};
use serde_json::json;
use tempfile::TempDir;

/// A variable's name lacks the exporter's prefix, unless it starts with `OTEL`.
fn exporting(folder: &TempDir, variables: &[(&str, &str)], options: &str) -> Agent {
    let mut command = bpfprof(&[]);
    for (name, value) in variables {
        let prefix = if name.starts_with("OTEL") { "" } else { "OTEL_EXPORTER_OTLP_" };
        command.env(format!("{prefix}{name}"), value);
    }
    let options = format!("--output-dir {} {options}", within(folder, ""));
    Agent::start(command, &Vec::from_iter(options.split(' ')))
}

/// Asserts that the samples of the CPU have the stacks and the weights that `report` gives for a file or a folder.
fn assert_same_as_stored<'a>(samples: impl Iterator<Item = &'a Sample>, stored: &str) {
    let mut weights = BTreeMap::<String, [u64; 2]>::new();
    for sample in samples.filter(|sample| sample.kind == "samples count cpu nanoseconds") {
        weights.entry(sample.stack.clone()).or_default()[0] += sample.value;
    }
    let text = succeed(&mut bpfprof(&["report", stored, "--group-by", "none", "-o", "-"]));
    let text = text.replace("_[k]", "").replace("_[i]", "");
    for (frames, weight) in (Folded { text }).stacks() {
        weights.entry(frames.join(";")).or_default()[1] += weight;
    }
    assert!(!weights.is_empty());
    weights.retain(|_, [received, stored]| received != stored);
    assert!(weights.is_empty(), "{:?}", Vec::from_iter(weights.iter().take(20)));
}

fn cpu_ticks(running: &Running) -> u64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", running.pid())).unwrap();
    stat.split(' ').nth(13).unwrap().parse().unwrap()
}

/// The first interval is over the Collector's limit of 1 MiB, and waits in the spool for a second agent.
fn assert_all_arrives(mut collector: Collector, protocol: &str) {
    let (folder, crowd) = (scratch(), Running::start(&CROWD.path(), &["stacks", "22"]));
    let start = |options: &str| {
        exporting(
            &folder,
            &[("PROTOCOL", protocol)],
            &format!("--otlp http://{} {options}", collector.address),
        )
    };
    let (first, ticks) =
        (start(&format!("--interval 1h -F 4999 -p {}", crowd.pid())), cpu_ticks(&crowd));
    wait_until("the interval is large", || cpu_ticks(&crowd) > ticks + 600);
    assert!(first.stop().contains("1 left in the spool"));
    let agent = start(&format!("--interval 300ms -F 4999 -p {}", crowd.pid()));
    for _outage in 0..2 {
        collector.stop();
        wait_until("several wait", || agent.metric("bpfprof_spooled_intervals") >= 3.0);
        collector.start();
        wait_until("the spool is empty", || agent.metric("bpfprof_spooled_intervals") == 0.0);
    }
    let messages = agent.stop();
    assert!(messages.contains("0 left in the spool, 0 dropped"), "{messages}");
    let (requests, intervals) = (collector.finish(), kept(folder.path()));
    let with_samples = intervals.iter().filter(|profile| !profile.samples.is_empty());
    assert!(requests.len() > with_samples.count(), "no interval was divided");
    assert_same_as_stored(requests.iter().flatten(), &within(&folder, ""));
}

#[test]
#[ignore = "runs with `cargo xtask test --only servers`"]
fn collector_gets_everything_by_grpc_across_outages_and_over_its_limit() {
    assert_all_arrives(Collector::new("grpc", json!({"max_recv_msg_size_mib": 1})), "grpc");
}

#[test]
#[ignore = "runs with `cargo xtask test --only servers`"]
fn collector_gets_everything_by_http_across_outages_and_over_its_limit() {
    assert_all_arrives(
        Collector::new("http", json!({"max_request_body_size": 1 << 20})),
        "http/protobuf",
    );
}

#[test]
#[ignore = "runs with `cargo xtask test --only servers`"]
fn collector_gets_services_labels_and_spans_over_mutual_tls() {
    let keys = scratch();
    let script = "new() { name=$1; shift; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$name -keyout $name.key -out $name.pem \"$@\"; }
        new ca; new own -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    sh(&keys, script, &[]);
    let [ca, certificate, key] = ["ca.pem", "own.pem", "own.key"].map(|name| within(&keys, name));
    let named = Running::spawn(
        Command::new(LABELS.path())
            .envs([("OTEL_SERVICE_NAME", "checkout"), ("SECRET", "hunter2")]),
    );
    let traced = Running::spawn(Command::new(TRACED.path()).env_clear());
    for (receiver, protocol, compression) in
        [("grpc", "grpc", "none"), ("http", "http/protobuf", "gzip")]
    {
        let tls = json!({"tls": {"cert_file": certificate, "key_file": key, "client_ca_file": ca}});
        let (mut collector, folder) = (Collector::new(receiver, tls), scratch());
        collector.start();
        let variables = [
            ("ENDPOINT", &*format!("https://{}", collector.address)),
            ("PROFILES_PROTOCOL", protocol),
            ("COMPRESSION", compression),
            ("CERTIFICATE", &ca),
            ("CLIENT_CERTIFICATE", &certificate),
            ("CLIENT_KEY", &key),
            ("OTEL_SERVICE_NAME", "others"),
            ("OTEL_RESOURCE_ATTRIBUTES", "deployment.environment.name=a%2Cb"),
        ];
        let options = format!(
            "--otlp --off-cpu --label cloud.region=z --interval 400ms -F 499 -p {},{}",
            named.pid(),
            traced.pid()
        );
        let agent = exporting(&folder, &variables, &options);
        wait_until("several arrive", || agent.metric("bpfprof_pushed_intervals_total") >= 2.0);
        agent.stop();
        let samples = Vec::from_iter(collector.finish().into_iter().flatten());
        assert_same_as_stored(samples.iter(), &within(&folder, ""));
        let has = |sample: &Sample, pairs: &[(&str, &str)]| {
            pairs
                .iter()
                .all(|(key, value)| sample.attributes.get(*key).is_some_and(|own| own == value))
        };
        let of_go = [
            ("service.name", "checkout"),
            ("process.pid", &named.pid()),
            ("process.executable.name", "labels"),
            ("job", "few"),
        ];
        assert!(
            samples.iter().any(|sample| has(sample, &of_go) && sample.stack.contains("main.few"))
        );
        assert!(samples.iter().any(|sample| has(sample, &[("service.name", "others")])
            && sample.span == "b2".repeat(8)
            && sample.stack.contains("second_span")));
        assert!(samples.iter().any(|sample| has(sample, &[("thread.state", "sleeping")])
            && sample.kind.starts_with("off_cpu nanoseconds")));
        let host = sh("/", "uname -n", &[]);
        let of_all = [
            ("host.name", host.trim()),
            ("deployment.environment.name", "a,b"),
            ("cloud.region", "z"),
        ];
        assert!(samples.iter().all(|sample| has(sample, &of_all)));
        assert!(kept(folder.path()).iter().all(|profile| {
            !profile.strings.iter().any(|text| bpfprof_tests::text(text).contains("hunter2"))
        }));
    }
}

#[test]
#[ignore = "runs with `cargo xtask test --only servers`"]
fn collector_takes_a_file_of_the_format_as_a_request() {
    let mut collector = Collector::new("http", json!({}));
    collector.start();
    let recorded = record(&[
        "-e",
        "cpu-clock",
        "-o",
        "out.otlp",
        "--",
        "env",
        "OTEL_SERVICE_NAME=own",
        &ALPHA.path(),
        "0.5",
    ]);
    let post = "curl -sSf --noproxy '*' -H 'Content-Type: application/x-protobuf' --data-binary @out.otlp http://$0/v1development/profiles";
    sh(&recorded.folder, post, &[&collector.address]);
    let samples = collector.finish().remove(0);
    assert_same_as_stored(samples.iter(), &recorded.profile());
    let mut busy = samples.iter().filter(|sample| sample.stack.contains("alpha_work")).peekable();
    assert!(busy.peek().is_some() && busy.all(|sample| sample.attributes["service.name"] == "own"));
}

#[test]
fn only_what_the_specification_allows_is_sent_again_and_when_the_server_says() {
    // The second body is a partial success with one rejected profile.
    let answers = [
        ("503 X\r\nRetry-After: 2", ""),
        ("200 OK", "\n\x07\x08\x01\x12\x03odd"),
        ("500 X", "no s3cret-word"),
        ("200 OK", ""),
    ];
    let times = Arc::new(Mutex::new(Vec::new()));
    let arrivals = times.clone();
    let server = Mock::start(move |_, client| {
        let mut times = arrivals.lock().unwrap();
        let (status, body) = answers[times.len().min(3)];
        times.push(Instant::now());
        write!(
            client,
            "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )?;
        std::io::copy(client, &mut std::io::sink()).map(drop)
    });
    let (folder, target) = (scratch(), Running::start(&ALPHA.path(), &["600"]));
    let options = format!(
        "--otlp http://{}/base --header Team=a --interval 300ms -F 199 -p {}",
        server.address,
        target.pid()
    );
    let agent = exporting(&folder, &[("HEADERS", "Authorization=Bearer%20s3cret-word")], &options);
    wait_until("one is taken", || agent.metric("bpfprof_pushed_intervals_total") >= 1.0);
    let counts =
        ["bpfprof_push_retries_total", "bpfprof_dropped_intervals_total{reason=\"refused\"}"];
    assert_eq!(counts.map(|series| agent.metric(series)), [1.0, 2.0]);
    let (messages, times) = (agent.stop(), times.lock().unwrap().clone());
    assert!(times[1] - times[0] >= Duration::from_secs(2));
    assert!(
        messages.contains("rejected: odd")
            && messages.contains("500")
            && !messages.contains("s3cret"),
        "{messages}"
    );
    let head = server.heads()[0].to_lowercase();
    let lines = [
        "post /base/v1development/profiles ",
        "authorization: bearer s3cret-word",
        "team: a",
        "content-type: application/x-protobuf",
    ];
    assert!(lines.iter().all(|line| head.contains(line)), "{head}");
}

#[test]
fn the_endpoint_variable_starts_no_export_beside_another_destination() {
    let (server, folder, target) =
        (Mock::start(|_, _| Ok(())), scratch(), Running::start(&ALPHA.path(), &["600"]));
    let (url, options) = (
        format!("http://{}", server.address),
        format!("--interval 200ms -F 199 -p {}", target.pid()),
    );
    let agent = exporting(&folder, &[("ENDPOINT", &url)], &options);
    wait_until("several are stored", || kept(folder.path()).len() >= 2);
    assert!(agent.stop().contains(" recorded, 0 dropped") && server.heads().is_empty());

    // With no other destination it does. What that leaves in the spool is named when the address changes.
    let (spool, usual) = (within(&folder, ""), Vec::from_iter(options.split(' ')));
    let run = |url: &str| {
        let mut agent = bpfprof(&["agent", "-d", "0.3", "--spool-dir", &spool]);
        bpfprof_tests::text(
            &agent.args(&usual).env("OTEL_EXPORTER_OTLP_ENDPOINT", url).output().unwrap().stderr,
        )
    };
    let messages = run(&url);
    assert!(
        messages.contains("OTEL_EXPORTER_OTLP_PROTOCOL=grpc") && !server.heads().is_empty(),
        "{messages}"
    );
    assert!(run(&format!("{url}/other")).contains("wait for another address"));
    let mut json = bpfprof(&["agent"]);
    json.envs([
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*url),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
    ]);
    assert_refused(&json.output().unwrap(), 2, &["http/protobuf or grpc"]);
}
