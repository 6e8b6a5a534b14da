//! Finds where a Go program keeps the pprof labels of its goroutines. The offsets are read from its code, so a
//! new release of Go needs no table.

use bpfprof_binary::symbols::GoTables;
use iced_x86::{Decoder, DecoderOptions, OpKind, Register};
use profiler_ebpf::abi::{GoLabels, go_label_form};

use crate::inspect::{MappedBinary, arm64_words, bits};

/// The linker drops this function from a program that sets no labels.
const SETTER: &[u8] = b"runtime/pprof.runtime_setProfLabel";
/// This function is assembly, and begins by loading the present `g` from its thread-local variable.
const STACK_CHECK: &[u8] = b"runtime.stackcheck";
/// The setter uses no other member of `g` that is this far from its start.
const LABELS_OFFSETS: std::ops::Range<u64> = 256..1024;
const FIRST_MINOR_WITH_SLICE: u32 = 24;

pub fn find(binary: &mut MappedBinary) -> Option<GoLabels> {
    let minor = minor_version(binary.image.section(".go.buildinfo")?.bytes());
    let tables = GoTables::open(binary.image)?;
    let table = tables.table()?;
    let code_of = |name| {
        let mut functions = (0..).map_while(|index| table.function(index));
        let function = functions.find(|function| function.name() == Some(name))?;
        let start = table.text_start.wrapping_add(function.entry.into());
        Some((start, binary.code([start, function.size.into()])?))
    };
    let (_, setter) = code_of(SETTER)?;
    let mut offsets = if binary.is_arm64() { arm64_stores(setter) } else { x86_64_members(setter) };
    offsets.retain(|offset| LABELS_OFFSETS.contains(offset));
    let goroutine = match binary.is_arm64() {
        true => 0,
        false => {
            let (start, code) = code_of(STACK_CHECK)?;
            x86_64_thread_local(code, start, |address| binary.read(address))?
        }
    };
    let is_slice = minor.is_some_and(|minor| minor >= FIRST_MINOR_WITH_SLICE);
    let form = if is_slice { go_label_form::SLICE } else { go_label_form::MAP };
    Some(GoLabels { form, offset: *offsets.first()? as u32, goroutine })
}

/// Before Go 1.18 the build info does not have the version itself.
fn minor_version(build_info: &[u8]) -> Option<u32> {
    let start = &build_info[..build_info.len().min(64)];
    let digits = &start[memchr::memmem::find(start, b"go1.")? + 4..];
    let length = digits.iter().take_while(|byte| byte.is_ascii_digit()).count();
    str::from_utf8(&digits[..length]).ok()?.parse().ok()
}

fn x86_64_members(code: &[u8]) -> Vec<u64> {
    let instructions = Decoder::new(64, code, DecoderOptions::NONE).into_iter();
    let is_pointer = |base: Register| base.is_gpr64() && base != Register::RSP;
    let with_member = instructions.filter(|instruction| is_pointer(instruction.memory_base()));
    with_member.map(|instruction| instruction.memory_displacement64()).collect()
}

/// Returns the offset of each `str` of 64 bits.
fn arm64_stores(code: &[u8]) -> Vec<u64> {
    let stores = arm64_words(code).filter(|word| word & 0xffc0_0000 == 0xf900_0000);
    stores.map(|word| bits(word, 10, 12) * 8).collect()
}

/// Returns the offset of the first thread-local variable that the code uses. It is in that instruction, or in a
/// register that the one before has set. A library gets it from its GOT, which `read` reads.
fn x86_64_thread_local(
    code: &[u8],
    start: u64,
    read: impl FnOnce(u64) -> Option<u64>,
) -> Option<u64> {
    let all = Vec::from_iter(Decoder::with_ip(64, code, start, DecoderOptions::NONE));
    let index = all.iter().position(|instruction| instruction.segment_prefix() == Register::FS)?;
    if all[index].memory_base() == Register::None {
        return Some(all[index].memory_displacement64());
    }
    let before = all[index.checked_sub(1)?];
    match before.op1_kind() {
        OpKind::Memory => read(before.memory_displacement64()).filter(|offset| *offset != 0),
        _ => before.try_immediate(1).ok(),
    }
}

#[test]
fn the_version_is_that_in_the_build_info() {
    let minor = |version: &str| minor_version(&[&[0; 33], version.as_bytes()].concat());
    assert_eq!(
        ["go1.19.8", "go1.26", "devel go1.27-4f2a", ""].map(minor),
        [Some(19), Some(26), Some(27), None]
    );
}
