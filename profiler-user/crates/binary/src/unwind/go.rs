//! Unwind rules from Go's own table, which gives each instruction's frame size.

use std::ops::Range;

use profiler_ebpf::unwind::{Rule, base};

use super::{IS_ARM, JUST_CALLED};
use crate::symbols::Go;

/// A later rule replaces an earlier one.
pub fn each_rule(go: &Go, addresses: &Range<u64>, mut add: impl FnMut(Range<u64>, Rule)) {
    let Some(table) = go.table() else { return };
    let offset = addresses.start.saturating_sub(table.text_start);
    let first = table.index_at(offset.try_into().unwrap_or(u32::MAX));
    for function in (first..).map_while(|index| table.function(index)) {
        let entry = table.text_start.saturating_add(function.entry.into());
        if entry >= addresses.end {
            break;
        }
        let mut add = |bytes: Range<u32>, rule| {
            let [start, end] = [bytes.start, bytes.end].map(|it| entry.saturating_add(it.into()));
            add(start..end, rule)
        };
        // The two named leave their goroutine for the scheduler, whose stack starts with them.
        let is_root = function.is_outermost()
            || matches!(function.name(), Some(b"runtime.mcall" | b"runtime.morestack"));
        let first_size =
            function.switches_stacks().then(|| function.frame_sizes().next()).flatten();
        let edges = first_size.and_then(|(_, end)| edges(end));
        let (mut start, mut size_before) = (0, 0);
        for (size, end) in function.frame_sizes() {
            match (is_root, function.switches_stacks(), size, edges) {
                (true, ..) => add(start..end, Rule::plain(base::ROOT)),
                (_, false, ..) => add(start..end, by_size(size)),
                // While its frame is made or left, it is on its caller's stack, and the frame
                // pointer is its caller's.
                (_, _, 0, Some([_, leaving])) => {
                    add(start.saturating_sub(leaving)..start, by_size(size_before));
                    add(start..end, by_size(0));
                }
                (_, _, 0, None) => add(start..end, Rule::plain(base::GO_BARE_SWITCH)),
                (.., edges) => {
                    add(start..end, Rule::plain(base::GO_SWITCH));
                    add(start..end.min(edges.map_or(0, |[making, _]| making)), by_size(size));
                }
            }
            (start, size_before) = (end, size);
        }
    }
}

/// The bytes of the prologue, and of the epilogue's step that frees the frame. They are told from
/// where the frame's size first changes; `None` if the function starts without making a frame.
fn edges(first_change: u32) -> Option<[u32; 2]> {
    match (IS_ARM, first_change) {
        (true, 4) => Some([12, 4]),
        // `sub`, `mov` and `lea`; from Go 1.21, `push` and `mov`.
        (false, 4) => Some([14, 4]),
        (false, 1) => Some([4, 1]),
        _ => None,
    }
}

/// On arm64 the link register is saved at the bottom of the frame.
fn by_size(size: i32) -> Rule {
    Rule {
        cfa: size.saturating_add(JUST_CALLED.cfa),
        extra: if IS_ARM { size.saturating_neg() } else { 0 },
        ..Rule::plain(base::GO)
    }
}
