//! Measures what the frames of Node, .NET and Erlang cost in the kernel, against native ones.

use std::path::Path;

use anyhow::Result;
use bpfprof_tests::builds::{Build, INVARIANT, QUIET_BEAM, start_line};
use bpfprof_tests::{sh, within};

use super::{Args, spread, walker};

const FRAMES: u32 = 60;

/// Writes a program into `folder` and returns its command line. With the frames that start it, its stack has about
/// [`FRAMES`]. Each of its own is a compiled function, and none is inlined.
fn program(build: Build, folder: &Path) -> Result<String> {
    let steps = |last: u32, step: &dyn Fn(u32, u32) -> String| {
        String::from_iter((1..last).map(|own| step(own, own + 1)))
    };
    let (home, here) = (build.home(), within(folder, "."));
    Ok(match build {
        Build::Node(_) => {
            let steps = steps(FRAMES - 20, &|own, next| {
                format!("function step{own}(stays) {{ step{next}(stays); sink++; }}\n")
            });
            let text = format!(
                "let sink = 0; {steps} function step{}(stays) {{ if (stays) {{ fs.writeSync(1, '\\n'); for (;;) sink ^= 1; }} }}
                const fs = require('fs'); for (let left = 999999; ; left--) step1(left == 0);",
                FRAMES - 20
            );
            std::fs::write(folder.join("deep.js"), text)?;
            format!("{home}/bin/node --no-turbo-inlining {here}/deep.js")
        }
        Build::DotNet(_) => {
            let kept = "[System.Runtime.CompilerServices.MethodImpl(8)] static void";
            let steps = steps(FRAMES - 15, &|own, next| {
                format!("{kept} Step{own}() {{ Step{next}(); sink++; }}\n")
            });
            let text = format!(
                "class Deep {{ static volatile int sink; {steps} static void Main() => Step1();
                {kept} Step{}() {{ System.Console.WriteLine(); while (true) sink++; }} }}",
                FRAMES - 15
            );
            std::fs::write(folder.join("Deep.cs"), text)?;
            std::fs::write(folder.join("Deep.runtimeconfig.json"), build.runtime_config())?;
            sh(folder, &format!("{} -out:Deep.dll Deep.cs", build.csc()), &[]);
            format!(
                "env {INVARIANT} DOTNET_EnableDiagnostics=0 {home}/lib/dotnet/dotnet {here}/Deep.dll"
            )
        }
        Build::Erlang(_) => {
            let steps = steps(FRAMES - 2, &|own, next| {
                format!("step{own}(X) -> deep:step{next}(X) + X.\n")
            });
            let text = format!(
                "-module(deep). -compile([export_all, nowarn_export_all]). {steps} start() -> step1(1).
                step{}(X) -> io:nl(), spin(X). spin(X) -> spin(X bxor 1).",
                FRAMES - 2
            );
            std::fs::write(folder.join("deep.erl"), text)?;
            sh(folder, "$0/bin/erlc deep.erl", &[&home]);
            format!("{home}/bin/erl {QUIET_BEAM} -noinput -pa {here} -run deep")
        }
    })
}

pub fn compare(args: &Args, binary: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    spread::heading("BPF time a sample, ns", "runtime", "native");
    for (name, build) in
        [("Node", Build::Node(0)), (".NET", Build::DotNet(10)), ("Erlang", Build::Erlang(0))]
    {
        let line = format!("taskset -c 0 {}", program(build, folder.path())?);
        walker::compare_with_native(args, binary, name, FRAMES, || start_line(&line))?;
    }
    Ok(())
}
