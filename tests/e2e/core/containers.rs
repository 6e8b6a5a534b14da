use bpfprof_tests::container::Runtime;
use bpfprof_tests::programs::{ALPHA, BETA, GAMMA};
use bpfprof_tests::{Running, record};

#[test]
fn of_two_containers_and_the_host_only_the_one_asked_for_shows() {
    let runtime = Runtime::default();
    let (first, second) = (runtime.run_like_docker(ALPHA), runtime.run_like_docker(BETA));
    let _host = Running::start(&GAMMA.path(), &["600"]);
    for (id, asked, function) in
        [(&first.id, &first.id[..], "alpha_work"), (&second.id, &second.id[..8], "beta_work")]
    {
        let recorded =
            record(&["-d", "2", "-F", "499", "--container", asked, "--interrupts", "inline"]);
        let folded = &recorded.folded;
        assert_eq!(
            folded.share_under(&[&format!("[container {}]", &id[..12]), "app"]),
            1.0,
            "{folded}"
        );
        folded.assert_mostly(0.98, &["main", function]);
        assert!(
            recorded.total("sent") < recorded.total("runs") * 3 / 4,
            "the kernel does the filtering"
        );
    }
}
