use bpfprof_tests::programs::ALPHA;
use bpfprof_tests::recording::{binary, plain};
use bpfprof_tests::{Recorder, Running};

use super::Setting;

#[test]
#[ignore = "needs 40 CPUs: runs in the many-cpus guest"]
fn the_static_binary_records_many_cpus_with_gaps_and_few_descriptors() {
    let files = bpfprof_tests::succeed(plain("find").args(["/", "-xdev", "-name", "*.so*"]));
    assert_eq!(files, "", "this guest holds nothing but busybox");
    let _gaps = [3, 4, 20].map(Setting::offline);
    let busy = ["5", "39"].map(|cpu| Running::start("taskset", &["-c", cpu, &ALPHA.path(), "600"]));
    let mut limited = plain("sh");
    limited.args(["-c", r#"ulimit -n 32 && exec "$0" "$@""#]).arg(binary());
    let recorded = Recorder::start_with(
        limited,
        &["-d", "3", "-F", "19", "-p", &busy[0].pid(), "-p", &busy[1].pid()],
    )
    .wait();
    let by_cpu = recorded.view(&["--group-by", "cpu"]);
    assert!(["[cpu 5]", "[cpu 39]"].iter().all(|cpu| by_cpu.along(&[cpu]) > 0), "{by_cpu}");
    assert!(by_cpu.share_under(&["alpha_work"]) > 0.5, "{by_cpu}");
}
