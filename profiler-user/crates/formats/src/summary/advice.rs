//! Turns what a profile lacks into one line of advice each.

use bpfprof_profile::{
    CallGraph, Id, Location, Module, Profile, RuntimeHint, Stack, StackEnd, Unnamed, Warning, text,
};
use rustc_hash::FxHashSet;

/// A fault that touches less of the profile than this is not worth a line of advice.
const MIN_SHARE_FOR_ADVICE: f64 = 0.01;

/// Returns the warnings about incomplete stacks. `ends` holds the share of each `StackEnd`.
pub fn on_stacks(
    ends: [f64; 3],
    by_perf: Option<CallGraph>,
    hints: &[RuntimeHint],
) -> impl Iterator<Item = Warning> {
    let jit_options = String::from_iter(hints.iter().filter_map(|hint| match hint {
        RuntimeHint::FramePointerOption { runtime, option } => {
            Some(format!("; {runtime}: {option}"))
        }
        _ => None,
    }));
    let advice = [
        (
            StackEnd::Broken,
            "broken-stacks",
            format!(
                "could not be walked to their root; unwind_errors in --summary has the reasons. A large JIT compiler's code, and all code under --unwind fp, needs frame pointers (-fno-omit-frame-pointer{jit_options}), and a new process's first stacks must be under 128 KiB"
            ),
        ),
        (
            StackEnd::Truncated,
            "truncated-stacks",
            "were too deep or past --memory-limit; their inner frames stand under [truncated]"
                .to_owned(),
        ),
    ];
    advice.into_iter().filter_map(move |(end, code, advice)| {
        let (share, advice) =
            (ends[end as usize], by_perf.map_or(advice, |graph| on_perfs_stacks(graph, end)));
        let message = format!("{} of stacks {advice}", text::percent(share));
        (share >= MIN_SHARE_FOR_ADVICE).then(|| Warning::about_share(code, share, message))
    })
}

fn on_perfs_stacks(call_graph: CallGraph, end: StackEnd) -> String {
    match (call_graph, end) {
        (CallGraph::None, _) => "lack their callers, which perf did not record; give `perf record` --call-graph dwarf".into(),
        (_, StackEnd::Truncated) => "were deeper than perf's limit; their inner frames stand under [truncated]".into(),
        (CallGraph::FramePointers, _) => {
            "could not be walked to their root by frame pointers; give `perf record` --call-graph dwarf, or record with bpfprof".into()
        }
        (CallGraph::Dwarf { stack_bytes }, _) => format!(
            "could not be walked to their root; unwind_errors in --summary has the reasons. perf copied {stack_bytes} bytes of each stack, and with --call-graph dwarf,65528 copies more"
        ),
    }
}

/// Returns the warnings about unsymbolized frames. `unnamed` holds each module's share of them,
/// largest first.
pub fn on_names(
    profile: &Profile,
    unnamed: &[(Option<Id<Module>>, f64)],
    hints: &[RuntimeHint],
) -> Vec<Warning> {
    let mut by_reason = std::collections::BTreeMap::<Unnamed, (f64, Vec<&Module>)>::new();
    for (module, share) in unnamed {
        let reason = profile.why_unnamed(*module);
        let module = module.map(|id| &profile.modules[id]);
        let (total, files) = by_reason.entry(reason).or_default();
        *total += share;
        let is_new = |module: &&Module| {
            let is_like = |other: &&Module| match reason {
                Unnamed::NoCodeMap => other.remedy == module.remedy,
                _ => other.file_name() == module.file_name(),
            };
            files.len() < 3 && !files.iter().any(is_like)
        };
        files.extend(module.filter(is_new));
    }
    let advise = |(reason, (share, files)): (Unnamed, (f64, Vec<&Module>))| {
        let flags = Vec::from_iter(files.iter().map(|module| module.remedy.as_str())).join("; ");
        let precompiled = hints.iter().find_map(|hint| match hint {
            RuntimeHint::PrecompiledFiles { extension, advice } => {
                files.iter().all(|module| module.path.ends_with(extension)).then_some(advice)
            }
            _ => None,
        });
        let remedies =
            files.iter().map(|module| format!("{} ({})", module.file_name(), remedy(module)));
        let remedies = text::printable(&Vec::from_iter(remedies).join(", "));
        let files = text::printable(
            &Vec::from_iter(files.iter().map(|module| module.file_name())).join(", "),
        );
        let (code, advice) = match reason {
            Unnamed::NoSymbols => (
                "no-symbols",
                format!("symbols are missing in {remedies}; DEBUGINFOD_URLS may also supply them"),
            ),
            Unnamed::BetweenSymbols => (
                "between-symbols",
                format!("no symbol of {files} covers them; in assembly, give functions a .size"),
            ),
            Unnamed::FileGone => {
                ("file-gone", format!("{files} could not be found after its process ended"))
            }
            Unnamed::BuildNotFound => (
                "build-not-found",
                format!("the recorded build of {files} was not found; give --debug-dir a folder that holds it, such as the unpacked output of `perf archive`. `perf record --buildid-all` notes every file's build"),
            ),
            Unnamed::FileChanged => (
                "file-changed",
                format!("{files} was rewritten in place; replace files by renaming"),
            ),
            Unnamed::NoCodeMap => ("runtime-names", text::printable(&flags)),
            Unnamed::FileUnreadable => match precompiled {
                Some(advice) => ("runtime-names", format!("{files} {advice}")),
                None => {
                    ("file-unreadable", format!("{files} is damaged, too large or not an ELF file"))
                }
            },
            Unnamed::Denied => (
                "file-denied",
                format!(
                    "{files} may not be opened; use sudo, or add CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH"
                ),
            ),
            Unnamed::OutsideAnyFile => {
                let mut advice = "they are in no file that we know of, as code from a JIT compiler is; have it write /tmp/perf-PID.map or a jitdump file".to_owned();
                for hint in hints {
                    if let RuntimeHint::FrameOutsideFiles { sentence } = hint {
                        advice += &format!(". {sentence}");
                    }
                }
                ("outside-any-file", advice)
            }
            Unnamed::OpenFileLimit => {
                ("resource-limit", "bpfprof could open no more files; raise `ulimit -n`".to_owned())
            }
            Unnamed::ProcessLimit => (
                "resource-limit",
                "bpfprof could start no worker; raise `ulimit -u`, or the cgroup's pids.max"
                    .to_owned(),
            ),
            Unnamed::MemoryLimit => (
                "resource-limit",
                format!(
                    "{files} could not be read, and memory is limited; raise `ulimit -v` or `ulimit -d`"
                ),
            ),
            Unnamed::Interrupted => {
                ("interrupted", format!("a signal came before {files} had been read"))
            }
            Unnamed::FunctionGone => (
                "runtime-names",
                "a runtime's functions had been freed, or their process had ended, before they were read; if you are not root, add CAP_SYS_PTRACE".to_owned(),
            ),
            // The recorder has already added a warning about this, with the right fix.
            Unnamed::KernelHidden => return None,
        };
        let message = format!("{} of frames have no name: {advice}", text::percent(share));
        (share >= MIN_SHARE_FOR_ADVICE).then(|| Warning::about_share(code, share, message))
    };
    by_reason.into_iter().filter_map(advise).collect()
}

