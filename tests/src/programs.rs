//! The programs in `tests/programs`, built from source when a test first asks for one.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use crate::{succeed, target_dir};

/// A guest has no compiler, so this names a folder of programs that were built for it.
pub const PREBUILT_VARIABLE: &str = "BPFPROF_TEST_PROGRAMS";

#[derive(Clone, Copy)]
pub struct Program {
    pub name: &'static str,
    source: &'static str,
    flags: &'static str,
    pub go: Go,
}

/// Makes a test for each Go compiler out of a function that takes a [`Go`]. All but the first run only
/// with `--matrix`, which selects the ignored tests that have `matrix_` in their names.
#[macro_export]
macro_rules! test_with_each_go {
    ($test:ident) => {
        mod $test {
            #[test]
            fn debian() {
                super::$test($crate::programs::Go::Old);
            }

            #[test]
            #[ignore = "runs with `cargo xtask test --matrix`"]
            fn matrix_conda_forge() {
                super::$test($crate::programs::Go::New);
            }
        }
    };
}

/// Go's compilers differ in what they inline and how they lay code out, so its tests run with two.
#[derive(Clone, Copy, Debug)]
pub enum Go {
    /// Debian's compiler.
    Old,
    /// conda-forge's compiler, at the version that `cargo xtask test --matrix` pins.
    New,
}

impl Go {
    pub fn path(self) -> String {
        match self {
            Self::Old => "/usr/lib/go/bin/go".into(),
            Self::New => crate::within(target_dir(), "go/bin/go"),
        }
    }

    pub fn command(self) -> Command {
        let mut command = Command::new(self.path());
        command.env("GOCACHE", target_dir().join("test-programs/go-cache")).env_remove("GOROOT");
        command.envs([
            ("GOPROXY", "off"),
            ("GOFLAGS", ""),
            ("CGO_ENABLED", "1"),
            ("CC", "gcc"),
            ("CXX", "g++"),
        ]);
        command
    }
}

impl Program {
    /// `flags` come after the defaults, which keep frame pointers in every function. A `name` that ends in `-musl`
    /// is built for that libc, with no defaults.
    pub const fn new(name: &'static str, source: &'static str, flags: &'static str) -> Self {
        Self { name, source, flags, go: Go::Old }
    }

    pub const fn built_by(self, go: Go) -> Self {
        Self { go, ..self }
    }
}

pub const SHARES: Program = Program::new("shares", "shares.c", "");
pub const SYSCALLS: Program = Program::new("syscalls", "syscalls.c", "");
pub const DEEP: Program = Program::new("deep", "deep.c", "");
pub const UDP: Program = Program::new("udp", "udp.c", "");
pub const FAMILY: Program = Program::new("family", "family.c", "-pthread");
pub const FRAMES: Program = Program::new(
    "frames",
    "frames.c",
    "-O2 -fomit-frame-pointer -momit-leaf-frame-pointer -pthread",
);
pub const FRAMES_WITHOUT_TABLES: Program = Program::new(
    "bare-frames",
    "frames.c",
    "-O2 -fomit-frame-pointer -momit-leaf-frame-pointer -fno-asynchronous-unwind-tables -fno-unwind-tables -pthread",
);
pub const NAPS: Program = Program::new("naps", "naps.c", "-g");
pub const BLOCKS: Program = Program::new("blocks", "blocks.c", "-pthread");
/// This is static, so that it also runs in a container.
pub const WAITS: Program = Program::new("waits", "waits.c", "-static -pthread");
/// This is static, so that it also runs in a container.
pub const HEAP: Program = Program::new("heap", "heap.c", "-static");
pub const BPF_CHURN: Program = Program::new("bpf_churn", "bpf_churn.c", "");
pub const COUNTER_HOG: Program = Program::new("counter_hog", "counter_hog.c", "");
pub const KVM: Program = Program::new("kvm", "kvm.c", "");
pub const FIXED: Program = Program::new("fixed", "fixed.c", "-static");
/// These three are static, so that they run in a container that holds nothing else.
pub const ALPHA: Program = Program::new("alpha", "hot.c", "-static -DHOT=alpha_work");
pub const BETA: Program = Program::new("beta", "hot.c", "-static -DHOT=beta_work");
pub const GAMMA: Program = Program::new("gamma", "hot.c", "-static -DHOT=gamma_work");

