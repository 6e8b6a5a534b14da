//! Symbolizes offsets in one ELF file, with the help of the debug files that belong to it.

mod code;
mod dwarf;
mod go;
mod info;
mod pclntab;
mod plt;
mod positions;
mod protocol;
mod search;
pub(crate) mod stubs;
mod symbol_table;
mod units;

use std::cell::OnceCell;
use std::ops::Range;
use std::time::{Duration, Instant};

pub use code::MachineCode;
pub use go::GoTables;
pub use protocol::{BinaryDescription, FileRequest, SYSTEM_FOLDER, SymbolFrame, Symbolized};
pub use search::DebugFileSearch;
pub use symbol_table::file_being_opened;

use bpfprof_profile::demangle::{demangle, is_mangled};
use bpfprof_profile::text::MAX_NAME_BYTES;
use bpfprof_profile::{DebugInfoError, Segment, Unnamed};

use crate::Image;
use crate::image::MAX_DECOMPRESSED_BYTES;
use crate::unwind::{Compiler, MAX_ENTRY_CODE_BYTES};
use dwarf::{DamagedDwarf, Dwarf};
use object::{Object, ObjectSymbol};
use stubs::Callee;
use symbol_table::SymbolTable;

/// The time that one file's DWARF may take. Past it, addresses get only their function's name.
const DWARF_TIME_BUDGET: Duration = Duration::from_secs(10);
/// An agent may run for months, so the budget grows by one part in this many of the time that the file has been open.
const DWARF_TIME_DIVISOR: u32 = 100;

/// One frame at an address, before its name is demangled.
#[derive(Default)]
struct RawFrame {
    function: String,
    file: String,
    line: u32,
    start_line: u32,
}

/// The sources of symbols for one ELF file.
pub struct Binary {
    pub build_id: String,
    segments: Vec<Segment>,
    /// The mapped file itself, or for a stored profile, the debug file that was found.
    image: Option<Image>,
    /// The mapped file's table comes first, because an exported name is the one that people know.
    symbols: Vec<SymbolTable>,
    go: Option<GoTables>,
    dwarf: Option<Dwarf>,
    dwarf_time: Duration,
    opened_at: Instant,
    /// This finds where the functions that have no symbols start.
    unwind_rules: OnceCell<Option<Compiler>>,
    is_stripped: bool,
    debug_info_error: Option<DebugInfoError>,
    /// The build ids of debug files that would help, and were not found.
    wanted: Vec<String>,
}

impl Binary {
    /// Opens the mapped file and its debug files. Without `has_file`, only debug files are opened, by
    /// the build id in `description`.
    pub fn open(
        has_file: bool,
        description: &BinaryDescription,
        search: &DebugFileSearch,
    ) -> Result<Self, Unnamed> {
        let mapped = has_file.then(|| search.image(FileRequest::Binary)).transpose()?;
        Ok(Self::of(mapped, description, search))
    }

    /// Reads only `image`, and looks for no separate debug file. Pass [`DebugFileSearch::nowhere`] to
    /// [`Self::symbolize`].
    pub fn from_image(image: Image) -> Self {
        Self::of(Some(image), &BinaryDescription::default(), &DebugFileSearch::nowhere())
    }

