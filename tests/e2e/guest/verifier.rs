//! What only an old kernel's verifier can refuse.

use bpfprof_tests::programs::DEEP;
use bpfprof_tests::recording::FEATURES_VARIABLE;
use bpfprof_tests::{Recorder, bpfprof};

/// No guest has Node, .NET or Erlang. Without tail calls, the probe has the steps of all runtimes.
#[test]
fn the_steps_of_every_runtime_are_accepted() {
    let mut command = bpfprof(&[]);
    command.env(FEATURES_VARIABLE, "tail-calls");
    let recorded =
        Recorder::start_with(command, &["-F", "99", "--", &DEEP.path(), "2", "5"]).wait();
    recorded.assert_complete(0.9);
}
