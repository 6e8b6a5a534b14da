//! Finds the functions in some spans of an area, and the state in which each piece of their code is reached.
//!
//! The known functions come first. Control flow does not lead to all code: not to a function that is only called
//! through a pointer, to the cases of a switch or to a landing pad. Nor does it say which calls return. For such
//! code, each likely state is tried, and the one that the code does not contradict is kept.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::ops::Range;

use super::byte_table::ByteTable;
use super::explore::{Attempt, Explorer, Policy, StateId};
use super::instruction::Decoder;
use super::state::State;
use super::sweep::mark;
use super::trampolines;

const GUESSING: Policy = Policy { is_trusted: false, doubts_calls: false, persists: false };
const TRUSTING: Policy = Policy { is_trusted: true, ..GUESSING };
/// At most this many of a function's states are tried for code that nothing leads to.
const MAX_BODIES: usize = 6;
/// Some linkers fill the space between x86-64 functions with this, and no compiler puts it before a case of a switch.
const INT3: u8 = 0xcc;
/// The functions of generated code are looked for at each multiple of this, because data lies between them.
const GENERATED_ALIGNMENT: usize = 8;

/// When the code after a call is taken to be reached by that call's return. A jump that leads there may yet give its state.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    AtOnce,
    AfterOtherCalls,
    /// The code is probably a cold part of another function, which may be reached from a landing pad alone.
    AfterUnreachedCode,
}

#[derive(Default)]
pub struct Function {
    bodies: Vec<StateId>,
    is_trusted: bool,
    has_switch: bool,
    pub has_frame_record: bool,
}

pub struct Search<'a, D, T> {
    pub explorer: Explorer<'a, D, T>,
    pub functions: Vec<Function>,
    /// For each byte that has been reached, the index of its function.
    pub owners: ByteTable,
    /// The offsets at which a function or a distant part of one starts, and whether it is a function.
    pub starts: BTreeMap<usize, bool>,
    spans: &'a [Range<usize>],
    entry: StateId,
    /// The places after calls that may not return, each with its function and its state.
    continuations: BTreeMap<(Turn, usize), (usize, StateId)>,
    /// The last turn whose continuations may be followed yet.
    last_turn: Turn,
    tail_callees: Vec<usize>,
}

impl<'a, D: Decoder, T: Hash + Eq> Search<'a, D, T> {
    pub fn run(mut explorer: Explorer<'a, D, T>, spans: &'a [Range<usize>]) -> Self {
        let (area, at_entry) = (explorer.area, State::at_entry(D::ABI));
        let (entry, owners) = (explorer.intern(&at_entry), ByteTable::new(area.code.len()));
        let (functions, starts, continuations, tail_callees) = Default::default();
        let mut search = Self {
            explorer,
            functions,
            owners,
            starts,
            spans,
            entry,
            continuations,
            last_turn: Turn::AfterOtherCalls,
            tail_callees,
        };
        let root = search.explorer.intern(&State { is_root: true, ..at_entry });
        let (landmarks, decoder) = (search.explorer.landmarks, &mut search.explorer.decoder);
        let entry_point = area.entry_point.and_then(|address| area.offset_of(address));
        let offsets = || spans.iter().cloned().flatten();
        for start in entry_point.into_iter().chain(trampolines::find(decoder, landmarks, offsets()))
        {
            search.add_known_function(start, root);
        }
        for start in offsets().filter(|offset| landmarks.has(*offset, mark::FUNCTION)) {
            search.add_known_function(start, entry);
        }
        search.go_on();
        search.try_unreached_code(false);
        search.last_turn = Turn::AfterUnreachedCode;
        search.go_on();
        search.try_unreached_code(true);
        search
    }

    fn is_reached(&self, offset: usize) -> bool {
        self.explorer.description_at(offset).is_some()
    }

    fn add_known_function(&mut self, start: usize, state: StateId) {
        if !self.is_reached(start) {
            let attempt = self.explore_trusted(start, state);
            self.keep(attempt, start, None, true);
        }
    }

