//! The agent against the limits of a Pyroscope server.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bpfprof_tests::agent::{Agent, kept};
use bpfprof_tests::programs::{ALPHA, CROWD};
use bpfprof_tests::pyroscope::{Limits, Series, Server};
use bpfprof_tests::{Folded, Running, bpfprof, scratch, succeed, wait_until, within};
use tempfile::TempDir;

fn pushing(server: &Server, folder: &TempDir, options: &str) -> Agent {
    let usual = ["--push", &server.url, "--output-dir", &within(folder, "")];
    Agent::start(bpfprof(&[]), &Vec::from_iter(usual.into_iter().chain(options.split(' '))))
}

fn total(series: &Series) -> i64 {
    series.pprof.samples.iter().map(|sample| sample.values[0]).sum()
}

/// Adds up one column of the stored profiles.
fn stored_total(folder: &TempDir, column: usize) -> i64 {
    let samples = kept(folder.path()).into_iter().flat_map(|profile| profile.samples);
    samples.map(|sample| sample.values[column]).sum()
}

#[test]
fn an_interval_past_the_limits_arrives_whole_and_once_although_the_agent_is_killed() {
    let limits = Limits {
        stacks: 100,
        burst_bytes: 24 << 10,
        bytes_per_second: 200 << 10,
        ..Limits::default()
    };
    let (server, folder) = (Server::with_limits(limits), scratch());
    let targets =
        [Running::start(&CROWD.path(), &["stacks", "12"]), Running::start(&ALPHA.path(), &["600"])];
    let pids = format!("{},{}", targets[0].pid(), targets[1].pid());
    server.answer_with(503);
    let recorder = pushing(&server, &folder, &format!("--interval 1h -F 4999 -p {pids}"));
    std::thread::sleep(Duration::from_millis(1500));
    recorder.stop();
    drop(targets);

    let idle = "--interval 1h --name no-such-name";
    server.answer_with(200);
    let first = pushing(&server, &folder, idle);
    wait_until("a part arrives", || server.taken_series().len() >= 3);
    server.answer_with(503);
    let retries = first.metric("bpfprof_push_retries_total");
    wait_until("it is held up", || first.metric("bpfprof_push_retries_total") > retries + 1.0);
    assert_eq!(first.metric("bpfprof_spooled_intervals"), 1.0);
    drop(first);
    server.answer_with(200);
    let second = pushing(&server, &folder, idle);
    wait_until("the rest arrives", || second.metric("bpfprof_pushed_intervals_total") == 1.0);
    second.stop();

    let (taken, statuses) = (
        server.taken_series(),
        BTreeSet::from_iter(server.requests().iter().map(|request| request.status)),
    );
    assert_eq!(Vec::from_iter(statuses), [200, 400, 429, 503]);
    assert_eq!(taken.iter().map(total).sum::<i64>(), stored_total(&folder, 1));
    let key = |series: &Series| (series.labels.clone(), series.pprof.time_nanos / 1_000_000);
    assert_eq!(BTreeSet::from_iter(taken.iter().map(key)).len(), taken.len());
    let stacks = |text: &str| {
        BTreeSet::from_iter(
            text.lines().map(|line| line.rsplit_once(' ').unwrap().0.replace("_[i]", "")),
        )
    };
    let sent = String::from_iter(taken.iter().map(|series| series.folded().text));
    let stored = succeed(&mut bpfprof(&[
        "report",
        &within(&folder, ""),
        "--group-by",
        "process",
        "-o",
        "-",
    ]));
    assert!(stacks(&sent) == stacks(&stored) && stacks(&sent).len() > 1000, "{sent}");
}

#[test]
fn data_that_is_too_old_gets_the_servers_setting_as_advice() {
    let (server, folder) =
        (Server::with_limits(Limits { age: Duration::ZERO, ..Limits::default() }), scratch());
    let target = Running::start(&ALPHA.path(), &["600"]);
    let agent = pushing(&server, &folder, &format!("--interval 200ms -F 199 -p {}", target.pid()));
    wait_until("it is refused", || {
        agent.metric("bpfprof_dropped_intervals_total{reason=\"refused\"}") >= 2.0
    });
    let messages = agent.stop();
    assert!(
        messages.matches("reject-older-than").count() == 1 && !messages.contains("--tenant"),
        "{messages}"
    );
}

#[test]
fn time_off_the_cpu_is_a_series_of_its_own() {
    let (server, folder) = (Server::start(), scratch());
    let targets = [
        Running::start("env", &["OTEL_SERVICE_NAME=idle", "sh", "-c", "echo; exec sleep 600"]),
        Running::start(&ALPHA.path(), &["600"]),
    ];
    let options =
        format!("--off-cpu --interval 300ms -F 199 -p {},{}", targets[0].pid(), targets[1].pid());
    let agent = pushing(&server, &folder, &options);
    wait_until("several arrive", || agent.metric("bpfprof_pushed_intervals_total") >= 4.0);
    agent.stop();
    let (mut totals, mut asleep) = (BTreeMap::<_, i64>::new(), Folded { text: String::new() });
    for series in server.taken_series() {
        let kind = &series.pprof.sample_types[0];
        let name =
            [&*series.labels["__name__"], series.text(kind.name), series.text(kind.unit)].join(":");
        if name.starts_with("off_cpu") && series.labels["service_name"] == "idle" {
            asleep.text += &series.folded().text;
        }
        *totals.entry(name).or_default() += total(&series);
    }
    let expected = [("off_cpu:off_cpu:nanoseconds", 2), ("process_cpu:cpu:nanoseconds", 1)];
    assert_eq!(
        totals,
        expected.map(|(name, column)| (name.to_owned(), stored_total(&folder, column))).into()
    );
    let recorded: i64 = kept(folder.path()).iter().map(|profile| profile.duration_nanos).sum();
    let share = asleep.total() as f64 / recorded as f64;
    assert!((0.97..1.01).contains(&share), "{share}\n{asleep}");
}
