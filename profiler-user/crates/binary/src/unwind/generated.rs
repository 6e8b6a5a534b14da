//! Infers the rules of one page of a small JIT compiler's code, such as a regular-expression engine's.

use std::ops::Range;

use profiler_ebpf::abi::{PAGE_BYTES, jit_code};
use profiler_ebpf::unwind::{Isa, Rule, RuleRow, detail};

use super::infer::{self, Area};
use super::range_map::RangeMap;

/// This many zeros are memory that has no code yet.
const UNUSED_BYTES: usize = 64;

/// `code` is at `address`, and has the part of the page at `page` that is mapped, and some code around it. Code that
/// keeps a frame pointer, or that is not understood, is walked by frame pointers.
pub fn page(isa: Isa, code: &[u8], address: u64, page: u64) -> Vec<RuleRow> {
    let (mut rules, addresses) = (RangeMap::new(), page..page.saturating_add(PAGE_BYTES));
    rules.set_segment(addresses.clone(), 0);
    rules.insert(addresses.clone(), Rule::for_jit_code(jit_code::PLAIN));
    let at = |range: Range<usize>| address + range.start as u64..address + range.end as u64;
    let mut offset = 0;
    for run in code.chunk_by(|byte, next| (*byte == 0) == (*next == 0)) {
        if run[0] == 0 && run.len() >= UNUSED_BYTES {
            rules.insert(at(offset..offset + run.len()), Rule::NO_CODE_YET);
        }
        offset += run.len();
    }
    let area = Area { isa, code, address, symbols: &[], entry_point: None, is_generated: true };
    infer::all_rules(&area).for_each_rule(&addresses, |range, rule| {
        rules.insert(range, Rule { details: rule.details | detail::GENERATED, ..rule })
    });
    rules.into_rows()
}
