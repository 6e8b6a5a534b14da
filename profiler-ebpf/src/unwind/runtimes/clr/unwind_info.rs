//! Turns a method's `UNWIND_INFO`, or the rest of its epilogue, into the rule that leads to its caller.

use super::super::Block;
use crate::unwind::{Memory, Registers};
use crate::{barrier, untracked};

/// A prologue saves at most six registers, and one that replaces a running method describes two frames.
const MAX_CODES: usize = 24;
/// The number of the frame pointer in an unwind code and in a `pop`.
const RBP: u64 = 5;
const MAX_POPS: usize = 6;

mod operation {
    pub const PUSH: u64 = 0;
    pub const ALLOCATE_LARGE: u64 = 1;
    pub const ALLOCATE_SMALL: u64 = 2;
    pub const SET_FRAME_POINTER: u64 = 3;
    pub const SAVE: u64 = 4;
    pub const SAVE_FAR: u64 = 5;
    /// This one is the CLR's own, for an offset of more than 240 bytes.
    pub const SET_FRAME_POINTER_LARGE: u64 = 11;
}

/// A rule that fits in a hint. From the top, it has the distance in words from its base register to the caller's stack
/// pointer, a byte for the distance back from there to the saved frame pointer or 0, and a bit for the base.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FrameRule(pub u32);

impl FrameRule {
    pub const NO_FRAME: Self = Self::new(false, 0, 0);

    /// `words` lie between the base and the return address. `fp_distance` is as [`after_popping`] gives it.
    #[inline(always)]
    const fn new(is_from_fp: bool, words: u64, fp_distance: u64) -> Self {
        Self((words.wrapping_add(1) << 9 | (fp_distance % 256) << 1 | is_from_fp as u64) as u32)
    }

    #[inline(always)]
    pub fn caller(self, callee: &Registers, memory: &mut impl Memory) -> Option<Registers> {
        let base = if self.0 % 2 == 1 { callee.fp } else { callee.sp };
        let sp = base.wrapping_add(8 * u64::from(self.0 >> 9)) & !7;
        let fp = match u64::from(self.0 >> 1 & 0xff) {
            0 => callee.fp,
            back => memory.read_stack_word(sp.wrapping_sub(8 * back))?,
        };
        let pc = memory.read_stack_word(sp.wrapping_sub(8)).filter(|_| sp > callee.sp)?;
        Some(Registers { pc, sp, fp, flags: 0, ..*callee })
    }

    /// Returns the rule at an offset in the function. The codes undo the prologue from its last instruction on, and
    /// each says where its instruction ends.
    #[inline(always)]
    pub fn from_info(
        info: u64,
        offset: u64,
        block: &mut Block,
        memory: &mut impl Memory,
    ) -> Option<Self> {
        let [_, _, count, frame]: [u8; 4] = memory.read_value(info)?;
        let count = Some(usize::from(count)).filter(|count| *count <= MAX_CODES)?;
        block.load(memory, info.wrapping_add(4), 2 * count as u64).ok()?;
        let (mut is_from_fp, mut words, mut fp_distance, mut next) = (0, 0, 0, 0);
        for index in 0..barrier(MAX_CODES) {
            [is_from_fp, words, fp_distance, next] = [
                untracked(is_from_fp, info),
                untracked(words, info),
                untracked(fp_distance, info),
                untracked(next, info),
            ];
            // The indexes that are skipped have the operands of a code.
            if index as u64 >= untracked(count as u64, info) {
                break;
            } else if (index as u64) < next {
                continue;
            }
            let code = |index: usize| u64::from(block.at(2 * index as u16) as u16);
            let (end, kind, operand) =
                (code(index) & 0xff, code(index) >> 8 & 15, code(index) >> 12);
            let (short, long) = (code(index + 1), code(index + 1) | code(index + 2) << 16);
            let (is_done, mut from_fp) = (end <= offset, None);
            let (operands, undone) = match kind {
                operation::PUSH => (0, 1),
                operation::ALLOCATE_SMALL => (0, operand + 1),
                operation::ALLOCATE_LARGE if operand == 0 => (1, short),
                operation::ALLOCATE_LARGE => (2, long / 8),
                operation::SET_FRAME_POINTER => {
                    from_fp = Some(u64::from(frame >> 4));
                    (0, 0)
                }
                operation::SET_FRAME_POINTER_LARGE => {
                    from_fp = Some(long);
                    (2, 0)
                }
                // A method that replaces another saves its registers in that one's frame, but never the frame pointer.
                operation::SAVE if operand != RBP => (1, 0),
                operation::SAVE_FAR if operand != RBP => (2, 0),
                _ => return None,
            };
            next = index as u64 + 1 + operands;
            if is_done {
                words =
                    from_fp.map_or(words.wrapping_add(undone), |pairs| (2 * pairs).wrapping_neg());
                is_from_fp |= u64::from(from_fp.is_some());
                fp_distance =
                    after_popping(fp_distance, undone, kind == operation::PUSH && operand == RBP);
            }
        }
        Some(Self::new(is_from_fp != 0, words, fp_distance))
    }

