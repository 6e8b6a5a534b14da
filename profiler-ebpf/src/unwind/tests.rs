use bytemuck::Zeroable;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::native::{plain_step, step};
use super::runtimes::{RuntimeWalk, Walker};
use super::{
    Isa, Memory, Registers, Rule, SampledRegisters, SavedPlaces, Thread, Walk, base, detail,
};
use crate::abi::UnwindError::{self, *};
use crate::abi::jit_code::{ON_OWN_STACK, PLAIN};
use crate::abi::{RuntimeInstance, SampleHeader};

/// The address of the first word of a `Vec` that stands for memory.
pub const BASE: u64 = 0x7000;

impl Memory for Vec<u64> {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        let bytes: &[u8] = bytemuck::cast_slice(self);
        into.copy_from_slice(bytes.get(address.checked_sub(BASE)? as usize..)?.get(..into.len())?);
        Some(())
    }
}

impl SampledRegisters for Vec<u64> {
    fn register(&mut self, index: u8) -> Option<u64> {
        Some(BASE + 8 * u64::from(index))
    }
}

/// A thread whose outermost function is at 0x30, and whose other functions push nothing.
struct TestThread {
    memory: Vec<u64>,
    frames: Vec<u64>,
}

impl Memory for TestThread {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        self.memory.read(address, into)
    }
}

impl SampledRegisters for TestThread {
    fn register(&mut self, _: u8) -> Option<u64> {
        None
    }
}

impl Thread for TestThread {
    fn find_rule(&mut self, _: &SampleHeader, registers: &Registers) -> Option<Rule> {
        let is_root = registers.lookup_address() == 0x30;
        Some(rule(if is_root { base::ROOT } else { base::SP }, 0, [8, 0, 0]))
    }

    fn store_frame(&mut self, _: &SampleHeader, address: u64) {
        self.frames.push(address);
    }
}

/// Walks a [`TestThread`] that has one runtime, and returns its native frames and the runtime's.
pub fn walk_with<W: Walker>(
    instance: RuntimeInstance,
    pc: u64,
    sp: u64,
    memory: Vec<u64>,
) -> (Vec<u64>, RuntimeWalk) {
    let mut walk = Walk {
        isa: Isa::X86_64,
        header: &mut SampleHeader::zeroed(),
        registers: &mut Registers { pc, sp, ..SAMPLED },
        saved: &mut SavedPlaces::default(),
        thread: TestThread { memory, frames: Vec::new() },
    };
    let mut runtimes = RuntimeWalk::zeroed();
    runtimes.state.slots[0].instance = instance;
    runtimes.state.begin(0, 0);
    runtimes.run::<W, _>(&mut walk, |_, _| {});
    (walk.thread.frames, runtimes)
}

/// Walks by frame pointers, and returns the callers and the reason for stopping.
fn walk(isa: Isa, fp: u64, mut stack: Vec<u64>) -> (Vec<u64>, UnwindError) {
    let mut registers = Registers { pc: 1, sp: BASE, fp, ..Registers::default() };
    let mut callers = Vec::new();
    loop {
        match step(
            isa,
            &Rule::from_base(base::FP_FALLBACK),
            &registers,
            &SavedPlaces::default(),
            &mut stack,
        ) {
            Ok(caller) => registers = caller.expect("only a table marks the outermost frame"),
            Err(error) => return (callers, error),
        }
        callers.push(registers.pc);
    }
}

#[test]
fn a_chain_is_followed_to_its_zero() {
    let stack = vec![BASE + 24, 0xa, 7, 0, 0xb];
    assert_eq!(walk(Isa::X86_64, BASE, stack), (vec![0xa, 0xb], ZeroFramePointer));
}

#[test]
fn a_32_bit_chain_has_narrow_records() {
    let stack = vec![(BASE + 12) << 32, 0xa, 0xb];
    assert_eq!(walk(Isa::X86, BASE + 4, stack), (vec![0xa, 0xb], ZeroFramePointer));
}

#[test]
fn a_signature_is_not_part_of_a_return_address() {
    let stack = vec![0, 0x003f_aaaa_bbbb_cccc];
    assert_eq!(walk(Isa::Arm64, BASE, stack).0, [0xaaaa_bbbb_cccc]);
}

