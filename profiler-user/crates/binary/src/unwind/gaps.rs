//! Decides which code to infer rules from: the gaps between a file's tables, each when a page of it is first needed.

use std::cell::RefCell;
use std::num::NonZero;
use std::ops::Range;
use std::rc::Rc;

use bpfprof_profile::Segment;
use lru::LruCache;
use object::{Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, SectionKind, SymbolKind};
use profiler_ebpf::unwind::{Isa, Rule};

use super::infer::{self, Area, Inferred, Landmarks};
use crate::Image;

/// A larger gap is taken in parts of this size, each with a margin of its neighbours' code.
const PART_BYTES: u64 = 2 << 20;
const MARGIN_BYTES: u64 = 128 << 10;
const MAX_COLD_BYTES: u64 = 512 << 10;
const MAX_CACHED_PARTS: NonZero<usize> = NonZero::new(16).unwrap();
const MAX_CACHED_SPANS: NonZero<usize> = NonZero::new(64).unwrap();
/// Nearly every program has a gap this small, for the C runtime's start files. It is not worth reading the symbols.
const SMALL_GAP_BYTES: u64 = 512;
const MAX_PADDING_BYTES: usize = 64;
/// A file that has tables, and a gap of this size that keeps frame pointers, has embedded the output of a JIT compiler,
/// as V8 does. Such code runs on the frames of other code, so it is left to the frame pointers.
const EMBEDDED_CODE_BYTES: usize = 768 << 10;
const BYTES_PER_FRAME_RECORD: usize = 8 << 10;

type InferredRules = Rc<Inferred<Option<Rule>>>;

pub struct Gaps {
    isa: Isa,
    /// The linked addresses of the sections that have code, without the PLT.
    sections: Vec<Range<u64>>,
    /// The landmarks of the parts that were swept last, by their first addresses.
    parts: RefCell<LruCache<u64, Option<Rc<Landmarks>>>>,
    /// The rules that were inferred last, by the first address of their part and their offsets in its window.
    spans: RefCell<LruCache<(u64, Range<usize>), InferredRules>>,
}

/// What is known of a file, apart from its gaps.
pub struct File<'a> {
    pub image: &'a Image,
    pub segments: &'a [Segment],
    pub entry_point: Option<u64>,
}

impl File<'_> {
    pub fn code(&self, addresses: &Range<u64>) -> Option<&[u8]> {
        let offset = Segment::file_offset(self.segments, addresses.start)? as usize;
        self.image.bytes.get(offset..)?.get(..addresses.end.checked_sub(addresses.start)? as usize)
    }
}

impl Gaps {
    pub fn new(isa: Isa, elf: &object::File, segments: &[Segment]) -> Self {
        let is_code = |section: &object::Section| {
            section.kind() == SectionKind::Text
                && !section.name().is_ok_and(|name| name.contains("plt"))
        };
        let extent = |start: u64, size: u64| start..start.saturating_add(size);
        let sections =
            elf.sections().filter(is_code).map(|section| extent(section.address(), section.size()));
        let mut sections = Vec::from_iter(sections.take(64));
        if elf.sections().next().is_none() {
            sections.extend(
                segments.iter().map(|segment| extent(segment.linked_address, segment.size)),
            );
        }
        let (parts, spans) =
            (LruCache::new(MAX_CACHED_PARTS).into(), LruCache::new(MAX_CACHED_SPANS).into());
        Self { isa, sections, parts, spans }
    }

    pub fn sections(&self) -> &[Range<u64>] {
        &self.sections
    }

    /// Returns as many of the `wanted` addresses of `gap` as lie in one part, from the first, and their rules.
    pub fn infer(
        &self,
        file: &File,
        gap: &Range<u64>,
        wanted: Range<u64>,
    ) -> (Range<u64>, Option<InferredRules>) {
        let (part, window) = self.window(file, gap, wanted.start);
        let served = wanted.start..wanted.end.min(part.end);
        let Some(code) = file.code(&window) else { return (served, None) };
        let (isa, entry_point) = (self.isa, file.entry_point);
        let area = Area {
            isa,
            code,
            address: window.start,
            symbols: &[],
            entry_point,
            is_generated: false,
        };
        let sweep = || self.sweep(file, gap, area).map(Rc::new);
        let Some(landmarks) = self.parts.borrow_mut().get_or_insert(part.start, sweep).clone()
        else {
            return (served, None);
        };
        let span = landmarks
            .span((served.start - window.start) as usize..(served.end - window.start) as usize);
        let key = (part.start, span.clone());
        let rules = || Rc::new(infer::rules(&area, &landmarks, span));
        (served, Some(self.spans.borrow_mut().get_or_insert(key, rules).clone()))
    }

