use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::compiled::Built::{self, All, Nothing, Record, Space};
use super::{HotSpot, Layout, Offsets, arm64, x86_64};
use crate::abi::{MAX_USER_FRAMES, RuntimeInstance};
use crate::unwind::tests::{BASE, walk_with};

/// Checks what is built at each instruction of a method whose prologue is its first `prologue` instructions.
fn assert_built(
    built: fn(u64, u64, &mut Vec<u64>) -> Option<Built>,
    prologue: usize,
    instructions: &[(Vec<u8>, Built)],
) {
    let code = Vec::from_iter(instructions.iter().flat_map(|(bytes, _)| bytes.clone()));
    let mut memory = bytemuck::pod_collect_to_vec(&[vec![0x90; 8], code, vec![0; 40]].concat());
    let offset =
        |count| instructions[..count].iter().map(|(bytes, _)| bytes.len() as u64).sum::<u64>();
    for (index, (bytes, expected)) in instructions.iter().enumerate() {
        let left = offset(prologue).saturating_sub(offset(index));
        let found = built(BASE + 8 + offset(index), left, &mut memory).unwrap_or(All);
        assert_eq!(found, *expected, "at instruction {index}, {bytes:x?}");
    }
}

fn x86(prologue: usize, listing: &[(&str, Built)]) {
    let bytes = |hex: &str| {
        Vec::from_iter(hex.split(' ').map(|byte| u8::from_str_radix(byte, 16).unwrap()))
    };
    let instructions = Vec::from_iter(listing.iter().map(|(hex, built)| (bytes(hex), *built)));
    assert_built(x86_64::built, prologue, &instructions);
}

fn arm(prologue: usize, listing: &[(u32, Built)]) {
    let instructions = listing.iter().map(|(word, built)| (word.to_le_bytes().to_vec(), *built));
    assert_built(arm64::built, prologue, &Vec::from_iter(instructions));
}

#[test]
fn each_instruction_of_an_x86_64_method_has_its_part_of_the_frame() {
    let (body, leave) = (("48 8b c2", All), [("48 83 c4 20", All), ("5d", Record)]);
    let with_bang = [("89 84 24 00 c0 fe ff", Nothing), ("55", Nothing), ("48 83 ec 20", Record)];
    let barrier = [("41 81 7f 20 01 00 00 00", All), ("0f 85 40 00 00 00", All)];
    let compare =
        [("49 3b a7 48 04 00 00", Nothing), ("0f 87 01 00 00 00", Nothing), ("c3", Nothing)];
    x86(5, &[&with_bang[..], &barrier, &[body], &leave, &compare, &[body]].concat());
    let leaf = [("48 81 ec 18 00 00 00", Nothing), ("48 89 6c 24 10", Space)];
    let load = [("4d 8b 97 08 01 00 00", Nothing), ("41 85 02", Nothing), ("c3", Nothing)];
    x86(
        2,
        &[&leaf[..], &[body, ("4d 8b 97 08 01 00 00", All), ("41 85 02", All)], &leave, &load]
            .concat(),
    );
    let with_fp = [("55", Nothing), ("48 8b ec", Record), ("48 83 ec 20", Record)];
    x86(
        3,
        &[&with_fp[..], &[body], &leave, &[("85 05 00 10 00 00", Nothing), ("c3", Nothing)]]
            .concat(),
    );
}

#[test]
fn each_instruction_of_an_arm64_method_has_its_part_of_the_frame() {
    let (bang, body) = ([(0xd140_53e9, Nothing), (0xf900_013f, Nothing)], (0x8b02_0020, All));
    let poll = [
        (0xf941_a388, Nothing),
        (0xeb28_63ff, Nothing),
        (0x5400_0048, Nothing),
        (arm64::RET, Nothing),
    ];
    let small = [
        (0xd100_83ff, Nothing),
        (0xa901_7bfd, Space),
        body,
        (0xa941_7bfd, All),
        (0x9100_83ff, Space),
    ];
    arm(4, &[&bang[..], &small, &poll].concat());
    let large = [
        (0xa9bf_7bfd, Nothing),
        (0xd110_03ff, Record),
        body,
        (0x9110_03ff, All),
        (0xa8c1_7bfd, Record),
    ];
    arm(4, &[&bang[..], &large, &poll].concat());
}

