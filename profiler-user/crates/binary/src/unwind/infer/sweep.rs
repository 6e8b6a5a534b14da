//! Decodes code from its start to its end, and marks the places that may begin a function or a block.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::Area;
use super::instruction::{Callee, Decoder, Flow};

/// The bits that each byte of the code may have.
pub mod mark {
    /// A symbol or a call says that a function starts here.
    pub const FUNCTION: u8 = 1;
    pub const JUMP_TARGET: u8 = 2;
    pub const ADDRESS_TAKEN: u8 = 4;
    /// The last instruction before this one, padding aside, does not go on to it.
    pub const AFTER_EXIT: u8 = 8;
    /// The last instruction before this one, padding aside, is a call.
    pub const AFTER_CALL: u8 = 16;
    /// The byte is part of a padding instruction, or of no instruction.
    pub const PADDING: u8 = 32;
    /// A jump from a later function leads here, as one leads to a cold part, which linkers put first.
    pub const FAR_TARGET: u8 = 64;
}

pub struct Landmarks {
    pub marks: Vec<u8>,
    /// The offsets that have [`mark::FUNCTION`], in order.
    pub functions: Vec<usize>,
    /// Each of these is called by some function's last instruction, and so probably never returns.
    pub last_callees: FxHashSet<Callee>,
    /// The target and the source of each jump to a [`mark::FAR_TARGET`] that is not a known function, in order.
    far_jumps: Vec<(usize, usize)>,
}

impl Landmarks {
    pub fn has(&self, offset: usize, marks: u8) -> bool {
        self.marks.get(offset).is_some_and(|found| found & marks != 0)
    }

    pub fn skip_padding(&self, offset: usize) -> usize {
        let is_padding = |marks: &&u8| {
            **marks & (mark::PADDING | mark::FUNCTION | mark::JUMP_TARGET) == mark::PADDING
        };
        offset + self.marks[offset..].iter().take_while(is_padding).count()
    }

    /// Widens some offsets to the nearest known starts of functions.
    pub fn span(&self, offsets: Range<usize>) -> Range<usize> {
        let before = self.functions.partition_point(|start| *start <= offsets.start);
        let after = self.functions.partition_point(|start| *start < offsets.end);
        let start = self.functions[..before].last().copied().unwrap_or(0);
        start..self.functions.get(after).copied().unwrap_or(self.marks.len())
    }

    /// Returns, in order, a span and those of the functions that may have their cold parts in it.
    pub fn with_sources(&self, span: &Range<usize>) -> Vec<Range<usize>> {
        let first = self.far_jumps.partition_point(|(to, _)| *to < span.start);
        let jumps = self.far_jumps[first..].iter().take_while(|(to, _)| *to < span.end);
        let sources = jumps.map(|(_, from)| *from).filter(|from| !span.contains(from));
        let mut spans = Vec::from_iter(sources.map(|from| self.span(from..from + 1)));
        spans.push(span.clone());
        spans.sort_unstable_by_key(|span| span.start);
        spans.dedup();
        spans
    }

    /// Whether no function is known to start between two offsets.
    pub fn may_share_function(&self, one: usize, other: usize) -> bool {
        let next =
            self.functions.get(self.functions.partition_point(|start| *start <= one.min(other)));
        next.is_none_or(|start| *start > one.max(other))
    }
}

pub fn sweep(decoder: &mut impl Decoder, area: &Area) -> Landmarks {
    let (mut marks, mut calls, mut backward_jumps) =
        (vec![0; area.code.len()], Vec::new(), Vec::new());
    let set = |marks: &mut [u8], address, mark| {
        area.offset_of(address).inspect(|offset| marks[*offset] |= mark)
    };
    for address in area.symbols {
        set(&mut marks, *address, mark::FUNCTION);
    }
    let (mut offset, mut pending, mut callee) = (0, mark::AFTER_EXIT, None);
    while offset < marks.len() {
        // Data among the code puts the sweep out of step, and the next known function puts it back.
        let is_in_step = |length: usize| {
            marks[offset + 1..offset + length].iter().all(|marks| marks & mark::FUNCTION == 0)
        };
        let Some(instruction) = decoder.decode(offset).filter(|found| is_in_step(found.length))
        else {
            marks[offset] |= mark::PADDING;
            (offset, pending) = (offset + 1, mark::AFTER_EXIT);
            continue;
        };
        let next = offset + instruction.length;
        if instruction.is_padding {
            marks[offset..next].iter_mut().for_each(|marks| *marks |= mark::PADDING);
        } else {
            marks[offset] |= std::mem::take(&mut pending);
            calls.extend(callee.take().map(|callee| (callee, offset)));
        }
        match instruction.flow {
            Flow::Next => drop(
                instruction.takes_address.and_then(|to| set(&mut marks, to, mark::ADDRESS_TAKEN)),
            ),
            Flow::Call(called) => {
                (pending, callee) =
                    (mark::AFTER_CALL, Some(called).filter(|called| *called != Callee::Computed));
                // Generated code calls subroutines that run on their caller's frame.
                if let (Callee::Direct(to), false) = (called, area.is_generated) {
                    set(&mut marks, to, mark::FUNCTION);
                }
            }
            Flow::Jump(to) | Flow::Branch(to, _) => {
                let to = set(&mut marks, to, mark::JUMP_TARGET);
                backward_jumps.extend(to.filter(|to| *to < offset).map(|to| (offset, to)));
                if matches!(instruction.flow, Flow::Jump(_)) {
                    pending = mark::AFTER_EXIT;
                }
            }
            Flow::IndirectJump | Flow::Return | Flow::Trap => pending |= mark::AFTER_EXIT,
        }
        offset = next;
    }
    let is_function = |offset: &usize| marks[*offset] & mark::FUNCTION != 0;
    let last_callees =
        calls.iter().filter(|(_, next)| is_function(next)).map(|(callee, _)| *callee).collect();
    let mut landmarks = Landmarks {
        functions: (0..marks.len()).filter(is_function).collect(),
        last_callees,
        far_jumps: Vec::new(),
        marks,
    };
    for (from, to) in backward_jumps {
        if !landmarks.may_share_function(from, to) {
            landmarks.marks[to] |= mark::FAR_TARGET;
            landmarks.far_jumps.extend((!landmarks.has(to, mark::FUNCTION)).then_some((to, from)));
        }
    }
    landmarks.far_jumps.sort_unstable();
    landmarks
}
