//! Why a stack walk stopped.

/// How a walk ended. A record carries this in one byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WalkEnd {
    /// The outermost frame has no caller, or the task has no user stack.
    Root,
    /// The BPF program lacks the process's mappings or an unwind table, and has sent a stack
    /// snapshot from which userspace finishes the walk.
    Deferred,
    Failed(UnwindError),
}

const ROOT: u8 = 0;
const DEFERRED: u8 = 4;

impl WalkEnd {
    #[inline(always)]
    pub const fn to_byte(self) -> u8 {
        match self {
            Self::Root => ROOT,
            Self::Deferred => DEFERRED,
            Self::Failed(error) => error as u8,
        }
    }

    /// A byte that [`Self::to_byte`] never gives reads as [`UnwindError::Unexplained`].
    pub fn from_byte(byte: u8) -> Self {
        match byte {
            ROOT => Self::Root,
            DEFERRED => Self::Deferred,
            _ => {
                let known = UnwindError::ALL.iter().find(|error| **error as u8 == byte);
                Self::Failed(known.copied().unwrap_or(UnwindError::Unexplained))
            }
        }
    }
}

/// Declares each error once, with its byte, its key and its explanation.
macro_rules! unwind_errors {
    ($($(#[$doc:meta])* $name:ident = $byte:literal, $code:literal, $explanation:literal;)+) => {
        /// Why a walk stopped before it reached a frame that is known to be the outermost.
        #[repr(u8)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum UnwindError {
            $($(#[$doc])* $name = $byte,)+
        }

        impl UnwindError {
            pub const ALL: &[Self] = &[$(Self::$name),+];

            /// The key under which the summary counts this error.
            pub const fn code(self) -> &'static str {
                match self {
                    $(Self::$name => $code,)+
                }
            }

            /// A clause that completes the sentence "The walk stopped because ...".
            pub const fn explanation(self) -> &'static str {
                match self {
                    $(Self::$name => $explanation,)+
                }
            }
        }
    };
}

unwind_errors! {
    /// Start code clears the frame pointer to mark the outermost frame, but other code may leave
    /// zero in that register by chance. Only the name of the last frame tells which it was.
    ZeroFramePointer = 1, "zero_frame_pointer",
        "the frame pointer is zero, which is normal only in start code";
    TooDeep = 2, "too_deep",
        "the stack has more frames than a sample can hold";
    /// The page is swapped out or not mapped, or was left out of the stack snapshot.
    UnreadableStack = 3, "unreadable_stack",
        "the stack memory that holds the caller cannot be read";
    /// The walk fell back on the frame pointer, which is misaligned or points outside the stack.
    NoRule = 5, "no_rule",
        "there is no unwind rule, and the frame pointer is not valid";
    UnsupportedRule = 6, "unsupported_rule",
        "the unwind table has a rule that bpfprof cannot follow";
    OutsideMappings = 7, "outside_mappings",
        "the address is outside every executable mapping";
    /// A stack grows down, so a caller's frame is never below its callee's.
    NoProgress = 8, "no_progress",
        "the unwind rule leads down the stack and not up it";
    MisalignedFrame = 9, "misaligned_frame",
        "the unwind rule leads to a misaligned frame";
    /// Most registers are unknown after a step that was not by a table. On arm64, so is the stack
    /// pointer after a step by frame pointer.
    UnknownRegister = 10, "unknown_register",
        "the unwind rule needs a register that is not known here";
    ZeroReturnAddress = 11, "zero_return_address",
        "the return address is zero";
    /// The walk had to be deferred to userspace, and its stack snapshot could not be delivered.
    SnapshotLost = 12, "snapshot_lost",
        "there was no room for a snapshot of the stack";
    /// Userspace cannot read the mappings of such a process, so it cannot finish the walk.
    OutsidePidNamespace = 13, "outside_pid_namespace",
        "the process is outside bpfprof's pid namespace";
    /// 32-bit Arm has no single frame layout.
    UnsupportedIsa = 14, "unsupported_isa",
        "the stacks of this instruction set cannot be walked";
    /// Only userspace finds this error, from [`super::SampleHeader::mappings_sequence`].
    StaleMappings = 15, "stale_mappings",
        "it used the rules of a mapping that had been replaced";
    BadRuntimeFrame = 16, "bad_runtime_frame",
        "a frame of the runtime is unreadable or malformed";
    /// `bpf_get_stack` walked the user stack, and it never says why it stopped.
    Unexplained = 17, "unexplained",
        "the kernel's own walker stopped, which gives no reason";
    /// Only userspace finds this error, from [`super::sample_flag::AT_KERNEL_BOUNDARY`].
    InKernelEntry = 18, "in_kernel_entry",
        "the kernel had not saved the user registers yet";
    /// A step by an inferred rule failed its check.
    NotAfterCall = 19, "not_after_call",
        "the return address does not follow a call";
}

#[test]
fn every_end_has_its_own_byte_and_every_error_its_own_key() {
    let failures = UnwindError::ALL.iter().copied().map(WalkEnd::Failed);
    for end in failures.chain([WalkEnd::Root, WalkEnd::Deferred]) {
        assert_eq!(WalkEnd::from_byte(end.to_byte()), end);
    }
    assert_eq!(WalkEnd::from_byte(u8::MAX), WalkEnd::Failed(UnwindError::Unexplained));
    let codes = std::collections::BTreeSet::from_iter(UnwindError::ALL.iter().map(|e| e.code()));
    assert_eq!(codes.len(), UnwindError::ALL.len());
}
