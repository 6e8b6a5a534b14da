//! The registers of outer frames that [`Registers`] does not track. Few rules need one, so a walk only notes where
//! each was saved, and reads it when it is needed.

use bytemuck::{Pod, Zeroable};

use super::{Isa, Memory, Registers, Rule, SampledRegisters, detail};
use crate::abi::UnwindError;
use crate::barrier;

/// On x86-64, `r15` to `r12` have a lane each. On arm64, each lane is shared by a few of `x19` to `x28`.
pub const LANES: usize = 4;
pub const LANE_BITS: usize = 3;
/// The value of a lane whose register has been saved in a place that a rule cannot give. 0 says that it is unchanged,
/// and any other value is its distance in words below the CFA.
pub const LOST: u16 = 1;

/// The offset in a signal frame of the interrupted code's registers.
#[inline(always)]
pub const fn context_offset(isa: Isa) -> u64 {
    if matches!(isa, Isa::Arm64) { 312 } else { 40 }
}

/// From the lowest, each nibble is the index in an x86-64 signal frame of the register with that index in `pt_regs`.
const X86_64_CONTEXT_INDEXES: u64 = 0x089c_ed01_23ba_4567;

/// Returns the lane of the register at `index` in `pt_regs`, or `None` if a callee need not preserve it.
#[inline(always)]
pub fn lane(isa: Isa, index: u8) -> Option<usize> {
    let index = usize::from(index);
    match isa {
        Isa::Arm64 => {
            Some(index.wrapping_sub(19)).filter(|number| *number < 10).map(|number| number % LANES)
        }
        _ => Some(index).filter(|index| *index < LANES),
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct SavedPlaces {
    /// For each lane, the CFA of the last frame that saved it, plus its value in that frame's rule.
    lanes: [u64; LANES],
    /// The address of the registers in the last signal frame, or 0 before the first.
    context: u64,
}

impl SavedPlaces {
    /// Starts again from the sampled registers, or with a `context`, from those of a signal frame.
    #[inline(always)]
    pub fn restart(&mut self, context: u64) {
        self.lanes.fill(crate::opaque_zero());
        self.context = context;
    }

    /// Notes the registers that a frame has saved. A lane has no branch of its own, for the verifier's sake.
    #[inline(always)]
    pub fn note(&mut self, rule: &Rule, cfa: u64) {
        if rule.details & detail::SAVED_PLACES == 0 {
            return;
        }
        for (lane, place) in self.lanes.iter_mut().enumerate() {
            let slot = u64::from(rule.details) >> (LANE_BITS * lane) & 7;
            let is_unchanged = (barrier(((slot + 7) >> 3) as usize) as u64).wrapping_sub(1);
            *place = (*place & is_unchanged) | ((cfa | slot) & !is_unchanged);
        }
    }

    /// Returns the value in `frame` of the register at `index` in `pt_regs`. One that a callee may change is taken as
    /// unchanged: a function that finds its frame by such a register calls only code that leaves it alone.
    #[inline(always)]
    pub fn register(
        &self,
        isa: Isa,
        index: u8,
        frame: &Registers,
        thread: &mut (impl Memory + SampledRegisters),
    ) -> Result<u64, UnwindError> {
        let place = lane(isa, index).map_or(0, |lane| self.lanes[barrier(lane) % LANES]);
        let address = match place % 8 {
            _ if frame.flags & Registers::ALL_KNOWN == 0 => {
                return Err(UnwindError::UnknownRegister);
            }
            0 if self.context == 0 => {
                return thread.register(index).ok_or(UnwindError::UnknownRegister);
            }
            0 if isa == Isa::Arm64 => self.context.wrapping_add(8 * u64::from(index)),
            0 => self.context.wrapping_add(8 * (X86_64_CONTEXT_INDEXES >> (4 * (index % 16)) & 15)),
            slot if slot == LOST.into() => return Err(UnwindError::UnknownRegister),
            slot => place.wrapping_sub(9 * slot),
        };
        thread.read_stack_word(address & !7).ok_or(UnwindError::UnreadableStack)
    }
}