    /// Like [`window_of`], with the functions that the gap may have the cold parts of.
    fn window(&self, file: &File, gap: &Range<u64>, address: u64) -> (Range<u64>, Range<u64>) {
        let (part, mut window) = window_of(gap, address);
        // Linkers put the cold parts of functions first, then the entry code, which has a table, and then the functions.
        let section = self.sections.iter().find(|section| section.contains(&address));
        if let Some((section, entry)) = section.zip(file.entry_point)
            && (gap.end..section.end).contains(&entry)
            && entry - gap.start < MAX_COLD_BYTES
        {
            window.end = section.end.min(entry + PART_BYTES);
        }
        (part, window)
    }

    /// Returns `None` if the area has no code that rules should be inferred for.
    fn sweep(&self, file: &File, gap: &Range<u64>, area: Area) -> Option<Landmarks> {
        let (code, window) = (area.code, area.address..area.address + area.code.len() as u64);
        let is_zeros = |chunk: &[u8]| chunk.iter().fold(0, |bits, byte| bits | byte) == 0;
        let is_between_tables = !self.sections.contains(gap)
            && file.image.decompressed_size(".eh_frame") > (gap.end - gap.start) / 4;
        let in_gap = &code[..(gap.end.min(window.end) - window.start) as usize];
        if code.chunks(256).all(is_zeros) || is_between_tables && is_embedded(self.isa, in_gap) {
            return None;
        }
        let symbols = match window.end - window.start {
            ..=SMALL_GAP_BYTES => Vec::new(),
            _ => file.image.elf().and_then(|elf| functions_in(&elf, window)).unwrap_or_default(),
        };
        Some(Area { symbols: &symbols, ..area }.sweep())
    }
}

fn functions_in(elf: &object::File, window: Range<u64>) -> Option<Vec<u64>> {
    let table = elf.symbol_table().or_else(|| elf.dynamic_symbol_table())?;
    Some(function_symbols(table.symbols().filter(|symbol| window.contains(&symbol.address()))))
}

/// Returns the part of `gap` that has `address`, and the code from which its rules are inferred.
pub fn window_of(gap: &Range<u64>, address: u64) -> (Range<u64>, Range<u64>) {
    let start = address - (address - gap.start) % PART_BYTES;
    let end = start.saturating_add(PART_BYTES).min(gap.end);
    (
        start..end,
        start.saturating_sub(MARGIN_BYTES).max(gap.start)
            ..end.saturating_add(MARGIN_BYTES).min(gap.end),
    )
}

/// Returns the addresses of the functions, in order. The cold part of a function has a symbol too, but is not called.
pub fn function_symbols<'data: 'file, 'file>(
    symbols: impl Iterator<Item = object::Symbol<'data, 'file>>,
) -> Vec<u64> {
    let is_function = |symbol: &object::Symbol| {
        symbol.kind() == SymbolKind::Text && symbol.name().is_ok_and(|name| !name.contains(".cold"))
    };
    let mut addresses = Vec::from_iter(symbols.filter(is_function).map(|symbol| symbol.address()));
    addresses.sort_unstable();
    addresses
}

/// Whether the bytes are only those of the instructions that fill the space between functions. This needs no decoder,
/// since real code has a return or a jump.
pub fn is_padding(isa: Isa, code: &[u8]) -> bool {
    let fillers: &[u8] = match isa {
        Isa::Arm64 => &[0x00, 0x03, 0x1f, 0x20, 0xd4, 0xd5],
        _ => &[0x00, 0x0f, 0x1f, 0x2e, 0x40, 0x44, 0x66, 0x80, 0x84, 0x90, 0xcc],
    };
    code.len() < MAX_PADDING_BYTES && code.iter().all(|byte| fillers.contains(byte))
}

fn is_embedded(isa: Isa, code: &[u8]) -> bool {
    // These are `mov x29, sp`, and `push %rbp; mov %rsp, %rbp`.
    let frame_record: &[u8] =
        if isa == Isa::Arm64 { &[0xfd, 0x03, 0x00, 0x91] } else { &[0x55, 0x48, 0x89, 0xe5] };
    code.len() >= EMBEDDED_CODE_BYTES
        && memchr::memmem::find_iter(code, frame_record).count()
            >= code.len() / BYTES_PER_FRAME_RECORD
}
