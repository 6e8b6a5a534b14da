//! Confines a worker with rlimits, Landlock and seccomp, so that it can use only its own memory and
//! the descriptors that it is given.

use anyhow::{Context, Result};
use bpfprof_binary::symbols::file_being_opened;
use landlock::{ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, Scope};
use rustix::process::{DumpableBehavior, Resource, Rlimit, set_dumpable_behavior, setrlimit};
use seccompiler::{SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};

use crate::os::capabilities;
use crate::os::seccomp::{DENY, OPEN_SYSCALLS, SyscallRules, install, unconditional};

const RLIMITS: [(Resource, u64); 3] =
    [(Resource::Data, 1 << 30), (Resource::Fsize, 256 << 20), (Resource::Core, 0)];

const ALLOWED_SYSCALLS: &[libc::c_long] = &[
    // These use descriptors that the worker already has.
    libc::SYS_read,
    libc::SYS_pread64,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_lseek,
    libc::SYS_fstat,
    libc::SYS_dup,
    libc::SYS_close,
    libc::SYS_recvmsg,
    libc::SYS_recvfrom,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    // These manage memory.
    libc::SYS_brk,
    libc::SYS_mmap,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_mprotect,
    libc::SYS_madvise,
    libc::SYS_memfd_create,
    // Rust's standard library needs these.
    libc::SYS_clock_gettime,
    libc::SYS_getrandom,
    libc::SYS_futex,
    libc::SYS_gettid,
    libc::SYS_sigaltstack,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_restart_syscall,
    libc::SYS_exit,
    libc::SYS_exit_group,
];

/// Enters the sandbox, which cannot be left again. The process must have only one thread.
pub fn enter() -> Result<()> {
    for (resource, limit) in RLIMITS {
        // This fails if the hard limit is already lower, and the lower limit then stays.
        let _ = setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) });
    }
    capabilities::drop_all().context("cannot drop capabilities")?;
    // Other processes of the same user could otherwise read the worker's files through procfs.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::thread::set_no_new_privs(true)?;
    // A ruleset with no rules denies every access that the running kernel's Landlock can restrict.
    let landlock = || {
        let denied = Ruleset::default().handle_access(AccessFs::from_all(ABI::V6))?;
        let denied = denied.handle_access(AccessNet::from_all(ABI::V6))?;
        denied.scope(Scope::from_all(ABI::V6))?.create()?.restrict_self()
    };
    if let Err(error) = landlock() {
        eprintln!("going on without Landlock: {error}");
    }
    trap_open_syscalls()?;
    install(seccomp_allowlist()?, SeccompAction::Allow, DENY)
}

fn seccomp_allowlist() -> Result<SyscallRules> {
    let argument_matches = |argument, operator, value: i32| {
        let condition =
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operator, value as u64)?;
        SeccompRule::new(vec![condition])
    };
    let has_empty_path_flag = |argument| {
        argument_matches(
            argument,
            SeccompCmpOp::MaskedEq(libc::AT_EMPTY_PATH as u64),
            libc::AT_EMPTY_PATH,
        )
    };
    // The calls that open files are allowed here so that the filter of `trap_open_syscalls` can
    // trap them. Where two seccomp filters disagree, the kernel takes the stricter action.
    let mut rules = unconditional(&[ALLOWED_SYSCALLS, OPEN_SYSCALLS].concat());
    rules.insert(libc::SYS_statx, vec![has_empty_path_flag(2)?]);
    rules.insert(libc::SYS_newfstatat, vec![has_empty_path_flag(3)?]);
    let commands = [libc::F_GETFD, libc::F_SETFD, libc::F_DUPFD_CLOEXEC];
    let commands = commands.map(|command| argument_matches(1, SeccompCmpOp::Eq, command));
    rules.insert(libc::SYS_fcntl, commands.into_iter().collect::<Result<_, _>>()?);
    Ok(rules)
}

/// Makes `open` and `openat` raise SIGSYS instead of running. blazesym accepts only paths, so while
/// it opens a file the handler returns a copy of that file's descriptor. Any other call gets `EPERM`.
fn trap_open_syscalls() -> Result<()> {
    extern "C" fn handle(_: i32, _: *mut libc::siginfo_t, context: *mut libc::c_void) {
        // SAFETY: `dup` may be called in a handler, and the kernel passes a valid context.
        unsafe {
            let copy = file_being_opened().map_or(-1, |file| libc::dup(file));
            let result = if copy < 0 { -libc::EPERM } else { copy };
            let registers = &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext;
            #[cfg(target_arch = "x86_64")]
            let register = &mut registers.gregs[libc::REG_RAX as usize];
            #[cfg(target_arch = "aarch64")]
            let register = &mut registers.regs[0];
            *register = i64::from(result) as _;
        }
    }
    // SAFETY: all zeros are a valid action, and the handler has the form that SA_SIGINFO means.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handle as *const () as usize, libc::SA_SIGINFO);
        libc::sigaction(libc::SIGSYS, &action, std::ptr::null_mut());
    }
    install(unconditional(OPEN_SYSCALLS), SeccompAction::Trap, SeccompAction::Allow)
}
