//! Tables for the trampolines that Python's `-X perf` makes, one for each function. On x86-64 some
//! builds' keep no frame pointer. They fill arenas that are all alike, so their tables are shared.

use std::os::unix::fs::FileExt;

use profiler_ebpf::tables::PAGE_BYTES;
use profiler_ebpf::unwind::{Rule, base};

/// `sub $8, %rsp; call *%rcx; add $8, %rsp; ret`
const CODE: &[u8] = &[0x48, 0x83, 0xec, 0x08, 0xff, 0xd1, 0x48, 0x83, 0xc4, 0x08, 0xc3];
/// Where in it the stack pointer is lower.
const FRAME: std::ops::Range<usize> = 4..10;
pub const ARENA_BYTES: u64 = 64 << 10;

/// The rules of each page of the arena at `start`, if that is one. Runs only in the worker.
pub fn compile(memory: &std::fs::File, start: u64) -> Option<Vec<Vec<Rule>>> {
    let mut arena = vec![0; ARENA_BYTES as usize];
    memory.read_exact_at(&mut arena, start).ok()?;
    rules(&arena)
}

fn rules(arena: &[u8]) -> Option<Vec<Vec<Rule>>> {
    memchr::memmem::find(arena.get(..32)?, CODE)?;
    let mut frame_sizes = vec![8; arena.len()];
    for at in memchr::memmem::find_iter(arena, CODE) {
        frame_sizes[at..][FRAME].fill(16);
    }
    let page = |sizes: &[i32]| {
        let changes = (0..sizes.len()).filter(|at| *at == 0 || sizes[*at] != sizes[at - 1]);
        changes
            .map(|at| Rule { start: at as u16, cfa: sizes[at], ..Rule::plain(base::SP) })
            .collect()
    };
    Some(frame_sizes.chunks(PAGE_BYTES as usize).map(page).collect())
}

#[test]
fn the_frame_is_there_only_around_the_call() {
    let pages = rules(&CODE.repeat(3)).unwrap();
    let found = Vec::from_iter(pages[0].iter().map(|rule| (rule.start, rule.cfa)).take(4));
    assert_eq!(found, [(0, 8), (4, 16), (10, 8), (15, 16)]);
    assert!(rules(&[0x90; 64]).is_none());
}
