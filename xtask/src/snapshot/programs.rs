//! The programs that snapshots are taken of. Their sources are in `tests/snapshots/programs`.

use std::path::Path;

use anyhow::Result;
use bpfprof_tests::builds::Build;
use bpfprof_tests::java::Jdk;

use super::builds;
use super::java::{self, JavaRun};
use crate::build::Architecture;
use crate::shell::{CommandExt, command, target_dir, workspace};
use crate::{install, versions};

pub struct SnapshotProgram {
    name: &'static str,
    /// A C or Go file is compiled to `/app/NAME`. Any other file is copied into `/app`.
    source: &'static str,
    /// The Debian packages that the program needs in the guest.
    pub packages: &'static [&'static str],
    /// The arguments of `env -i` that start the program. It must print `ready`, come to rest within a
    /// second, and dump core on SIGABRT.
    command: &'static str,
}

const PROGRAMS: &[SnapshotProgram] = &[
    SnapshotProgram {
        name: "native",
        source: "native.c",
        packages: &["libc6"],
        command: "/app/native",
    },
    SnapshotProgram {
        name: "signal",
        source: "signal.c",
        packages: &["libc6"],
        command: "/app/signal",
    },
    SnapshotProgram {
        name: "thread",
        source: "thread.c",
        packages: &["libc6"],
        command: "/app/thread",
    },
    // Go preempts by a signal, whose handler could be running when the core is dumped.
    SnapshotProgram {
        name: "go",
        source: "calls.go",
        packages: &[],
        command: "GODEBUG=asyncpreemptoff=1 /app/go",
    },
    SnapshotProgram {
        name: "php",
        source: "calls.php",
        packages: &["php8.2-cli"],
        command: "/usr/bin/php8.2 -n /app/calls.php",
    },
    SnapshotProgram {
        name: "python",
        source: "calls.py",
        packages: &["python3.11"],
        command: "/usr/bin/python3.11 -ESs /app/calls.py",
    },
    SnapshotProgram {
        name: "ruby",
        source: "calls.rb",
        packages: &["ruby3.1"],
        command: "/usr/bin/ruby3.1 --disable=gems /app/calls.rb",
    },
    SnapshotProgram {
        name: "perl",
        source: "calls.pl",
        packages: &["perl-base"],
        command: "/usr/bin/perl /app/calls.pl",
    },
    SnapshotProgram {
        name: "node",
        source: "calls.js",
        packages: &["nodejs"],
        command: "/usr/bin/node --allow-natives-syntax --sparkplug /app/calls.js",
    },
];

const JAVA: SnapshotProgram = SnapshotProgram {
    name: "launcher",
    source: "launcher.c",
    packages: &["openjdk-17-jre-headless"],
    command: "/app/launcher",
};

/// Debian's Erlang brings the libraries that the other builds need too.
const BUILD: SnapshotProgram =
    SnapshotProgram { name: "", source: "", packages: &["erlang-base"], command: "" };

pub enum Variant {
    Plain,
    /// The interpreter is conda-forge's, which is in `target/NAME`.
    FromConda,
    Java(JavaRun),
    Build(Build),
}

/// A program as it is run for one snapshot.
pub struct Run {
    pub name: String,
    pub program: &'static SnapshotProgram,
    pub variant: Variant,
}

pub fn runs() -> impl Iterator<Item = Run> {
    let others = PROGRAMS.iter().flat_map(|program| {
        let builds = versions::script_builds().filter(|(language, _)| *language == program.name);
        let names =
            builds.map(|(language, version)| (format!("{language}-{version}"), Variant::FromConda));
        let names = [(program.name.into(), Variant::Plain)].into_iter().chain(names);
        names.map(move |(name, variant)| Run { name, program, variant })
    });
    let builds = builds::all().map(|build| Run {
        name: builds::name(build),
        program: &BUILD,
        variant: Variant::Build(build),
    });
    others.chain(builds).chain(java::runs().map(|(name, run)| Run {
        name,
        program: &JAVA,
        variant: Variant::Java(run),
    }))
}

