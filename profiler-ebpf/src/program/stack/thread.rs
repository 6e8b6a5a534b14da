//! The current task, as the library's [`Walk`] sees it.

use bytemuck::Pod;
use profiler_ebpf::abi::SampleHeader;
use profiler_ebpf::barrier;
use profiler_ebpf::unwind::{
    CodeWithoutRule, Isa, Memory, Registers, Rule, SampledRegisters, Thread, Walk,
};

use super::memory::{StackCache, UserMemory};
use super::{Scratch, rules};
use crate::arch::{self, SavedRegisters};
use crate::verifier::read_once;

pub struct CurrentThread<'a> {
    frames: &'a mut [u64],
    pt_regs: &'a SavedRegisters,
    stack: &'a mut StackCache,
    /// The verifier tracks values on the BPF stack but not in maps. Passing each rule through this
    /// one therefore has it check the step once, wherever the rule came from.
    rule: &'a mut Rule,
}

impl Scratch {
    #[inline(always)]
    pub(super) fn walk(&mut self, isa: Isa) -> Walk<'_, CurrentThread<'_>> {
        let Self { record, snapshot, stack, rule, .. } = self;
        let thread =
            CurrentThread { frames: &mut record.frames, pt_regs: &snapshot.pt_regs, stack, rule };
        Walk {
            isa,
            header: &mut record.header,
            registers: &mut snapshot.registers,
            saved: &mut snapshot.saved,
            thread,
        }
    }
}

impl Thread for CurrentThread<'_> {
    #[inline(always)]
    fn find_rule(&mut self, header: &SampleHeader, registers: &Registers) -> Option<Rule> {
        let rule = rules::find(header, registers.lookup_address())?;
        *self.rule = *rule;
        if rule.may_be_in_prologue(arch::NATIVE, header)
            && let Some(code) = UserMemory.read_value(registers.pc.wrapping_sub(1))
        {
            *self.rule = rule.adjusted_for_prologue(code);
        }
        Some(read_once(self.rule))
    }

    #[inline(always)]
    fn code_without_rule(
        &mut self,
        header: &SampleHeader,
        address: u64,
    ) -> Option<CodeWithoutRule> {
        rules::find(header, address).map_or(Some(CodeWithoutRule::Unknown), Rule::code_without_rule)
    }

    #[inline(always)]
    fn store_frame(&mut self, header: &SampleHeader, address: u64) {
        let index = barrier(usize::from(header.kernel_frames) + usize::from(header.user_frames));
        if let Some(frame) = self.frames.get_mut(index) {
            *frame = address;
        }
    }
}

impl Memory for CurrentThread<'_> {
    #[inline(always)]
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        UserMemory.read(address, into)
    }

    #[inline(always)]
    fn read_value<T: Pod>(&mut self, address: u64) -> Option<T> {
        UserMemory.read_value(address)
    }

    #[inline(always)]
    fn read_stack_word(&mut self, address: u64) -> Option<u64> {
        self.stack.read_word(address)
    }
}

impl SampledRegisters for CurrentThread<'_> {
    #[inline(always)]
    fn register(&mut self, index: u8) -> Option<u64> {
        self.pt_regs[..arch::REGISTER_BYTES as usize / 8].get(barrier(index.into())).copied()
    }
}