pub const LABELS: Program = Program::new("labels", "labels.go", "");
pub const TRACED: Program = Program::new("traced", "traced.c", "-rdynamic");

pub const CROWD: Program = Program::new("crowd", "crowd.c", "-pthread");
pub const CHURN: Program = Program::new("churn", "churn.c", "-pthread");
pub const JIT: Program = Program::new("jit", "jit.c", "");
pub const MIX: Program = Program::new("mix", "mix.c", "");
pub const INLINED: Program = Program::new("inlined", "inlined.c", "-g");
pub const TRICKS: Program = Program::new("tricks", "tricks.c", "-pthread");
pub const FIRST_PLUGIN: Program =
    Program::new("first.so", "plugin.c", "-shared -fPIC -DHOT=first_work");
pub const OTHER_PLUGIN: Program =
    Program::new("other.so", "plugin.c", "-shared -fPIC -DHOT=other_work");

/// Every program that a test in a guest uses.
pub const FOR_GUESTS: &[Program] = &[
    SHARES,
    SYSCALLS,
    DEEP,
    UDP,
    FAMILY,
    FRAMES,
    FRAMES_WITHOUT_TABLES,
    NAPS,
    BLOCKS,
    WAITS,
    HEAP,
    BPF_CHURN,
    FIXED,
    ALPHA,
    BETA,
    GAMMA,
    CHURN,
    COUNTER_HOG,
    KVM,
    LABELS,
    TRACED,
];

impl Program {
    pub fn path(self) -> String {
        static BUILT: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
        let prebuilt = std::env::var_os(PREBUILT_VARIABLE).map(PathBuf::from);
        let own = if matches!(self.go, Go::Old) { "test-programs" } else { "test-programs/new-go" };
        let folder = prebuilt.clone().unwrap_or(target_dir().join(own));
        let path = folder.join(self.name);
        let mut built = BUILT.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        if prebuilt.is_none() && !built.contains(&path) {
            self.build(std::env::consts::ARCH, &folder);
            built.insert(path.clone());
        }
        path.to_str().unwrap().to_owned()
    }

    pub fn build(self, architecture: &str, folder: &Path) {
        std::fs::create_dir_all(folder).unwrap();
        // The program is built in a temporary folder, because test processes that run in parallel
        // may each build it.
        let build_folder = tempfile::tempdir_in(folder).unwrap();
        let output = build_folder.path().join(self.name);
        let gnu = |compiler: &str| {
            let mut command = Command::new(format!("{architecture}-linux-gnu-{compiler}"));
            command.args(["-O1", "-fno-omit-frame-pointer", "-mno-omit-leaf-frame-pointer"]);
            command
        };
        let mut command = match self.source.rsplit('.').next() {
            Some("c") if self.name.ends_with("-musl") => Command::new("musl-gcc"),
            Some("c") => gnu("gcc"),
            Some("cpp") => gnu("g++"),
            Some("go") => {
                let mut command = self.go.command();
                if architecture != std::env::consts::ARCH {
                    let name = if architecture == "aarch64" { "arm64" } else { "amd64" };
                    command.envs([("GOARCH", name), ("CGO_ENABLED", "0")]);
                }
                command.arg("build");
                command
            }
            _ => {
                let mut command = Command::new("rustc");
                command.args(["-O", "--edition=2024", "-Cforce-frame-pointers=yes"]);
                command
            }
        };
        // A static library has to follow the code that uses it.
        let (libraries, flags): (Vec<_>, Vec<_>) =
            self.flags.split_whitespace().partition(|flag| flag.starts_with("-l:"));
        succeed(
            command.arg("-o").arg(&output).args(flags).arg(source(self.source)).args(libraries),
        );
        std::fs::rename(output, folder.join(self.name)).unwrap();
    }
}

pub fn source(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("programs").join(file)
}
