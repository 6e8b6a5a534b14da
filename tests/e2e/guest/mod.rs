//! Tests that change the machine, or need one unlike the host. `cargo xtask test --matrix` runs
//! each module in the guests that suit it.

mod engines;
mod exact;
mod fleet;
mod many_cpus;
mod pmu;
mod system;
mod verifier;

fn assert_in_guest() {
    assert!(
        bpfprof_tests::in_guest(),
        "CANNOT RUN HERE: this changes the machine, so it runs only in a guest"
    );
}

fn shell(script: &str) -> std::process::Command {
    assert_in_guest();
    let mut command = std::process::Command::new("sh");
    command.args(["-ec", script]);
    command
}

/// Sets a file under `/proc/sys` or `/sys` until it is dropped.
struct Setting {
    path: String,
    before: String,
}

impl Setting {
    fn new(path: &str, value: &str) -> Self {
        assert_in_guest();
        let before = std::fs::read_to_string(path).unwrap();
        std::fs::write(path, value).unwrap();
        Self { path: path.into(), before }
    }

    fn sysctl(name: &str, value: &str) -> Self {
        Self::new(&format!("/proc/sys/kernel/{name}"), value)
    }

    fn offline(cpu: u32) -> Self {
        Self::new(&format!("/sys/devices/system/cpu/cpu{cpu}/online"), "0")
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        std::fs::write(&self.path, &self.before).unwrap();
    }
}
