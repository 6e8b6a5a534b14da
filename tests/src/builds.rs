//! The builds of Node, .NET and Erlang that the tests run, and the program that each has in `tests/programs`.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::Mutex;

use crate::java::{busy_thread, plain, record_running};
use crate::programs::source;
use crate::{Folded, Recorded, Running, sh, target_dir, within};

/// Makes a test for each build of a runtime out of a function that takes a [`Build`]. All but the first run only with
/// `--matrix`.
#[macro_export]
macro_rules! test_with_each_build {
    (Node, $test:ident) => {
        $crate::test_with_each_build!(@ $test, Node, system 0, matrix_18 18, matrix_20 20, matrix_22 22, matrix_24 24, matrix_26 26);
    };
    (DotNet, $test:ident) => {
        $crate::test_with_each_build!(@ $test, DotNet, version_10 10, matrix_8 8, matrix_9 9);
    };
    (Erlang, $test:ident) => {
        $crate::test_with_each_build!(@ $test, Erlang, debian 0, matrix_26 26, matrix_27 27, matrix_28 28, matrix_29 29);
    };
    (@ $test:ident, $runtime:ident, $first:ident $first_version:literal, $($name:ident $version:literal),+) => {
        mod $test {
            #[test]
            fn $first() {
                super::$test($crate::builds::Build::$runtime($first_version));
            }

            $(#[test]
            #[ignore = "runs with `cargo xtask test --matrix`"]
            fn $name() {
                super::$test($crate::builds::Build::$runtime($version));
            })+
        }
    };
}

/// A runtime and its major version. The version 0 is the system's, and the others are conda-forge's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Build {
    Node(u32),
    DotNet(u32),
    Erlang(u32),
}

/// Without this, .NET needs ICU.
pub const INVARIANT: &str = "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1";

impl Build {
    /// Those that only `--matrix` runs.
    pub fn others() -> impl Iterator<Item = Self> {
        let (nodes, erlangs) =
            ([18, 20, 22, 24, 26].map(Self::Node), [26, 27, 28, 29].map(Self::Erlang));
        nodes.into_iter().chain([8, 9].map(Self::DotNet)).chain(erlangs)
    }

    /// The name of the runtime's folder in `tests/programs`, and its version.
    pub fn parts(self) -> (&'static str, u32) {
        match self {
            Self::Node(version) => ("node", version),
            Self::DotNet(version) => ("dotnet", version),
            Self::Erlang(version) => ("erlang", version),
        }
    }

    /// The name of its folder in `target`.
    pub fn name(self) -> String {
        let (runtime, version) = self.parts();
        format!("{runtime}-{version}")
    }

    /// The folder that has its `bin` and its `lib`.
    pub fn home(self) -> String {
        match self {
            Self::Node(0) | Self::Erlang(0) => "/usr".into(),
            Self::DotNet(10) => within(target_dir(), "runtimes"),
            _ => within(target_dir(), &self.name()),
        }
    }

    /// Returns the command line of the C# compiler, with the references for this version of .NET.
    pub fn csc(self) -> String {
        let (sdk, home) = (Self::DotNet(10).home() + "/lib/dotnet", self.home());
        let script = r#"echo env $2 $0/dotnet $0/sdk/*/Roslyn/bincore/csc.dll -nologo -optimize -unsafe -debug:portable
            for name in Runtime Console Private.CoreLib Linq Collections; do echo -r:$(ls $1/lib/dotnet/shared/*.NETCore.*/*/System.$name.dll); done"#;
        sh("/", script, &[&sdk, &home, INVARIANT]).replace('\n', " ")
    }

    /// The `runtimeconfig.json` of a program for this version of .NET.
    pub fn runtime_config(self) -> String {
        let framework = serde_json::json!({"name": "Microsoft.NETCore.App", "version": format!("{}.0.0", self.parts().1)});
        serde_json::json!({"runtimeOptions": {"framework": framework}}).to_string()
    }

