//! Whether this kernel and these privileges allow recording, and what to do if they do not.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bpfprof_profile::{Rate, Warning};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

pub const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";
/// The further capabilities that symbols need. Each `setcap` replaces the last, so advice about any
/// one of them lists them all.
pub const SYMBOLIZATION_CAPABILITIES: &str = ",cap_syslog,cap_sys_ptrace,cap_dac_read_search";
pub const MAX_RATE_SYSCTL: &str = "kernel.perf_event_max_sample_rate";
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;
const INITIAL_USER_NAMESPACE: u64 = 0xefff_fffd;

/// Something about the host that prevents a recording or makes it worse, and how to fix it.
#[derive(Debug)]
pub struct PreflightError {
    pub cause: String,
    pub fix: String,
}

impl PreflightError {
    pub fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause: cause.into(), fix: fix.into() }
    }

    pub fn from_error(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|other| {
            Self::new(format!("{other:#}"), "`sudo bpfprof -v -d 1` shows more")
        })
    }

    pub fn as_warning(&self, code: &str) -> Warning {
        Warning::new(code, self.to_string())
    }
}

impl std::error::Error for PreflightError {}

impl std::fmt::Display for PreflightError {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}; {}", self.cause, self.fix)
    }
}

type Check = Result<(), PreflightError>;

