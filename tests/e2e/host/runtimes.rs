//! Real runtimes, on the host and in containers.

use bpfprof_tests::container::Bundle;
use bpfprof_tests::container::Runtime;
use bpfprof_tests::java::busy_thread;
use bpfprof_tests::managed::Managed;
use bpfprof_tests::programs::{Go, Program};
use bpfprof_tests::{Recorded, bpfprof, random_id, record, scratch, sh, succeed};
use serde_json::Value;

const JAVA: [&str; 2] = ["Busy.caller_[j]", "Busy.hot_[j]"];
const FRAME_POINTERS: &str = "-XX:+PreserveFramePointer";
/// With these options, a runtime is treated as one whose layout is not known.
const UNREAD: [&str; 2] = ["--unwind", "fp"];

#[track_caller]
fn assert_named(recorded: &Recorded, path: &[&str]) {
    let busy = busy_thread(recorded, &[]);
    println!("{path:?}: {:.3} of {}", busy.share_under(path), busy.total());
    assert!(
        busy.total() > 100 && busy.share_under(path) >= 0.9,
        "{path:?}\n{busy}\n{}",
        recorded.messages
    );
}

pub fn record_running(program: &Managed, options: &[&str]) -> Recorded {
    let running = program.start();
    record(&[&["-d", "1.5", "-F", "499", "-p", &running.pid()], options].concat())
}

pub fn record_command(program: &Managed, options: &[&str]) -> Recorded {
    record(&[options, &["--"], &program.words().each_ref().map(String::as_str)].concat())
}

fn record_bundle(id: &str, bundle: Bundle, seconds: &str) -> Recorded {
    let runtime = Runtime::default();
    let container = runtime.run(id, bundle);
    let target = ["--runtime-root", runtime.root(), "--container", &container.id];
    record(&[["-d", seconds, "-F", "499"], target].concat())
}

fn record_container(program: &Managed) -> Recorded {
    let id = random_id();
    record_bundle(&id, program.bundle(&id), "1.5")
}

#[track_caller]
fn assert_named_everywhere(program: &Managed, path: &[&str]) -> [Recorded; 2] {
    [record_running(program, &[]), record_container(program)].map(|recorded| {
        assert_named(&recorded, path);
        recorded
    })
}

#[track_caller]
fn assert_advised(recorded: &Recorded, flag: &str) {
    assert!(
        recorded.warning("runtime-names").is_some_and(|message| message.contains(flag)),
        "{}",
        recorded.messages
    );
    assert_eq!(recorded.summary["attached"], Value::Array(Vec::new()));
}

#[test]
fn a_jvm_needs_no_flag_in_a_container_and_its_interrupts_stand_apart() {
    let inlining_off = "-XX:CompileCommand=quiet -XX:CompileCommand=dontinline,Busy::caller";
    for recorded in assert_named_everywhere(&Managed::java(inlining_off, 600), &JAVA) {
        assert_eq!(recorded.summary["attached"], Value::Array(Vec::new()));
        let folded = &recorded.folded;
        assert!(
            folded.under(&["[softirq]", "NET_RX"]) > 0
                && folded.under(&["java", "net_rx_action_[k]"]) == 0,
            "{folded}"
        );
        assert!(recorded.figure("complete_stacks") > 0.9);
    }
}

#[test]
fn a_jvm_that_is_not_read_is_attached_to_and_its_frame_pointers_count_only_if_it_keeps_them() {
    let recorded = record_running(&Managed::java(FRAME_POINTERS, 600), &UNREAD);
    assert_named(&recorded, &JAVA);
    assert_eq!(recorded.summary["attached"][0]["runtime"], "JVM");
    let unchecked =
        |recorded: &Recorded| recorded.summary["unwind_errors"]["unchecked_frame_pointer"].as_u64();
    assert_eq!(unchecked(&recorded), None);
    // The interpreter keeps frame pointers, so these walks reach the root. Nothing tells that they are right.
    let guessed = record_running(&Managed::java("-Xint", 600), &UNREAD);
    guessed.folded.only(&["Interpreter_[j]"]).assert_mostly(1.0, &["java", "[broken stack]"]);
}

