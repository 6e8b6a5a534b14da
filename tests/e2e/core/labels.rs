use bpfprof_tests::Running;
use bpfprof_tests::labels::{assert_jobs, assert_spans, record_running};
use bpfprof_tests::programs::{LABELS, TRACED};

#[test]
fn a_sample_has_the_labels_of_its_goroutine_and_the_span_of_its_thread() {
    assert_jobs(&record_running(&Running::start(&LABELS.path(), &[])));
    assert_spans(&record_running(&Running::start(&TRACED.path(), &[])));
}
