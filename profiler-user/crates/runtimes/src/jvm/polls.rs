//! Finds the end of a loop's body from its safepoint poll.
//!
//! By default the JVM describes only its calls and its polls, and an instruction is taken to be part of the next
//! of those. A loop polls just before it jumps back, so its last instructions would be charged to what follows it.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind};

/// The jump comes within this many instructions of the poll.
const MAX_INSTRUCTIONS: usize = 8;

/// If `code` starts with a poll, returns the number of bytes up to the end of the next jump.
pub fn bytes_to_jump(code: &[u8], is_arm64: bool) -> Option<u32> {
    if is_arm64 {
        let mut words = code.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
        // A poll is `ldr wzr, [xN]`. The jumps are `b`, `b.cond`, and those that test a register.
        words.next().filter(|poll| poll & 0xffff_fc1f == 0xb940_001f)?;
        let is_jump =
            |word: u32| word >> 26 == 5 || word >> 24 == 0x54 || word >> 26 & 0x1f == 0x0d;
        return words.take(MAX_INSTRUCTIONS).position(is_jump).map(|index| 4 * index as u32 + 8);
    }
    let mut instructions = Decoder::new(64, code, DecoderOptions::NONE).into_iter();
    instructions
        .next()
        .filter(|poll| poll.mnemonic() == Mnemonic::Test && poll.op0_kind() == OpKind::Memory)?;
    let last = instructions
        .take(MAX_INSTRUCTIONS)
        .find(|next| next.flow_control() != FlowControl::Next)?;
    (last.is_jcc_short_or_near() || last.is_jmp_short_or_near()).then(|| last.next_ip() as u32)
}

#[test]
fn only_a_poll_leads_to_the_next_jump() {
    let x86_64 = [0x85, 0x01, 0x48, 0x85, 0xdb, 0x75, 0xd0, 0x90];
    assert_eq!([0, 2].map(|start| bytes_to_jump(&x86_64[start..], false)), [Some(7), None]);
    assert_eq!(bytes_to_jump(&[0x85, 0x01, 0xc3], false), None);
    let arm64 = [0xb940_015f_u32, 0xf100_017f, 0x54ff_ff01, 0xd65f_03c0].map(u32::to_le_bytes);
    assert_eq!(
        [0, 4].map(|start| bytes_to_jump(&arm64.as_flattened()[start..], true)),
        [Some(12), None]
    );
}
