//! Sysctls, CPU hot-plug and capabilities.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use bpfprof_tests::programs::{ALPHA, BETA, SYSCALLS, UDP};
use bpfprof_tests::recording::{binary, plain};
use bpfprof_tests::{Recorder, Running, assert_refused, bpfprof, record, scratch, text};
use tempfile::TempDir;

use super::Setting;

const CAP_PERFMON: u32 = 38;
const CAP_BPF: u32 = 39;

/// Returns a command that runs, as the user `nobody`, a copy of bpfprof with `setcap
/// cap_bpf,cap_perfmon+ep`.
fn with_two_capabilities(folder: &TempDir) -> Command {
    let copy = folder.path().join("bpfprof");
    std::fs::copy(binary(), &copy).unwrap();
    // This is a `vfs_cap_data`: revision 2 with the effective flag, then the permitted and
    // inheritable sets, low words first.
    let words = [0x0200_0001, 0, 0, 1u32 << (CAP_PERFMON - 32) | 1 << (CAP_BPF - 32), 0];
    let value = words.map(u32::to_le_bytes).concat();
    rustix::fs::setxattr(&copy, "security.capability", &value, rustix::fs::XattrFlags::empty())
        .unwrap();
    let mut command = plain(copy);
    command.uid(65534).gid(65534);
    command
}

#[test]
#[ignore = "changes sysctls: runs in the 6.1 guest"]
fn two_capabilities_are_enough_for_ones_own_program() {
    let (_allowed, folder) = (Setting::sysctl("perf_event_paranoid", "2"), scratch());
    let recorded =
        Recorder::start_with(with_two_capabilities(&folder), &["--", &SYSCALLS.path(), "1"]).wait();
    assert!(
        recorded.folded.share_under(&["main", "ask_kernel", "[unknown]_[k]"]) > 0.25,
        "{}",
        recorded.folded
    );
    assert!(recorded.warning("kernel-names-hidden").unwrap().contains("CAP_SYSLOG"));

    let roots = Running::start(&ALPHA.path(), &["600"]);
    let recorded =
        Recorder::start_with(with_two_capabilities(&folder), &["-d", "1", "-p", &roots.pid()])
            .wait();
    assert!(
        recorded.folded.share_under(&["alpha_work"]) > 0.5
            || recorded.messages.contains("CAP_SYS_PTRACE"),
        "{}",
        recorded.messages
    );
}

#[test]
#[ignore = "changes sysctls: runs in the 6.1 guest"]
fn debians_paranoia_is_named_with_its_fix() {
    let (_forbidden, folder) = (Setting::sysctl("perf_event_paranoid", "3"), scratch());
    let fix = "sudo sysctl kernel.perf_event_paranoid=2";
    assert_refused(
        &with_two_capabilities(&folder).args(["-d", "1", "-o", "-"]).output().unwrap(),
        1,
        &[fix],
    );
    let doctor = with_two_capabilities(&folder).arg("doctor").output().unwrap();
    assert!(doctor.status.code() == Some(1) && text(&doctor.stdout).contains(fix));
}

#[test]
#[ignore = "changes sysctls: runs in the 6.1 guest"]
fn hidden_kernel_addresses_cost_only_kernel_names() {
    let _hidden = Setting::sysctl("kptr_restrict", "2");
    let recorded = record(&["--", &SYSCALLS.path(), "1"]);
    assert!(
        recorded.folded.share_under(&["main", "ask_kernel", "[unknown]_[k]"]) > 0.25,
        "{}",
        recorded.folded
    );
    assert!(!recorded.folded.text.replace("[unknown]_[k]", "").contains("_[k]"));
    assert!(
        recorded
            .warning("kernel-names-hidden")
            .unwrap()
            .contains("sudo sysctl kernel.kptr_restrict=1")
    );
}

#[test]
#[ignore = "changes sysctls: runs in the 6.1 guest"]
fn softirqs_stand_apart_even_without_kernel_names() {
    let share = || record(&["--", &UDP.path(), "3"]).folded.share_under(&["[softirq]", "NET_RX"]);
    let with_names = share();
    let _hidden = Setting::sysctl("kptr_restrict", "2");
    let without = share();
    assert!((0.6..1.5).contains(&(without / with_names)), "{without} against {with_names}");
}

