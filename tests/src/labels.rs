//! What the samples of `labels.go` and `traced.c` must be labelled with.

use crate::{Recorded, Running, record, workload};

pub fn record_running(running: &Running) -> Recorded {
    let (seconds, hertz) = (workload(1.0, 4.0), workload(999.0, 99.0));
    record(&["-e", "cpu-clock", "-d", &seconds, "-F", &hertz, "-p", &running.pid()])
}

/// Asserts that each function's samples have its value of the label, and never another. The first few of a
/// process have none, since it is not yet known where they are.
#[track_caller]
pub fn assert_labelled(recorded: &Recorded, key: &str, functions: &[(&str, Option<&str>)]) {
    let folded = recorded.view(&["-U", "--group-by", &format!("label:{key}")]);
    let without = format!("[no {key}]");
    for (function, value) in functions {
        let group = value.map_or(without.clone(), |value| format!("[{key}={value}]"));
        let (all, right) = (folded.under(&[function]), folded.under(&[&group, function]));
        let unlabelled = value.map_or(0, |_| folded.under(&[&without, function]));
        assert!(
            all >= 20 && right + unlabelled == all && 4 * right >= 3 * all,
            "{function}\n{folded}"
        );
    }
}

#[track_caller]
pub fn assert_jobs(recorded: &Recorded) {
    assert_labelled(
        recorded,
        "job",
        &[("main.few", Some("few")), ("main.many", Some("many")), ("main.none", None)],
    );
    assert_labelled(recorded, "z", &[("main.few", None), ("main.many", Some("last"))]);
}

#[track_caller]
pub fn assert_spans(recorded: &Recorded) {
    for (key, [first, second]) in [
        ("trace_id", ["a1", "a2"].map(|byte| byte.repeat(16))),
        ("span_id", ["b1", "b2"].map(|byte| byte.repeat(8))),
    ] {
        let functions = [
            ("first_span", Some(&*first)),
            ("second_span", Some(&*second)),
            ("invalid_span", None),
            ("no_span", None),
        ];
        assert_labelled(recorded, key, &functions);
    }
}