/// Returns a warning for each interpreter that ran without any of its interpreted functions being
/// symbolized.
pub fn on_interpreters(profile: &Profile, hints: &[RuntimeHint]) -> Vec<Warning> {
    let loops = Vec::from_iter(hints.iter().filter_map(|hint| match *hint {
        RuntimeHint::InterpreterLoop { function, advice } => Some((function, advice)),
        _ => None,
    }));
    let evaluator_in = |location: &Location| {
        let name = &profile.functions[location.lines.last()?.function].name;
        loops.iter().position(|(evaluator, _)| evaluator == name)
    };
    let evaluators = Vec::from_iter(profile.locations.iter().map(evaluator_in));
    if profile.recording.foreign || evaluators.iter().all(Option::is_none) {
        return Vec::new();
    }
    let survey = |stack: &Stack| {
        let has_names = stack.frames.iter().any(|id| profile.is_managed(&profile.locations[*id]));
        (stack.frames.iter().find_map(|id| evaluators[id.index()]), has_names)
    };
    let stacks = Vec::from_iter(profile.stacks.iter().map(survey));
    // A process that has any interpreted frames lacks them only while it starts, so it needs no
    // advice.
    let named_rows = profile.rows.iter().filter(|row| stacks[row.stack.index()].1);
    let named = FxHashSet::from_iter(named_rows.map(|row| profile.tasks[row.task].pid));
    let (mut total, mut bare) = (0, vec![0; loops.len()]);
    for row in &profile.rows {
        total += profile.weight(row);
        if let Some(index) =
            stacks[row.stack.index()].0.filter(|_| !named.contains(&profile.tasks[row.task].pid))
        {
            bare[index] += profile.weight(row);
        }
    }
    let advise = |(index, (_, advice)): (usize, &(&str, &str))| {
        let share = bare[index] as f64 / total as f64;
        let advice = match profile.recording.perf_call_graph {
            Some(_) => "perf does not record them, and bpfprof does",
            None => advice,
        };
        let message = format!(
            "{} of stacks show an interpreter and none of its functions: {advice}",
            text::percent(share)
        );
        (share >= MIN_SHARE_FOR_ADVICE)
            .then(|| Warning::about_share("runtime-names", share, message))
    };
    loops.iter().enumerate().filter_map(advise).collect()
}

/// Says what to install to get the symbols of a stripped file.
fn remedy(module: &Module) -> String {
    let (name, path) = (module.file_name(), &module.path);
    let packaged =
        ["/usr/", "/lib", "/bin/", "/sbin/"].iter().any(|folder| path.starts_with(folder))
            && !path.starts_with("/usr/local/");
    if ["libc.so.", "libm.so.", "ld-linux"].iter().any(|prefix| name.starts_with(prefix)) {
        "install libc6-dbg or glibc-debuginfo".into()
    } else if packaged {
        format!("install the -dbgsym or -debuginfo package of what owns {path}")
    } else if path.starts_with('[') {
        "it has none to install".into()
    } else {
        "give --debug-dir a build that is not stripped".into()
    }
}