    fn of(
        mapped: Option<Image>,
        description: &BinaryDescription,
        search: &DebugFileSearch,
    ) -> Self {
        let start = Instant::now();
        let build_id =
            mapped.as_ref().map_or(&description.build_id, |image| &image.build_id).clone();
        let segments =
            mapped.as_ref().map_or_else(|| description.segments.clone(), Image::segments);
        let has_dwarf = |image: &&Image| image.has(".debug_info");
        let separate = match mapped.as_ref().filter(has_dwarf) {
            Some(_) => None,
            None => search.debug_file(mapped.as_ref(), &build_id),
        };
        let images = || mapped.iter().chain(&separate);
        let mini = images().find_map(Image::mini_debug_info);
        let go = images().find_map(GoTables::open);

        let (mut dwarf, mut debug_info_error, mut wanted) = (None, None, Vec::new());
        match images().find(has_dwarf) {
            // Go's own table says the same as its DWARF, and needs no decompression.
            _ if go.as_ref().is_some_and(GoTables::has_inlined_calls)
                && !images().any(|image| image.has(".dynamic")) => {}
            _ if description.skip_lines && images().any(|image| image.has(".symtab")) => {}
            Some(image)
                if description.skip_dwarf
                    || dwarf::decompressed_size(image) > MAX_DECOMPRESSED_BYTES =>
            {
                debug_info_error = Some(DebugInfoError::OverBudget)
            }
            Some(image) => match Dwarf::open(image, search, &mut wanted) {
                Ok(opened) => dwarf = Some(opened),
                Err(DamagedDwarf) => debug_info_error = Some(DebugInfoError::Damaged),
            },
            None => wanted.push(build_id.clone()),
        }
        let symbols = images().chain(&mini).filter_map(SymbolTable::open).collect();
        let is_stripped = !images().any(|image| image.has(".symtab"));
        let image = mapped.or(separate);
        Self {
            build_id,
            segments,
            image,
            symbols,
            go,
            dwarf,
            dwarf_time: start.elapsed(),
            opened_at: start,
            unwind_rules: OnceCell::new(),
            is_stripped,
            debug_info_error,
            wanted,
        }
    }

    pub fn symbolize(&mut self, file_offsets: &[u64], search: &DebugFileSearch) -> Symbolized {
        let frame = |raw: RawFrame| {
            let (name, full_name) = demangle(&raw.function);
            let file = raw.file[..raw.file.floor_char_boundary(MAX_NAME_BYTES)].to_owned();
            SymbolFrame { name, full_name, file, line: raw.line, start_line: raw.start_line }
        };
        let mut frames = Vec::from_iter(file_offsets.iter().map(|_| Vec::new()));
        let mut function_starts = vec![0; file_offsets.len()];
        // In this order, the addresses of one compilation unit follow one another.
        let mut sorted = Vec::from_iter(file_offsets.iter().copied().zip(0_usize..));
        sorted.sort_unstable();
        for (offset, index) in sorted {
            let address = Segment::linked_address(&self.segments, offset);
            let raw_frames = address.and_then(|address| self.raw_frames(address, search));
            let unnamed = address.filter(|_| raw_frames.is_none());
            function_starts[index] =
                unnamed.and_then(|address| self.function_start(address)).unwrap_or(0);
            frames[index] = raw_frames.into_iter().flatten().map(frame).collect();
        }
        let (build_id, segments, wanted) =
            (self.build_id.clone(), self.segments.clone(), self.wanted.clone());
        Symbolized {
            build_id,
            segments,
            frames,
            function_starts,
            wanted,
            is_stripped: self.is_stripped,
            debug_info_error: self.debug_info_error,
        }
    }

    /// Closes the compilation units that have not been used since the last call.
    pub fn evict_cold(&mut self) {
        self.dwarf.iter_mut().for_each(Dwarf::evict_cold);
    }

    fn function_start(&self, address: u64) -> Option<u64> {
        Some(self.function_at(address)?.start)
    }

    fn function_at(&self, address: u64) -> Option<Range<u64>> {
        // Without the rules of its file, a location is shown by that file's name alone.
        let compiler =
            self.unwind_rules.get_or_init(|| Compiler::new(self.image.as_ref()?.share()).ok());
        compiler.as_ref()?.function_at(address)
    }

    /// Returns the name of an assembly function whose symbol has no size, if its code leads to `address`. In a stripped
    /// file, that code could be a neighbour that has lost its symbol.
    fn symbol_without_size(&self, address: u64) -> Option<String> {
        let start = (!self.is_stripped).then(|| self.function_start(address))??;
        self.symbols.iter().find_map(|table| table.label_between(start, address)).map(str::to_owned)
    }

