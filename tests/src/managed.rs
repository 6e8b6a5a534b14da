//! The programs in `tests/programs/managed`, and how to start each on its runtime.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use serde_json::json;

use crate::container::Bundle;
use crate::programs::{ALPHA, source};
use crate::scripts::{PERL, PYTHON, RUBY};
use crate::{Running, sh, target_dir};

const BUILD: &str = r#"cp $0/* .; erlc busy.erl; javac Busy.java
    libraries=$(for name in Runtime Console Private.CoreLib; do echo -r:$(ls $1/shared/*/*/System.$name.dll); done)
    DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1 $1/dotnet $1/sdk/*/Roslyn/bincore/csc.dll -nologo -optimize -out:Busy.dll $libraries Busy.cs
    echo '{"runtimeOptions": {"framework": {"name": "Microsoft.NETCore.App", "version": "10.0.0"}}}' > Busy.runtimeconfig.json"#;

/// A shell script that starts one of the programs. `$BUILT` holds them, and `$RUNTIMES` is what
/// was installed from conda-forge.
pub struct Managed(pub String);

fn runtimes() -> PathBuf {
    target_dir().join("runtimes").canonicalize().expect("CANNOT RUN HERE: use `cargo xtask test`")
}

pub fn built() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let (folder, dotnet) =
            (target_dir().join("test-programs/managed"), runtimes().join("lib/dotnet"));
        std::fs::create_dir_all(&folder).unwrap();
        sh(&folder, BUILD, &[source("managed").to_str().unwrap(), dotnet.to_str().unwrap()]);
        folder.canonicalize().unwrap()
    })
}

pub const RUNTIME_COUNT: usize = 8;

/// Starts a busy program on one of the runtimes. The JIT compilers compile theirs, and Python, Ruby and Perl make new code
/// without end.
pub fn start_runtime(index: usize) -> Running {
    match index {
        0 => Managed::java("", 600).start(),
        1 => PYTHON.debian().start("reuse"),
        2 => Managed::node("", 600).start(),
        3 => RUBY.debian().start("reuse"),
        4 => Managed::dotnet("", 600).start(),
        5 => PERL.debian().start("reuse"),
        6 => Managed::erlang("", "main 600").start(),
        _ => Managed::php(600).start(),
    }
}

impl Managed {
    pub fn java(flags: &str, seconds: u32) -> Self {
        Self(format!("exec java {flags} -cp $BUILT Busy {seconds}"))
    }

    pub fn dotnet(variables: &str, seconds: u32) -> Self {
        Self(format!(
            "{variables} DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1 exec $RUNTIMES/lib/dotnet/dotnet $BUILT/Busy.dll {seconds}"
        ))
    }

    pub fn node(flags: &str, seconds: u32) -> Self {
        Self(format!("exec node {flags} $BUILT/busy.js {seconds}"))
    }

    pub fn erlang(flags: &str, arguments: &str) -> Self {
        Self(format!(
            "exec erl {flags} +S 1 +sbwt none +sbwtdcpu none +sbwtdio none -noinput -pa $BUILT -run busy {arguments}"
        ))
    }

    pub fn python(flags: &str, seconds: u32) -> Self {
        Self(format!("exec $RUNTIMES/bin/python3 {flags} $BUILT/busy.py {seconds}"))
    }

    pub fn php(seconds: u32) -> Self {
        Self(format!("exec php $BUILT/busy.php {seconds}"))
    }

    /// Returns a command line that runs the program with a `/tmp` of its own, since runtimes leave
    /// their files there.
    pub fn words(&self) -> [String; 5] {
        // The folders are bound under /dev/shm first, because the checkout may be in the /tmp that
        // gets hidden.
        let script = format!(
            "export BUILT=/dev/shm/built RUNTIMES=/dev/shm/runtimes HOME=/tmp; mount -t tmpfs none /dev/shm
            mkdir $BUILT $RUNTIMES; mount --bind {} $BUILT; mount --bind {} $RUNTIMES
            mount -t tmpfs none /tmp; cd /tmp; {}",
            built().display(), runtimes().display(), self.0
        );
        ["unshare", "--mount", "sh", "-ec", &script].map(str::to_owned)
    }

    pub fn start(&self) -> Running {
        let [program, arguments @ ..] = self.words();
        Running::spawn(Command::new(program).args(arguments))
    }

    /// Returns the bundle of a container that borrows the host's programs, has a `/tmp` of its own,
    /// and does not run as root.
    pub fn bundle(&self, id: &str) -> Bundle {
        let mut bundle = Bundle::new(ALPHA, "", &format!("docker-{id}.scope"));
        let mounts = bundle.config["mounts"].as_array_mut().unwrap();
        mounts.push(json!({"destination": "/tmp", "type": "tmpfs", "source": "tmpfs"}));
        let (node, runtimes) = (sh("/", "readlink -f $(command -v node)", &[]), runtimes());
        let lent =
            ["/usr", "/etc", "/bin", "/lib", "/lib64"].map(|folder| (Path::new(folder), folder));
        let own = [
            (built(), "/built"),
            (&runtimes, "/runtimes"),
            (Path::new(node.trim()), "/tools/node"),
        ];
        for (from, to) in lent.into_iter().chain(own).filter(|(from, _)| from.exists()) {
            mounts.push(json!({"destination": to, "source": from, "options": ["rbind", "ro"]}));
        }
        bundle.config["process"] = json!({
            "args": ["sh", "-ec", self.0],
            "env": ["PATH=/tools:/usr/bin:/usr/sbin", "BUILT=/built", "RUNTIMES=/runtimes", "HOME=/tmp"],
            "cwd": "/tmp",
            "user": {"uid": 65534, "gid": 65534},
        });
        bundle
    }
}
