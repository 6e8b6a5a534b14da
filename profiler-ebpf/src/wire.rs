//! What the program tells userspace: the records in the rings, and its counters.

use bytemuck::{Pod, Zeroable};

use crate::config::{CgroupIds, NAME_BYTES};
use crate::unwind::Registers;

/// The default of `perf_event_max_stack`, which bounds the kernel's walkers.
pub const MAX_KERNEL_FRAMES: usize = 127;
/// A deeper user stack keeps its inner frames.
pub const MAX_USER_FRAMES: usize = 1024;

/// The first byte of every record.
pub mod kind {
    pub const SAMPLE: u8 = 1;
    pub const CGROUP: u8 = 2;
    pub const RESUME: u8 = 3;
    pub const STACK: u8 = 4;
    pub const INTERPRETED: u8 = 5;
    pub const BLOCKED: u8 = 6;
    /// A thread's last [`super::Blocked`], which has its final totals.
    pub const THREAD_EXIT: u8 = 7;
}

/// Bits of [`SampleHeader::flags`].
pub mod flag {
    /// The CPU was running its idle task.
    pub const IDLE: u8 = 1;
    /// The kernel walked the user half, to its own limit, and did not say why it stopped.
    pub const KERNEL_WALKED: u8 = 2;
    /// The tracepoints saw the CPU enter a hard interrupt handler, and not leave it.
    pub const IN_HARDIRQ: u8 = 4;
    /// The thread is leaving its CPU, and a [`super::Blocked`] will say for how long.
    pub const OFF_CPU: u8 = 8;
    /// The innermost user address is the one after the system call that is running.
    pub const AFTER_SYSTEM_CALL: u8 = 16;
}

/// Followed by the kernel half's addresses and then the user half's, each innermost first. Our
/// own walk gives a caller as an address within its call, and the kernel as a return address.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SampleHeader {
    pub kind: u8,
    pub flags: u8,
    /// A [`crate::unwind::WalkEnd`].
    pub walk_end: u8,
    /// One more than the softirq vector that the tracepoints saw running, or 0.
    pub softirq: u8,
    pub kernel_frames: u16,
    pub user_frames: u16,
    /// The [`crate::tables::View::serial`] that the walk went by, or 0.
    pub view: u64,
    /// How many user frames were found before a frame pointer first had to be trusted, or 0.
    pub sure_frames: u64,
    /// Nanoseconds on `CLOCK_MONOTONIC`.
    pub time: u64,
    pub period: u64,
    /// Both are 0 for a task outside the profiler's pid namespace.
    pub pid: u32,
    pub tid: u32,
    pub cgroups: CgroupIds,
    /// The instruction that a precise event blames, or 0.
    pub exact_address: u64,
    pub process_name: [u8; 16],
    pub thread_name: [u8; 16],
}

/// Words of `pt_regs` that hold user registers, on the architecture with the most.
pub const SAVED_WORDS: usize = 32;
/// The smallest page size. A read that stays within a page succeeds or fails as a whole.
pub const STACK_PART_BYTES: u64 = 4096;

/// Where a deferred walk stopped. [`StackPart`]s follow it, and then its sample.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Resume {
    pub kind: u64,
    pub stamp: u64,
    pub registers: Registers,
    pub saved: [u64; SAVED_WORDS],
}

/// A copy of a stack from `start` to the end of that page. Only `length` bytes of it are sent.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct StackPart {
    pub kind: u64,
    pub start: u64,
    pub length: u64,
    pub words: [u64; STACK_PART_BYTES as usize / 8],
}

/// An interpreter's frames stop being added once they take this many bytes.
pub const MAX_INTERPRETED_BYTES: usize = 16 << 10;

/// Comes before its sample, and is followed by the frames, innermost first. Each is a byte of
/// [`frame`] bits, then a class and a name, which both end in a NUL. Names are copied at once since
/// an interpreter may free them at any time.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct InterpretedHeader {
    pub kind: u32,
    /// Nonzero if the walk reached the outermost frame.
    pub is_whole: u32,
    /// The sample's.
    pub time: u64,
    /// See [`crate::tables::Interpreter::evaluator`].
    pub evaluator: [u64; 2],
}