#[test]
fn a_jvm_that_must_not_be_attached_to_is_left_alone() {
    // The signal that starts an attach would kill the first JVM, and make the second print its
    // threads.
    for (flags, options, advice) in [
        ("-Xrs -XX:+DisableAttachMechanism", &[][..], "DisableAttachMechanism"),
        ("-XX:+DisableAttachMechanism -XX:-UsePerfData", &[], "DisableAttachMechanism"),
        ("", &["--attach", "none"], "--attach all"),
    ] {
        let mut running = Managed::java(&format!("{FRAME_POINTERS} {flags}"), 600).start();
        let target = ["-d", "0.5", "-p", &running.pid()];
        assert_advised(&record(&[&target, &UNREAD[..], options].concat()), advice);
        assert!(!sh("/", "ls -A /proc/$0/root/tmp", &[&running.pid()]).contains("_pid"));
        assert_eq!(running.kill_and_read(), "");
    }
}

#[test]
fn a_program_that_only_looks_like_a_jvm_gets_no_signal() {
    let (folder, program) = (scratch(), Program::new("jit", "jit.c", "").path());
    sh(&folder, "cp $0 libjvm.so", &[&program]);
    let recorded = record(&["--", &bpfprof_tests::within(&folder, "libjvm.so"), "silent", "0.3"]);
    assert_advised(&recorded, "HotSpot");
}

#[test]
fn a_dotnet_that_is_not_read_is_told_to_write_its_methods_and_then_to_stop() {
    let running = Managed::dotnet("", 600).start();
    let recorded =
        record(&[&["-d", "0.5", "-F", "999", "-p", &running.pid()], &UNREAD[..]].concat());
    assert_named(&recorded, &["Busy::Caller_[j]", "Busy::Hot_[j]"]);
    assert_eq!(recorded.summary["attached"][0]["runtime"], ".NET");
    assert!(!sh("/", "ls -l /proc/$0/fd", &[&running.pid()]).contains("perf-"));
    let closed = Managed::dotnet("DOTNET_EnableDiagnostics=0", 600);
    assert_advised(&record_running(&closed, &UNREAD), "DOTNET_PerfMapEnabled=1");
    // Frame pointers do not lead to the caller of a method that has been replaced in the middle of its loop.
    let endless =
        record_command(&Managed::dotnet("", 0), &UNREAD).folded.only(&["Busy::Endless_[j]"]);
    endless.assert_mostly(0.9, &["[unknown]", "Busy::Endless_[j]"]);
}

#[test]
fn php_keeps_its_functions_under_its_jit() {
    let flags = "-d opcache.enable_cli=1 -d opcache.jit_buffer_size=32M -d opcache.jit=function -d opcache.file_update_protection=0";
    let running = Managed(format!("exec php {flags} $BUILT/busy.php 600"));
    let recorded = record_running(&running, &[]);
    assert_named(&recorded, &["serve_[j]", "caller_[j]", "Worker::hot_[j]", "[unknown]"]);
    assert_advised(&recorded, "opcache.jit_debug=16");
}

#[test]
fn a_perf_map_or_a_dump_is_the_fallback_and_doubles_no_frame() {
    // Inlining is turned off, because a perf map does not describe inlined functions.
    let node = |flag, seconds| {
        Managed::node(
            &format!("{flag} --interpreted-frames-native-stack --no-turbo-inlining"),
            seconds,
        )
    };
    for (program, path) in [
        (node("--perf-basic-prof", 600), ["caller_[j]", "hot_[j]"]),
        (Managed::erlang("+JPperf true", "main 600"), ["busy:caller/1_[j]", "busy:hot/2_[j]"]),
    ] {
        let running = program.start();
        for options in [&UNREAD[..], &[]] {
            let recorded =
                record(&[&["-d", "1", "-F", "499", "-p", &running.pid()], options].concat());
            assert_named(&recorded, &path);
            assert!(
                path.iter().all(|frame| recorded.folded.under(&[frame, frame]) == 0),
                "{}",
                recorded.folded
            );
        }
    }
    // Node completes its jitdump file only when it exits.
    let busy = busy_thread(&record_command(&node("--perf-prof", 2), &UNREAD), &[]);
    assert!(busy.share_under(&["caller_[j]", "hot_[j]"]) > 0.6, "{busy}");
    assert_advised(&record_running(&Managed::node("", 600), &UNREAD), "--perf-basic-prof");
    assert_advised(&record_running(&Managed::erlang("", "main 600"), &UNREAD), "+JPperf true");
}

