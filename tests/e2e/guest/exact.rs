//! For the guest whose CPU counts instructions and signs return addresses.

use bpfprof_tests::programs::FIXED;
use bpfprof_tests::record;

#[test]
#[ignore = "needs a PMU that counts instructions: runs in the arm64-exact guest"]
fn instruction_counts_agree_between_runs() {
    let count = || {
        // QEMU reports an overflow only at the next timer tick, which is 4 million instructions. While bpfprof
        // starts on the same CPU, a few samples so land on the other task, and the run must be long beside that.
        let recorded =
            record(&["-e", "instructions", "-c", "5000011", "--", &FIXED.path(), "200000000"]);
        assert_eq!(recorded.figure("event_count"), recorded.samples() as f64 * 5_000_011.0);
        let large = recorded.folded.share(recorded.folded.along(&["main", "both", "large"]));
        assert!(
            (large - 0.75).abs() < 0.03 && recorded.figure("lost_samples") == 0.0,
            "{}",
            recorded.messages
        );
        recorded.figure("event_count")
    };
    let (first, second) = (count(), count());
    println!("instructions: {first} and {second}");
    assert!(first > 1e9 && (first / second - 1.0).abs() <= 0.02, "{first} and {second}");
}

#[test]
#[ignore = "needs pointer authentication: runs in the arm64-exact guest"]
fn signed_return_addresses_are_followed() {
    assert!(std::fs::read_to_string("/proc/cpuinfo").unwrap().contains(" paca"), "CANNOT RUN HERE");
    let recorded = record(&["-e", "cpu-clock", "--", &FIXED.path(), "5000000"]);
    recorded.folded.only(&["large"]).assert_mostly(1.0, &["main", "both", "large"]);
}