#[test]
fn only_the_inside_of_a_slow_path_has_spilled_registers() {
    let epilogue = [0x48_u8, 0x83, 0xc4, 0x30, 0x5d, 0xc3];
    let (save, call) = ([0x48, 0x83, 0xec, 0x10], [0xe8, 0, 0, 0, 0]);
    let (restore, jump) = ([0x48, 0x83, 0xc4, 0x10], [0xe9, 0, 0, 0, 0]);
    let code = [&call[..], &epilogue, &save, &call, &restore, &jump, &save, &[0; 256]].concat();
    let mut memory: Vec<u64> = bytemuck::pod_collect_to_vec(&code);
    let spilled =
        |offset| x86_64::spilled(BASE + offset, &mut bytemuck::Zeroable::zeroed(), &mut memory);
    assert_eq!([0, 5, 11, 15, 20, 24].map(spilled), [None, None, None, Some(16), Some(16), None]);
}

#[test]
fn an_adapter_has_the_senders_stack_pointer_only_after_it_has_set_it() {
    for setter in [&[0x4c, 0x8b, 0xec][..], &[0x4c, 0x8d, 0x6c, 0x24, 0x08]] {
        let mut memory: Vec<u64> =
            bytemuck::pod_collect_to_vec(&[&[0x58_u8; 256], setter, &[0x90; 16]].concat());
        let has_set = |offset| {
            x86_64::has_set_sender_sp(BASE + offset, &mut bytemuck::Zeroable::zeroed(), &mut memory)
        };
        assert_eq!([255, 256, 256 + setter.len() as u64].map(has_set), [false, false, true]);
    }
}

#[test]
fn a_call_on_x86_64_is_relative_or_goes_through_r10() {
    let target = |call: &[u8]| {
        let mut memory: Vec<u64> =
            bytemuck::pod_collect_to_vec(&[&[0; 16][call.len()..], call].concat());
        x86_64::call_target(BASE + 16, &mut memory)
    };
    assert_eq!(target(&[0xe8, 0xf0, 0xff, 0xff, 0xff]), Some(BASE));
    assert_eq!(
        target(&[0x49, 0xba, 1, 2, 3, 4, 5, 6, 0, 0, 0x41, 0xff, 0xd2]),
        Some(0x0605_0403_0201)
    );
    assert_eq!(target(&[0xff, 0xd0]), None);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 64,
        ..ProptestConfig::default()
    })]

    /// Most words are small numbers or point into the memory itself, so that a walk gets far.
    #[test]
    fn a_walk_ends_whatever_the_process_has_in_its_memory(
        memory in prop::collection::vec(prop_oneof![0..3u64, BASE..BASE + 2048, any::<u64>()], 256),
        offsets in prop::collection::vec(0..64u16, size_of::<Offsets>() / 2),
        pc in BASE..BASE + 2048,
    ) {
        let at = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&offsets));
        let (interpreter, segment_maps) = ([BASE, 512], [BASE; 3]);
        let layout = Layout { at, interpreter, method_entries: interpreter, segment_maps, ..Layout::default() };
        let mut instance = RuntimeInstance { walker: super::ID, ..RuntimeInstance::default() }.with_layout(layout);
        instance.ranges[1] = [BASE, 2048];
        let (frames, _) = walk_with::<HotSpot>(instance, pc, BASE + 1024, memory);
        prop_assert!((1..=MAX_USER_FRAMES).contains(&frames.len()));
    }
}
