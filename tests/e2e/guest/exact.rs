//! For the guest whose CPU counts instructions and signs return addresses.

use bpfprof_tests::programs::FIXED;
use bpfprof_tests::record;

#[test]
#[ignore = "needs a PMU that counts instructions: runs in the arm64-exact guest"]
fn instruction_counts_agree_between_runs() {
    let count = || {
        let recorded =
            record(&["-e", "instructions", "-c", "1000003", "--", &FIXED.path(), "20000000"]);
        println!("{}", recorded.messages);
        assert_eq!(recorded.figure("event_count"), recorded.samples() as f64 * 1_000_003.0);
        ["large", "small"].map(|function| recorded.folded.along(&["main", "both", function]) as f64)
    };
    let (first, second) = (count(), count());
    println!("samples in large and small: {first:?} and {second:?}");
    assert!(first[1] > 80.0 && (first[0] / first[1] - 3.0).abs() < 0.1, "{first:?}");
    assert!(
        (0..2).all(|index| (first[index] / second[index] - 1.0).abs() <= 0.02),
        "{first:?} {second:?}"
    );
}

#[test]
#[ignore = "needs pointer authentication: runs in the arm64-exact guest"]
fn signed_return_addresses_are_followed() {
    assert!(std::fs::read_to_string("/proc/cpuinfo").unwrap().contains(" paca"), "CANNOT RUN HERE");
    let recorded = record(&["-e", "cpu-clock", "--", &FIXED.path(), "5000000"]);
    recorded.folded.only(&["large"]).assert_mostly(1.0, &["main", "both", "large"]);
}