    /// Returns `None` unless the function has freed its frame by `pc`, and has only registers left to pop. The JIT
    /// pops nowhere else.
    #[inline(always)]
    pub fn in_epilogue(pc: u64, [begin, end]: [u64; 2], memory: &mut impl Memory) -> Option<Self> {
        let [mut code, mut rest]: [u64; 2] = memory.read_value(pc)?;
        let is_leaving = match code.to_le_bytes() {
            // These are `ret` and the indirect jumps of tail calls. The jump of a `switch` has no prefix for 64 bits.
            [0xc3, ..] | [0xff, 0x25, ..] => true,
            [0x48 | 0x49, 0xff, operand, ..] => operand & 0x38 == 0x20,
            [0xe9, ..] => !(begin..end)
                .contains(&pc.wrapping_add(5).wrapping_add_signed(((code >> 8) as i32).into())),
            _ => false,
        };
        let (mut words, mut fp_distance) = (0, 0);
        for _ in 0..barrier(MAX_POPS) {
            let bits = if code & 0xf8 == 0x58 { 8 } else { 16 };
            if bits == 16 && code & 0xf8ff != 0x5841 {
                break;
            }
            words += 1;
            fp_distance = untracked(after_popping(fp_distance, 1, code & 0xff == 0x58 + RBP), pc);
            (code, rest) =
                (untracked(code >> bits | rest << (64 - bits), pc), untracked(rest >> bits, pc));
        }
        (is_leaving || words != 0).then_some(Self::new(false, words, fp_distance))
    }
}

/// Returns how many words below the caller's stack pointer its frame pointer is saved, or 0 if it is not, once `words`
/// more of the frame have been passed.
#[inline(always)]
fn after_popping(fp_distance: u64, words: u64, is_fp: bool) -> u64 {
    match (is_fp, fp_distance) {
        (true, _) => 2,
        (false, 0) => 0,
        _ => fp_distance.wrapping_add(words),
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;
    use crate::unwind::tests::BASE;

    fn memory(bytes: &[u8]) -> Vec<u64> {
        bytemuck::pod_collect_to_vec(&[bytes, &[0; 16]].concat())
    }

    /// Returns how many words up the caller's stack pointer is, and the index of the word that has its frame pointer.
    fn applied(rule: Option<FrameRule>) -> Option<(u64, Option<u64>)> {
        let callee = Registers { sp: BASE, fp: BASE + 8 * 40, ..Registers::default() };
        let caller = rule?.caller(&callee, &mut Vec::from_iter(0..64))?;
        Some(((caller.sp - BASE) / 8, Some(caller.fp).filter(|fp| *fp != callee.fp)))
    }

    #[test]
    fn a_prologue_is_undone_as_far_as_it_has_run() {
        let at = |info: &[u8], offset| {
            applied(FrameRule::from_info(BASE, offset, &mut Block::zeroed(), &mut memory(info)))
        };
        // This is `push %rbp; push %rbx; sub $0x100, %rsp`.
        let plain = [1, 9, 4, 0, 9, 0x01, 32, 0, 2, 0x30, 1, 0x50];
        let expected = [(1, None), (2, Some(0)), (3, Some(1)), (35, Some(33))];
        assert_eq!([0, 1, 2, 9].map(|offset| at(&plain, offset)), expected.map(Some));
        // This is `push %rbp; sub $16, %rsp; lea 16(%rsp), %rbp`, after which the stack pointer may move.
        assert_eq!(at(&[1, 10, 3, 0x15, 10, 0x03, 5, 0x12, 1, 0x50], 99), Some((42, Some(40))));
        assert_eq!(at(&[1, 1, 1, 0, 1, 0x0a], 9), None);
    }

    #[test]
    fn an_epilogue_has_only_its_pops_left() {
        let at = |code: &[u8]| {
            applied(FrameRule::in_epilogue(BASE, [BASE, BASE + 99], &mut memory(code)))
        };
        assert_eq!(at(b"\x5b\x41\x5c\x41\x5d\x41\x5e\x41\x5f\x5d\xc3"), Some((7, Some(5))));
        assert_eq!(
            [&b"\xc3"[..], b"\xe9\xff\0\0\0", b"\x48\xff\xe0"].map(at),
            [Some((1, None)); 3]
        );
        assert_eq!([&b"\x48\x83\xc4\x08"[..], b"\xe9\x10\0\0\0", b"\xff\xe0"].map(at), [None; 3]);
    }
}