#[test]
fn an_unknown_build_keeps_its_native_frames() {
    for (file, change, program, name) in [
        (
            "/usr/lib/erlang/erts-*/bin/beam.smp",
            r"s \[erts-13|s [erts-83",
            Managed::erlang("", "main 600"),
            "Erlang 95",
        ),
        (
            "$RUNTIMES/lib/dotnet/shared/*/*/libcoreclr.so",
            "#)Version 10|#)Version 90",
            Managed::dotnet("", 600),
            ".NET 90.",
        ),
        (
            "$(ldd $(command -v node) | grep -o '/.*libnode[^ ]*' || command -v node)",
            "v8dbg_off_fp_function|v8dbg_off_fp_________",
            Managed::node("", 600),
            "Node ",
        ),
    ] {
        let script = format!(
            "sed 's|{change}|g' {file} > changed; chmod +x changed; mount --bind changed {file}\n{}",
            program.0
        );
        let recorded = record_running(&Managed(script), &["--attach", "none"]);
        assert!(
            recorded.samples() > 100 && !recorded.folded.text.contains("_[j]"),
            "{}",
            recorded.folded
        );
        let warning = recorded.warning("runtime-unsupported");
        assert!(warning.is_some_and(|text| text.starts_with(name)), "{}", recorded.messages);
    }
}

#[test]
fn diff_names_the_erlang_function_that_was_slowed() {
    let [before, after] = ["5000", "9000"].map(|rounds| {
        let running = Managed::erlang("", &format!("mix 600 {rounds}")).start();
        record(&["-d", "2", "-F", "4999", "-p", &running.pid()])
    });
    let summary =
        succeed(&mut bpfprof(&["diff", &before.profile(), &after.profile(), "--summary", "-"]));
    let first = &serde_json::from_str::<Value>(&summary).unwrap()["functions"][0];
    assert!(first["name"] == "busy:parse/2_[j]" && first["significant"] == true, "{first}");
}

#[test]
fn one_recording_of_the_whole_machine_names_every_runtime_in_its_container() {
    let script = |command| Managed(format!("exec {command} chain"));
    let programs = [
        (Managed::java("-XX:-Inline", 600), JAVA),
        (Managed::dotnet("", 600), ["Busy.Caller_[j]", "Busy.Hot_[j]"]),
        (Managed::node("--no-turbo-inlining", 600), ["caller_[j]", "hot_[j]"]),
        (Managed::erlang("", "main 600"), ["busy:caller/1_[j]", "busy:hot/2_[j]"]),
        (Managed::python("", 600), ["caller_[j]", "hot_[j]"]),
        (Managed::php(600), ["caller_[j]", "Worker::hot_[j]"]),
        (script("ruby3.1 $BUILT/calls.rb"), ["Shop#report_[j]", "Work.spin_[j]"]),
        (script("perl $BUILT/calls.pl"), ["Shop::report_[j]", "main::spin_[j]"]),
    ];
    let runtime = Runtime::default();
    let containers = programs.each_ref().map(|(program, _)| {
        let id = random_id();
        let mut bundle = program.bundle(&id);
        // All together weigh as much as one process, so that they do not starve the test that runs beside this one.
        bundle.config["linux"]["resources"]["cpu"]["shares"] = (1024 / programs.len()).into();
        runtime.run(&id, bundle)
    });
    let recorded = record(&["-a", "-d", "5", "-F", "499", "--runtime-root", runtime.root()]);
    for (container, (_, path)) in containers.iter().zip(programs) {
        let own = recorded.view(&["--container", &container.id, "--interrupts", "hide"]);
        println!("{path:?}: {:.3} of {}", own.share_under(&path), own.total());
        assert!(own.share_under(&path) >= 0.8, "{path:?}\n{own}");
    }
    assert_eq!(recorded.summary["attached"], Value::Array(Vec::new()));
}

const PHP: [&str; 6] =
    ["execute_ex", "busy.php_[j]", "serve_[j]", "array_map_[j]", "caller_[j]", "Worker::hot_[j]"];