#[test]
fn what_cannot_be_a_frame_is_not_read_as_one() {
    for (fp, error) in [
        (1, NoRule),
        (BASE - 16, NoRule),
        (BASE + 4, NoRule),
        (BASE + 64, UnreadableStack),
        (u64::MAX - 7, NoRule),
    ] {
        assert_eq!(walk(Isa::X86_64, fp, vec![0, 0xa, 0]), (vec![], error), "{fp:#x}");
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

const SAMPLED: Registers =
    Registers { pc: 0x40c, sp: BASE, fp: BASE + 16, extra: BASE + 8, flags: Registers::AT_SAMPLE };

fn rule(base: u8, operand: u8, [cfa, fp, extra]: [i32; 3]) -> Rule {
    Rule { details: 0, base, operand, cfa, fp, extra }
}

/// Returns the caller's pc, sp and fp. Word N of the stack is 0x100 + N, except that word 1 is an
/// address in the stack.
fn caller(isa: Isa, rule: Rule, callee: Registers) -> Result<Option<[u64; 3]>, UnwindError> {
    let mut stack = Vec::from_iter(0x100..0x180);
    stack[1] = BASE + 64;
    let caller = step(isa, &rule, &callee, &SavedPlaces::default(), &mut stack)?;
    Ok(caller.map(|caller| [caller.pc, caller.sp, caller.fp]))
}

#[test]
fn each_kind_of_x86_64_rule_finds_the_caller() {
    let same = SAMPLED.fp;
    for (rule, expected) in [
        (rule(base::SP, 0, [8, 0, 0]), [0x100, BASE + 8, same]),
        (rule(base::SP, 0, [32, -16, 0]), [0x103, BASE + 32, 0x102]),
        (rule(base::FP, 0, [16, -16, 0]), [0x103, BASE + 32, 0x102]),
        (rule(base::RBX, 0, [32, 0, 0]), [0x104, BASE + 40, same]),
        (rule(base::REGISTER, 5, [8, 0, 0]), [0x105, BASE + 48, same]),
        (rule(base::RETURN_IN_REGISTER, 5, [0, 0, 0]), [BASE + 40, BASE, same]),
        (rule(base::STORED_BY_FP, 0, [-8, 0, 0]), [0x107, BASE + 64, 0x102]),
        (rule(base::STORED_BY_SP, 8, [8, 0, 0]), [0x108, BASE + 72, same]),
        (rule(base::STORED_IN_FRAME, 8, [-8, -16, 0]), [0x108, BASE + 72, 0x107]),
        (
            Rule { details: detail::FP_BY_SP, ..rule(base::STORED_BY_SP, 0, [8, 32, 0]) },
            [0x107, BASE + 64, 0x103],
        ),
        (Rule::from_base(base::BEFORE_FUNCTION), [0x100, BASE + 8, same]),
        (rule(base::PLT, 13, [8, 0, 0]), [0x100, BASE + 8, same]),
        (rule(base::PLT, 11, [8, 0, 0]), [BASE + 64, BASE + 16, same]),
        (rule(base::GO, 0, [32, 0, 0]), [0x103, BASE + 32, 0x102]),
        (rule(base::GO, 0, [40, 0, 0]), [0x104, BASE + 40, same]),
        (Rule::from_base(base::SIGNAL), [0x115, 0x114, 0x10f]),
    ] {
        assert_eq!(caller(Isa::X86_64, rule, SAMPLED), Ok(Some(expected)), "{rule:?}");
    }
    assert_eq!(caller(Isa::X86_64, Rule::from_base(base::ROOT), SAMPLED), Ok(None));
}

#[test]
fn each_way_that_a_step_fails_has_its_own_error() {
    let outer = Registers { flags: 0, ..SAMPLED };
    for (rule, error) in [
        (Rule::from_base(base::UNSUPPORTED), UnsupportedRule),
        (Rule::from_base(u8::MAX), UnsupportedRule),
        (Rule::from_base(base::UNMAPPED), OutsideMappings),
        (rule(base::REGISTER, 5, [8, 0, 0]), UnknownRegister),
        (rule(base::CLONE, 5, [8, 0, 0]), UnknownRegister),
        (rule(base::SP, 0, [-8, 0, 0]), NoProgress),
        (rule(base::SP, 0, [0, 0, 0]), NoProgress),
        (rule(base::SP, 0, [12, 0, 0]), MisalignedFrame),
        (rule(base::SP, 0, [1 << 20, 0, 0]), UnreadableStack),
    ] {
        assert_eq!(caller(Isa::X86_64, rule, outer), Err(error), "{rule:?}");
    }
    assert_eq!(walk(Isa::X86_64, BASE, vec![BASE + 16, 0]), (vec![], ZeroReturnAddress));
}

#[test]
fn an_outer_frames_register_comes_from_where_it_was_last_saved() {
    const R12: u8 = 3;
    const R13: u8 = 2;
    const RAX: u8 = 10;
    let (mut saved, mut stack) = (SavedPlaces::default(), Vec::from_iter(0x100..0x180));
    let outer = Registers { flags: Registers::ALL_KNOWN, ..SAMPLED };
    let mut found = |saved: &SavedPlaces| {
        [R12, R13, RAX].map(|index| saved.register(Isa::X86_64, index, &outer, &mut stack))
    };
    let saves = |index, offset| Rule::default().with_saved(Isa::X86_64, index, offset);
    assert_eq!(found(&saved), [Ok(BASE + 24), Ok(BASE + 16), Ok(BASE + 80)]);
    saved.note(&saves(R12, Some(-24)), BASE + 64);
    saved.note(&saves(R13, None), BASE + 128);
    assert_eq!(found(&saved), [Ok(0x105), Err(UnknownRegister), Ok(BASE + 80)]);
    // A signal frame has `r8` to `r15`, `rdi`, `rsi`, `rbp`, `rbx`, `rdx` and then `rax`.
    saved.restart(BASE);
    assert_eq!(found(&saved), [Ok(0x104), Ok(0x105), Ok(0x10d)]);
}

#[test]
fn on_arm64_only_an_interrupted_frame_has_its_caller_in_the_link_register() {
    let (leaf, outer) = (Rule::from_base(base::SP), Registers { flags: 0, ..SAMPLED });
    assert_eq!(caller(Isa::Arm64, leaf, SAMPLED), Ok(Some([SAMPLED.extra, BASE, SAMPLED.fp])));
    assert_eq!(caller(Isa::Arm64, leaf, outer), Err(UnknownRegister));
    let after_fallback = Registers { flags: Registers::SP_UNKNOWN, ..SAMPLED };
    assert_eq!(
        caller(Isa::Arm64, rule(base::SP, 0, [48, -48, -40]), after_fallback),
        Ok(Some([0x103, BASE + 64, 0x102]))
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_table_rule_steps_down_the_stack(base in 1..9u8, operand: u8, offsets: [i32; 3], arm: bool) {
        let found = caller(if arm { Isa::Arm64 } else { Isa::X86_64 }, rule(base, operand, offsets), SAMPLED);
        prop_assert!(found.is_err() || matches!(found, Ok(Some([_, sp, _])) if sp >= BASE));
    }

    #[test]
    fn a_plain_step_is_the_step(
        base in 0..4u8,
        offsets in [0..32i32, -24..1, -24..1],
        details in prop_oneof![0..=detail::SAVED_PLACES, any::<u16>()],
        flags in 0..64u64,
        mut stack in prop::collection::vec(prop_oneof![Just(0), any::<u64>()], 0..20),
        arm: bool,
    ) {
        let (isa, callee) = (if arm { Isa::Arm64 } else { Isa::X86_64 }, Registers { flags, ..SAMPLED });
        let rule = Rule { details, ..rule(base, 0, offsets.map(|halves| 4 * halves)) };
        let (plain, whole) = (plain_step(isa, &rule, &callee, &mut stack), step(isa, &rule, &callee, &SavedPlaces::default(), &mut stack));
        let is_usual = !arm && matches!(base, base::SP | base::FP) && details <= detail::SAVED_PLACES;
        if plain.is_some() || is_usual {
            prop_assert_eq!(plain, whole.ok().flatten());
        }
    }
}

#[test]
fn jit_code_has_no_frame_in_its_prologue_and_epilogue() {
    let cfa = |kind, code| {
        let rule = Rule::for_jit_code(kind).adjusted_for_prologue(code);
        if rule.base == base::SP { rule.cfa } else { 0 }
    };
    let (push, between, body) =
        ([0, 0x55, 0x48, 0x89], [0x55, 0x48, 0x89, 0xe5], [0xe5, 0x48, 0x89, 0xc3]);
    assert_eq!([push, between, body].map(|code| cfa(PLAIN, code)), [8, 16, 0]);
    assert_eq!([PLAIN, ON_OWN_STACK].map(|kind| cfa(kind, [0xc9, 0xe9, 0, 0])), [0, 8]);
}
