//! Reads addresses and offsets out of the first instructions of small functions.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use object::{Architecture, Object};

use super::bytes_at;

const MAX_BYTES: u64 = 128;

/// Returns the x86-64 instructions that load a register from memory.
fn x86_64_loads(code: &[u8], address: u64) -> impl Iterator<Item = Instruction> {
    let instructions = Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter();
    instructions
        .filter(|load| load.mnemonic() == Mnemonic::Mov && load.op1_kind() == OpKind::Memory)
}

pub(crate) fn arm64_words(code: &[u8]) -> impl Iterator<Item = u32> {
    code.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word))
}

/// Returns `count` bits of an instruction, from bit `first` on.
pub(crate) fn bits(word: u32, first: u32, count: u32) -> u64 {
    u64::from(word >> first) & ((1 << count) - 1)
}

pub(super) fn sign_extend(value: u64, bits: u32) -> u64 {
    ((value << (64 - bits)) as i64 >> (64 - bits)) as u64
}

/// Returns the base register and the offset of an `ldr` or an `ldur` of 32 or 64 bits.
pub(super) fn arm64_load(word: u32) -> Option<(usize, u64)> {
    let offset = match word {
        _ if word & 0xbfc0_0000 == 0xb940_0000 => bits(word, 10, 12) << (word >> 30),
        _ if word & 0xbfe0_0c00 == 0xb840_0000 => sign_extend(bits(word, 12, 9), 9),
        _ => return None,
    };
    Some((bits(word, 5, 5) as usize, offset))
}

fn x86_64_first_global(code: &[u8], address: u64) -> Option<u64> {
    let mut known = [None::<u64>; 256];
    for instruction in Decoder::with_ip(64, code, address, DecoderOptions::NONE) {
        let operand = x86_64_address(&instruction, &known);
        match instruction.mnemonic() {
            Mnemonic::Lea => known[instruction.op0_register() as usize] = operand,
            Mnemonic::Mov if instruction.op1_kind() == OpKind::Memory && operand.is_some() => {
                return operand;
            }
            _ => {}
        }
    }
    None
}

/// Returns the address of an instruction's memory operand, given the registers whose values are known.
pub(super) fn x86_64_address(instruction: &Instruction, known: &[Option<u64>; 256]) -> Option<u64> {
    let base = match instruction.is_ip_rel_memory_operand() {
        true => 0,
        false => known[instruction.memory_base() as usize]?,
    };
    Some(base.wrapping_add(instruction.memory_displacement64()))
}

/// Returns each address that an `add` makes or a load uses, and whether it is a load's.
fn arm64_addresses(code: &[u8], address: u64) -> impl Iterator<Item = (u64, bool)> {
    let mut known = [None::<u64>; 32];
    (0u64..).zip(arm64_words(code)).filter_map(move |(index, word)| {
        let (target, source) = (bits(word, 0, 5) as usize, bits(word, 5, 5) as usize);
        let (is_adrp, is_add) =
            (word & 0x9f00_0000 == 0x9000_0000, word & 0xffc0_0000 == 0x9100_0000);
        if is_adrp {
            let pages = sign_extend(bits(word, 5, 19) << 2 | bits(word, 29, 2), 21);
            known[target] =
                Some((address.wrapping_add(4 * index) & !0xfff).wrapping_add(pages << 12));
            None
        } else if is_add {
            known[target] = known[source].map(|base| base.wrapping_add(bits(word, 10, 12)));
            Some((known[target]?, false))
        } else {
            let (base, offset) = arm64_load(word)?;
            Some((known[base]?.wrapping_add(offset), true))
        }
    })
}

fn arm64_first_global(code: &[u8], address: u64) -> Option<u64> {
    arm64_addresses(code, address).find_map(|(found, is_loaded)| is_loaded.then_some(found))
}

/// Returns the numbers in a function's first instructions that may be addresses. The caller must check each.
pub fn addresses(elf: &object::File, [address, size]: [u64; 2]) -> Vec<u64> {
    let code = bytes_at(elf, [address, size.min(MAX_BYTES)]).unwrap_or_default();
    if elf.architecture() == Architecture::Aarch64 {
        return arm64_addresses(code, address).map(|(found, _)| found).collect();
    }
    // A program that is not position-independent has its addresses as constants.
    let numbers = |instruction: Instruction| {
        [instruction.memory_displacement64(), instruction.immediate32().into()]
    };
    let instructions = Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter();
    instructions.flat_map(numbers).filter(|number| *number >= 4096).collect()
}

/// Returns the linked address of the first global variable that the function loads.
pub fn first_global(elf: &object::File, [address, size]: [u64; 2]) -> Option<u64> {
    let code = bytes_at(elf, [address, size.min(MAX_BYTES)])?;
    if elf.architecture() == Architecture::Aarch64 {
        return arm64_first_global(code, address);
    }
    x86_64_first_global(code, address)
}

/// Returns the offset of the first member that the function loads through a pointer.
pub fn first_member(elf: &object::File, [address, size]: [u64; 2]) -> Option<u64> {
    let code = bytes_at(elf, [address, size.min(MAX_BYTES)])?;
    if elf.architecture() == Architecture::Aarch64 {
        return arm64_words(code).find_map(arm64_load).map(|(_, offset)| offset);
    }
    let mut loads = x86_64_loads(code, address);
    let load = loads.find(|load| ![Register::None, Register::RIP].contains(&load.memory_base()))?;
    Some(load.memory_displacement64())
}

#[test]
fn an_x86_64_global_is_loaded_directly_or_through_its_address() {
    // These are `mov 0x100(%rip), %rax`, and `lea 0x100(%rip), %rax` with `mov (%rax), %rax`.
    let (direct, indirect) = (b"\x48\x8b\x05\0\x01\0\0", b"\x48\x8d\x05\0\x01\0\0\x48\x8b\0");
    assert_eq!(x86_64_first_global(direct, 0x5000), Some(0x5107));
    assert_eq!(x86_64_first_global(indirect, 0x5000), Some(0x5107));
    assert_eq!(x86_64_first_global(&indirect[7..], 0x5000), None);
}

#[test]
fn an_arm64_global_is_its_page_plus_its_offsets() {
    let first = |words: &[u32]| arm64_first_global(bytemuck::cast_slice(words), 0x5004);
    // These are `adrp x0, 0x9000`, `add x0, x0, #0x10`, `ldr w0, [x0, #8]` and `ldr x1, [x2]`.
    let (adrp, add, load, other) = (0x9000_0020, 0x9100_4000, 0xb940_0800, 0xf940_0041);
    assert_eq!(first(&[adrp, load]), Some(0x9008));
    assert_eq!(first(&[other, adrp, add, load]), Some(0x9018));
    assert_eq!(first(&[other, load]), None);
}
