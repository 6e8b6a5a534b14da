use bpfprof_profile::example;

use super::disassemble::{self, BranchTarget, Flow, InstructionSet};
use super::select;

fn decoded(isa: InstructionSet, code: &[u8]) -> Vec<(String, Flow)> {
    disassemble::all(isa, code, 0x1000)
        .into_iter()
        .map(|instruction| (instruction.text, instruction.flow))
        .collect()
}

#[test]
fn x86_calls_are_direct_or_not() {
    let code = [0xe8, 0xfb, 0x0f, 0, 0, 0xff, 0xd0, 0xff, 0x15, 3, 0, 0, 0, 0x0f, 0x05, 0x75, 0xef];
    let (texts, flows): (Vec<_>, Vec<_>) =
        decoded(InstructionSet::X86 { bits: 64 }, &code).into_iter().unzip();
    let [direct, computed, slot] =
        [BranchTarget::Direct(0x2000), BranchTarget::Computed, BranchTarget::Slot(0x1010)]
            .map(Flow::Call);
    assert_eq!(flows, [direct, computed, slot, Flow::SystemCall, Flow::Branch(0x1000)]);
    assert_eq!(texts[..2], ["call 0x2000", "call *%rax"]);
}

#[test]
fn arm64_branches_have_their_targets() {
    let code: [u32; 7] =
        [0x9400_0400, 0xd63f_0020, 0x54ff_ffc1, 0xb400_0040, 0x3607_ff80, 0xd400_0001, 0xd65f_03c0];
    let expected = [
        ("bl 0x2000", Flow::Call(BranchTarget::Direct(0x2000))),
        ("blr x1", Flow::Call(BranchTarget::Computed)),
        ("b.ne 0x1000", Flow::Branch(0x1000)),
        ("cbz x0, 0x1014", Flow::Branch(0x1014)),
        ("tbz w0, #0x0, 0x1000", Flow::Branch(0x1000)),
        ("svc #0x0", Flow::SystemCall),
        ("ret", Flow::Return),
    ];
    assert_eq!(
        decoded(InstructionSet::Arm64, bytemuck::cast_slice(&code)),
        expected.map(|(text, flow)| (text.to_owned(), flow))
    );
}

#[test]
fn a_name_is_whole_or_a_part_of_only_one() {
    let profile = example::profile(&[("p;parse;parse_line", 1), ("p;parse;parse_word", 5)]);
    let chosen = |name| {
        select::function(&profile, name)
            .map(|found| found.0)
            .unwrap_or_else(|error| error.to_string())
    };
    assert_eq!([chosen("parse"), chosen("word")], ["parse", "parse_word"]);
    assert!(
        chosen("parse_").ends_with("2 functions; give one of them\n  parse_word\n  parse_line")
    );
    assert!(chosen("lex").starts_with("no sampled function"));
}

proptest::proptest! {
    #![proptest_config(example::seeded())]

    #[test]
    fn any_bytes_are_listed_in_order(code in proptest::collection::vec(proptest::num::u8::ANY, 4..2000)) {
        for isa in [InstructionSet::X86 { bits: 64 }, InstructionSet::Arm64] {
            let all = disassemble::all(isa, &code, 0x1000);
            proptest::prop_assert!(all[0].address == 0x1000 && all.is_sorted_by_key(|instruction| instruction.address));
        }
    }
}
