//! Derives unwind rules from Go's pclntab, which gives the frame size at each instruction.

use std::ops::Range;

use profiler_ebpf::unwind::{Isa, Rule, base};

use super::function_entry_rule;
use crate::symbols::GoTables;

/// Calls `add` with the rules of the functions that overlap `addresses`. A later call overrides an
/// earlier one.
pub fn for_each_rule(
    isa: Isa,
    go: &GoTables,
    addresses: &Range<u64>,
    mut add: impl FnMut(Range<u64>, Rule),
) {
    let Some(table) = go.table() else { return };
    let by_size = |size| rule_for_frame_size(isa, size);
    let offset = addresses.start.saturating_sub(table.text_start);
    let first = table.index_at(offset.try_into().unwrap_or(u32::MAX));
    for function in (first..).map_while(|index| table.function(index)) {
        let entry = table.text_start.saturating_add(function.entry.into());
        if entry >= addresses.end {
            break;
        }
        let mut add = |bytes: Range<u32>, rule| {
            let [start, end] =
                [bytes.start, bytes.end].map(|offset| entry.saturating_add(offset.into()));
            add(start..end, rule)
        };
        // `mcall` and `morestack` switch from a goroutine to the scheduler's stack, whose outermost
        // frame they then are.
        let is_root = function.is_outermost()
            || matches!(function.name(), Some(b"runtime.mcall" | b"runtime.morestack"));
        let first_size =
            function.switches_stacks().then(|| function.frame_sizes().next()).flatten();
        let edges = first_size.and_then(|(_, end)| prologue_and_epilogue_bytes(isa, end));
        let (mut start, mut size_before) = (0, 0);
        for (size, end) in function.frame_sizes() {
            match (is_root, function.switches_stacks(), size, edges) {
                (true, ..) => add(start..end, Rule::from_base(base::ROOT)),
                (_, false, ..) => add(start..end, by_size(size)),
                // In its prologue and epilogue, a function that switches stacks is still on its
                // caller's stack, and the frame pointer is the caller's.
                (_, _, 0, Some([_, epilogue])) => {
                    add(start.saturating_sub(epilogue)..start, by_size(size_before));
                    add(start..end, by_size(0));
                }
                (_, _, 0, None) => add(start..end, Rule::from_base(base::GO_BARE_SWITCH)),
                (.., edges) => {
                    add(start..end, Rule::from_base(base::GO_SWITCH));
                    add(start..end.min(edges.map_or(0, |[prologue, _]| prologue)), by_size(size));
                }
            }
            (start, size_before) = (end, size);
        }
    }
}

/// Returns the addresses of all the code that the table covers.
pub fn extent(go: &GoTables) -> Option<Range<u64>> {
    let table = go.table()?;
    let last = table.index_at(u32::MAX);
    let last = table.function(last).or_else(|| table.function(last.checked_sub(1)?))?;
    Some(
        table.text_start
            ..table.text_start.saturating_add(u64::from(last.entry) + u64::from(last.size)),
    )
}

/// Returns the length of the prologue, and of the epilogue's instruction that frees the frame. Both
/// are inferred from the offset at which the frame size first changes. Returns `None` if the function
/// does not start by making a frame.
fn prologue_and_epilogue_bytes(isa: Isa, first_change: u32) -> Option<[u32; 2]> {
    match (isa == Isa::Arm64, first_change) {
        (true, 4) => Some([12, 4]),
        // On x86-64 the prologue is `sub`, `mov` and `lea`. From Go 1.21 it is `push` and `mov`.
        (false, 4) => Some([14, 4]),
        (false, 1) => Some([4, 1]),
        _ => None,
    }
}

/// On arm64 the link register is saved at the bottom of the frame.
fn rule_for_frame_size(isa: Isa, size: i32) -> Rule {
    Rule {
        cfa: size.saturating_add(function_entry_rule(isa).cfa),
        extra: if isa == Isa::Arm64 { size.saturating_neg() } else { 0 },
        ..Rule::from_base(base::GO)
    }
}
