//! Finds functions that have no symbols, by the jumps that lead to them and by their unwind tables.

use std::collections::BTreeMap;

use bpfprof_binary::unwind::FdeTable;
use iced_x86::{Decoder, DecoderOptions, Mnemonic, OpKind};
use profiler_ebpf::abi::MAX_RANGES;

use super::instructions::{arm64_words, bits, sign_extend};
use super::{MappedBinary, bytes_at};

const MAX_FUNCTION_BYTES: u64 = 1 << 20;

struct Branch {
    target: u64,
    is_call: bool,
    is_conditional: bool,
}

impl MappedBinary<'_> {
    /// Returns the direct jumps and calls that leave a function.
    fn branches_from(&self, [start, size]: [u64; 2]) -> Vec<Branch> {
        let code = bytes_at(&self.elf, [start, size.min(MAX_FUNCTION_BYTES)]).unwrap_or_default();
        let mut branches = if self.is_arm64() {
            // These are `b` and `bl`. A conditional branch does not reach another section.
            let words = (0u64..).zip(arm64_words(code)).filter(|(_, word)| bits(*word, 26, 5) == 5);
            Vec::from_iter(words.map(|(index, word)| {
                let words = index.wrapping_add(sign_extend(bits(word, 0, 26), 26));
                let target = start.wrapping_add(words << 2);
                Branch { target, is_call: word >> 31 != 0, is_conditional: false }
            }))
        } else {
            let instructions = Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter();
            let direct = instructions.filter(|branch| branch.op0_kind() == OpKind::NearBranch64);
            Vec::from_iter(direct.map(|branch| Branch {
                target: branch.near_branch64(),
                is_call: branch.mnemonic() == Mnemonic::Call,
                is_conditional: ![Mnemonic::Call, Mnemonic::Jmp].contains(&branch.mnemonic()),
            }))
        };
        branches.retain(|branch| branch.target.wrapping_sub(start) >= size);
        branches
    }

    /// Returns ranges for an instance, of which the first is the function. The second is the part of it
    /// that the compiler took for cold and moved away, if there is one. That part may be most of it.
    pub fn with_cold_part(&self, function: [u64; 2]) -> [[u64; 2]; MAX_RANGES] {
        let (table, mut votes) = (FdeTable::eh_frame(self.image), BTreeMap::<_, u32>::new());
        for branch in self.branches_from(function).iter().filter(|branch| !branch.is_call) {
            // A plain jump to the start of a function is a tail call.
            if let Some(part) = table.as_ref().and_then(|table| table.extent_at(branch.target))
                && (branch.is_conditional || branch.target != part.start)
            {
                *votes.entry([part.start, part.end - part.start]).or_default() += 1;
            }
        }
        let cold = votes.into_iter().max_by_key(|(_, votes)| *votes).map(|(part, _)| part);
        let mut ranges = [[0; 2]; MAX_RANGES];
        ranges[..2].copy_from_slice(&[function, cold.unwrap_or_default()]);
        ranges
    }

    /// Returns the start and the size of each function that `caller` calls or ends in.
    pub fn callees_of(&self, caller: &str) -> Option<Vec<[u64; 2]>> {
        let table = FdeTable::eh_frame(self.image)?;
        let function = |branch: Branch| {
            let extent =
                table.extent_at(branch.target).filter(|found| found.start == branch.target)?;
            Some([extent.start, extent.end - extent.start])
        };
        Some(self.branches_from(self.symbol(caller)?).into_iter().filter_map(function).collect())
    }
}
