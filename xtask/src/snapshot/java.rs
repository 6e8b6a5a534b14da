//! The runs of a JVM that snapshots are taken of. The program dumps core by itself.

use std::path::Path;

use anyhow::Result;
use bpfprof_tests::java::Jdk;

use crate::build::Architecture;
use crate::shell::{CommandExt, command, workspace};
use crate::versions::JDKS;

/// The JDK and the mode of `Resting.java`.
#[derive(Clone, Copy)]
pub struct JavaRun(Jdk, &'static str);

/// Returns each run with its name.
pub fn runs() -> impl Iterator<Item = (String, JavaRun)> {
    let versions = JDKS.map(|version| (format!("java-{version}"), JavaRun(Jdk(version), "calls")));
    let kinds = ["prologue", "epilogue", "vtable", "stub"].map(|mode| JavaRun(Jdk::DEBIAN, mode));
    let kinds = kinds.into_iter().chain([JavaRun(Jdk(21), "virtual")]);
    let first = [("java".into(), JavaRun(Jdk::DEBIAN, "calls"))];
    first.into_iter().chain(versions).chain(kinds.map(|run| (format!("java_{}", run.1), run)))
}

impl JavaRun {
    pub fn is_for_x86_64_only(self) -> bool {
        self.0 != Jdk::DEBIAN || self.1 != "calls"
    }

    /// Puts the classes under `root`, and the JDK unless it is Debian's. Returns the launcher's arguments.
    pub fn install(self, architecture: Architecture, root: &Path) -> Result<String> {
        let Self(jdk, mode) = self;
        let mut javac =
            command(&format!("{}/bin/javac --release 8 -Xlint:-options -d", Jdk::DEBIAN.home()));
        javac
            .arg(root.join("app"))
            .arg(workspace().join("tests/snapshots/programs/Resting.java"))
            .run()?;
        let library = if jdk == Jdk::DEBIAN {
            format!("usr/lib/jvm/java-17-openjdk-{}/lib/server/libjvm.so", architecture.debian())
        } else {
            let (home, libraries) =
                (format!("opt/jdk-{}", jdk.0), if jdk.0 == 8 { "jre/lib" } else { "lib" });
            let copy = r#"mkdir -p "$0"; tar -c --exclude=src.zip --exclude='*.jsa' --exclude=ct.sym $1 | tar -x -C "$0""#;
            command("sh -ec")
                .arg(copy)
                .arg(root.join(&home))
                .arg(libraries)
                .current_dir(jdk.home())
                .run()?;
            format!("{home}/{libraries}{}/server/libjvm.so", if jdk.0 == 8 { "/amd64" } else { "" })
        };
        // The JVM has the names of some folders, which give way to underscores.
        command("sed -i s|/home/|/____/|g;s|/tmp/|/___/|g").arg(root.join(&library)).run()?;
        Ok(format!("/{library} {mode}"))
    }
}
