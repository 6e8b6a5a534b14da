//! Follows the flow of control from one place, given a guess at the state there. The attempt finds whether the code
//! contradicts the guess, and is then kept or undone.

use std::hash::Hash;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::Area;
use super::byte_table::ByteTable;
use super::instruction::{Abi, Callee, Condition, Decoder, Flow, Instruction};
use super::state::{State, Value};
use super::sweep::{Landmarks, mark};

/// The attempts may take this many steps for each byte that is searched. Real code needs less than one.
const STEPS_PER_BYTE: usize = 4;
/// This leaves room for the parts of functions that lie elsewhere in the area.
const MIN_STEPS: usize = 16 << 10;
/// The flag in [`Explorer::described`] for each byte of an instruction but its first.
const INSIDE: u32 = 1 << 31;

/// The origin of a stack pointer that differs between the paths into a block has this bit, and the block's offset.
const JOIN_ORIGINS: u32 = 1 << 31;

pub type StateId = u32;

#[derive(Clone, Copy, PartialEq)]
pub struct Policy {
    /// Whether the state is known to be right, so that the code is free to break the ABI.
    pub is_trusted: bool,
    /// Whether every call is taken as one that may not return.
    pub doubts_calls: bool,
    /// Whether to go on after a contradiction, with what is still known.
    pub persists: bool,
}

/// What an attempt has found.
#[derive(Default)]
pub struct Attempt {
    pub is_contradicted: bool,
    /// How many times the code did something that is legal but rare.
    pub oddities: usize,
    /// Whether the code returned, made a tail call or joined known code, all with the right stack pointer.
    pub is_confirmed: bool,
    pub returns: bool,
    pub has_frame: bool,
    pub has_frame_record: bool,
    /// Whether it has an indirect jump that is no tail call, since its function still has a frame.
    pub has_switch: bool,
    /// The offset and the length of each instruction.
    pub instructions: Vec<(usize, usize)>,
    /// Where it stopped after calls that may not return, and the state if they do.
    pub continuations: Vec<(usize, StateId, Callee)>,
    /// The targets of its jumps into other functions, and whether each jump is a tail call.
    pub far_targets: Vec<(usize, bool)>,
    /// The states at its indirect jumps and its calls, which are those of its switch cases and its landing pads.
    pub bodies: Vec<StateId>,
    blocks: FxHashMap<usize, StateId>,
}

pub struct Explorer<'a, D, T> {
    pub decoder: D,
    pub area: &'a Area<'a>,
    pub landmarks: &'a Landmarks,
    pub states: IndexSet<State, FxBuildHasher>,
    describe: fn(&'static Abi, &State) -> T,
    pub descriptions: IndexSet<T, FxBuildHasher>,
    /// For each byte, one more than the index of its instruction's description, or 0 if nothing has reached it.
    described: ByteTable,
    /// The state at the start of each block that an attempt which was kept has reached.
    blocks: FxHashMap<usize, StateId>,
    steps_left: usize,
    attempt: Attempt,
    policy: Policy,
    queue: Vec<usize>,
}

