//! The frames of the JVM, with no flag and no attach.

use std::process::Command;

use bpfprof_tests::java::{Jdk, assert_chain, built, busy_thread, frame_at, plain, record_running};
use bpfprof_tests::programs::source;
use bpfprof_tests::{Folded, Recorded, Running, bpfprof, record, sh, succeed, test_with_each_jdk};

/// Returns the stacks of the busy thread, nearly all of which must be complete and have `Calls.main`.
#[track_caller]
fn main_thread(recorded: &Recorded) -> Folded {
    let busy = plain(&recorded.view(&["-U", "--group-by", "none"]).only(&["JavaMain"]));
    recorded.assert_complete(0.99);
    busy.assert_mostly(0.99, &["call_stub", "Calls.main"]);
    busy
}

fn commands(commands: &[&str]) -> String {
    String::from_iter(
        ["quiet"].iter().chain(commands).map(|command| format!("-XX:CompileCommand={command} ")),
    )
}

test_with_each_jdk!(a_chain_has_every_method_and_line);
fn a_chain_has_every_method_and_line(jdk: Jdk) {
    let mut running = jdk.start("chain", "");
    let recorded = record_running(&running, &["--attach", "all"]);
    assert_chain(&recorded, "_[i]");
    let runtime = &recorded.summary["runtimes"][0];
    assert!(runtime["version"].as_str().unwrap().starts_with(&jdk.0.to_string()), "{runtime}");
    // An attach would have started the JVM's listener.
    assert!(!sh("/", "cat /proc/$0/task/*/comm", &[&running.pid()]).contains("Attach"));
    assert_eq!(running.kill_and_read(), "");
    assert_chain(&jdk.record("chain", "-Xint"), "_[j]");
    assert_chain(&jdk.record("chain", "-XX:TieredStopAtLevel=1"), "_[i]");
}

test_with_each_jdk!(a_prologue_an_epilogue_and_a_stub_keep_their_caller);
fn a_prologue_an_epilogue_and_a_stub_keep_their_caller(jdk: Jdk) {
    let compiled = commands(&["dontinline,Calls::*"]);
    let mixed = commands(&["dontinline,Calls::*", "exclude,Calls$B*::*", "exclude,Calls::sides"]);
    for flags in [&compiled, &mixed, "-Xint"] {
        let busy = main_thread(&jdk.record("edges", flags));
        for (frames, _) in busy.only(&["Calls.main"]).stacks() {
            let inner = frames.rsplit(|frame| *frame == "Calls.main").next().unwrap();
            let is_possible = match inner {
                ["Calls.edges", "Calls.areas", callee, ..] => !callee.ends_with(".sides"),
                ["Calls.edges", "Calls.sides", callee, ..] => !callee.ends_with(".area"),
                ["Calls.edges", callee, ..] => {
                    !callee.starts_with("Calls$") && *callee != "vtable chunks"
                }
                _ => inner == ["Calls.edges"],
            };
            assert!(is_possible, "{flags}: {inner:?}\n{busy}");
        }
        let leaves = busy.weight_where(|frames| frames.last().unwrap().starts_with("Calls$"));
        assert!(
            leaves > 20 && (flags != compiled || busy.under(&["vtable chunks"]) > 20),
            "{flags}\n{busy}"
        );
    }
}

test_with_each_jdk!(an_intrinsic_has_its_name);
fn an_intrinsic_has_its_name(jdk: Jdk) {
    let busy = main_thread(&jdk.record("copy", ""));
    let is_copying = |frames: &[&str]| {
        matches!(frames, [.., "Calls.copy", "Calls.copyOnce", stub] | [.., "Calls.copy", stub]
            if stub.contains("jlong_disjoint_arraycopy"))
    };
    assert!(busy.share(busy.weight_where(is_copying)) > 0.9, "{busy}");
}

test_with_each_jdk!(lambdas_and_method_handles_have_the_same_names_in_every_run);
fn lambdas_and_method_handles_have_the_same_names_in_every_run(jdk: Jdk) {
    let busy = main_thread(&jdk.record("lambdas", ""));
    let lambda =
        ["Calls.lambdas", "Calls$$Lambda.applyAsLong", "Calls.lambda$lambdas$0", "Calls.viaHandle"];
    busy.assert_mostly(0.98, &lambda);
    busy.assert_mostly(0.98, &["Calls$Shop.total", "Calls.spin"]);
    assert!(
        busy.text.contains("java.lang.invoke.LambdaForm$") && !busy.text.contains("0x"),
        "{busy}"
    );
    let busy = main_thread(&jdk.record("handles", ""));
    assert!(
        busy.share_under(&["Calls.viaHandle", "java.lang.invoke.MethodHandle.invokeBasic"]) > 0.0,
        "{busy}"
    );
}

test_with_each_jdk!(native_code_stands_between_the_methods_that_call_it_and_that_it_calls);
fn native_code_stands_between_the_methods_that_call_it_and_that_it_calls(jdk: Jdk) {
    let busy = main_thread(&jdk.record("jni", ""));
    busy.assert_mostly(0.98, &["Calls.jni", "Calls.viaNative", "Java_Calls_viaNative"]);
    let called_back =
        ["Java_Calls_viaNative", "jni_CallStaticLongMethod", "call_stub", "Calls.spin"];
    assert!(busy.share_under(&called_back) > 0.8, "{busy}");
}

test_with_each_jdk!(a_deoptimized_frame_keeps_its_line);
fn a_deoptimized_frame_keeps_its_line(jdk: Jdk) {
    let flags = commands(&["dontinline,Calls::stay", "dontinline,Calls::assuming"]) + "-Xbatch";
    let recorded = jdk.record("deoptimized", &flags);
    let frame = frame_at("Calls.assuming", "assuming");
    plain(&busy_thread(&recorded, &["--lines"])).assert_mostly(0.98, &[&frame]);
    main_thread(&recorded)
        .assert_mostly(0.98, &["Calls.deoptimized", "Calls.assuming", "Calls.stay"]);
}

