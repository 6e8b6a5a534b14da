//! The interpreters that the tests run, and the script of each language.

use crate::folded::assert_share;
use crate::{Recorded, Running, record, scratch, target_dir, within, workload};

pub struct Language {
    /// The name of the program, and of its builds' folders in `target`.
    pub name: &'static str,
    pub file: &'static str,
    /// The source is part of the test binary, so that a guest has it too.
    pub source: &'static str,
    comment: &'static str,
    debian: &'static str,
    /// The options that keep the machine's settings away from it.
    options: &'static [&'static str],
}

pub const PHP: Language = Language {
    name: "php",
    file: "calls.php",
    source: include_str!("../programs/managed/calls.php"),
    comment: "//",
    debian: "/usr/bin/php8.2",
    options: &["-n"],
};
pub const PYTHON: Language = Language {
    name: "python",
    file: "calls.py",
    source: include_str!("../programs/managed/calls.py"),
    comment: "#",
    debian: "/usr/bin/python3.11",
    options: &["-ESs"],
};
pub const RUBY: Language = Language {
    name: "ruby",
    file: "calls.rb",
    source: include_str!("../programs/managed/calls.rb"),
    comment: "#",
    debian: "/usr/bin/ruby3.1",
    options: &["--disable=gems,rubyopt"],
};
pub const PERL: Language = Language {
    name: "perl",
    file: "calls.pl",
    source: include_str!("../programs/managed/calls.pl"),
    comment: "#",
    debian: "/usr/bin/perl",
    options: &[],
};

/// Makes a test for each build of a language out of a function that takes an [`Interpreter`]. All but
/// Debian's run only with `--matrix`.
#[macro_export]
macro_rules! test_with_each {
    (PHP, $test:ident) => {
        $crate::test_with_each!(PHP, $test: matrix_8_0 "8.0", matrix_8_1 "8.1", matrix_8_5 "8.5", matrix_thread_safe "zts");
    };
    (PYTHON, $test:ident) => {
        $crate::test_with_each!(PYTHON, $test: matrix_3_8 "3.8", matrix_3_9 "3.9", matrix_3_10 "3.10",
            matrix_3_11 "3.11", matrix_3_12 "3.12", matrix_3_13 "3.13", matrix_3_13t "3.13t",
            matrix_3_14 "3.14", matrix_3_14t "3.14t", matrix_3_15 "3.15");
    };
    (RUBY, $test:ident) => {
        $crate::test_with_each!(RUBY, $test: matrix_2_7 "2.7", matrix_3_1 "3.1", matrix_3_2 "3.2",
            matrix_3_3 "3.3", matrix_3_4 "3.4", matrix_4_0 "4.0");
    };
    (PERL, $test:ident) => {
        $crate::test_with_each!(PERL, $test: matrix_5_32 "5.32", matrix_5_44 "5.44");
    };
    ($language:ident, $test:ident: $($name:ident $build:literal),+) => {
        mod $test {
            #[test]
            fn debian() {
                super::$test($crate::scripts::$language.debian());
            }

            $(#[test]
            #[ignore = "runs with `cargo xtask test --matrix`"]
            fn $name() {
                super::$test($crate::scripts::$language.installed($build));
            })+
        }
    };
}

/// One build of a language, and the options that it is started with.
pub struct Interpreter {
    pub language: &'static Language,
    pub program: String,
    pub options: Vec<&'static str>,
    /// How long a recording of it takes, outside a guest.
    pub seconds: f64,
}

impl Language {
    pub fn at(&'static self, program: String) -> Interpreter {
        Interpreter { language: self, program, options: self.options.to_vec(), seconds: 1.0 }
    }

    pub fn debian(&'static self) -> Interpreter {
        self.at(self.debian.into())
    }

    /// One of the builds that `cargo xtask test --matrix` installs.
    pub fn installed(&'static self, build: &str) -> Interpreter {
        self.at(within(target_dir(), &format!("{0}-{build}/bin/{0}", self.name)))
    }

    /// Returns the number of the script's line whose comment is `mark`.
    pub fn line_of(&self, mark: &str) -> usize {
        let ending = format!("{} {mark}", self.comment);
        self.source.lines().position(|line| line.ends_with(&ending)).unwrap() + 1
    }

    /// Returns the folded frame of `function` at the line whose comment is `mark`.
    pub fn frame_at(&self, function: &str, mark: &str) -> String {
        format!("{function} ({}:{})_[j]", self.file, self.line_of(mark))
    }
}

