use super::{Isa, Memory, Registers, WalkEnd};

/// No frame is larger than the usual limit of a whole stack. A frame pointer further away is a
/// pointer to something else.
const MAX_FRAME_BYTES: u64 = 8 << 20;

/// Pointer authentication signs an arm64 return address in the bits above these.
const ARM64_ADDRESS_BITS: u64 = (1 << 48) - 1;

/// The caller's registers, given the callee's.
#[inline(always)]
pub fn step(isa: Isa, callee: Registers, memory: &mut impl Memory) -> Result<Registers, WalkEnd> {
    let width = if isa == Isa::X86 { 4 } else { 8 };
    let record = callee.fp;
    if record == 0 {
        return Err(WalkEnd::ZeroFramePointer);
    }
    // The subtraction wraps for a record below the stack pointer, so a chain cannot loop.
    if record & (width - 1) != 0 || record.wrapping_sub(callee.sp) > MAX_FRAME_BYTES {
        return Err(WalkEnd::Lost);
    }
    let fp = pointer(isa, record, memory)?;
    let mut pc = pointer(isa, record.wrapping_add(width), memory)?;
    if isa == Isa::Arm64 {
        pc &= ARM64_ADDRESS_BITS;
    }
    if pc == 0 {
        return Err(if fp == 0 { WalkEnd::ZeroFramePointer } else { WalkEnd::Lost });
    }
    Ok(Registers { pc, sp: record.wrapping_add(2 * width), fp })
}

#[inline(always)]
fn pointer(isa: Isa, address: u64, memory: &mut impl Memory) -> Result<u64, WalkEnd> {
    let word = memory.word(address & !7).ok_or(WalkEnd::Lost)?;
    Ok(if isa == Isa::X86 { (word >> ((address & 4) * 8)) & 0xffff_ffff } else { word })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const BASE: u64 = 0x7000;

    impl Memory for Vec<u64> {
        fn word(&mut self, address: u64) -> Option<u64> {
            self.get(usize::try_from(address.checked_sub(BASE)? / 8).ok()?).copied()
        }
    }

    fn walk(isa: Isa, fp: u64, mut stack: Vec<u64>) -> (Vec<u64>, WalkEnd) {
        let mut registers = Registers { pc: 1, sp: BASE, fp };
        let mut callers = Vec::new();
        loop {
            match step(isa, registers, &mut stack) {
                Ok(caller) => registers = caller,
                Err(end) => return (callers, end),
            }
            callers.push(registers.pc);
        }
    }

    #[test]
    fn a_chain_is_followed_to_its_zero() {
        let stack = vec![BASE + 24, 0xa, 7, 0, 0xb];
        assert_eq!(walk(Isa::X86_64, BASE, stack), (vec![0xa, 0xb], WalkEnd::ZeroFramePointer));
    }

    #[test]
    fn a_32_bit_chain_has_narrow_records() {
        let stack = vec![(BASE + 12) << 32, 0xa, 0xb];
        assert_eq!(walk(Isa::X86, BASE + 4, stack), (vec![0xa, 0xb], WalkEnd::ZeroFramePointer));
    }

    #[test]
    fn a_signature_is_not_part_of_a_return_address() {
        let stack = vec![0, 0x003f_aaaa_bbbb_cccc];
        assert_eq!(walk(Isa::Arm64, BASE, stack).0, [0xaaaa_bbbb_cccc]);
    }

    #[test]
    fn what_cannot_be_a_frame_is_not_read_as_one() {
        for fp in [1, BASE - 16, BASE + 4, BASE + 64, u64::MAX - 7] {
            assert_eq!(walk(Isa::X86_64, fp, vec![0, 0xa, 0]), (vec![], WalkEnd::Lost), "{fp:#x}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_stack_makes_a_walk_loop(slots in prop::collection::vec(0..40u64, 0..40)) {
            let stack: Vec<u64> = slots.iter().map(|slot| BASE + slot * 8).collect();
            prop_assert!(walk(Isa::X86_64, BASE, stack).0.len() <= slots.len() / 2);
        }
    }
}