pub mod frame {
    /// The outermost frame of one native call to the evaluator.
    pub const ENTRY: u8 = 1;
    /// Code outside any function, whose name is its file's path.
    pub const FILE: u8 = 2;
}

/// The most threads whose time off the CPU is followed at once.
pub const MAX_BLOCKED_THREADS: u32 = 32_768;

/// A thread's switches are told apart by their place: its instruction and stack pointer.
pub mod place {
    pub const COUNT: usize = 8;
    pub const PREEMPTED: usize = 0;
    /// For all that come after those in between are taken.
    pub const OTHERS: usize = COUNT - 1;
}

/// One thread's time off the CPU. It is sent when the thread comes back from a switch whose stack
/// was walked, and when it ends.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Blocked {
    pub kind: u32,
    pub tid: u32,
    /// Differs between threads that have had one id.
    pub serial: u64,
    /// When it last left the CPU, could run again, and came back. The last two are 0 until then.
    pub times: [u64; 3],
    /// For how many switches that one's stack stands, or 0 if it was not walked.
    pub weight: u32,
    pub place: u32,
    /// At each place, all its nanoseconds asleep and waiting for a CPU, in the switches that it has
    /// come back from.
    pub totals: [[u64; 2]; place::COUNT],
}

impl Blocked {
    /// Ends its time off the CPU, and returns whether it was off.
    #[inline(always)]
    pub fn come_back(&mut self, now: u64) -> bool {
        let [left, woken, back] = self.times;
        if left == 0 || back != 0 {
            return false;
        }
        let woken = if woken == 0 { now } else { woken };
        self.times = [left, woken, now];
        let totals = &mut self.totals[self.place as usize % place::COUNT];
        totals[0] += woken.saturating_sub(left);
        totals[1] += now.saturating_sub(woken);
        true
    }
}

/// A count of recent switches, from which the odds of a walk follow.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Pace {
    pub since: u32,
    pub count: u32,
}

/// A value of the `THREADS` map.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Followed {
    pub blocked: Blocked,
    pub paces: [Pace; place::COUNT],
    /// The hash of each place, or 0 while it is free.
    pub hashes: [u32; place::COUNT],
}

/// One level of the path of a cgroup that userspace has not yet judged.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct CgroupRecord {
    pub kind: u8,
    /// An index into [`crate::config::Config::hierarchies`].
    pub hierarchy: u8,
    pub padding: [u8; 6],
    pub id: u64,
    /// 0 for the root.
    pub parent: u64,
    pub name: [u8; NAME_BYTES],
}

/// One CPU's totals.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Counters {
    /// Times the program ran.
    pub runs: u64,
    /// The sum of those runs' periods, to hold against the event's own count.
    pub periods: u64,
    /// Samples that passed the filter and went into the ring.
    pub sent: u64,
    /// Samples that passed the filter and found no room.
    pub dropped: u64,
    pub logged_drops: u64,
    /// Records other than samples that found no room: copies of stacks, interpreters' frames, times
    /// off the CPU and the paths of cgroups.
    pub lost_records: u64,
    /// Switches of threads for which `THREADS` had no room.
    pub unfollowed: u64,
    /// Nonzero while a switch is using the scratch memory that samples use.
    pub is_busy: u64,
    /// Samples whose walk was left to userspace.
    pub deferred: u64,
    /// Time spent on the samples that passed the filter.
    pub nanoseconds: u64,
}

/// The top byte of a key of the `HANDLERS` map. The rest is the vector's or the line's number.
pub mod source {
    pub const SHIFT: u32 = 24;
    pub const SOFTIRQ: u32 = 1;
    pub const DEVICE: u32 = 2;
    /// One of x86's own vectors, such as the local timer.
    pub const SYSTEM: u32 = 3;
}

/// One handler on one CPU, without the handlers that interrupted it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct HandlerTimes {
    pub count: u64,
    pub nanoseconds: u64,
    pub longest: u64,
}

/// Room for the longest symbol, its offset and size, and its module.
pub const DESCRIPTION_BYTES: usize = 640;