impl Interpreter {
    pub fn with_options(mut self, options: &[&'static str]) -> Self {
        self.options.extend(options);
        self
    }

    /// Returns the command line of one mode of the script, which it writes into `folder`.
    pub fn words(&self, folder: &tempfile::TempDir, mode: &str) -> Vec<String> {
        let script = within(folder, self.language.file);
        std::fs::write(&script, self.language.source).unwrap();
        let words = [&[self.program.as_str()], &self.options[..], &[&script, mode]].concat();
        words.into_iter().map(String::from).collect()
    }

    /// Returns once the script is ready. It lives on without its file.
    pub fn start(&self, mode: &str) -> Running {
        let folder = scratch();
        let words = self.words(&folder, mode);
        Running::spawn(std::process::Command::new(&words[0]).args(&words[1..]))
    }

    /// Records one mode of the script, in a process that is already running. The profile's only frames
    /// are those of user code.
    pub fn record(&self, mode: &str) -> Recorded {
        self.record_with(mode, &[])
    }

    pub fn record_with(&self, mode: &str, options: &[&str]) -> Recorded {
        let running = self.start(mode);
        let (seconds, hertz) = (workload(self.seconds, 4.0), workload(999.0, 99.0));
        let target = ["-e", "cpu-clock", "-U", "-d", &seconds, "-F", &hertz, "-p", &running.pid()];
        record(&[&target, &["--attach", "none"][..], options].concat())
    }
}

/// Asserts that nearly every sample has these functions one after another, each at its marked line.
#[track_caller]
pub fn assert_chain(interpreter: &Interpreter, calls: &[(&str, &str)]) {
    let recorded = interpreter.record("chain");
    let frames =
        Vec::from_iter(calls.iter().map(|(name, mark)| interpreter.language.frame_at(name, mark)));
    recorded
        .view(&["-U", "--lines"])
        .assert_mostly(0.98, &Vec::from_iter(frames.iter().map(String::as_str)));
    recorded.assert_complete(0.99);
    assert!(recorded.figure("runtimes/0/script_frames") >= 0.98, "{}", recorded.messages);
}

pub const PYTHON_CHAIN: &[(&str, &str)] = &[
    ("<module>", "top"),
    ("chain", "chain"),
    ("Shop.report", "report"),
    ("Shop.total", "total"),
    ("spin", "spin"),
];
pub const RUBY_CHAIN: &[(&str, &str)] = &[
    ("<main>", "top"),
    ("Object#chain", "chain"),
    ("Shop#report", "report"),
    ("Shop.total", "total"),
    ("Work.spin", "spin"),
];
pub const PERL_CHAIN: &[(&str, &str)] = &[
    ("calls.pl", "top"),
    ("main::chain", "chain"),
    ("Shop::report", "report"),
    ("Shop::total", "total"),
    ("main::spin", "spin"),
];

/// Asserts that the two loops of `function` have a quarter and three quarters of its samples.
#[track_caller]
pub fn assert_lines(interpreter: &Interpreter, function: &str) {
    let folded = interpreter.record("lines").view(&["-U", "--lines"]);
    for (mark, share) in [("light", 0.25), ("heavy", 0.75)] {
        let found = folded.share_under(&[&interpreter.language.frame_at(function, mark)]);
        assert_share(mark, found, share, folded.total());
    }
}

/// Asserts that code which is made, run and freed in turn by `first` and `other` keeps its own name.
/// `calls` gives the caller's frame and the frame of its code.
#[track_caller]
pub fn assert_reuse(interpreter: &Interpreter, spin: &str, calls: impl Fn(&str) -> [String; 2]) {
    let folded = interpreter.record("reuse").folded.only(&[spin]);
    let [first, other] = ["first", "other"].map(|caller| {
        let [caller, made] = calls(caller);
        folded.along(&[&caller, &made, spin])
    });
    assert_eq!(first + other, folded.total(), "{folded}");
    assert_share("first", folded.share(first), 0.5, folded.total());
}

/// Asserts that every sample in `spin` has 500 frames of `descend` on `deep`. A page cannot be read while the
/// kernel moves it, so one sample in a thousand may instead say that frames are missing.
#[track_caller]
pub fn assert_deep(interpreter: Interpreter, [deep, descend, spin]: [&str; 3]) {
    // Such a stack may not fit in a snapshot, so the first sample in each page of code is broken.
    let recorded = Interpreter { seconds: 3.0, ..interpreter }.record("deep");
    let calls = [vec![deep], vec![descend; 500], vec![spin]].concat();
    let folded = recorded.folded.only(&[spin]);
    folded.assert_mostly(0.999, &calls);
    assert_eq!(
        folded.along(&calls) + folded.along(&["[unknown]", descend]),
        folded.total(),
        "{folded}"
    );
    recorded.assert_complete(0.99);
}
