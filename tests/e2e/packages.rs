//! Tries each way to install bpfprof, from outside the checkout.

use std::path::Path;

use bpfprof_tests::programs::ALPHA;
use bpfprof_tests::recording::plain;
use bpfprof_tests::{Recorder, scratch, succeed, target_dir};

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn assert_records(binary: &Path) {
    let recorded = Recorder::start_with(plain(binary), &["--", &ALPHA.path(), "0.3"]).wait();
    recorded.folded.assert_mostly(0.8, &["main", "alpha_work"]);
}

#[test]
#[ignore = "needs `cargo xtask dist` first"]
fn the_deb_installs_and_records() {
    let root = scratch();
    let architecture = succeed(plain("dpkg").arg("--print-architecture"));
    let package = target_dir().join(format!("dist/bpfprof_{VERSION}_{}.deb", architecture.trim()));
    std::fs::create_dir_all(root.path().join("var/lib/dpkg")).unwrap();
    succeed(
        plain("dpkg")
            .args(["--log=/dev/null", "--root"])
            .arg(root.path())
            .arg("--install")
            .arg(package),
    );
    let usr = root.path().join("usr");
    assert_records(&usr.join("bin/bpfprof"));
    for (file, word) in [
        ("share/man/man1/bpfprof.1.gz", "duration"),
        ("share/bash-completion/completions/bpfprof", "--container"),
        ("lib/systemd/system/bpfprof.service", "ExecStart=/usr/bin/bpfprof agent"),
        ("share/zsh/vendor-completions/_bpfprof", "--container"),
        ("share/doc/bpfprof/THIRD-PARTY-LICENSES", "COMMON DEVELOPMENT AND DISTRIBUTION LICENSE"),
    ] {
        assert!(
            succeed(plain("zcat").arg("--force").arg(usr.join(file)))
                .to_uppercase()
                .contains(&word.to_uppercase()),
            "{file}"
        );
    }
}

#[test]
#[ignore = "needs `cargo xtask dist` first"]
fn each_tarball_holds_a_static_binary_with_no_local_paths() {
    for (architecture, machine) in [("x86_64", "X86-64"), ("aarch64", "AArch64")] {
        let (name, folder) = (format!("bpfprof-{VERSION}-{architecture}-linux"), scratch());
        succeed(
            plain("tar")
                .arg("-xf")
                .arg(target_dir().join(format!("dist/{name}.tar.gz")))
                .current_dir(&folder),
        );
        let binary = folder.path().join(name).join("bin/bpfprof");
        let headers = succeed(
            plain("readelf").args(["--file-header", "--segments", "--dynamic"]).arg(&binary),
        );
        assert!(
            headers.contains(machine) && !headers.contains("INTERP") && !headers.contains("NEEDED"),
            "{headers}"
        );
        assert!(!bpfprof_tests::text(&std::fs::read(binary).unwrap()).contains("/registry/src/"));
    }
}

#[test]
#[ignore = "builds the last commit again"]
fn cargo_installs_from_a_git_url_with_stable_rust_alone() {
    let (root, repository) = (scratch(), Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap());
    // Without the commit in the source's name, cargo reuses what it built from an earlier one.
    let head = succeed(plain("git").args(["rev-parse", "HEAD"]).current_dir(repository));
    // A debug build shares its dependencies with the unit tests, which saves minutes.
    let mut cargo = plain("cargo");
    cargo.args([
        "install",
        "--locked",
        "--debug",
        "--git",
        &format!("file://{}", repository.display()),
        "--rev",
        head.trim(),
        "bpfprof",
        "--root",
    ]);
    succeed(
        cargo
            .arg(root.path())
            .arg("--target-dir")
            .arg(target_dir())
            .current_dir(&root)
            .env_remove("RUSTC_BOOTSTRAP"),
    );
    assert_records(&root.path().join("bin/bpfprof"));
}
