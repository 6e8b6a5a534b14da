//! Finds the code in which a fiber starts, if that calls the fiber's first function.

use super::instruction::{Callee, Decoder, Flow};
use super::state::State;
use super::sweep::{Landmarks, mark};

const MAX_INSTRUCTIONS: usize = 10;

/// Returns the offsets of the code that calls a function whose address it was handed in a preserved register, and then
/// traps. No ordinary function can do that, since it does not know what those registers hold.
pub fn find<D: Decoder>(
    decoder: &mut D,
    landmarks: &Landmarks,
    among: impl Iterator<Item = usize>,
) -> Vec<usize> {
    let first = landmarks.skip_padding(0);
    let starts = among.filter(|offset| {
        *offset == first || landmarks.has(*offset, mark::FUNCTION | mark::ADDRESS_TAKEN)
    });
    starts.filter(|start| is_trampoline(decoder, *start).is_some()).collect()
}

fn is_trampoline<D: Decoder>(decoder: &mut D, mut offset: usize) -> Option<()> {
    let (mut state, mut has_called) = (State::at_entry(D::ABI), false);
    for _ in 0..MAX_INSTRUCTIONS {
        let instruction = decoder.decode(offset)?;
        state.is_implausible = false;
        decoder.apply(&mut state);
        match instruction.flow {
            Flow::Call(Callee::Computed) if state.is_implausible => has_called = true,
            Flow::Call(_) if has_called => {}
            Flow::Trap => return has_called.then_some(()),
            Flow::Next => {}
            _ => return None,
        }
        offset += instruction.length;
    }
    None
}
