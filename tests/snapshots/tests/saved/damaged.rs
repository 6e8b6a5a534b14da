//! A process controls its own memory, and must not be able to crash, stall or swell the reader of its runtime.
//! `PROPTEST_CASES` sets the number of cases for each snapshot.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use bpfprof_snapshots::{EDIT_BYTES, damaged, replay, saved};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

const CASES: u32 = 4;
const MAX_BYTES: usize = 64 << 20;
const MAX_READS: u64 = 200_000;

thread_local! {
    /// The bytes that this thread has allocated and not freed, and the most that they have been.
    static ALLOCATED: Cell<[isize; 2]> = const { Cell::new([0; 2]) };
}

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn count(bytes: isize) {
    ALLOCATED.with(|counts| counts.update(|[now, most]| [now + bytes, most.max(now + bytes)]));
}

// SAFETY: each call goes on to the system's allocator as it came.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(block, layout) }
    }
}

#[test]
fn a_damaged_snapshot_replays_in_bounded_memory_and_reads() {
    let cases = std::env::var("PROPTEST_CASES").map_or(CASES, |text| text.parse().unwrap());
    let changed = Cell::new(0);
    let all = saved().unwrap();
    for (seed, (name, original)) in (0..).zip(&all) {
        let config = ProptestConfig {
            cases,
            rng_seed: RngSeed::Fixed(seed),
            failure_persistence: None,
            max_shrink_iters: 200,
            ..Default::default()
        };
        let intact = replay(original).unwrap();
        let edits = prop::collection::vec(any::<[u8; EDIT_BYTES]>(), 1..60);
        let result = TestRunner::new(config).run(&edits, |edits| {
            let snapshot = damaged(original, edits.as_flattened());
            ALLOCATED.set([0; 2]);
            snapshot.memory.2.set(0);
            let stack = replay(&snapshot).unwrap();
            let (bytes, reads) = (ALLOCATED.get()[1] as usize, snapshot.memory.2.get());
            prop_assert!(
                bytes <= MAX_BYTES && reads <= MAX_READS,
                "{bytes} bytes and {reads} reads"
            );
            changed.update(|changed| changed + u32::from(stack != intact));
            Ok(())
        });
        result.unwrap_or_else(|error| panic!("{name}: {error}"));
    }
    // Most of the edits must hit something that is read.
    assert!(changed.get() > cases * all.len() as u32 / 2, "only {} stacks changed", changed.get());
}