impl Run {
    pub fn is_for_x86_64_only(&self) -> bool {
        match self.variant {
            Variant::Plain => false,
            Variant::FromConda | Variant::Build(_) => true,
            Variant::Java(run) => run.is_for_x86_64_only(),
        }
    }

    /// Puts the program under `root`, and returns its command.
    pub fn install(&self, architecture: Architecture, root: &Path) -> Result<String> {
        let Self { name, program, .. } = self;
        if let Variant::Build(build) = self.variant {
            return builds::install(build, root);
        }
        program.build(architecture, &root.join("app"))?;
        match self.variant {
            Variant::Plain => return Ok(program.command.into()),
            Variant::Java(run) => {
                return Ok(format!("{} {}", program.command, run.install(architecture, root)?));
            }
            Variant::FromConda | Variant::Build(_) => {}
        }
        // Only what the interpreter needs to start is copied, since the guest keeps all in memory.
        // Its debug info would make the snapshot large, and slow to minimize. Its files have the
        // folders that it was built and installed in, which give way to underscores.
        let copy = r#"mkdir -p "$1"; here=$(pwd -P)
            libraries=$(ldd "$here/bin/$0" | sed -n "s|.* => $here/bin/\.\./\([^ ]*\).*|\1|p")
            modules=$(ls -d lib/python3*/*.py lib/python3*/encodings 2> /dev/null || true)
            cp --parents --recursive --dereference "bin/$0" $libraries $modules "$1"
            cd "$1"; strip --strip-debug "bin/$0" $libraries
            sed -i "s|$here|$(printf %s "$here" | tr -c / _)|g; s|/home/|/____/|g" "bin/$0" $libraries"#;
        let mut shell = command("sh -ec");
        shell.args([copy, program.name]).arg(root.join("opt").join(name));
        shell.current_dir(target_dir().join(name)).run()?;
        let (_, arguments) = program.command.split_once(' ').unwrap_or_default();
        Ok(format!("/opt/{name}/bin/{} {arguments}", program.name))
    }
}

impl SnapshotProgram {
    /// Puts the program in `folder`, with no path of this machine in it. Debug info is left
    /// uncompressed, so that the check for such paths can read it.
    fn build(&self, architecture: Architecture, folder: &Path) -> Result<()> {
        let sources = workspace().join("tests/snapshots/programs").canonicalize()?;
        let mut compiler = match self.source.rsplit('.').next() {
            Some("c") => {
                let gcc = format!("{}-linux-gnu-gcc", architecture.gnu());
                let package = format!("gcc-{}-linux-gnu", architecture.gnu().replace('_', "-"));
                install::packages(&[(&gcc, &package)])?;
                let mut gcc = command(&gcc);
                gcc.args(["-g", "-O2", "-fomit-frame-pointer", "-fno-optimize-sibling-calls"]);
                if architecture == Architecture::Arm64 {
                    // The saved return addresses are then signed, and a walk must strip them.
                    gcc.arg("-mbranch-protection=pac-ret");
                }
                // The launcher needs `jni.h`, which is the same for both architectures.
                let headers = Jdk::DEBIAN.home() + "/include";
                gcc.args([format!("-I{headers}"), format!("-I{headers}/linux")]);
                gcc.arg(format!("-ffile-prefix-map={}=/src", sources.display()));
                gcc
            }
            Some("go") => {
                install::packages(&[("go", "golang-go")])?;
                let mut go = command("go build -trimpath -ldflags=-compressdwarf=false");
                go.env("GOARCH", architecture.debian());
                go.envs([("CGO_ENABLED", "0"), ("GOFLAGS", ""), ("GOPROXY", "off")]);
                go
            }
            _ => {
                std::fs::copy(sources.join(self.source), folder.join(self.source))?;
                return Ok(());
            }
        };
        compiler.arg("-o").arg(folder.join(self.name)).arg(self.source).current_dir(sources).run()
    }
}
