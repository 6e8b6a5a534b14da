//! The frames of Debian's JVM, which the BPF program walks.

use bpfprof_tests::java::{Jdk, assert_chain, busy_thread, plain};

#[test]
fn a_compiled_method_has_its_inlined_leaf_and_its_interpreted_callers() {
    assert_chain(&Jdk::DEBIAN.record("chain", ""), "_[i]");
}

#[test]
fn short_methods_keep_their_callers() {
    let flags = "-XX:CompileCommand=quiet -XX:CompileCommand=exclude,Calls$B*::*";
    let recorded = Jdk::DEBIAN.record("edges", flags);
    let busy = plain(&busy_thread(&recorded, &["-U"]));
    busy.assert_mostly(0.98, &["call_stub", "Calls.main", "Calls.edges"]);
    busy.only(&["Calls$Box.area"])
        .assert_mostly(1.0, &["Calls.edges", "Calls.areas", "Calls$Box.area"]);
}