fn require(holds: bool, cause: impl Into<String>, fix: impl Into<String>) -> Check {
    if holds { Ok(()) } else { Err(PreflightError::new(cause, fix)) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KernelVersion(pub u32, pub u32, pub u32);

impl KernelVersion {
    pub fn running() -> Self {
        let uname = rustix::system::uname();
        let signature = std::fs::read_to_string("/proc/version_signature").unwrap_or_default();
        Self::upstream(&kernel_release(), &uname.version().to_string_lossy(), &signature)
    }

    /// Debian and Ubuntu keep the third number of a release at 0, and give the real one elsewhere.
    fn upstream(release: &str, build: &str, ubuntu_signature: &str) -> Self {
        // Text that is not a version is skipped, and the next source is used.
        let parse = |text: &str| {
            let mut numbers =
                text.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
            Some(Self(numbers.next()??, numbers.next()??, numbers.next().flatten().unwrap_or(0)))
        };
        let debian = build.split_once("Debian ").and_then(|(_, version)| parse(version));
        let ubuntu = ubuntu_signature.split_whitespace().next_back().and_then(parse);
        let stated = parse(release).unwrap_or(Self(0, 0, 0));
        debian.or(ubuntu).filter(|real| (real.0, real.1) == (stated.0, stated.1)).unwrap_or(stated)
    }

    /// Fails on the kernels where reading user memory from an interrupt can deadlock: the checks of
    /// a hardened user copy take a lock that the interrupted code may hold.
    pub fn check_user_reads(self) -> Check {
        let freezing = [Self(5, 19, 0)..Self(6, 1, 36), Self(6, 2, 0)..Self(6, 3, 10)];
        require(
            !freezing.iter().any(|versions| versions.contains(&self)),
            "this kernel can freeze when user memory is read from an interrupt, so its own walker is used: frame pointers only, 127 frames",
            "boot Linux 6.1.36, or 6.3.10 or later",
        )
    }
}

pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// Reads a numeric sysctl, such as `kernel.pid_max`. Returns `None` if this kernel has no such
/// setting, and each caller has a safe default for that.
pub fn sysctl(name: &str) -> Option<i64> {
    std::fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")))
        .ok()?
        .trim()
        .parse()
        .ok()
}

/// Whether we hold the capability in the initial user namespace, which is where tracing needs it.
pub fn has_capability(capability: CapabilitySet) -> bool {
    namespace("user").is_none_or(|inode| inode == INITIAL_USER_NAMESPACE)
        && capabilities(None).is_ok_and(|sets| sets.permitted.contains(capability))
}

/// Returns the inode of one of our namespaces, or `None` if the kernel was built without that kind.
fn namespace(kind: &str) -> Option<u64> {
    Some(std::fs::metadata(format!("/proc/self/ns/{kind}")).ok()?.ino())
}

/// The inode of our pid namespace, unless it is the host's.
pub fn own_pid_namespace() -> Option<u32> {
    namespace("pid").filter(|inode| *inode != INITIAL_PID_NAMESPACE).map(|inode| inode as u32)
}

pub fn outside_pid_namespace() -> Option<PreflightError> {
    let cause = "processes outside bpfprof's pid namespace have no pid and no user frames";
    own_pid_namespace()
        .map(|_| PreflightError::new(cause, "start its container with --pid=host (hostPID: true)"))
}

pub fn without_ptrace() -> PreflightError {
    let fix = format!("use sudo, or {}", setcap_line(SYMBOLIZATION_CAPABILITIES));
    PreflightError::new("symbolizing other users' processes takes CAP_SYS_PTRACE", fix)
}

pub fn check(rate: Rate) -> Check {
    check_btf()?;
    check_privileges()?;
    check_lockdown()?;
    check_rate(rate)
}

pub fn check_btf() -> Check {
    require(
        std::fs::metadata(BTF_PATH).is_ok_and(|file| file.len() > 0),
        format!("this kernel has no BTF at {BTF_PATH}"),
        "boot one built with CONFIG_DEBUG_INFO_BTF=y",
    )
}

/// `more` is a list of further capabilities, each after a comma.
pub fn setcap_line(more: &str) -> String {
    let program = std::env::current_exe().unwrap_or("bpfprof".into());
    format!("sudo setcap cap_bpf,cap_perfmon{more}+ep {}", program.display())
}

pub fn check_privileges() -> Check {
    require(
        Path::new("/proc/self/status").exists(),
        "/proc is not mounted",
        "mount -t proc proc /proc",
    )?;
    let fix = match rustix::process::geteuid().is_root() {
        true => "this root lacks them, so start its container with --privileged, or run sudo bpfprof on the host".into(),
        false => format!("run `sudo bpfprof ...`, or grant them once: {}", setcap_line("")),
    };
    let allowed = has_capability(CapabilitySet::SYS_ADMIN)
        || has_capability(CapabilitySet::BPF | CapabilitySet::PERFMON);
    require(allowed, "recording needs root, or CAP_BPF and CAP_PERFMON", fix)
}

pub fn check_lockdown() -> Check {
    let mode = std::fs::read_to_string("/sys/kernel/security/lockdown").unwrap_or_default();
    let cause = "kernel lockdown forbids reading kernel stacks";
    require(!mode.contains("[confidentiality]"), cause, "boot with lockdown=integrity")
}

pub fn check_rate(rate: Rate) -> Check {
    let name = MAX_RATE_SYSCTL;
    let (Rate::Frequency(hertz), Some(limit)) = (rate, sysctl(name)) else { return Ok(()) };
    require(
        hertz <= limit as u64,
        format!("{hertz} Hz is above this kernel's limit of {limit} Hz"),
        format!("use -F {limit}, or raise it: sudo sysctl {name}={hertz}"),
    )
}

/// Returns a warning if the host's highest sample rate is now under `before`. The kernel lowers it for
/// good when perf's interrupts take too long.
pub fn check_rate_kept(before: i64) -> Check {
    let now = sysctl(MAX_RATE_SYSCTL).unwrap_or(before);
    require(
        now >= before,
        format!(
            "the kernel lowered {MAX_RATE_SYSCTL} from {before} to {now} for the whole host, because sampling interrupts took too long"
        ),
        format!(
            "a lower -F or -e cpu-clock avoids that, and sudo sysctl {MAX_RATE_SYSCTL}={before} restores it"
        ),
    )
}

/// Returns the address of the kernel's text, or `None` if the kernel hides its addresses from us.
/// Kernel frames are then not symbolized, and [`check_kernel_symbols`] says why.
pub fn kernel_text_start() -> Option<u64> {
    let lines = BufReader::new(std::fs::File::open("/proc/kallsyms").ok()?).lines();
    let line =
        lines.map_while(Result::ok).find(|line| line.contains(" T ") || line.contains(" t "))?;
    u64::from_str_radix(line.split(' ').next()?, 16).ok().filter(|address| *address != 0)
}

pub fn check_kernel_symbols() -> Check {
    let (why, fix) = match sysctl("kernel.kptr_restrict") {
        _ if kernel_text_start().is_some() => return Ok(()),
        Some(2) => ("kernel.kptr_restrict is 2", "sudo sysctl kernel.kptr_restrict=1".into()),
        _ if !has_capability(CapabilitySet::SYSLOG) => (
            "that takes CAP_SYSLOG",
            format!("use sudo, or {}", setcap_line(SYMBOLIZATION_CAPABILITIES)),
        ),
        _ => ("/proc/kallsyms cannot be read", "boot a kernel built with CONFIG_KALLSYMS=y".into()),
    };
    Err(PreflightError::new(format!("kernel frames have no names: {why}"), fix))
}

/// The limits that [`raise_limits`] changes.
pub const RAISED_LIMITS: [Resource; 2] = [Resource::Nofile, Resource::Memlock];

/// Raises our limit on open files, since each CPU takes three descriptors and each mapped file one, and
/// our limit on locked memory, to which kernels before 5.11 charge BPF maps.
pub fn raise_limits() {
    let _raised = crate::os::capabilities::raise();
    for resource in RAISED_LIMITS {
        let hard = getrlimit(resource).maximum;
        let wanted = hard.filter(|_| resource == Resource::Nofile).map(|hard| hard.max(65_536));
        // Only a privileged process may raise the hard limit.
        for limit in [wanted, hard] {
            if setrlimit(resource, Rlimit { current: limit, maximum: limit }).is_ok() {
                break;
            }
        }
    }
}

#[test]
fn the_kernels_that_freeze_are_known_by_their_upstream_version() {
    for (release, build, signature, freezes) in [
        ("5.18.19", "#1 SMP", "", false),
        ("5.19.0", "#1 SMP", "", true),
        ("6.0.7-301.fc37.x86_64", "#1 SMP", "", true),
        ("6.1.35", "#1 SMP", "", true),
        ("6.1.36", "#1 SMP", "", false),
        ("6.1.0-9-amd64", "#1 SMP PREEMPT_DYNAMIC Debian 6.1.27-1 (2023-05-08)", "", true),
        ("6.1.0-37-amd64", "#1 SMP PREEMPT_DYNAMIC Debian 6.1.140-1 (2025-05-22)", "", false),
        ("6.1.0-1036-oem", "#36-Ubuntu SMP", "Ubuntu 6.1.0-1036.36-oem 6.1.74\n", false),
        ("6.2.0-39-generic", "#40-Ubuntu SMP", "Ubuntu 6.2.0-39.40-generic 6.2.16\n", true),
        ("6.3.9-arch1-1", "#1 SMP", "", true),
        ("6.3.10", "#1 SMP", "", false),
        ("7.3-rc1", "#1 SMP", "", false),
    ] {
        assert_eq!(
            KernelVersion::upstream(release, build, signature).check_user_reads().is_err(),
            freezes,
            "{release}"
        );
    }
}
