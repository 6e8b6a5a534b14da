//! Damages a snapshot as its process could: it owns its registers, its memory and its files.

use crate::Snapshot;

/// An edit has two bytes for each of a block, a position in it and an operand, and one for each of a count and a kind.
pub const EDIT_BYTES: usize = 8;

/// Returns a copy of the snapshot with the edits that `edits` spells. Any bytes spell some.
pub fn damaged(original: &Snapshot, edits: &[u8]) -> Snapshot {
    let mut snapshot = original.clone();
    let addresses = Vec::from_iter(original.memory.0.keys().copied());
    for edit in edits.as_chunks::<EDIT_BYTES>().0 {
        let [block, position, operand] =
            [0, 2, 4].map(|at| usize::from(u16::from_le_bytes([edit[at], edit[at + 1]])));
        let (count, kind) = (1 + usize::from(edit[6] % 16), edit[7] % 8);
        // A pointer to kept memory makes cycles, and objects of the wrong type.
        let pointer = addresses[operand % addresses.len()] + (operand as u64 >> 9) * 8;
        let change = |old: u64| match kind {
            0 => 0,
            1 => u64::MAX,
            2 => u64::MAX >> 1,
            3 => old ^ (1 << (operand % 64)),
            4 => old.wrapping_add_signed((operand as i8).into()),
            5 => old & !0xffff_ffff | operand as u64,
            6 => old | 0x7fff_ffff << (operand % 2 * 32),
            _ => pointer,
        };
        let files = snapshot.files.len();
        let blocks = match edit[7] / 8 {
            0 => {
                let index = position % snapshot.registers.len();
                snapshot.registers[index] = change(snapshot.registers[index]);
                continue;
            }
            1..4 => {
                let file = snapshot
                    .files
                    .values_mut()
                    .nth(operand % files)
                    .expect("the index is less than the length");
                file.copy.take();
                &mut file.blocks.0
            }
            _ => &mut snapshot.memory.0,
        };
        let index = block % blocks.len().max(1);
        let Some(bytes) = blocks.values_mut().nth(index) else { continue };
        let words = bytes.as_chunks_mut::<8>().0;
        let first = position % words.len().max(1);
        for word in words.iter_mut().skip(first).take(count) {
            *word = change(u64::from_le_bytes(*word)).to_le_bytes();
        }
    }
    snapshot
}
