use bpfprof_tests::browser::evaluate;
use bpfprof_tests::programs::{ALPHA, BLOCKS};
use bpfprof_tests::{Folded, Recorded, assert_refused, bpfprof, record, succeed};

/// Returns the stacks of the main thread, weighted by wall time.
fn wall(recorded: &Recorded) -> Folded {
    recorded.view(&["--value", "wall", "--interrupts", "inline"]).only(&["main"])
}

#[test]
fn a_quarter_of_computing_and_three_of_sleeping_or_of_a_lock_show_as_that() {
    for (how, function) in [("sleep", "doze"), ("lock", "wait_for_lock")] {
        let wall = wall(&record(&["--off-cpu", "--", &BLOCKS.path(), how, "2"]));
        // Time spent waiting for a CPU depends on the other tests, so it is left out.
        let whole = (wall.total() - wall.under(&["[waiting for CPU]"])) as f64;
        let computing = (wall.under(&["compute"]) - wall.under(&["compute", "[waiting for CPU]"]))
            as f64
            / whole;
        let blocked = wall.under(&[function, "[sleeping]"]) as f64 / whole;
        println!("{how}: {computing:.3} : {blocked:.3}");
        assert!((computing - 0.25).abs() < 0.05 && (blocked - 0.75).abs() < 0.05, "{wall}");
    }
}

#[test]
fn in_a_storm_of_switches_few_are_walked_and_the_total_stays_exact() {
    let recorded = record(&["--off-cpu", "--", "taskset", "-c", "0", &BLOCKS.path(), "storm", "2"]);
    let by_thread =
        recorded.view(&["--value", "wall", "--interrupts", "inline", "--group-by", "thread"]);
    let first =
        by_thread.weight_where(|frames| frames[0].starts_with("[thread blocks")) as f64 / 1e6;
    assert!(
        (wall(&recorded).under(&["doze", "[sleeping]"]) as f64 / 1e6 - 1.0).abs() < 0.01,
        "{by_thread}"
    );
    assert!((first - 2.0).abs() < 0.12, "{first}\n{by_thread}");
    assert!(
        wall(&recorded).under(&["trade"]) > 750_000 && recorded.total("sent") < 8000,
        "{by_thread}"
    );
}

#[test]
fn waiting_for_a_cpu_is_not_sleeping_and_the_page_has_each_value() {
    let recorded = record(&[
        "--off-cpu",
        "--",
        "taskset",
        "-c",
        "0",
        "sh",
        "-c",
        "$0 0.4 & $0 0.4; wait",
        &ALPHA.path(),
    ]);
    let off = recorded.view(&["--value", "off-cpu"]).only(&["alpha_work"]);
    assert!(
        off.under(&["[waiting for CPU]"]) > 500_000 && off.share_under(&["[sleeping]"]) < 0.02,
        "{off}"
    );
    assert!(!recorded.folded.text.contains("[waiting"));

    let page = recorded.folder.path().join("page.html");
    succeed(bpfprof(&["report", &recorded.profile(), "-o"]).arg(&page));
    let script = "const choice = document.getElementById('value');
        return ['cpu', 'off-cpu', 'wall'].map((value) => { choice.value = value; choice.dispatchEvent(new Event('change')); return view.root.weight; });";
    let totals = ["cpu", "off-cpu", "wall"].map(|value| recorded.view(&["--value", value]).total());
    assert_eq!(evaluate(&page, "", script), serde_json::json!(totals));
}

#[test]
fn a_value_that_was_not_recorded_is_refused() {
    assert_refused(
        &bpfprof(&["--value", "wall", "-d", "1", "-o", "-"]).output().unwrap(),
        2,
        &["--off-cpu"],
    );
}