    /// Returns the name of the entry point, if `address` is in its code. In musl that symbol has no type and no size.
    fn entry_symbol(&self, address: u64) -> Option<String> {
        let elf = self.image.as_ref().filter(|_| !self.is_stripped)?.elf()?;
        let entry = Some(elf.entry())
            .filter(|entry| address.wrapping_sub(*entry) < MAX_ENTRY_CODE_BYTES)?;
        let mut symbols =
            elf.symbols().filter(|symbol| symbol.is_global() && symbol.address() == entry);
        // A name that cannot be read leaves the address without one.
        Some(
            symbols
                .next()
                .filter(|_| self.function_start(address) == Some(entry))?
                .name()
                .ok()?
                .to_owned(),
        )
    }

    fn symbol(&self, address: u64) -> Option<&str> {
        let mut tables = self.symbols.iter();
        tables
            .clone()
            .find_map(|table| table.find(address))
            .or_else(|| tables.find_map(|table| table.label(address)))
    }

    /// Returns the frames at a linked address, innermost first.
    fn raw_frames(&mut self, address: u64, search: &DebugFileSearch) -> Option<Vec<RawFrame>> {
        let in_go = self.go.as_ref().and_then(|go| go.find(address));
        if in_go.is_some()
            && (self.dwarf.is_none() || self.go.as_ref().is_some_and(GoTables::has_inlined_calls))
        {
            return in_go;
        }
        let symbol = self.symbol(address).map(str::to_owned);
        // PLT stubs are tried before DWARF. No compilation unit covers them, and finding that out
        // would mean reading every unit.
        if let (None, None) = (&in_go, &symbol)
            && let Some(function) = self.stub(address)
        {
            return Some(vec![RawFrame { function, ..RawFrame::default() }]);
        }
        let mut raw_frames = self.in_dwarf(address, search).unwrap_or_default();
        let mut outermost = raw_frames.pop().unwrap_or_default();
        // The symbol is preferred where DWARF has no linkage name, because DWARF then lacks the
        // namespace, or has a C function's internal alias. The exception is a symbol such as
        // `parse.cold`, which is only a part of DWARF's `parse`.
        if let Some(symbol) = symbol
            && !is_mangled(&outermost.function)
            && (outermost.function.is_empty() || is_mangled(&symbol) || !symbol.contains('.'))
        {
            outermost.function = symbol;
        }
        if outermost.function.is_empty() {
            return in_go.or_else(|| {
                Some(vec![RawFrame {
                    function: self
                        .symbol_without_size(address)
                        .or_else(|| self.entry_symbol(address))?,
                    ..RawFrame::default()
                }])
            });
        }
        if raw_frames.iter().any(|inlined| inlined.function.is_empty()) {
            raw_frames.clear();
        }
        raw_frames.push(outermost);
        Some(raw_frames)
    }

    fn in_dwarf(&mut self, address: u64, search: &DebugFileSearch) -> Option<Vec<RawFrame>> {
        let start = Instant::now();
        let found = self.dwarf.as_ref()?.find(address, search);
        self.dwarf_time += start.elapsed();
        if self.dwarf_time > DWARF_TIME_BUDGET + self.opened_at.elapsed() / DWARF_TIME_DIVISOR {
            (self.dwarf, self.debug_info_error) = (None, Some(DebugInfoError::OverBudget));
        }
        match found {
            Ok(frames) => Some(frames),
            Err(DamagedDwarf) => {
                self.debug_info_error.get_or_insert(DebugInfoError::Damaged);
                None
            }
        }
    }

    fn stub(&self, address: u64) -> Option<String> {
        Some(format!("{}@plt", self.callee(stubs::find(self.image.as_ref()?, address)?)?))
    }

    fn callee(&self, callee: Callee) -> Option<String> {
        Some(match callee {
            Callee::Named(name) => demangle(&name).0,
            Callee::Resolver(address) => demangle(self.symbol(address)?).0,
        })
    }
}
