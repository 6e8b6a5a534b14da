//! The frames of .NET, with no variable and no attach.

use bpfprof_tests::builds::{
    Build, INVARIANT, assert_annotated, assert_generations_stay_apart, assert_true_callers,
    busy_stacks, start_line,
};
use bpfprof_tests::java::{plain, record_running};
use bpfprof_tests::{scratch, sh, test_with_each_build, within};

const CHAIN: [&str; 4] =
    ["Market.Calls.Chain", "Market.Shop.Report", "Market.Shop.Total", "Market.Calls.Spin"];
/// The runtime then keeps a method's first code, which for most of the framework is ReadyToRun code.
const ONE_TIER: &str = "DOTNET_TieredCompilation=0";

test_with_each_build!(DotNet, a_chain_has_every_method_and_line);
fn a_chain_has_every_method_and_line(dotnet: Build) {
    dotnet.assert_chain(&dotnet.record("chain", ""), CHAIN);
}

test_with_each_build!(DotNet, a_prologue_and_an_epilogue_keep_their_caller);
fn a_prologue_and_an_epilogue_keep_their_caller(dotnet: Build) {
    let callers = [
        ("Edges", "Main"),
        ("Lefts", "Edges"),
        ("Left", "Lefts"),
        ("Rights", "Edges"),
        ("Right", "Rights"),
    ];
    let mut busy = busy_stacks(&dotnet.record("edges", ONE_TIER));
    busy.text = busy.text.replace("Market.Calls.", "");
    assert_true_callers(&busy, &callers);
}

test_with_each_build!(DotNet, ready_to_run_code_has_its_names);
fn ready_to_run_code_has_its_names(dotnet: Build) {
    let busy = busy_stacks(&dotnet.record("words", ONE_TIER));
    let path = [
        "Market.Calls.Main",
        "System.Collections.Generic.ArraySortHelper<T>.IntroSort",
        "System.Globalization.Ordinal.CompareStringIgnoreCase",
    ];
    let others =
        Vec::from_iter(busy.stacks().filter(|(frames, _)| !frames.contains(&path[1])).take(20));
    assert!(busy.share_under(&path[..2]) > 0.95, "{others:?}");
    assert!(busy.share_under(&path) > 0.05, "{busy}");
    // A frame whose tables could not be read is shown by its file, as one or two among the first samples may be.
    let by_file = busy.weight_where(|frames| frames.iter().any(|frame| frame.ends_with(".dll]")));
    assert!(busy.share(by_file) < 0.01, "{busy}");
}

test_with_each_build!(DotNet, generic_and_async_methods_are_readable);
fn generic_and_async_methods_are_readable(dotnet: Build) {
    let generic = busy_stacks(
        &dotnet.record("generic", "DOTNET_TC_BackgroundWorkerTimeoutMs=0 DOTNET_TC_CallCounting=0"),
    );
    let path = [
        "Market.Shelf<TItem>.Row.Order<TKey>",
        "System.Collections.Generic.GenericArraySortHelper<T>.IntroSort",
    ];
    assert!(
        generic.share_under(&path) > 0.9 && generic.under(&["Market.Price.CompareTo"]) > 0,
        "{generic}"
    );
    // The loop is in a `catch`, which the runtime calls as a function of its own.
    let path = [
        "Market.Calls.Main",
        "Market.Shop.LoadAsync.MoveNext",
        "Market.Shop.LoadAsync.<lambda>",
        CHAIN[3],
    ];
    let awaited = busy_stacks(&dotnet.record("async", ""));
    assert!(awaited.share_under(&path) > 0.9, "{awaited}");
}

test_with_each_build!(DotNet, a_method_that_is_replaced_mid_loop_has_its_caller);
fn a_method_that_is_replaced_mid_loop_has_its_caller(dotnet: Build) {
    let recorded = dotnet.record("endless", "");
    busy_stacks(&recorded).assert_mostly(0.99, &["Market.Calls.Main", "Market.Calls.Endless"]);
    let at_line = dotnet.frame_at("Market.Calls.Endless", "endless");
    plain(&recorded.view(&["-U", "--lines"])).assert_mostly(0.97, &[&at_line]);
    assert_eq!(recorded.folded.under(&["Market.Calls.Endless_[j]", "Market.Calls.Endless_[j]"]), 0);
}

test_with_each_build!(DotNet, native_code_is_called_and_calls_back);
fn native_code_is_called_and_calls_back(dotnet: Build) {
    let busy = busy_stacks(&dotnet.record("native", "")).only(&[
        "coreclr_execute_assembly",
        "Market.Calls.Main",
        "Market.Calls.Native",
    ]);
    let [inside, back] = [&["visit", "burn"][..], &["visit", "Market.Calls.Callback", CHAIN[3]]]
        .map(|calls| busy.share(busy.along(calls)));
    assert!(inside > 0.1 && back > 0.1 && inside + back > 0.97, "{busy}");
}

test_with_each_build!(DotNet, a_freed_method_does_not_lend_its_name);
fn a_freed_method_does_not_lend_its_name(dotnet: Build) {
    let busy = busy_stacks(&dotnet.record("churn", ""));
    assert_generations_stay_apart(&busy, ["Market.Calls.Even", "Market.Calls.Odd"]);
}

#[test]
fn a_self_contained_application_has_its_frames_and_a_stale_pdb_gives_no_lines() {
    let (dotnet, folder) = (Build::DotNet(10), scratch());
    // The launcher has a placeholder for the name of the DLL.
    let script = r#"cp $0/shared/Microsoft.NETCore.App/*/*.* $0/host/fxr/*/libhostfxr.so $1/Calls.dll $1/Calls.pdb .; rm *.json
        perl -0777 -pe 's/c3ab8ff13720e8ad9047dd39466b3c89\w{32}/"Calls.dll" . "\0" x 55/e' $0/packs/*.Host.*/*/*/*/native/apphost > shop
        chmod +x shop"#;
    sh(&folder, script, &[&(dotnet.home() + "/lib/dotnet"), &dotnet.built()]);
    let line =
        format!("env {INVARIANT} DOTNET_EnableDiagnostics=0 {} chain", within(&folder, "shop"));
    let running = start_line(&line);
    assert!(
        sh("/", "grep libcoreclr /proc/$0/maps", &[&running.pid()]).contains(&within(&folder, ""))
    );
    dotnet.assert_chain(&record_running(&running, &[]), CHAIN);

    let other = format!(
        "echo 'class Other {{ static void Main() {{ }} }}' > Other.cs; {} Other.cs",
        dotnet.csc()
    );
    sh(&folder, &(other + "; mv Other.pdb Calls.pdb"), &[]);
    plain(&record_running(&running, &[]).view(&["-U", "--lines"])).assert_mostly(0.97, &CHAIN);
}

#[test]
fn annotate_shows_the_line_of_each_instruction() {
    assert_annotated(Build::DotNet(10), ONE_TIER, CHAIN[3], "spin");
}
