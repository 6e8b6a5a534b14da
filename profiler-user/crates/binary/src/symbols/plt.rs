//! Decodes PLT stubs, which have no symbols, to find the GOT slot that each jumps through. This file
//! imports nothing of the crate, so that the fuzzer can build it.

use std::ops::Range;

/// A stub's range of addresses, and the address of its GOT slot.
pub type Stub = (Range<u64>, u64);

/// Each entry starts with `jmp *slot(%rip)`, perhaps after `endbr64` and a `bnd` prefix.
pub fn x86_64(code: &[u8], address: u64, entry_size: usize) -> Vec<Stub> {
    let stub = |(index, entry): (usize, &[u8])| {
        let rest = entry.strip_prefix(&[0xf3, 0x0f, 0x1e, 0xfa]).unwrap_or(entry);
        let rest = rest.strip_prefix(&[0xf2]).unwrap_or(rest).strip_prefix(&[0xff, 0x25])?;
        let (distance, after) = rest.split_first_chunk()?;
        let end = address.checked_add(((index + 1) * entry_size) as u64)?;
        let slot =
            (end - after.len() as u64).wrapping_add_signed(i32::from_le_bytes(*distance).into());
        Some((end - entry_size as u64..end, slot))
    };
    code.chunks_exact(entry_size.max(8)).enumerate().filter_map(stub).collect()
}

/// Each entry has `adrp x16, page` and `ldr x17, [x16, offset]`, and two instructions more.
pub fn arm64(code: &[u8], address: u64) -> Vec<Stub> {
    let stub = |(index, pair): (usize, &[[u8; 4]])| {
        let (adrp, load) = (u32::from_le_bytes(pair[0]), u32::from_le_bytes(pair[1]));
        if adrp & 0x9f00_001f != 0x9000_0010 || load & 0xffc0_03ff != 0xf940_0211 {
            return None;
        }
        let start = address.checked_add(index as u64 * 4)?;
        let pages = ((adrp >> 3 & 0x1f_fffc | adrp >> 29 & 3) << 11) as i32 >> 11;
        let page = (start & !0xfff).wrapping_add_signed(i64::from(pages) << 12);
        Some((start..start.checked_add(16)?, page.wrapping_add(u64::from(load >> 10 & 0xfff) * 8)))
    };
    code.as_chunks().0.windows(2).enumerate().filter_map(stub).collect()
}