    /// Explores code whose state is known. A contradiction then most likely comes from a call that does not return.
    fn explore_trusted(&mut self, start: usize, state: StateId) -> Attempt {
        let attempt = self.explorer.attempt(start, state, TRUSTING);
        if !attempt.is_contradicted {
            return attempt;
        }
        self.explorer.undo(&attempt);
        self.explorer.attempt(
            start,
            state,
            Policy { doubts_calls: true, persists: true, ..TRUSTING },
        )
    }

    /// Keeps an attempt as a part of the function `owner`, or else as a new function.
    fn keep(&mut self, mut attempt: Attempt, start: usize, owner: Option<usize>, is_trusted: bool) {
        self.explorer.keep(&mut attempt);
        let owner = owner.unwrap_or_else(|| {
            self.starts.insert(start, true);
            self.functions.push(Function { is_trusted, ..Function::default() });
            self.functions.len() - 1
        });
        let function = &mut self.functions[owner];
        function.has_frame_record |= attempt.has_frame_record;
        function.has_switch |= attempt.has_switch;
        for body in attempt.bodies {
            if !function.bodies.contains(&body) {
                function.bodies.push(body);
            }
        }
        // The frame is smallest where no arguments have been pushed, and is absent at a tail call.
        let states = &self.explorer.states;
        function.bodies.sort_by_key(|id| {
            let state = &states[*id as usize];
            (state.has_no_frame(D::ABI), state.depth(D::ABI).map(i32::saturating_neg))
        });
        function.bodies.truncate(MAX_BODIES);
        attempt
            .instructions
            .iter()
            .for_each(|(offset, length)| self.owners.fill(*offset..offset + length, owner as u32));
        for (target, is_tail_call) in attempt.far_targets {
            self.starts.entry(target).or_insert(is_tail_call);
            let is_searched = self.spans.iter().any(|span| span.contains(&target));
            self.tail_callees.extend((is_tail_call && is_searched).then_some(target));
        }
        for (next, state, callee) in attempt.continuations {
            let landmarks = self.explorer.landmarks;
            let has = |mark| landmarks.has(landmarks.skip_padding(next), mark);
            let turn = match has(mark::JUMP_TARGET) {
                true if has(mark::FAR_TARGET) || landmarks.last_callees.contains(&callee) => {
                    Turn::AfterUnreachedCode
                }
                true => Turn::AfterOtherCalls,
                false => Turn::AtOnce,
            };
            self.continuations.insert((turn, next), (owner, state));
        }
    }

    /// Follows the tail calls and the continuations that the attempts so far have left.
    fn go_on(&mut self) {
        loop {
            if let Some(start) = self.tail_callees.pop() {
                self.add_known_function(start, self.entry);
            } else if let Some(first) =
                self.continuations.first_entry().filter(|first| first.key().0 <= self.last_turn)
            {
                let ((_, next), (owner, state)) = first.remove_entry();
                self.continue_after_call(next, owner, state);
            } else {
                return;
            }
        }
    }

    fn continue_after_call(&mut self, next: usize, owner: usize, state: StateId) {
        let landmarks = self.explorer.landmarks;
        let code = landmarks.skip_padding(next);
        if code >= landmarks.marks.len()
            || self.is_reached(next)
            || landmarks.has(code, mark::FUNCTION)
        {
            return;
        }
        // Padding comes before a function or a jump's target, and never before code that only the call leads to.
        let is_padded =
            code != next && !landmarks.has(code, mark::JUMP_TARGET) && !self.is_reached(code);
        let is_root = self.explorer.states[state as usize].is_root;
        let (returned, function) = ((next, state, Some(owner)), (code, self.entry, None));
        let mut guesses =
            if is_padded || is_root { vec![function, returned] } else { vec![returned, function] };
        if self.is_reached(code) {
            guesses = vec![returned];
        } else {
            guesses
                .extend(self.functions[owner].bodies.iter().map(|body| (code, *body, Some(owner))));
        }
        if !self.try_guesses(&guesses) && !is_padded && !self.is_reached(code) {
            let policy = Policy {
                is_trusted: self.functions[owner].is_trusted,
                doubts_calls: true,
                persists: false,
            };
            let attempt = self.explorer.attempt(next, state, policy);
            match attempt.is_contradicted {
                true => self.explorer.undo(&attempt),
                false => self.keep(attempt, next, Some(owner), false),
            }
        }
    }

