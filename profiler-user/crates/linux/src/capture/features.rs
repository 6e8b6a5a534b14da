//! Probes which optional BPF features the running kernel has. Enterprise kernels backport many of
//! them, so a version number would say little.

use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Result, ensure};
use aya::programs::ProgramType;
use aya::sys::{BpfHelper, is_helper_supported};

use super::syscall::{self, Instruction, ProgramKind};
use crate::preflight::{self, PreflightError};

/// A list of features, separated by commas, that tests have bpfprof do without.
const TEST_VARIABLE: &str = "BPFPROF_TEST_WITHOUT";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Feature {
    TypedTask,
    TaskRegisters,
    SymbolLookup,
    GrowingMaps,
    TailCalls,
}

/// What `doctor` says about a feature.
pub struct FeatureText {
    pub name: &'static str,
    /// What the kernel offers.
    pub what: &'static str,
    /// What a recording loses without it. Its stacks are the same.
    pub loss: &'static str,
    /// The first mainline kernel that has it.
    pub since: &'static str,
}

impl Feature {
    pub const ALL: [Self; 5] = [
        Self::TypedTask,
        Self::TaskRegisters,
        Self::SymbolLookup,
        Self::GrowingMaps,
        Self::TailCalls,
    ];

    pub fn text(self) -> FeatureText {
        let (name, what, loss, since) = match self {
            Self::TypedTask => (
                "typed-task",
                "bpf_get_current_task_btf",
                "each sample makes about 20 more helper calls",
                "5.11",
            ),
            Self::TaskRegisters => (
                "task-registers",
                "bpf_task_pt_regs",
                "start-up traces system calls for a moment, to find the user registers",
                "5.15",
            ),
            Self::SymbolLookup => (
                "symbol-lookup",
                "bpf_snprintf",
                "start-up reads all of /proc/kallsyms, and keeps a few MiB of it",
                "5.13",
            ),
            Self::GrowingMaps => (
                "growing-maps",
                "hash maps that grow in a perf event's program",
                "the maps take 3 MiB more from the start",
                "6.1",
            ),
            Self::TailCalls => (
                "tail-calls",
                "tail calls in a program that has functions",
                "start-up loads the steps of every runtime, whether or not it runs",
                "5.10, or 6.0 on arm64,",
            ),
        };
        FeatureText { name, what, loss, since }
    }

    /// A probe that cannot be run counts as a missing feature. Loading the real program then gives the
    /// reason, if it matters.
    fn probe(self) -> bool {
        let has_helper =
            |helper| is_helper_supported(ProgramType::PerfEvent, helper).unwrap_or(false);
        match self {
            Self::TypedTask => has_helper(BpfHelper::BPF_FUNC_get_current_task_btf),
            Self::TaskRegisters => has_helper(BpfHelper::BPF_FUNC_task_pt_regs),
            Self::SymbolLookup => has_helper(BpfHelper::BPF_FUNC_snprintf),
            Self::GrowingMaps => loads_with(
                syscall::new_growing_hash(),
                &[Instruction::RETURN_ZERO, Instruction::EXIT],
            ),
            Self::TailCalls => loads_with(syscall::new_program_array(), &TAIL_CALL_AND_FUNCTION),
        }
    }
}

/// This sets `r3` to 0, calls `bpf_tail_call`, and then calls a function that returns 0.
const TAIL_CALL_AND_FUNCTION: [Instruction; 6] = [
    Instruction::new(0xb7, 3, 0, 0),
    Instruction::new(0x85, 0, 0, 12),
    Instruction::new(0x85, 0, 1, 1),
    Instruction::EXIT,
    Instruction::RETURN_ZERO,
    Instruction::EXIT,
];

/// Whether the kernel accepts a perf event's program that puts `map` in `r2` and then runs `rest`.
fn loads_with(map: std::io::Result<OwnedFd>, rest: &[Instruction]) -> bool {
    map.is_ok_and(|map| {
        let load_map =
            [Instruction::new(0x18, 2, 1, map.as_raw_fd()), Instruction::new(0, 0, 0, 0)];
        syscall::load_instructions(ProgramKind::PerfEvent, &[&load_map, rest].concat()).is_ok()
    })
}

/// The features that a recording may use.
#[derive(Clone, Copy, Debug)]
pub struct Features([bool; Feature::ALL.len()]);

impl Features {
    /// Fails if the kernel lacks what no recording can do without.
    pub fn probe() -> Result<Self> {
        Self::check_required()?;
        let switched_off = std::env::var(TEST_VARIABLE).unwrap_or_default();
        let switched_off = Vec::from_iter(switched_off.split_terminator(','));
        let names = Feature::ALL.map(|feature| feature.text().name);
        ensure!(
            switched_off.iter().all(|name| names.contains(name)),
            "{TEST_VARIABLE} names an unknown feature\n  the features are {}",
            names.join(", ")
        );
        let mut features = Self(
            Feature::ALL
                .map(|feature| !switched_off.contains(&feature.text().name) && feature.probe()),
        );
        // `bpf_task_pt_regs` takes only a typed task.
        features.0[Feature::TaskRegisters as usize] &= features.has(Feature::TypedTask);
        Ok(features)
    }

    /// Ring buffers are the newest thing that is required and can be probed by itself. Any other error
    /// here, such as a lack of privilege, is left for the loading of the program to explain.
    pub fn check_required() -> Result<(), PreflightError> {
        match syscall::new_ring(rustix::param::page_size() as u32)
            .map_err(|error| error.raw_os_error())
        {
            Err(Some(libc::EINVAL | libc::ENOSYS)) => Err(PreflightError::new(
                format!("Linux {} has no BPF ring buffers", preflight::kernel_release()),
                "boot 5.10 or later, or RHEL 8.9 or later, built with CONFIG_BPF_SYSCALL=y",
            )),
            _ => Ok(()),
        }
    }

    pub fn has(self, feature: Feature) -> bool {
        self.0[feature as usize]
    }
}

/// Whether the kernel charges BPF maps to `RLIMIT_MEMLOCK`, as it did before Linux 5.11. This sets that
/// limit to zero for a moment, so no other thread may be making maps.
pub fn maps_are_locked_memory() -> bool {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let before = getrlimit(Resource::Memlock);
    // A soft limit may always be lowered, and then raised to where it was.
    let _ = setrlimit(Resource::Memlock, Rlimit { current: Some(0), ..before });
    let is_refused = syscall::new_program_array().is_err();
    let _ = setrlimit(Resource::Memlock, before);
    is_refused
}