#[test]
#[ignore = "changes sysctls: runs in the 6.1 guest"]
fn a_rate_above_the_limit_is_refused_and_a_default_gives_way() {
    // The kernel refuses a new limit while its throttle is off.
    let _throttle = Setting::sysctl("perf_cpu_time_max_percent", "99");
    let _limit = Setting::sysctl("perf_event_max_sample_rate", "500");
    let output = bpfprof(&["-F", "501", "-o", "-"]).output().unwrap();
    assert_refused(
        &output,
        1,
        &["limit of 500 Hz", "sudo sysctl kernel.perf_event_max_sample_rate=501"],
    );
    assert!(record(&["--", &ALPHA.path(), "0.1"]).messages.contains("at 500 Hz"));
}

#[test]
#[ignore = "takes CPUs offline: runs in the 6.1 guest"]
fn a_cpu_that_comes_online_joins_each_time() {
    let offline = Setting::offline(1);
    let recorder = Recorder::start(&["--name", "alpha", "--name", "beta"]);
    let run_on = |cpu, program: String| {
        // bpfprof looks for new CPUs once a second.
        std::thread::sleep(Duration::from_secs(2));
        Running::start("taskset", &["-c", cpu, &program, "0.5"]).wait();
    };
    run_on("0", ALPHA.path());
    drop(offline);
    run_on("1", ALPHA.path());
    drop(Setting::offline(1));
    run_on("1", BETA.path());
    let by_cpu = recorder.stop().view(&["--group-by", "cpu"]);
    for path in [["[cpu 0]", "alpha_work"], ["[cpu 1]", "alpha_work"], ["[cpu 1]", "beta_work"]] {
        assert!(by_cpu.under(&path) > 25, "{path:?}\n{by_cpu}");
    }
}

#[test]
#[ignore = "needs a machine that is otherwise idle: runs in the 6.1 guest"]
fn a_softirq_on_an_idle_cpu_counts_though_the_idle_loop_does_not() {
    // Receive packet steering makes the idle CPU 1 receive what CPU 0 sends.
    let _steering = Setting::new("/sys/class/net/lo/queues/rx-0/rps_cpus", "2");
    let _sender = Running::start("taskset", &["-c", "0", &UDP.path(), "600"]);
    // bpfprof is pinned to CPU 0, so that it does not keep CPU 1 from being idle.
    let on_cpu_0 = |arguments| {
        let mut command = plain("taskset");
        command.args(["-c", "0"]).arg(binary());
        Recorder::start_with(command, arguments).wait()
    };
    let recorded = on_cpu_0(&["-d", "2", "-F", "499", "--cpu", "1"]);
    assert_eq!(recorded.folded.under(&["swapper"]), 0);
    let on_idle = recorded.view(&["--interrupts", "inline"]).under(&["swapper"]);
    assert!(
        on_idle > 10 && recorded.folded.under(&["[softirq]", "NET_RX"]) > 0,
        "{}",
        recorded.folded
    );
    assert!(
        on_cpu_0(&["-d", "1", "--cpu", "1", "--idle"]).folded.under(&["swapper", "do_idle_[k]"])
            > 0
    );
}

#[test]
#[ignore = "loads a kernel module: runs in the 6.1 guest"]
fn a_module_that_is_loaded_mid_run_is_symbolized() {
    super::assert_in_guest();
    let folder = scratch();
    let script = "cd $0; rmmod overlay; sleep 0.5; insmod /modules/overlay.ko; mkdir a b c; touch a/file
        mount -t overlay -o lowerdir=a:b none c; timeout 3 sh -c 'while true; do read line < c/file; done' || umount c";
    let folded = record(&["--", "sh", "-ec", script, folder.path().to_str().unwrap()]).folded;
    assert!(folded.under(&["ovl_open_[k]"]) > 10, "{folded}");
}

#[test]
#[ignore = "runs in the guest with cgroup v1"]
fn a_unit_names_its_service_where_systemd_has_a_hierarchy_of_its_own() {
    let unit = "/run/hierarchy/system.slice/shop.service";
    bpfprof_tests::succeed(&mut super::shell(&format!(
        "mkdir /run/hierarchy; mount -t cgroup -o none,name=systemd none /run/hierarchy; mkdir -p {unit}"
    )));
    let running = Running::spawn(&mut super::shell(&format!(
        "echo $$ > {unit}/cgroup.procs; exec {} 600",
        ALPHA.path()
    )));
    let recorded = record(&["-d", "2", "-p", &running.pid(), "-o", "out.otlp"]);
    let request =
        bpfprof_tests::text(&std::fs::read(recorded.folder.path().join("out.otlp")).unwrap());
    // These bytes are the attribute's key, and the start of its value.
    assert!(request.contains("service.name\x12\x06\n\x04shop"), "{request:?}");
}