    /// Keeps the best of some guesses, each a place, its state, and the function that it is a part of, if it is not one
    /// itself. Returns false if the code contradicts them all.
    fn try_guesses(&mut self, guesses: &[(usize, StateId, Option<usize>)]) -> bool {
        let policy_for = |search: &Self, owner: Option<usize>| match owner {
            // The assembly that breaks the ABI in one place does so in the next too.
            Some(owner) if search.breaks_abi(owner) => TRUSTING,
            _ => GUESSING,
        };
        let mut best = None;
        for &(start, state, owner) in guesses {
            let attempt = self.explorer.attempt(start, state, policy_for(self, owner));
            let has_prologue = owner.is_none() && attempt.has_frame;
            let doubts = (attempt.oddities, !attempt.is_confirmed && !has_prologue);
            if self.is_believable(&attempt, owner.is_none()) {
                if doubts == (0, false) && attempt.far_targets.is_empty() {
                    self.keep(attempt, start, owner, false);
                    return true;
                } else if best.is_none_or(|(least, _)| doubts < least) {
                    best = Some((doubts, (start, state, owner)));
                }
            }
            self.explorer.undo(&attempt);
        }
        // Now that the state is trusted, the targets of tail calls become functions of their own.
        let Some((_, (start, state, owner))) = best else { return false };
        let attempt = self.explorer.attempt(start, state, Policy { persists: true, ..TRUSTING });
        self.keep(attempt, start, owner, false);
        true
    }

    fn breaks_abi(&self, function: usize) -> bool {
        let Function { bodies, is_trusted, .. } = &self.functions[function];
        *is_trusted
            && bodies.iter().any(|id| self.explorer.states[*id as usize].has_lost_register(D::ABI))
    }

    fn is_believable(&self, attempt: &Attempt, is_function: bool) -> bool {
        let has_evidence = match (is_function, self.explorer.area.is_generated) {
            (true, true) => attempt.returns,
            _ => attempt.is_confirmed || attempt.oddities == 0,
        };
        has_evidence && !attempt.is_contradicted
    }

    /// The first pass leaves the code that a jump or a call may lead to, once the code before that has been reached.
    fn try_unreached_code(&mut self, is_last_pass: bool) {
        let (landmarks, area, mut owner) = (self.explorer.landmarks, self.explorer.area, None);
        for offset in self.spans.iter().cloned().flatten() {
            if self.is_reached(offset) {
                owner = Some(self.owners.get(offset) as usize);
                continue;
            } else if landmarks.has(offset, mark::PADDING)
                && !(area.is_generated && area.code[offset] != 0)
            {
                continue;
            }
            let is_candidate = match is_last_pass {
                _ if area.is_generated => {
                    owner.is_some() || offset.is_multiple_of(GENERATED_ALIGNMENT)
                }
                true => {
                    landmarks.has(offset, mark::AFTER_EXIT | mark::AFTER_CALL | mark::ADDRESS_TAKEN)
                }
                false => {
                    landmarks.has(offset, mark::AFTER_EXIT)
                        && !landmarks.has(offset, mark::JUMP_TARGET)
                }
            };
            if is_candidate {
                let bodies = owner.iter().flat_map(|owner: &usize| &self.functions[*owner].bodies);
                let as_part = bodies.map(|body| (offset, *body, owner));
                let mut guesses = Vec::from_iter(as_part);
                // Where the code confirms no guess, the first one stands.
                let may_be_case = owner.is_some_and(|owner| self.functions[owner].has_switch)
                    && !area.code[..offset].ends_with(&[INT3]);
                guesses.insert(usize::from(may_be_case), (offset, self.entry, None));
                self.try_guesses(&guesses);
                self.go_on();
            }
            owner = self.is_reached(offset).then(|| self.owners.get(offset) as usize);
        }
    }
}
