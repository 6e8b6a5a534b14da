//! Follows a function that returns one bit of a private struct, with the live process's memory.

use iced_x86::{Decoder, DecoderOptions, Mnemonic, OpKind};

use super::instructions::{arm64_load, arm64_words, bits, sign_extend, x86_64_address};
use super::{MappedBinary, bytes_at};

const MAX_BYTES: u64 = 128;

impl MappedBinary<'_> {
    /// Returns the address in the process of the byte whose bit the function returns, and that bit. The
    /// function must do no more than follow pointers from a global variable, and shift.
    pub fn flag_returned_by(&mut self, function: &str) -> Option<(u64, u8)> {
        let [address, size] = self.symbol(function)?;
        let code = bytes_at(&self.elf, [address, size.min(MAX_BYTES)])?;
        let start = self.load_bias.wrapping_add(address);
        let find = if self.is_arm64() { arm64_flag } else { x86_64_flag };
        let (address, bit) = find(code, start, &mut |address| self.read_absolute(address))?;
        Some((address.wrapping_add(bit / 8), 1 << (bit % 8)))
    }
}

type ReadWord<'a> = &'a mut dyn FnMut(u64) -> Option<u64>;

fn x86_64_flag(code: &[u8], start: u64, read: ReadWord) -> Option<(u64, u64)> {
    let (mut known, mut flags) = ([None::<u64>; 256], None);
    for instruction in Decoder::with_ip(64, code, start, DecoderOptions::NONE) {
        let address = x86_64_address(&instruction, &known);
        let (target, is_load) =
            (instruction.op0_register() as usize, instruction.op1_kind() == OpKind::Memory);
        match instruction.mnemonic() {
            Mnemonic::Lea => known[target] = address,
            // The last load is that of the flags, so what it gives is never used as a pointer.
            Mnemonic::Mov | Mnemonic::Movzx if is_load => {
                (known[target], flags) = (address.and_then(&mut *read), address)
            }
            Mnemonic::Shr => return Some((flags?, instruction.immediate8().into())),
            Mnemonic::Ret | Mnemonic::Call | Mnemonic::Jmp => break,
            _ => {}
        }
    }
    None
}

fn arm64_flag(code: &[u8], start: u64, read: ReadWord) -> Option<(u64, u64)> {
    let (mut known, mut flags) = ([None::<u64>; 32], None);
    for (index, word) in (0u64..).zip(arm64_words(code)) {
        let (target, source) = (bits(word, 0, 5) as usize, known[bits(word, 5, 5) as usize]);
        let plus = |offset: u64| source.map(|base| base.wrapping_add(offset));
        let (is_adrp, is_add) =
            (word & 0x9f00_0000 == 0x9000_0000, word & 0xffc0_0000 == 0x9100_0000);
        let (is_narrow_load, is_ubfx) =
            (word & 0xbfc0_0000 == 0x3940_0000, word & 0x7f80_0000 == 0x5300_0000);
        if is_adrp {
            let pages = sign_extend(bits(word, 5, 19) << 2 | bits(word, 29, 2), 21);
            known[target] =
                Some((start.wrapping_add(4 * index) & !0xfff).wrapping_add(pages << 12));
        } else if is_add {
            known[target] = plus(bits(word, 10, 12));
        } else if is_narrow_load {
            flags = plus(bits(word, 10, 12) << (word >> 30));
        } else if let Some((_, offset)) = arm64_load(word) {
            (known[target], flags) = (plus(offset).and_then(&mut *read), plus(offset));
        } else if is_ubfx {
            return Some((flags?, bits(word, 16, 6)));
        }
    }
    None
}

#[test]
fn a_flag_is_found_behind_two_pointers() {
    let read: ReadWord = &mut |address| Some(address + 0x1000);
    // These are `mov 0x100(%rip), %rax`, `mov 0x20(%rax), %rax`, `movzbl 0x10(%rax), %eax` and
    // `shr $5, %al`.
    let code = b"\x48\x8b\x05\0\x01\0\0\x48\x8b\x40\x20\x0f\xb6\x40\x10\xc0\xe8\x05";
    assert_eq!(x86_64_flag(code, 0x5000, read), Some((0x7137, 5)));
    assert_eq!(x86_64_flag(&code[7..], 0x5000, read), None);
    // These are `adrp x0, 0x9000`, `ldr x0, [x0, #32]`, `ldrh w0, [x0, #16]` and `ubfx x0, x0, #5, #1`.
    let words = [0x9000_0020_u32, 0xf940_1000, 0x7940_2000, 0xd345_1400];
    assert_eq!(arm64_flag(bytemuck::cast_slice(&words), 0x5004, read), Some((0xa030, 5)));
}
