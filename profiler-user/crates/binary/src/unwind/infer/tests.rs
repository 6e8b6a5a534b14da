use proptest::prelude::*;

use super::accuracy::Accuracy;
use super::*;
use crate::Image;

const ADDRESS: u64 = 0x1000;

fn area(isa: Isa, code: &[u8]) -> Area<'_> {
    Area {
        isa,
        code,
        address: ADDRESS,
        symbols: &[ADDRESS],
        entry_point: None,
        is_generated: false,
    }
}

/// Returns the base and the offset of the CFA at each instruction.
fn frames(isa: Isa, instructions: &[&[u8]]) -> Vec<Option<(u8, i32)>> {
    let (code, mut address) = (instructions.concat(), ADDRESS);
    let inferred = all_rules(&area(isa, &code));
    let frame = |instruction: &&[u8]| {
        let rule = inferred.runs(&(address..address + 1)).next().and_then(|(_, rule)| *rule);
        address += instruction.len() as u64;
        rule.map(|rule| (rule.base, rule.cfa))
    };
    instructions.iter().map(frame).collect()
}

#[test]
fn a_call_that_never_returns_does_not_lend_its_frame_to_the_next_function() {
    // These are `push %rbx; call *%rax`, and then `sub $24, %rsp; add $24, %rsp; ret`.
    let code: [&[u8]; 5] =
        [&[0x53], &[0xff, 0xd0], &[0x48, 0x83, 0xec, 24], &[0x48, 0x83, 0xc4, 24], &[0xc3]];
    assert_eq!(frames(Isa::X86_64, &code), [8, 16, 8, 32, 8].map(|cfa| Some((base::SP, cfa))));
}

#[test]
fn the_case_of_a_switch_has_its_functions_frame() {
    // These are `push %rbx; jmp *%rax; xor %ebx, %ebx; pop %rbx; ret`.
    let code: [&[u8]; 5] = [&[0x53], &[0xff, 0xe0], &[0x31, 0xdb], &[0x5b], &[0xc3]];
    assert_eq!(frames(Isa::X86_64, &code), [8, 16, 16, 16, 8].map(|cfa| Some((base::SP, cfa))));
}

#[test]
fn a_realigned_frame_is_found_by_the_old_stack_pointer() {
    // These are `mov %rsp, %rax; and $-32, %rsp; mov %rax, 8(%rsp); xor %eax, %eax; mov 8(%rsp), %rsp; ret`.
    let code: [&[u8]; 6] = [
        &[0x48, 0x89, 0xe0],
        &[0x48, 0x83, 0xe4, 0xe0],
        &[0x48, 0x89, 0x44, 0x24, 8],
        &[0x31, 0xc0],
        &[0x48, 0x8b, 0x64, 0x24, 8],
        &[0xc3],
    ];
    let bases =
        [base::SP, base::SP, base::REGISTER, base::STORED_BY_SP, base::STORED_BY_SP, base::SP];
    assert_eq!(frames(Isa::X86_64, &code), bases.map(|base| Some((base, 8))));
}

#[test]
fn a_new_thread_is_a_root_on_both_architectures() {
    let is_root = |frames: Vec<Option<(u8, i32)>>| {
        Vec::from_iter(frames.iter().map(|frame| frame.unwrap().0 == base::ROOT))
    };
    // These are `syscall; jnz 1f; xor %ebp, %ebp; call *%r9; hlt; 1: ret`.
    let code: [&[u8]; 6] =
        [&[0x0f, 0x05], &[0x75, 6], &[0x31, 0xed], &[0x41, 0xff, 0xd1], &[0xf4], &[0xc3]];
    assert_eq!(is_root(frames(Isa::X86_64, &code)), [false, false, false, true, false, false]);
    // These are `svc 0; cbz x0, 1f; ret; 1: blr x1`.
    let words = [0xd400_0001u32, 0xb400_0040, 0xd65f_03c0, 0xd63f_0020].map(u32::to_le_bytes);
    assert_eq!(
        is_root(frames(Isa::Arm64, &words.each_ref().map(|word| &word[..]))),
        [false, false, false, true]
    );
}

#[test]
fn the_rules_of_libc_are_inferred_with_its_tables_hidden() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let libc = maps
        .lines()
        .filter_map(|line| line.split(' ').next_back())
        .find(|path| path.ends_with("/libc.so.6"));
    let file = std::fs::File::open(libc.expect("CANNOT RUN HERE: this test needs glibc")).unwrap();
    let accuracy = Accuracy::of(&Image::map(file).unwrap()).unwrap();
    let (all, right, wrong) = (accuracy.instructions(), accuracy.right, accuracy.wrong.len());
    assert!(
        all > 100_000 && right * 100 >= all * 99 && wrong * 1000 <= all,
        "{right} and {wrong} of {all}"
    );
}

proptest! {
    #![proptest_config(bpfprof_profile::example::seeded())]

    #[test]
    fn any_bytes_give_runs_that_are_in_order_and_within_them(
        pieces in prop::collection::vec(prop_oneof![
            prop::collection::vec(any::<u8>(), 4),
            any::<u8>().prop_map(|distance| vec![0x55, 0x75, distance, 0x5d]),
            any::<u8>().prop_map(|bytes| vec![0x48, 0x83, 0xec, bytes]),
            (0..32u8).prop_map(|distance| vec![0xe8, distance, 0, 0, 0, 0x50, 0xeb, !distance]),
            (0..32u8).prop_map(|words| vec![words, 0, 0, 0x94, 0xfd, 0x7b, 0xbf, 0xa9]),
        ], 0..64),
        is_arm: bool,
        is_generated: bool,
    ) {
        let code = pieces.concat();
        let area = Area { is_generated, ..area(if is_arm { Isa::Arm64 } else { Isa::X86_64 }, &code) };
        let ends = Vec::from_iter(all_rules(&area).runs(&(0..u64::MAX)).flat_map(|(run, _)| [run.start, run.end]));
        prop_assert!(ends.is_sorted() && ends.iter().all(|end| (ADDRESS..=ADDRESS + code.len() as u64).contains(end)));
    }
}
