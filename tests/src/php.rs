//! The builds of PHP that the tests run, and their script.

use crate::{Recorded, Running, record, target_dir, within, workload};

/// The source of `calls.php`. It is part of the test binary, so that a guest has it too.
pub const SCRIPT: &str = include_str!("../programs/managed/calls.php");

/// Makes a test for each build of PHP out of a function that takes a [`Php`]. All but Debian's run only
/// with `--matrix`.
#[macro_export]
macro_rules! test_with_each_php {
    ($test:ident) => {
        $crate::test_with_each_php!($test: matrix_8_0 "8.0", matrix_8_1 "8.1", matrix_8_5 "8.5", matrix_thread_safe "zts");
    };
    ($test:ident: $($name:ident $build:literal),+) => {
        mod $test {
            #[test]
            fn debian() {
                super::$test($crate::php::Php::debian());
            }

            $(#[test]
            #[ignore = "runs with `cargo xtask test --matrix`"]
            fn $name() {
                super::$test($crate::php::Php::installed($build));
            })+
        }
    };
}

/// The path of a PHP program.
pub struct Php(pub String);

impl Php {
    pub fn debian() -> Self {
        Self("/usr/bin/php8.2".into())
    }

    /// One of the builds that `cargo xtask test --matrix` installs.
    pub fn installed(build: &str) -> Self {
        Self(within(target_dir(), &format!("php-{build}/bin/php")))
    }

    /// Records one mode of the script, in a process that is already running. The profile's only frames
    /// are those of user code.
    pub fn record(&self, mode: &str) -> Recorded {
        self.record_with(mode, &[])
    }

    pub fn record_with(&self, mode: &str, options: &[&str]) -> Recorded {
        let folder = crate::scratch();
        let script = within(&folder, "calls.php");
        std::fs::write(&script, SCRIPT).unwrap();
        let running = Running::start(&self.0, &["-n", &script, mode]);
        let (seconds, hertz) = (workload(1.5, 4.0), workload(499.0, 99.0));
        let target = ["-e", "cpu-clock", "-U", "-d", &seconds, "-F", &hertz, "-p", &running.pid()];
        record(&[&target, options].concat())
    }
}

/// Returns the folded frame of `function` at the line of the script that ends in `// mark`.
pub fn frame_at(function: &str, mark: &str) -> String {
    let index = SCRIPT.lines().position(|line| line.ends_with(&format!("// {mark}"))).unwrap();
    format!("{function} (calls.php:{})_[j]", index + 1)
}