    /// Returns the folder of the compiled program.
    pub fn built(self) -> String {
        static BUILT: Mutex<BTreeMap<Build, String>> = Mutex::new(BTreeMap::new());
        let build = || {
            let folder = target_dir().join("test-programs").join(self.name());
            std::fs::create_dir_all(&folder).unwrap();
            let library = "gcc -O2 -fno-optimize-sibling-calls -shared -fPIC";
            let script = match self {
                Self::Node(_) => format!("cp $0/calls.js .; {library} -o addon.node $0/addon.c"),
                Self::DotNet(_) => format!(
                    "{} -out:Calls.dll $0/Calls.cs; {library} -o libcalls.so $0/calls.c; echo '{}' > Calls.runtimeconfig.json",
                    self.csc(),
                    self.runtime_config()
                ),
                Self::Erlang(_) => {
                    format!(
                        "$1/bin/erlc $0/calls.erl; {library} -I $1/lib/erlang/usr/include -o calls.so $0/calls.c"
                    )
                }
            };
            sh(&folder, &script, &[source(self.parts().0).to_str().unwrap(), &self.home()]);
            within(folder.canonicalize().unwrap(), ".")
        };
        BUILT
            .lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner)
            .entry(self)
            .or_insert_with(build)
            .clone()
    }

    /// Returns the command line of one mode of the program. For .NET, `flags` are variables.
    pub fn line(self, mode: &str, flags: &str) -> String {
        let (home, built) = (self.home(), self.built());
        match self {
            Self::Node(_) => {
                // Node 18 lacks the compiler Maglev.
                let has_maglev =
                    || sh("/", "$0/bin/node --v8-options", &[&home]).contains("--maglev ");
                let flags = flags.split(' ').filter(|flag| *flag != "--no-maglev" || has_maglev());
                format!(
                    "{home}/bin/node {} {built}/calls.js {mode} {built}/addon.node",
                    Vec::from_iter(flags).join(" ")
                )
            }
            // Without its diagnostics, a .NET that is killed leaves nothing in /tmp.
            Self::DotNet(_) => {
                format!(
                    "env {INVARIANT} DOTNET_EnableDiagnostics=0 {flags} {home}/lib/dotnet/dotnet {built}/Calls.dll {mode}"
                )
            }
            Self::Erlang(_) => format!(
                "{home}/bin/erl {flags} {QUIET_BEAM} -noinput -pa {built} -run calls main {mode}"
            ),
        }
    }

    pub fn start(self, mode: &str, flags: &str) -> Running {
        start_line(&self.line(mode, flags))
    }

    /// Records the user code of one mode of the program, in a process that is already running and is asked for nothing.
    pub fn record(self, mode: &str, flags: &str) -> Recorded {
        record_running(&self.start(mode, flags), &["--attach", "none"])
    }

    /// Returns the folded frame of a function at the line whose comment is `mark`, without its suffix.
    pub fn frame_at(self, function: &str, mark: &str) -> String {
        let (file, comment) = match self {
            Self::Node(_) => ("calls.js", "//"),
            Self::DotNet(_) => ("Calls.cs", "//"),
            Self::Erlang(_) => ("calls.erl", "%"),
        };
        let text = std::fs::read_to_string(source(self.parts().0).join(file)).unwrap();
        let line =
            text.lines().position(|line| line.ends_with(&format!("{comment} {mark}"))).unwrap() + 1;
        format!("{function} ({file}:{line})")
    }

    /// Asserts that nearly every sample of the mode `chain` has these functions, each at its line.
    #[track_caller]
    pub fn assert_chain(self, recorded: &Recorded, [chain, report, total, spin]: [&str; 4]) {
        let busy = plain(&busy_thread(recorded, &["-U"]));
        println!(
            "{self:?}: {:.4} of {}",
            busy.share(busy.along(&[report, total, spin])),
            busy.total()
        );
        busy.assert_mostly(0.97, &[chain, report, total, spin]);
        let marked = [(chain, "chain"), (report, "report"), (total, "total"), (spin, "spin")];
        let frames = marked.map(|(function, mark)| self.frame_at(function, mark));
        let with_lines = plain(&busy_thread(recorded, &["-U", "--lines"]));
        with_lines.assert_mostly(0.97, &frames.each_ref().map(String::as_str));
        recorded.assert_complete(0.98);
        assert_eq!(recorded.summary["attached"], serde_json::json!([]));
        let (version, found) =
            (self.parts().1, recorded.summary["runtimes"][0]["version"].as_str().unwrap());
        assert!(version == 0 || found.split('.').next() == Some(&version.to_string()), "{found}");
    }
}

