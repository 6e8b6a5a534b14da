use bpfprof_tests::container::{Bundle, Runtime};
use bpfprof_tests::programs::{ALPHA, BETA, GAMMA};
use bpfprof_tests::{Recorder, Running, assert_refused, bpfprof, random_id, record, workload};
use serde_json::json;

#[test]
fn of_two_containers_and_the_host_only_the_one_asked_for_shows() {
    let runtime = Runtime::default();
    let (first, second) = (runtime.run_like_docker(ALPHA), runtime.run_like_docker(BETA));
    let _host = Running::start(&GAMMA.path(), &["600"]);
    for (id, asked, function) in
        [(&first.id, &first.id[..], "alpha_work"), (&second.id, &second.id[..8], "beta_work")]
    {
        let recorded =
            record(&["-d", "2.5", "-F", "99", "--container", asked, "--interrupts", "inline"]);
        let folded = &recorded.folded;
        assert_eq!(
            folded.share_under(&[&format!("[container {}]", &id[..12]), "app"]),
            1.0,
            "{folded}"
        );
        folded.assert_mostly(0.95, &[function]);
        let stored = bpfprof_tests::sh("/", "zcat $0", &[&recorded.profile()]);
        let names = ["alpha_work", "beta_work", "gamma_work"];
        assert_eq!(
            Vec::from_iter(names.into_iter().filter(|name| stored.contains(name))),
            [function]
        );
        let unwanted = |total| (recorded.total(total) - recorded.samples()) as f64;
        assert!(unwanted("sent") < unwanted("runs") * 0.5, "the kernel does the filtering");
    }
}

/// Returns a bundle whose cgroup's name does not reveal its container.
fn bundle(program: bpfprof_tests::programs::Program, seconds: &str) -> Bundle {
    Bundle::new(program, seconds, &random_id()[..12])
}

#[test]
fn a_name_follows_its_container_through_an_exec_and_a_restart() {
    let runtime = Runtime::default();
    let (first, _other) = (bundle(ALPHA, "600"), runtime.run("db", bundle(ALPHA, "600")));
    std::fs::copy(BETA.path(), first.root().join("later")).unwrap();
    let first = runtime.run("web", first);
    let options = ["--runtime-root", runtime.root(), "-o", "/dev/null", "--format", "folded"];
    assert_refused(
        &bpfprof(&options).args(["--container", "wbe"]).output().unwrap(),
        1,
        &["wbe", "web", "db"],
    );

    let recorder = Recorder::start(&[
        "-e",
        "cpu-clock",
        "--runtime-root",
        runtime.root(),
        "--container",
        "web",
    ]);
    Running::spawn(&mut runtime.command(&["exec", "web", "/later", "0.5"])).wait();
    drop(first);
    runtime.run("web", bundle(GAMMA, &workload(1.0, 3.0))).process.wait();
    let recorded = recorder.stop();
    let folded = recorded.view(&["--interrupts", "inline"]);
    assert_eq!(folded.share_under(&["[container web]"]), 1.0, "{folded}");
    assert!(folded.under(&["alpha_work"]) > 0 && folded.under(&["beta_work"]) > 25, "{folded}");
    assert!(
        folded.under(&["gamma_work"]) + recorded.figure("lost_samples") as u64 > 70,
        "from its start: {folded}"
    );
}

#[test]
fn a_pod_is_all_of_its_containers() {
    let runtime = Runtime::default();
    let run = |program, pod: &str, name: &str| {
        let id = random_id();
        let mut bundle = Bundle::new(program, "600", &format!("cri-containerd-{id}.scope"));
        bundle.config["annotations"] = json!({
            "io.kubernetes.cri.sandbox-namespace": "prod",
            "io.kubernetes.cri.sandbox-name": pod,
            "io.kubernetes.cri.container-name": name,
        });
        runtime.run(&id, bundle)
    };
    let _running =
        [run(ALPHA, "shop", "app"), run(BETA, "shop", "proxy"), run(GAMMA, "mail", "app")];
    let options = ["-d", "1.5", "--runtime-root", runtime.root(), "--pod", "prod/shop"];
    let pod = record(&options).view(&["--group-by", "pod,container"]);
    assert!(
        pod.under(&["[pod prod/shop]", "[container prod/shop/app]", "alpha_work"]) > 0,
        "{pod}"
    );
    assert!(
        pod.under(&["[container prod/shop/proxy]", "beta_work"]) > 0
            && pod.under(&["gamma_work"]) == 0,
        "{pod}"
    );
    let one =
        record(&[&options[..], &["--container", "app"]].concat()).view(&["--interrupts", "inline"]);
    assert_eq!(one.share_under(&["[container prod/shop/app]"]), 1.0, "{one}");
}

#[test]
fn the_whole_machine_ranks_containers_that_came_and_went() {
    let runtime = Runtime::default();
    let recorder = Recorder::start(&["-e", "cpu-clock", "--runtime-root", runtime.root()]);
    let (short, long) =
        (format!("short-{}", &random_id()[..6]), format!("long-{}", &random_id()[..6]));
    // Under emulation, runc itself spends some seconds in each container's cgroup.
    runtime.run(&short, bundle(ALPHA, &workload(0.5, 2.5))).process.wait();
    runtime.run(&long, bundle(BETA, &workload(2.0, 10.0))).process.wait();
    let recorded = recorder.stop();
    assert!(
        recorded.folded.under(&[&format!("[container {short}]"), "app", "alpha_work"]) > 25,
        "{}",
        recorded.folded
    );
    let ranked = recorded.summary["containers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|container| container["name"].as_str().unwrap());
    assert_eq!(
        Vec::from_iter(ranked.filter(|name| *name == short || *name == long)),
        [&long, &short]
    );
}

#[test]
fn time_lost_to_a_cpu_limit_is_reported() {
    let runtime = Runtime::default();
    let mut limited = bundle(ALPHA, "600");
    limited.config["linux"]["resources"] = json!({"cpu": {"quota": 20_000, "period": 100_000}});
    let _container = runtime.run("slow", limited);
    let recorded =
        record(&["-d", "3", "--off-cpu", "--runtime-root", runtime.root(), "--container", "slow"]);
    // The limit throttles four fifths of the time, less what the container spends waiting for a
    // busy CPU.
    assert!((0.8..2.8).contains(&recorded.figure("throttled_seconds")), "{}", recorded.summary);
    assert!(recorded.warning("throttled").is_some());
    let waits = recorded.view(&["--state", "runnable"]);
    let throttled = waits.under(&["alpha_work", "[throttled]", "[waiting for CPU]"]) as f64 / 1e6;
    assert!(
        (throttled / recorded.figure("throttled_seconds") - 1.0).abs() < 0.25,
        "{waits}{}",
        recorded.summary
    );
}
