//! Reads the Erlang terms that name a function and its file.

use profiler_ebpf::abi::Span;
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::beam::Layout;

use crate::script::{member, text};

/// An atom is its index, followed by these six bits.
pub const FIRST_ATOM: u64 = 0x0b;
const ATOMS_PER_SEGMENT: u64 = 1024;
const ATOM_LENGTH: u64 = 24;
const ATOM_TEXT: u64 = 32;
const LIST_TAG: u64 = 1;
const BOXED_TAG: u64 = 2;
const MAX_STRING_CHARACTERS: usize = 4096;

pub fn atom(layout: &Layout, term: u64, memory: &mut dyn Memory) -> Option<String> {
    let index = (term % 64 == FIRST_ATOM).then_some(term / 64)?;
    let segments = member(memory, layout.atom_table, layout.at.atom_segments)?;
    let segment = member(memory, segments, index / ATOMS_PER_SEGMENT * 8)?;
    let atom = member(memory, segment, index % ATOMS_PER_SEGMENT * 8)?;
    let length = u64::from(member::<u16>(memory, atom, ATOM_LENGTH)?);
    let mut start: u64 = member(memory, atom, ATOM_TEXT)?;
    if layout.at.has_atoms_in_binaries != 0 {
        // A short binary has its number of bits and then its bytes. A long one has their address, with two flags.
        let binary = start.wrapping_sub(BOXED_TAG);
        let second: u64 = member(memory, binary, 8u64)?;
        start = if second == 8 * length { binary.wrapping_add(16) } else { second & !3 };
    }
    text(Span::new(start, length), memory)
}

/// Returns an atom as Erlang's source has it, which is in quotes unless it starts with a lowercase letter and has only
/// letters, digits, `_` and `@`.
pub fn quoted(atom: String) -> String {
    let is_plain = atom.starts_with(|first: char| first.is_ascii_lowercase())
        && atom
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || "_@".contains(character));
    if is_plain { atom } else { format!("'{atom}'") }
}

/// Reads a list of code points.
pub fn string(mut list: u64, memory: &mut dyn Memory) -> String {
    let characters = std::iter::from_fn(|| {
        let [head, tail]: [u64; 2] =
            member(memory, (list % 4 == LIST_TAG).then(|| list - LIST_TAG)?, 0u64)?;
        list = tail;
        char::from_u32((head >> 4) as u32)
    });
    characters.take(MAX_STRING_CHARACTERS).collect()
}

#[test]
fn an_atom_is_quoted_unless_it_is_a_plain_word() {
    let atoms = ["gen_server2", "Elixir.Shop", "-run/1-fun-0-", ""].map(|atom| quoted(atom.into()));
    assert_eq!(atoms, ["gen_server2", "'Elixir.Shop'", "'-run/1-fun-0-'", "''"]);
}