/// With these options, a BEAM has one scheduler, and none of its threads spins while it waits.
pub const QUIET_BEAM: &str = "+S 1 +sbwt none +sbwtdcpu none +sbwtdio none";

pub fn start_line(line: &str) -> Running {
    let mut words = line.split_whitespace();
    Running::spawn(Command::new(words.next().unwrap()).args(words))
}

/// Returns the stacks of the busy thread without the suffixes of generated code. Nearly all must be complete.
#[track_caller]
pub fn busy_stacks(recorded: &Recorded) -> Folded {
    recorded.assert_complete(0.98);
    plain(&busy_thread(recorded, &["-U", "--frames", "all"]))
}

/// Asserts that each function among `callers` stands only on its own caller, with none of the others in between.
#[track_caller]
pub fn assert_true_callers(stacks: &Folded, callers: &[(&str, &str)]) {
    let is_known =
        |frame: &&str| callers.iter().any(|(callee, caller)| callee == frame || caller == frame);
    let is_false = |frames: &[&str]| {
        let known = Vec::from_iter(frames.iter().copied().filter(is_known));
        known.windows(2).any(|pair| !callers.contains(&(pair[1], pair[0])))
    };
    let false_ones = Vec::from_iter(stacks.stacks().filter(|(frames, _)| is_false(frames)));
    assert!(false_ones.is_empty(), "{false_ones:?}");
    for (callee, caller) in callers {
        assert!(stacks.under(&[caller, callee]) > 0, "{callee}\n{stacks}");
    }
}

/// Asserts that none of the functions `madeNNNNNN` has the samples of another. They take turns under `even` and
/// `odd`, and each runs for ten samples.
#[track_caller]
pub fn assert_generations_stay_apart(stacks: &Folded, [even, odd]: [&str; 2]) {
    // V8's collector and compiler may run past a function's 10 ms, and many of their walks are deferred, which leaves
    // evaluated code unknown.
    let is_running = |frames: &[&str]| {
        let caller = frames.iter().position(|frame| [even, odd].contains(frame));
        caller.is_some_and(|caller| !frames[caller..].iter().any(|frame| frame.starts_with("v8::")))
    };
    let mut weights = BTreeMap::<u32, u64>::new();
    for (frames, weight) in stacks.stacks() {
        let Some(generation) = checked_generation(&frames, [even, odd]) else { continue };
        *weights.entry(generation).or_default() += if is_running(&frames) { weight } else { 0 };
    }
    let (named, all) = (weights.values().sum::<u64>(), stacks.weight_where(is_running));
    assert!(
        weights.len() >= 10 && weights.values().all(|weight| *weight <= 18),
        "{weights:?}\n{stacks}"
    );
    assert!(named * 10 >= all * 8, "{named} of {all}\n{stacks}");
}

/// Returns the number of a stack's function `madeNNNNNN`, and asserts that it is not under the other kind's caller.
#[track_caller]
pub fn checked_generation(frames: &[&str], [even, odd]: [&str; 2]) -> Option<u32> {
    let number = |frame: &&str| frame.rsplit_once("made")?.1.get(..6)?.parse::<u32>().ok();
    let generation = frames.iter().find_map(number)?;
    assert!(!frames.contains(if generation % 2 == 0 { &odd } else { &even }), "{frames:?}");
    Some(generation)
}

/// Asserts that the listing of a function has an instruction at the line of `mark`, and that two recordings compare.
#[track_caller]
pub fn assert_annotated(build: Build, flags: &str, function: &str, mark: &str) {
    let running = build.start("chain", flags);
    let [before, after] = [(); 2].map(|()| record_running(&running, &["--keep-code"]));
    let annotate = |options: &[&str]| {
        let mut command = crate::bpfprof(&["annotate", &after.profile(), function, "--source-dir"]);
        crate::succeed(command.arg(source(build.parts().0)).args(options))
    };
    let place = build.frame_at("", mark).trim_matches([' ', '(', ')']).to_owned();
    let (listing, changes) = (annotate(&[]), annotate(&["--diff", &before.profile()]));
    assert!(changes.lines().any(|row| row.matches("%r").count() >= 2), "{changes}");
    assert!(listing.lines().any(|row| row.contains(&place) && row.contains("%r")), "{listing}");
}
