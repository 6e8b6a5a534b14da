//! The programs that snapshots are taken of. Their sources are in `tests/snapshots/programs`.

use std::path::Path;

use anyhow::Result;

use crate::build::Architecture;
use crate::install;
use crate::shell::{CommandExt, command, workspace};

pub struct SnapshotProgram {
    pub name: &'static str,
    /// A C or Go file is compiled to `/app/NAME`. Any other file is copied into `/app`.
    source: &'static str,
    /// The Debian packages that the program needs in the guest.
    pub packages: &'static [&'static str],
    /// The arguments of `env -i` that start the program. It must print `ready`, come to rest within a
    /// second, and dump core on SIGABRT.
    pub command: &'static str,
}

pub const PROGRAMS: &[SnapshotProgram] = &[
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
];

impl SnapshotProgram {
    /// Puts the program in `folder`, with no path of this machine in it. Debug info is left
    /// uncompressed, so that the check for such paths can read it.
    pub fn build(&self, architecture: Architecture, folder: &Path) -> Result<()> {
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