#[test]
fn php_functions_stand_among_the_native_ones() {
    assert_named_everywhere(&Managed::php(600), &PHP);
}

#[test]
fn php_fpm_is_symbolized_though_each_request_frees_its_functions() {
    let script = r#"printf '[global]\nerror_log=/tmp/log\n[www]\nlisten=/tmp/socket\npm=static\npm.max_children=1\n' > conf
        php-fpm8.2 -n -R -y conf -p /tmp -F & until test -S socket; do sleep 0.05; done; echo
        for n in $(seq 50); do SECONDS=0.05 SCRIPT_FILENAME=$BUILT/busy.php REQUEST_METHOD=GET cgi-fcgi -bind -connect socket > page; done
        kill $!; wait"#;
    assert_named(&record_command(&Managed(script.into()), &[]), &PHP);
    assert_named(&record_container(&Managed(script.into())), &PHP);
}

#[test]
fn an_unknown_php_keeps_its_native_frames() {
    let script = r"sed 's|By: PHP/8\.|By: PHP/9.|g' $(command -v php) > php; chmod +x php; exec ./php -n $BUILT/busy.php 0.5";
    let recorded = record_command(&Managed(script.into()), &[]);
    assert!(
        !recorded.folded.text.contains("_[j]")
            && recorded.folded.only(&["php"]).share_under(&["_start", "execute_ex"]) > 0.7,
        "{}",
        recorded.folded
    );
    assert!(recorded.warning("runtime-unsupported").is_some_and(|text| text.starts_with("PHP 9.")));
    assert_advised(&recorded, "8.0 to 8.5");
    let runtime = &recorded.summary["runtimes"][0];
    assert!(
        runtime["version"].as_str().unwrap().starts_with("9.") && runtime["script_frames"] == 0.0
    );
}

bpfprof_tests::test_with_each_go!(stripped_go_has_its_inlined_frames_in_a_container);
fn stripped_go_has_its_inlined_frames_in_a_container(go: Go) {
    let id = random_id();
    let bundle = Managed("echo; while /app 2> /dev/null; do :; done".into()).bundle(&id);
    let program =
        Program::new("go-inlined-stripped", "inlined.go", "-ldflags=-s").built_by(go).path();
    std::fs::copy(program, bundle.root().join("app")).unwrap();
    let recorded = record_bundle(&id, bundle, "1");
    let app = recorded.view(&["-U"]).only(&["app"]);
    assert!(app.share_under(&["main.main", "main.digest", "main.mix_[i]"]) >= 0.9, "{go:?}\n{app}");
}

#[test]
fn a_command_gets_variables_only_if_its_runtime_is_not_read() {
    for (program, hot, options, variables) in [
        (Managed::java("", 1), "Busy.hot_[j]", &[][..], 0),
        (Managed::dotnet("", 1), "Busy.Hot_[j]", &[], 0),
        (Managed::node("--no-turbo-inlining", 1), "hot_[j]", &[], 0),
        (Managed::erlang("", "main 1"), "busy:hot/2_[j]", &[], 0),
        (Managed::erlang("", "main 1"), "busy:hot/2_[j]", &UNREAD, 3),
        (Managed::python("", 1), "hot_[j]", &[], 0),
    ] {
        let recorded = record_command(&program, &[&["--attach", "none"], options].concat());
        assert!(
            busy_thread(&recorded, &[]).share_under(&[hot]) > 0.5,
            "{hot}\n{}",
            recorded.folded
        );
        assert_eq!(recorded.summary["runtime_env"].as_array().unwrap().len(), variables);
    }
    let seen = |option| {
        succeed(
            bpfprof(&[
                "-q",
                "--unwind=fp",
                "-o",
                "/dev/null",
                "--format",
                "text",
                option,
                "--",
                "sh",
                "-c",
                "echo $DOTNET_PerfMapEnabled $ERL_FLAGS",
            ])
            .env("DOTNET_PerfMapEnabled", "0")
            .env("ERL_FLAGS", "+S 1"),
        )
    };
    assert_eq!([seen("-g"), seen("--no-runtime-env")], ["0 +JPperf true +S 1\n", "0 +S 1\n"]);
}
