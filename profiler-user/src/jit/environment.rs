//! The variables that make a command's runtime write its names.

use std::ffi::OsString;

/// Each with whether it is a list of options.
const VARIABLES: [(&str, &str, bool); 6] = [
    // The first option lets a JVM that is older than the last one start.
    (
        "JAVA_TOOL_OPTIONS",
        "-XX:+IgnoreUnrecognizedVMOptions -XX:+PreserveFramePointer -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit",
        true,
    ),
    ("DOTNET_PerfMapEnabled", "1", false),
    // By default .NET 10 dumps whole blocks of stubs, fails to read one, and stops its dump there.
    ("DOTNET_PerfMapStubGranularity", "2", false),
    ("NODE_OPTIONS", "--perf-basic-prof --interpreted-frames-native-stack", true),
    ("ERL_FLAGS", "+JPperf true", true),
    ("PYTHONPERFSUPPORT", "1", false),
];

/// The user's own value stays. In a list it comes last, and so wins. Node is left alone unless the
/// command `can_write` where V8 does, or V8 would abort, or put its log on standard output.
pub fn environment(
    own: impl Fn(&str) -> Option<OsString>,
    can_write: impl Fn(&str) -> bool,
) -> Vec<(&'static str, OsString)> {
    let variable = |(name, ours, is_list): (&'static str, &str, bool)| match own(name) {
        None => Some((name, ours.into())),
        Some(theirs) => {
            is_list.then(|| (name, [ours.into(), theirs].join(" ".as_ref() as &std::ffi::OsStr)))
        }
    };
    let is_safe = |it: &(&str, _, _)| it.0 != "NODE_OPTIONS" || can_write(".") && can_write("/tmp");
    VARIABLES.into_iter().filter(is_safe).filter_map(variable).collect()
}
