//! What the program tells the user under `-v`, through aya-log.
//!
//! The verifier reads logging code even when the log level turns it off. So the entry point that
//! nearly every recording loads does not refer to this file, and `-v` loads another.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use aya_log_ebpf::{debug, warn};
use profiler_ebpf::abi::{CpuCounters, SampleHeader, UnwindError, WalkEnd};
use profiler_ebpf::barrier;

use crate::kernel::on_this_cpu;
use crate::stack;

/// The most failed walks and the most deferred walks that one CPU explains in a second. Each kind
/// has its own limit, so that the many deferrals of new processes do not hide a failure.
const LINES_A_SECOND: [u32; 2] = [20, 10];

#[map]
static LOG_STATE: PerCpuArray<LogState> = PerCpuArray::with_max_entries(1, 0);

struct LogState {
    /// A direct-mapped cache of hashes of the walks that have been explained. A hot loop fails in
    /// the same way at every sample, and is explained once.
    explained: [u64; 64],
    /// The second that `lines` and `suppressed` count in.
    second: u64,
    lines: [u32; 2],
    suppressed: u64,
}

/// The text of a reason, padded with spaces, which userspace trims. A fixed length spares the
/// verifier a copy of variable length.
type Reason = [u8; 96];

const DEFERRED: u8 = WalkEnd::Deferred.to_byte();
/// A walk that is deferred for lack of mappings has the same byte as one that lacks a table, so its
/// text is stored at this index, which no [`WalkEnd`] uses.
const NO_MAPPINGS: u8 = 31;

/// The text of each reason, indexed by [`WalkEnd::to_byte`].
static REASONS: [Reason; 32] = {
    const fn set(reason: &mut Reason, text: &str) {
        reason.split_at_mut(text.len()).0.copy_from_slice(text.as_bytes());
    }
    let (mut reasons, mut index) = ([[b' '; size_of::<Reason>()]; 32], 0);
    while index < UnwindError::ALL.len() {
        let error = UnwindError::ALL[index];
        assert!((error as u8) < NO_MAPPINGS);
        set(&mut reasons[error as usize], error.explanation());
        index += 1;
    }
    set(
        &mut reasons[DEFERRED as usize],
        "the kernel has no unwind table for that address yet, so it is deferred to userspace",
    );
    set(
        &mut reasons[NO_MAPPINGS as usize],
        "the kernel lacks the current mappings of the process, so it is deferred to userspace",
    );
    reasons
};

#[inline(always)]
fn reason(index: u8) -> &'static str {
    // SAFETY: each reason is a whole `str` followed by spaces.
    unsafe { core::str::from_utf8_unchecked(&REASONS[barrier(index.into()) % REASONS.len()]) }
}

/// Logs this CPU's first sample, and its dropped samples each time that their count has doubled.
#[inline(never)]
pub fn ring_state(counters: &mut CpuCounters, pid: u32) {
    if counters.sent == 0 {
        debug!((), "first sample on this CPU: pid {}", pid);
    } else if counters.dropped > 2 * counters.logged_drops {
        counters.logged_drops = counters.dropped;
        warn!((), "this CPU's ring is full: {} samples dropped", counters.dropped);
    }
}

/// Explains why the walk that this CPU has just made stopped, unless it reached the outermost frame.
#[inline(always)]
pub fn explain_walk(header: &SampleHeader) {
    explain_native_walk(header);
    explain_runtime_walk(header);
}

#[inline(never)]
fn explain_native_walk(header: &SampleHeader) {
    let end = header.walk_end;
    if end == WalkEnd::Root.to_byte() || end == UnwindError::Unexplained as u8 {
        return;
    }
    let Some(address) = stack::last_address() else { return };
    let index = if end == DEFERRED && header.mappings_sequence == 0 { NO_MAPPINGS } else { end };
    if should_explain(header, address, index, end == DEFERRED) {
        debug!(
            (),
            "pid {}: the walk stopped at 0x{:x}, at depth {}, because {}",
            header.pid,
            address,
            header.user_frames,
            reason(index)
        );
    }
}

#[inline(never)]
fn explain_runtime_walk(header: &SampleHeader) {
    let Some(end) = stack::runtime::failure_at(header.time) else { return };
    if should_explain(header, 0, end, false) {
        debug!(
            (),
            "pid {}: the walk of the runtime's frames stopped because {}",
            header.pid,
            reason(end)
        );
    }
}

/// Returns false for a walk that has been explained already, and for one that is over the limit.
#[inline(always)]
fn should_explain(header: &SampleHeader, address: u64, reason: u8, is_deferred: bool) -> bool {
    let Some(state) = on_this_cpu(&LOG_STATE) else { return false };
    let hash = (address ^ u64::from(header.pid) << 32 ^ u64::from(reason) << 56)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let slot = barrier((hash >> 58) as usize) % state.explained.len();
    if state.explained[slot] == hash {
        return false;
    }
    if state.second != header.time >> 30 {
        start_second(state, header.time >> 30);
    }
    let kind = barrier(is_deferred.into()) % LINES_A_SECOND.len();
    if state.lines[kind] >= LINES_A_SECOND[usize::from(is_deferred)] {
        state.suppressed += 1;
        return false;
    }
    state.lines[kind] += 1;
    state.explained[slot] = hash;
    true
}

#[inline(never)]
fn start_second(state: &mut LogState, second: u64) {
    if state.suppressed > 0 {
        debug!((), "{} more walks stopped on this CPU, too many to explain", state.suppressed);
    }
    (state.second, state.lines, state.suppressed) = (second, [0; 2], 0);
}