impl<'a, D: Decoder, T: Hash + Eq> Explorer<'a, D, T> {
    pub fn new(
        decoder: D,
        area: &'a Area,
        landmarks: &'a Landmarks,
        searched_bytes: usize,
        describe: fn(&'static Abi, &State) -> T,
    ) -> Self {
        let (states, descriptions, blocks, attempt, queue) = Default::default();
        let (described, steps_left) =
            (ByteTable::new(area.code.len()), MIN_STEPS + STEPS_PER_BYTE * searched_bytes);
        let policy = Policy { is_trusted: false, doubts_calls: false, persists: false };
        Self {
            decoder,
            area,
            landmarks,
            states,
            describe,
            descriptions,
            described,
            blocks,
            steps_left,
            attempt,
            policy,
            queue,
        }
    }

    /// Returns the index of the description of the instruction that has this byte.
    pub fn description_at(&self, offset: usize) -> Option<usize> {
        (self.described.get(offset) & !INSIDE).checked_sub(1).map(|index| index as usize)
    }

    pub fn intern(&mut self, state: &State) -> StateId {
        self.states.get_index_of(state).unwrap_or_else(|| self.states.insert_full(*state).0)
            as StateId
    }

    /// The caller passes the result to [`Self::keep`] or [`Self::undo`] before it makes another attempt.
    pub fn attempt(&mut self, start: usize, state: StateId, policy: Policy) -> Attempt {
        (self.policy, self.queue) = (policy, vec![start]);
        self.attempt.blocks.insert(start, state);
        while let Some(block) =
            self.queue.pop().filter(|_| policy.persists || !self.attempt.is_contradicted)
        {
            self.run_block(block);
        }
        std::mem::take(&mut self.attempt)
    }

    pub fn keep(&mut self, attempt: &mut Attempt) {
        self.blocks.extend(attempt.blocks.drain());
    }

    pub fn undo(&mut self, attempt: &Attempt) {
        attempt
            .instructions
            .iter()
            .for_each(|(offset, length)| self.described.fill(*offset..offset + length, 0));
    }

    fn contradict(&mut self, is_contradiction: bool) {
        self.attempt.is_contradicted |= is_contradiction;
    }

    fn run_block(&mut self, mut offset: usize) {
        let (mut state, abi) = (self.states[self.attempt.blocks[&offset] as usize], D::ABI);
        loop {
            let instruction = self.decoder.decode(offset).filter(|_| self.steps_left > 0);
            let Some(instruction) = instruction.filter(|found| self.claim(offset, found.length))
            else {
                return self.contradict(true);
            };
            self.steps_left -= 1;
            let (next, mut description) =
                (offset + instruction.length, (self.describe)(abi, &state));
            self.attempt.has_frame |= !state.has_no_frame(abi);
            self.decoder.apply(&mut state);
            if let Flow::Call(callee) = instruction.flow {
                self.call(callee, &mut state);
                if state.is_root {
                    description = (self.describe)(abi, &state);
                }
            }
            let number = self.descriptions.insert_full(description).0 as u32 + 1;
            self.described.fill(offset..offset + 1, number);
            self.described.fill(offset + 1..next, number | INSIDE);
            let breaks_abi = std::mem::take(&mut state.is_implausible)
                || instruction.flow != Flow::Next && state.has_lost_register(abi);
            self.contradict(breaks_abi && !self.policy.is_trusted && !state.is_root);
            if !self.follow(offset, &instruction, &mut state) || next == self.area.code.len() {
                return;
            } else if self.landmarks.has(next, mark::FUNCTION) {
                self.attempt.oddities += 1;
                return self.leave(&state);
            } else if self.landmarks.has(next, mark::JUMP_TARGET) || self.blocks.contains_key(&next)
            {
                return self.join(offset, next, &state);
            }
            offset = next;
        }
    }

    /// Returns false if the instruction overlaps another.
    fn claim(&mut self, offset: usize, length: usize) -> bool {
        let first = self.described.get(offset);
        let is_new = (offset..offset + length).all(|byte| self.described.get(byte) == 0);
        if is_new {
            self.attempt.instructions.push((offset, length));
        }
        is_new || first & INSIDE == 0 && first != 0
    }

    fn call(&mut self, callee: Callee, state: &mut State) {
        let abi = D::ABI;
        if let Callee::Direct(to) = callee
            && let Some(to) = self.area.offset_of(to).filter(|_| self.area.is_generated)
            && self.decoder.decode(to).is_some_and(|first| first.pops)
        {
            let mut inside = State { may_be_in_subroutine: true, ..*state };
            inside.registers[abi.sp] = state.registers[abi.sp].plus(abi.entry_offset.into());
            return self.join(to, to, &inside);
        }
        // Compilers leave the stack unaligned only for a callee that they know.
        self.attempt.oddities +=
            usize::from(!state.is_root && state.depth(abi).is_some_and(|depth| depth % 16 != 0));
        self.attempt.has_frame_record |= state.has_frame_record(abi);
        state.call(abi);
        self.note_body(state);
    }

    fn note_body(&mut self, state: &State) {
        let body = self.intern(&state.of_body(D::ABI));
        if !self.attempt.bodies.contains(&body) {
            self.attempt.bodies.push(body);
        }
    }

    /// Follows the instruction to where it jumps, and returns whether the next one runs after it.
    fn follow(&mut self, offset: usize, instruction: &Instruction, state: &mut State) -> bool {
        let (abi, next) = (D::ABI, offset + instruction.length);
        match instruction.flow {
            Flow::Next => return true,
            Flow::Call(callee) => {
                const MAY_BE_OTHER_CODE: u8 =
                    mark::FUNCTION | mark::JUMP_TARGET | mark::ADDRESS_TAKEN | mark::PADDING;
                let is_doubtful = self.policy.doubts_calls
                    || state.is_root
                    || self.landmarks.has(next, MAY_BE_OTHER_CODE)
                    || self.landmarks.last_callees.contains(&callee);
                if !is_doubtful && !self.blocks.contains_key(&next) {
                    return true;
                }
                let joined =
                    self.blocks.get(&next).filter(|_| !self.landmarks.has(next, mark::FUNCTION));
                self.attempt.is_confirmed |= !self.landmarks.last_callees.contains(&callee)
                    && joined
                        .is_some_and(|id| self.states[*id as usize].depth(abi) == state.depth(abi));
                let state = self.intern(state);
                self.attempt.continuations.push((next, state, callee));
            }
            Flow::Branch(to, condition) => {
                let mut if_equal = *state;
                if let Some(register) = state.compared_with_sp.take() {
                    let limit = state.registers[usize::from(register)];
                    if_equal.registers[abi.sp] = Some(limit)
                        .filter(|limit| limit.place().is_some())
                        .unwrap_or(state.registers[abi.sp]);
                    if_equal.compared_with_sp = None;
                }
                self.jump(
                    offset,
                    to,
                    if condition == Condition::Equal { &if_equal } else { state },
                );
                if condition == Condition::NotEqual {
                    *state = if_equal;
                }
                return true;
            }
            // The code that starts a process may jump to an ordinary function.
            Flow::Jump(_) if state.is_root => {}
            Flow::Jump(to) => self.jump(offset, to, state),
            Flow::IndirectJump => {
                self.attempt.has_switch |= !state.has_no_frame(abi);
                self.attempt.is_confirmed |= self.attempt.has_frame && state.has_no_frame(abi);
                self.note_body(state)
            }
            Flow::Return if state.may_be_in_subroutine && !state.has_no_frame(abi) => {}
            Flow::Return => {
                self.attempt.returns = true;
                self.leave(state);
            }
            Flow::Trap => {}
        }
        self.attempt.has_frame_record |= state.has_frame_record(abi);
        false
    }

    /// Checks the state in which the code leaves its function.
    fn leave(&mut self, state: &State) {
        let has_no_frame = state.has_no_frame(D::ABI);
        self.attempt.is_confirmed |= has_no_frame;
        self.contradict(!has_no_frame && state.depth(D::ABI).is_some() && !state.is_root);
    }

    fn jump(&mut self, from: usize, to: u64, state: &State) {
        let has_no_frame = state.has_no_frame(D::ABI);
        let Some(to) = self.area.offset_of(to) else {
            // This is a tail call through the PLT, or else a jump to a cold part that lies outside the area.
            self.attempt.is_confirmed |= has_no_frame;
            self.attempt.oddities += usize::from(!has_no_frame);
            return;
        };
        if self.landmarks.has(to, mark::FUNCTION) {
            return self.leave(state);
        } else if !self.landmarks.may_share_function(from, to) && self.description_at(to).is_none()
        {
            let is_tail_call =
                has_no_frame && self.landmarks.has(to, mark::AFTER_EXIT | mark::AFTER_CALL);
            self.attempt.far_targets.push((to, is_tail_call));
            if is_tail_call && !state.has_lost_register(D::ABI) && self.policy.is_trusted {
                return;
            }
        }
        self.join(from, to, state);
    }

    /// Adds a path into the block that starts at `to`.
    fn join(&mut self, from: usize, to: usize, state: &State) {
        let abi = D::ABI;
        let differs = |known: &State| match (known.depth(abi), state.depth(abi)) {
            (Some(known), Some(depth)) => known != depth,
            _ => false,
        };
        let shares_record = |known: &State| {
            state.has_frame_record(abi) && known.registers[abi.fp] == state.registers[abi.fp]
        };
        if let Some(known) = self.blocks.get(&to).map(|id| self.states[*id as usize]) {
            let lacks_record = known.depth(abi).is_none()
                && known.has_frame_record(abi)
                && !state.has_frame_record(abi);
            self.contradict(
                !known.is_root && (differs(&known) && !shares_record(&known) || lacks_record),
            );
            self.attempt.oddities += usize::from(differs(&known));
            self.attempt.is_confirmed |= !differs(&known);
            return;
        }
        let known = self.attempt.blocks.get(&to).map(|id| self.states[*id as usize]);
        let merged = match known {
            // Only a jump that the sweep missed leads into the middle of a block.
            None if self.description_at(to).is_some() => {
                return self
                    .contradict(self.described.get(to) & INSIDE != 0 && !self.policy.is_trusted);
            }
            None => *state,
            Some(known) => {
                let merged = known.meet(state, abi, JOIN_ORIGINS | to as u32);
                let is_probing = to <= from
                    && merged
                        .registers
                        .iter()
                        .any(|value| matches!(value, Value::Stack(place) if place.origin == 0));
                self.contradict(
                    differs(&known) && !shares_record(&known) && !is_probing && !state.is_root,
                );
                merged
            }
        };
        if known != Some(merged) {
            let merged = self.intern(&merged);
            self.attempt.blocks.insert(to, merged);
            self.queue.push(to);
        }
    }
}