test_with_each_jdk!(every_collector_has_complete_stacks);
fn every_collector_has_complete_stacks(jdk: Jdk) {
    for collector in ["G1", "Parallel", "Z", "Shenandoah"] {
        let flags = format!("-XX:+UnlockExperimentalVMOptions -XX:+Use{collector}GC -Xmx96m");
        // ZGC came with JDK 11, and builds before 17 may lack Shenandoah.
        if jdk.0 < 17 && (collector == "Shenandoah" || collector == "Z" && jdk.0 < 11) {
            continue;
        }
        let recorded = jdk.record("garbage", &flags);
        main_thread(&recorded).assert_mostly(0.99, &["Calls.main", "Calls.garbage"]);
        let is_collector =
            |frames: &[&str]| frames.contains(&"start_thread") && !frames.contains(&"JavaMain");
        assert!(recorded.folded.weight_where(is_collector) > 0, "{collector}\n{}", recorded.folded);
    }
}

test_with_each_jdk!(a_method_that_is_unloaded_does_not_name_the_next);
fn a_method_that_is_unloaded_does_not_name_the_next(jdk: Jdk) {
    let compiled = commands(&["dontinline,*Made::*"]) + "-Xbatch -XX:+UseSerialGC";
    for flags in ["-Xint -XX:+UseSerialGC", &compiled] {
        let folded = plain(&jdk.record("reuse", flags).folded);
        let [[first, first_as_other], [other_as_first, other]] = ["first", "other"].map(|caller| {
            ["first", "other"].map(|name| {
                folded.under(&[&format!("Calls.{caller}"), &format!("Calls$Made.of_{name}")])
            })
        });
        assert!(
            first > 50 && other > 50 && first_as_other + other_as_first == 0,
            "{flags}\n{folded}"
        );
    }
}

fn assert_virtual_threads_stand_on_their_carriers(jdk: Jdk) {
    let entry = ["jdk.internal.vm.Continuation.run", "jdk.internal.vm.Continuation.enterSpecial"];
    let frozen = ["jdk.internal.vm.Continuation.run", "[frames on the heap]", "Calls.descend"];
    for (mode, calls) in [("virtual", &entry[..1]), ("frozen", &frozen[..])] {
        let recorded = jdk.record(mode, "");
        recorded.assert_complete(0.99);
        let spinning = plain(&recorded.folded).only(&["Calls.spin"]);
        spinning.assert_mostly(0.98, calls);
        spinning.assert_mostly(0.98, &["Calls.descend", "Calls$Shop.total", "Calls.spin"]);
    }
}

#[test]
#[ignore = "runs with `cargo xtask test --matrix`"]
fn matrix_virtual_threads_stand_on_their_carriers() {
    [Jdk(21), Jdk(25)].into_iter().for_each(assert_virtual_threads_stand_on_their_carriers);
}

#[test]
fn a_launcher_of_another_name_has_its_frames() {
    let mut launcher = Command::new(format!("{}/calls", built()));
    launcher
        .arg(Jdk::DEBIAN.home() + "/lib/server/libjvm.so")
        .arg(format!("-Djava.class.path={}", built()));
    let running = Running::spawn(launcher.args(["-XX:-UsePerfData", "chain", "500"]));
    assert_chain(&record_running(&running, &[]), "_[i]");
}

#[test]
fn a_command_gets_no_options() {
    let words = Jdk::DEBIAN.words("chain", "");
    let command = Vec::from_iter(words.iter().map(String::as_str));
    let recorded =
        record(&[&["-U", "--", "sh", "-c", "timeout 1.5 $@ || true", "sh"], &command[..]].concat());
    assert!(!recorded.messages.contains("JAVA_TOOL_OPTIONS"), "{}", recorded.messages);
    assert!(
        plain(&recorded.folded).share_under(&["JavaMain", "Calls.main", "Calls.spin"]) > 0.7,
        "{}",
        recorded.folded
    );
}

#[test]
fn time_off_the_cpu_has_its_methods() {
    let running = Jdk::DEBIAN.start("nap", "");
    let recorded = record(&["--off-cpu", "-d", "1", "-p", &running.pid()]);
    let naps = plain(&recorded.view(&["--value", "wall"]).only(&["JavaMain"]));
    naps.assert_mostly(0.98, &["Calls.main", "Calls.nap", "java.lang.Thread.sleep"]);
}

#[test]
fn annotate_shows_the_line_and_the_inlined_method_of_each_instruction() {
    let running = Jdk::DEBIAN.start("chain", &commands(&["dontinline,*::total"]));
    let annotate = |options: &[&str]| {
        let recorded = record_running(&running, options);
        succeed(
            bpfprof(&["annotate", &recorded.profile(), "Calls$Shop.total", "--source-dir"])
                .arg(source("java")),
        )
    };
    let listing = annotate(&["--keep-code"]);
    let place = |mark| frame_at("", mark).trim_matches([' ', '(', ')']).to_owned();
    let inlined = format!("[Calls.spin inlined at {}]", place("total"));
    let is_in_loop =
        |row: &str| [&place("spin"), "do { x =", &inlined].iter().all(|part| row.contains(part));
    assert!(listing.lines().any(|row| is_in_loop(row) && row.contains("%r")), "{listing}");
    let by_line = annotate(&[]);
    let is_call = |row: &str| row.contains("return spin(x)") && row.contains("Calls.spin");
    assert!(by_line.lines().any(is_call), "{by_line}");
}
