//! What the allocation probes keep, and the two decisions that they make for each call of an allocator: whether it is a
//! part of another call, and whether it is sampled.

use bytemuck::{Pod, Zeroable};

use crate::unwind::{Isa, Memory};

/// The capacity of the `LIVE_ALLOCATIONS` map.
pub const MAX_LIVE_ALLOCATIONS: u32 = 131_072;
/// The capacity of the `ALLOCATOR_CALLS` map, which has an entry for each thread that has allocated lately.
pub const MAX_ALLOCATING_THREADS: u32 = 16_384;
/// The `STEPPED_PROBES` map tells probes apart by their address modulo this.
pub const PROBE_ADDRESSES: usize = 4096;

/// A call that is further down the stack than this is not a part of the allocator's call above it.
const MAX_NESTING_BYTES: u64 = 16 << 10;
/// On arm64, a function that calls another has saved its return address within this many words of its frame's top.
const ARM64_FRAME_WORDS: usize = 32;
const SHIFT_POSITION: u32 = 56;

/// The value of the `ALLOCATION_SAMPLING` map, which userspace changes as the recording goes on.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct AllocationSampling {
    /// The mean number of bytes between two samples, which is under 2^32.
    pub interval: u64,
    /// The interval is halved this many times.
    pub shift: u64,
    /// A larger request is not sampled, because it will fail. While sampling is off, this is 0.
    pub max_bytes: u64,
}

impl AllocationSampling {
    /// Returns the value of a request's sample, or `None` if it is not sampled. A request is sampled with a probability
    /// of its size over the interval, so that each sample stands for the interval or for its own size.
    #[inline(always)]
    pub fn sample(&self, bytes: u64, random: u32) -> Option<u64> {
        let point = u64::from(random).wrapping_mul(self.interval >> (self.shift & 63)) >> 32;
        (point < bytes && bytes <= self.max_bytes).then_some(bytes | self.shift << SHIFT_POSITION)
    }

    /// Returns the size of a sample's request, and the bytes that the sample stands for.
    pub fn size_and_weight(interval: u64, value: u64) -> (u64, u64) {
        let size = value % (1 << SHIFT_POSITION);
        (size, size.max(interval >> (value >> SHIFT_POSITION & 63)))
    }
}

/// Identifies a sampled allocation by its sample's time and thread.
#[inline(always)]
pub fn allocation_id(time: u64, tid: u32) -> u64 {
    time ^ u64::from(tid) << 40
}

/// A key of the `LIVE_ALLOCATIONS` map, whose values are [`allocation_id`]s.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct LiveAllocation {
    pub process_key: u64,
    pub address: u64,
}

/// A thread's last outermost call of an allocating function.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct AllocatorCall {
    /// The stack pointer at the function's start. It is 0 once the call is seen to return.
    pub sp: u64,
    pub return_address: u64,
    /// The address of the probe.
    pub pc: u64,
    pub bytes: u64,
    /// How many bytes more the function may request of another, to align the result.
    pub padding: u64,
    /// Where the function stores the new block's address, or 0 if it returns that.
    pub result_at: u64,
    /// The call's [`allocation_id`], or 0 if it was not sampled.
    pub id: u64,
    /// The block that the new one replaces, and its id if it was sampled. It stays allocated if the call fails.
    pub old: u64,
    pub old_id: u64,
}

impl AllocatorCall {
    /// Whether this call has passed its request on to `inner`, as `calloc` may to `malloc`. Returns are not always
    /// probed, so the stack has to show that this call is still running.
    #[inline(always)]
    pub fn encloses(&self, inner: &Self, isa: Isa, memory: &mut impl Memory) -> bool {
        let depth = self.sp.wrapping_sub(inner.sp);
        if inner.pc == self.pc
            || inner.bytes.wrapping_sub(self.bytes) > self.padding
            || depth > MAX_NESTING_BYTES
        {
            return false;
        } else if depth == 0 {
            return inner.return_address == self.return_address;
        }
        let mut is_saved_at = |address| memory.read_value(address) == Some(self.return_address);
        match isa {
            Isa::Arm64 => (1..crate::barrier(ARM64_FRAME_WORDS + 1) as u64)
                .any(|word| is_saved_at(self.sp.wrapping_sub(8 * word))),
            _ => is_saved_at(self.sp),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A stack that holds one word.
    struct Stack(u64, u64);

    impl Memory for Stack {
        fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
            (address == self.0).then(|| into.copy_from_slice(&self.1.to_ne_bytes()))
        }
    }

    #[test]
    fn a_request_that_is_passed_on_is_one_call() {
        let outer = AllocatorCall {
            sp: 0x9000,
            return_address: 7,
            pc: 1,
            bytes: 64,
            ..AllocatorCall::default()
        };
        let jumped = AllocatorCall { pc: 2, ..outer };
        let called = AllocatorCall { sp: 0x8fc0, return_address: 8, ..jumped };
        let encloses =
            |inner, on_stack| outer.encloses(&inner, Isa::X86_64, &mut Stack(0x9000, on_stack));
        assert!(encloses(jumped, 7) && encloses(called, 7));
        assert!(outer.encloses(&called, Isa::Arm64, &mut Stack(0x8fe8, 7)));

        let (again, after_return) = (encloses(outer, 7), encloses(called, 9));
        let other_caller = encloses(AllocatorCall { return_address: 8, ..jumped }, 8);
        let larger = AllocatorCall { bytes: 96, ..called };
        assert_eq!([again, after_return, other_caller, encloses(larger, 7)], [false; 4]);
        let aligned = AllocatorCall { padding: 32, ..outer };
        assert!(aligned.encloses(&larger, Isa::X86_64, &mut Stack(0x9000, 7)));
    }

    #[test]
    fn the_weights_of_samples_add_up_to_the_bytes_requested() {
        const INTERVAL: u64 = 4096;
        for (bytes, shift) in [(1, 0), (100, 0), (100, 4), (3000, 0), (4096, 0), (1 << 20, 4)] {
            let sampling = AllocationSampling { interval: INTERVAL, shift, max_bytes: 1 << 30 };
            let values = (0..1 << 16).filter_map(|step: u32| sampling.sample(bytes, step << 16));
            let total: u64 =
                values.map(|value| AllocationSampling::size_and_weight(INTERVAL, value).1).sum();
            assert_eq!(total, bytes << 16, "{bytes} bytes");
            assert_eq!(sampling.sample(1 << 31, 0), None);
        }
    }
}
