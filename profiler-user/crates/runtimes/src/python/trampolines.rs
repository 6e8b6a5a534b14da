//! Unwind rules for Python's trampolines, which keep no frame pointer in some x86-64 builds. Python
//! fills each arena with copies of one trampoline, so all arenas of a build have the same rules.

use profiler_ebpf::abi::PAGE_BYTES;
use profiler_ebpf::unwind::{Rule, RuleRow, base};

pub const ARENA_BYTES: u64 = 64 << 10;
/// `sub $8, %rsp; call *%rcx; add $8, %rsp; ret`
const TRAMPOLINE: &[u8] = &[0x48, 0x83, 0xec, 0x08, 0xff, 0xd1, 0x48, 0x83, 0xc4, 0x08, 0xc3];
/// The bytes of a trampoline that run after its `sub` and before its `ret`, on a larger frame.
const WITH_FRAME: std::ops::Range<usize> = 4..10;

/// Returns the rules of each table page, or `None` if the arena does not begin with a trampoline.
pub fn rules(arena: &[u8]) -> Option<Vec<Vec<RuleRow>>> {
    memchr::memmem::find(arena.get(..32)?, TRAMPOLINE)?;
    let mut frame_sizes = vec![8; arena.len()];
    for start in memchr::memmem::find_iter(arena, TRAMPOLINE) {
        frame_sizes[start..][WITH_FRAME].fill(16);
    }
    let page_rules = |sizes: &[i32]| {
        let is_change = |offset: &usize| *offset == 0 || sizes[*offset] != sizes[offset - 1];
        let rule = |offset| RuleRow {
            start: offset as u32,
            rule: Rule { cfa: sizes[offset], ..Rule::from_base(base::SP) },
        };
        (0..sizes.len()).filter(is_change).map(rule).collect()
    };
    Some(frame_sizes.chunks(PAGE_BYTES as usize).map(page_rules).collect())
}

#[test]
fn the_frame_is_there_only_around_the_call() {
    let pages = rules(&TRAMPOLINE.repeat(3)).unwrap();
    let found = Vec::from_iter(pages[0].iter().map(|row| (row.start, row.rule.cfa)).take(4));
    assert_eq!(found, [(0, 8), (4, 16), (10, 8), (15, 16)]);
    assert!(rules(&[0x90; 64]).is_none());
}
