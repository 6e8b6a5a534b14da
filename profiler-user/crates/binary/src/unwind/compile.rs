//! Compiles the unwind rules of one page of a file, from all that the file says about its code.

use std::cell::OnceCell;
use std::ops::Range;

use bpfprof_profile::Segment;
use gimli::{DebugFrame, EhFrame};
use object::{Architecture, Object, ObjectKind, ObjectSection, ObjectSymbol};
use profiler_ebpf::tables::PAGE_BYTES;
use profiler_ebpf::unwind::{Rule, base};

use super::frames::Frames;
use super::range_map::RangeMap;
use super::{IS_ARM, JUST_CALLED, clone, go};
use crate::symbols::Go;
use crate::{Image, Section};

/// The code that returns from a signal handler. musl's and arm64's have no frame information.
const SIGNAL_RETURN: &[u8] = if IS_ARM {
    &[0x68, 0x11, 0x80, 0xd2, 0x01, 0, 0, 0xd4]
} else {
    &[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05]
};

/// The dynamic linker's start code does not say that it is a root. It is no longer than this.
const START_CODE_BYTES: u64 = 128;

pub struct Compiler {
    image: Image,
    segments: Vec<Segment>,
    /// What is known of code that often has no frame information.
    known: Vec<(Range<u64>, Rule)>,
    start_code: Option<u64>,
    eh_frame: Option<Frames<EhFrame<Section>>>,
    debug_frame: OnceCell<Option<Frames<DebugFrame<Section>>>>,
    go: Option<Go>,
}

impl Compiler {
    pub fn new(image: Image) -> Option<Self> {
        let elf = image.elf()?;
        (elf.architecture() == if IS_ARM { Architecture::Aarch64 } else { Architecture::X86_64 })
            .then_some(())?;
        let lazy_stub =
            if IS_ARM { JUST_CALLED } else { Rule { base: base::PLT, operand: 11, ..JUST_CALLED } };
        let stubs = [(".plt", lazy_stub), (".plt.sec", JUST_CALLED), (".plt.got", JUST_CALLED)];
        let mut known = Vec::new();
        for (section, rule) in
            stubs.into_iter().filter_map(|(name, rule)| Some((elf.section_by_name(name)?, rule)))
        {
            let header =
                if section.name() == Ok(".plt") { if IS_ARM { 32 } else { 16 } } else { 0 };
            known.push((
                section.address().saturating_add(header)
                    ..section.address().saturating_add(section.size()),
                rule,
            ));
        }
        if IS_ARM {
            known.extend(vdso_leaves(&elf, &image.bytes).map(|range| (range, JUST_CALLED)));
        }
        // An ordinary library's entry point is whatever comes first in it.
        let is_linker = || {
            elf.exports().is_ok_and(|all| {
                all.iter().any(|it| it.name() == b"_rtld_global" || it.name() == b"_dl_debug_state")
            })
        };
        let starts = elf.kind() == ObjectKind::Executable
            || image.has(".interp")
            || image.bytes.len() < 2 << 20 && is_linker();
        let start_code = starts.then(|| elf.entry());
        let (segments, eh_frame, go) =
            (image.segments(), Frames::eh_frame(&image), Go::open(&image));
        Some(Self {
            image,
            segments,
            known,
            start_code,
            eh_frame,
            debug_frame: OnceCell::new(),
            go,
        })
    }

    /// In order, starting with the page.
    pub fn page(&self, page: u64) -> Vec<Rule> {
        let mut rules = RangeMap::new();
        let start = page.saturating_mul(PAGE_BYTES);
        for segment in &self.segments {
            let end = segment
                .file_offset
                .saturating_add(segment.size)
                .min(start.saturating_add(PAGE_BYTES));
            let offsets = start.max(segment.file_offset)..end;
            let first =
                Segment::linked_address(&[*segment], offsets.start).filter(|it| *it < 1 << 62);
            if let (Some(first), Some(code)) =
                (first, self.image.bytes.get(offsets.start as usize..offsets.end as usize))
            {
                let addresses = first..first + code.len() as u64;
                rules.place(addresses.clone(), (offsets.start - start) as u16);
                self.add_rules(&mut rules, addresses, code);
                self.add_clone_rules(&mut rules, first, offsets);
            }
        }
        rules.into_rules()
    }

    /// `first` is the address of the first of `offsets`. A call may reach across their edges.
    fn add_clone_rules(&self, rules: &mut RangeMap, first: u64, offsets: Range<u64>) {
        let before = clone::MAX_BYTES.min(offsets.start).min(first);
        let end = (offsets.end + clone::MAX_BYTES).min(self.image.bytes.len() as u64);
        for call in clone::find(&self.image.bytes[(offsets.start - before) as usize..end as usize])
        {
            let [start, end] = [call.start, call.end].map(|at| first - before + at as u64);
            rules.insert(start..end, clone::RULE);
        }
    }

    fn add_rules(&self, rules: &mut RangeMap, addresses: Range<u64>, code: &[u8]) {
        self.known.iter().for_each(|(range, rule)| rules.insert(range.clone(), *rule));
        if let Some(go) = &self.go {
            go::each_rule(go, &addresses, |range, rule| rules.insert(range, rule));
        } else if let Some(frames) =
            self.debug_frame.get_or_init(|| Frames::debug_frame(&self.image))
        {
            frames.each_rule(&addresses, |range, rule| rules.insert(range, rule));
        }
        if let Some(frames) = &self.eh_frame {
            frames.each_rule(&addresses, |range, rule| rules.insert(range, rule));
        }
        // Up to where the rule changes. With no table at all, that could take in `main`.
        if let Some(entry) = self.start_code.filter(|entry| addresses.contains(entry))
            && let Some(edge) = rules.first_edge(entry..entry.saturating_add(START_CODE_BYTES))
        {
            rules.insert(entry..edge, Rule::plain(base::ROOT));
        }
        for at in
            memchr::memmem::find_iter(code, SIGNAL_RETURN).map(|at| addresses.start + at as u64)
        {
            // From the byte that the handler's return address less one is, to after the system call.
            rules.insert(
                at.saturating_sub(1)..at + SIGNAL_RETURN.len() as u64,
                Rule::plain(base::SIGNAL),
            );
        }
    }
}

/// arm64's vDSO has no frame information. Its functions that never move the stack pointer have
/// their caller in the link register throughout.
fn vdso_leaves<'a>(elf: &'a object::File, bytes: &'a [u8]) -> impl Iterator<Item = Range<u64>> {
    // `sub sp, sp, #n`, and `stp` and `str` to `[sp, #-n]!`, each as a mask and what it must leave.
    const MAKES_FRAME: [(u32, u32); 3] =
        [(0xff80_03ff, 0xd100_03ff), (0x3bc0_03e0, 0x2980_03e0), (0x3be0_0fe0, 0x3800_0fe0)];
    let makes_frame = |word: &[u8; 4]| {
        MAKES_FRAME.iter().any(|(mask, bits)| u32::from_le_bytes(*word) & mask == *bits)
    };
    let functions = elf
        .dynamic_symbols()
        .take(32)
        .filter(|it| it.name().is_ok_and(|name| name.starts_with("__kernel_")));
    // The vDSO is linked at address 0, so an address is an offset.
    let extents = functions.map(|it| it.address()..it.address().saturating_add(it.size()));
    extents.filter(move |it| {
        bytes
            .get(it.start as usize..it.end as usize)
            .is_some_and(|code| !code.as_chunks().0.iter().any(makes_frame))
    })
}
