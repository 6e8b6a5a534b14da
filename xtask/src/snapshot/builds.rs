//! The runs of Node, .NET and Erlang that snapshots are taken of. Each program dumps core by itself.

use std::path::Path;

use anyhow::Result;
use bpfprof_tests::builds::{Build, INVARIANT};

use crate::shell::{CommandExt, command, workspace};

/// Copies the files that the arguments name from the current folder into `$0`, with the libraries that they need from
/// there. Debug info would make a snapshot slow to minimize, and the folders in which a file was built and installed
/// give way to underscores.
const COPY: &str = r#"mkdir -p "$0"; here=$(pwd -P)
    libraries=$(ldd "$1" | sed -n "s|.* => $here/\([^ ]*\).*|\1|p" | xargs -r realpath -s --relative-to=.)
    cp --parents --recursive --dereference "$@" $libraries "$0"; cd "$0"
    for file in "$1" $libraries; do
        strip --strip-debug $file; sed -i "s|$here|$(printf %s "$here" | tr -c / _)|g; s|/home/|/____/|g" $file
    done"#;

/// Returns each build, which is in `target` unless it is Debian's Erlang.
pub fn all() -> impl Iterator<Item = Build> {
    [Build::DotNet(10), Build::Erlang(0)].into_iter().chain(Build::others())
}

pub fn name(build: Build) -> String {
    if build == Build::Erlang(0) { "erlang".into() } else { build.name() }
}

/// Puts the runtime and the program under `root`, and returns the program's command.
pub fn install(build: Build, root: &Path) -> Result<String> {
    let (name, home) = (name(build), build.home());
    let (opt, app) = (format!("/opt/{name}"), format!("/app/{name}"));
    let folder = root.join(&app[1..]);
    std::fs::create_dir_all(&folder)?;
    let sources = workspace().join("tests/snapshots/programs");
    let shell = |script: &str, own: &Path, within: &Path| {
        command("sh -ec").arg(script).arg(own).current_dir(within).read()
    };
    let copy = |files: &str| {
        shell(&format!("set -- {files}; {COPY}"), &root.join(&opt[1..]), Path::new(&home))
    };
    Ok(match build {
        Build::Node(_) => {
            copy("bin/node")?;
            shell("cp calls.js $0", &folder, &sources)?;
            format!("{opt}/bin/node --allow-natives-syntax --sparkplug {app}/calls.js")
        }
        Build::DotNet(_) => {
            copy("lib/dotnet/dotnet lib/dotnet/host lib/dotnet/shared/Microsoft.NETCore.App")?;
            let options = "-debug:embedded -pathmap:$(pwd -P)=/src -out:$0/Calls.dll";
            shell(&format!("{} {options} Calls.cs", build.csc()), &folder, &sources)?;
            std::fs::write(folder.join("Calls.runtimeconfig.json"), build.runtime_config())?;
            // A core file would have all the memory that the runtime reserves for sharing.
            let variables = "DOTNET_EnableDiagnostics=0 DOTNET_EnableWriteXorExecute=0 DOTNET_GCHeapHardLimit=4000000";
            format!(
                "{INVARIANT} {variables} LD_LIBRARY_PATH=/opt/{name}/lib {opt}/lib/dotnet/dotnet {app}/Calls.dll"
            )
        }
        Build::Erlang(_) => {
            let erlang = "lib/erlang";
            copy(&format!(
                "{erlang}/erts-*/bin/beam.smp {erlang}/erts-*/bin/erl_child_setup {erlang}/erts-*/bin/inet_gethost {erlang}/bin/start.boot \
                {erlang}/lib/kernel-*/ebin {erlang}/lib/stdlib-*/ebin"
            ))?;
            shell(
                "sed -i 's|/home/|/____/|g' $0/lib/erlang/lib/*/ebin/*.beam",
                &root.join(&opt[1..]),
                root,
            )?;
            shell(&format!("{home}/bin/erlc +deterministic -o $0 calls.erl"), &folder, &sources)?;
            let bin = shell("cd $0; echo erts-*/bin", &Path::new(&home).join(erlang), root)?;
            let bin = format!("{opt}/{erlang}/{}", bin.trim());
            format!(
                "BINDIR={bin} HOME=/ {bin}/beam.smp -S 1 -SDio 1 -P 1024 -- -root {opt}/{erlang} -bindir {bin} -progname erl \
                -- -home / -- -noinput -pa {app} -run calls"
            )
        }
    })
}
