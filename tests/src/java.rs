//! The JDKs that the tests run, and the program `tests/programs/java/Calls.java`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use crate::programs::{PREBUILT_VARIABLE, source};
use crate::{Folded, Recorded, Running, record, sh, target_dir, within, workload};

const SOURCE: &str = include_str!("../programs/java/Calls.java");

/// Makes a test for each JDK out of a function that takes a [`Jdk`]. All but Debian's run only with `--matrix`.
#[macro_export]
macro_rules! test_with_each_jdk {
    ($test:ident) => {
        $crate::test_with_each_jdk!($test: debian 17, matrix_8 8, matrix_11 11, matrix_21 21, matrix_25 25);
    };
    ($test:ident: debian 17, $($name:ident $version:literal),+) => {
        mod $test {
            #[test]
            fn debian() {
                super::$test($crate::java::Jdk::DEBIAN);
            }

            $(#[test]
            #[ignore = "runs with `cargo xtask test --matrix`"]
            fn $name() {
                super::$test($crate::java::Jdk($version));
            })+
        }
    };
}

/// A JDK by its version. One is Debian's, and `cargo xtask test --matrix` installs the others.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Jdk(pub u32);

/// Compiles `Calls.java` and `Locks.java` into `folder`, for every version.
pub fn compile(folder: &Path) {
    let script = "$0/bin/javac --release 8 -Xlint:-options -d $1 $2/Calls.java $2/Locks.java";
    std::fs::create_dir_all(folder).unwrap();
    sh(
        "/",
        script,
        &[&Jdk::DEBIAN.home(), folder.to_str().unwrap(), source("java").to_str().unwrap()],
    );
}

/// The folder that has the classes, and outside a guest `libcalls.so` and the launcher `calls` too.
pub fn built() -> &'static str {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    let build = || {
        let folder = target_dir().join("test-programs/java");
        compile(&folder);
        let script =
            "set -- -O2 -fno-optimize-sibling-calls -I$0/include -I$0/include/linux $1/calls.c
            gcc $@ -shared -fPIC -o libcalls.so; gcc $@ -o calls";
        sh(&folder, script, &[&Jdk::DEBIAN.home(), source("java").to_str().unwrap()]);
        folder.canonicalize().unwrap()
    };
    let prebuilt = || Some(Path::new(&std::env::var_os(PREBUILT_VARIABLE)?).join("java"));
    BUILT.get_or_init(|| prebuilt().unwrap_or_else(build)).to_str().unwrap()
}

/// Returns the folded frame of a method at the line whose comment is `mark`, without its suffix.
pub fn frame_at(method: &str, mark: &str) -> String {
    let line = SOURCE.lines().position(|line| line.ends_with(&format!("// {mark}"))).unwrap() + 1;
    format!("{method} (Calls.java:{line})")
}

/// Drops the suffixes that tell inlined methods from others, since what a JVM inlines differs from run to run.
pub fn plain(folded: &Folded) -> Folded {
    Folded { text: folded.text.replace("_[j]", "").replace("_[i]", "") }
}

/// Returns the stacks of the thread that has the most samples.
pub fn busy_thread(recorded: &Recorded, options: &[&str]) -> Folded {
    let folded =
        recorded.view(&[&["--group-by", "thread", "--interrupts", "hide"], options].concat());
    let threads =
        std::collections::BTreeSet::from_iter(folded.stacks().map(|(frames, _)| frames[0]));
    folded.only(&[threads.into_iter().max_by_key(|thread| folded.under(&[thread])).unwrap()])
}

/// The class path of Debian's embedded Tomcat.
pub const TOMCAT: &str =
    "/usr/share/java/tomcat10-embed-core.jar:/usr/share/java/tomcat10-annotations-api.jar";

impl Jdk {
    pub const DEBIAN: Self = Self(17);

    pub fn home(self) -> String {
        let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
        match self {
            Self::DEBIAN => format!("/usr/lib/jvm/java-17-openjdk-{architecture}"),
            Self(8) => within(target_dir(), "jdk-8"),
            Self(version) => within(target_dir(), &format!("jdk-{version}/lib/jvm")),
        }
    }

    /// Returns the command line of one mode of the program.
    pub fn words(self, mode: &str, flags: &str) -> Vec<String> {
        let (java, built, wait) = (self.home() + "/bin/java", built(), workload(500.0, 8000.0));
        // Without the first option, a JVM that is killed leaves a file in /tmp.
        let line = format!(
            "{java} -XX:-UsePerfData -Djava.library.path={built} -cp {built} {flags} Calls {mode} {wait}"
        );
        line.split_whitespace().map(String::from).collect()
    }

    pub fn start(self, mode: &str, flags: &str) -> Running {
        let words = self.words(mode, flags);
        Running::spawn(Command::new(&words[0]).args(&words[1..]))
    }

    /// Records one mode of the program, in a process that is already running. The profile's only frames are those
    /// of user code.
    pub fn record(self, mode: &str, flags: &str) -> Recorded {
        record_running(&self.start(mode, flags), &[])
    }
}

pub fn record_running(running: &Running, options: &[&str]) -> Recorded {
    let (seconds, hertz) = (workload(1.0, 4.0), workload(999.0, 99.0));
    let target = ["-e", "cpu-clock", "-U", "-d", &seconds, "-F", &hertz, "-p", &running.pid()];
    record(&[&target, options].concat())
}

/// Asserts that nearly every sample of the mode `chain` has all its methods, each at its line. `leaf` is the suffix
/// of the innermost one.
#[track_caller]
pub fn assert_chain(recorded: &Recorded, leaf: &str) {
    let calls = [
        ("Calls.main", "top"),
        ("Calls.chain", "chain"),
        ("Calls$Shop.report", "report"),
        ("Calls$Shop.total", "total"),
        ("Calls.spin", "spin"),
    ];
    let (busy, frames) =
        (busy_thread(recorded, &["-U", "--lines"]), calls.map(|(name, mark)| frame_at(name, mark)));
    plain(&busy).assert_mostly(0.98, &frames.each_ref().map(String::as_str));
    busy.assert_mostly(0.98, &[&format!("{}{leaf}", frames[4])]);
    recorded.assert_complete(0.99);
    assert_eq!(recorded.summary["attached"], serde_json::json!([]));
}

/// The source of `javac` itself, which has about 400 files, for `javac` to compile.
pub struct Javac(pub tempfile::TempDir);

impl Javac {
    /// Debian's JDK has no source.
    const JDK: Jdk = Jdk(21);

    pub fn unpack() -> Self {
        let (folder, script) = (
            crate::scratch(),
            "$0/bin/jar xf $0/lib/src.zip jdk.compiler; find . -name '*.java' > files",
        );
        sh(&folder, script, &[&Self::JDK.home()]);
        Self(folder)
    }

    /// Returns a shell script that compiles it all.
    pub fn script(&self, options: &str) -> String {
        let (folder, home) = (self.0.path().display(), Self::JDK.home());
        format!(
            "cd {folder}; exec {home}/bin/javac -J-XX:-UsePerfData {options} -nowarn -proc:none \
            --patch-module jdk.compiler=jdk.compiler -d out @files 2> log"
        )
    }
}
