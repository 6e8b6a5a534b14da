//! Names from one ELF file and the debug files that belong to it.

mod code;
mod dwarf;
mod go;
mod info;
mod pclntab;
mod plt;
mod protocol;
mod search;
mod stubs;
mod symbol_table;
mod units;

use std::time::{Duration, Instant};

pub use code::Code;
pub use go::Go;
pub use protocol::{Description, Frame, SYSTEM_FOLDER, Symbolized, Wanted};
pub use search::Search;
pub use symbol_table::file_being_opened;

use bpfprof_profile::demangle::{demangle, is_mangled};
use bpfprof_profile::text::MAX_NAME_BYTES;
use bpfprof_profile::{Segment, Unnamed};

use crate::Image;
use dwarf::Dwarf;
use stubs::Callee;
use symbol_table::SymbolTable;

/// For one file's DWARF, over a whole recording. Past it, addresses get their function's name alone.
const TIME_FOR_DWARF: Duration = Duration::from_secs(10);

/// One function at an address, by its name in the file.
#[derive(Default)]
struct Source {
    function: String,
    file: String,
    line: u32,
}

pub struct Binary {
    pub build_id: String,
    segments: Vec<Segment>,
    /// The file that has the code, or for a stored profile whichever was found.
    image: Option<Image>,
    /// The file's own first: an exported name is the one that people know.
    symbols: Vec<SymbolTable>,
    go: Option<Go>,
    dwarf: Option<Dwarf>,
    dwarf_time: Duration,
    is_stripped: bool,
    over_budget: bool,
    wanted: Vec<String>,
}

impl Binary {
    /// Unless the file `is_at_hand`, all that there is of it is its build id.
    pub fn open(
        is_at_hand: bool,
        description: &Description,
        search: &Search,
    ) -> Result<Self, Unnamed> {
        let own = is_at_hand.then(|| search.image(Wanted::Binary)).transpose()?;
        Ok(Self::of(own, description, search))
    }

    fn of(own: Option<Image>, description: &Description, search: &Search) -> Self {
        let start = Instant::now();
        let build_id = own.as_ref().map_or(&description.build_id, |it| &it.build_id).clone();
        let segments = own.as_ref().map_or_else(|| description.segments.clone(), Image::segments);
        let has_dwarf = |image: &&Image| image.has(".debug_info");
        let separate = match own.as_ref().filter(has_dwarf) {
            Some(_) => None,
            None => search.debug_file(own.as_ref(), &build_id),
        };
        let images = || own.iter().chain(&separate);
        let mini = images().find_map(Image::mini_debug_info);
        let go = images().find_map(Go::open);

        let (mut dwarf, mut over_budget, mut wanted) = (None, false, Vec::new());
        match images().find(has_dwarf) {
            // Go's own table says the same as its DWARF, and needs no unpacking.
            _ if go.as_ref().is_some_and(Go::has_inlined_calls)
                && !images().any(|it| it.has(".dynamic")) => {}
            _ if description.symbols_suffice && images().any(|it| it.has(".symtab")) => {}
            Some(image)
                if description.names_only || dwarf::unpacked_size(image) > dwarf::MAX_BYTES =>
            {
                over_budget = true
            }
            Some(image) => dwarf = Dwarf::open(image, search, &mut wanted),
            None => wanted.push(build_id.clone()),
        }
        let symbols = images().chain(&mini).filter_map(SymbolTable::open).collect();
        let is_stripped = !images().any(|it| it.has(".symtab"));
        let image = own.or(separate);
        Self {
            build_id,
            segments,
            image,
            symbols,
            go,
            dwarf,
            dwarf_time: start.elapsed(),
            is_stripped,
            over_budget,
            wanted,
        }
    }

    pub fn symbolize(&mut self, file_offsets: &[u64], search: &Search) -> Symbolized {
        let frame = |source: Source| {
            let (name, full_name) = demangle(&source.function);
            let file = source.file[..source.file.floor_char_boundary(MAX_NAME_BYTES)].to_owned();
            Frame { name, full_name, file, line: source.line }
        };
        let mut frames = Vec::new();
        for &offset in file_offsets {
            let address = Segment::linked_address(&self.segments, offset);
            let sources = address.and_then(|address| self.sources(address, search));
            frames.push(sources.into_iter().flatten().map(frame).collect());
        }
        let (build_id, segments, wanted) =
            (self.build_id.clone(), self.segments.clone(), self.wanted.clone());
        Symbolized {
            build_id,
            segments,
            frames,
            wanted,
            is_stripped: self.is_stripped,
            over_budget: self.over_budget,
        }
    }

    fn symbol(&self, address: u64) -> Option<&str> {
        let mut tables = self.symbols.iter();
        tables
            .clone()
            .find_map(|table| table.find(address))
            .or_else(|| tables.find_map(|table| table.label(address)))
    }

    /// Innermost first.
    fn sources(&mut self, address: u64, search: &Search) -> Option<Vec<Source>> {
        let in_go = self.go.as_ref().and_then(|go| go.find(address));
        if in_go.is_some()
            && (self.dwarf.is_none() || self.go.as_ref().is_some_and(Go::has_inlined_calls))
        {
            return in_go;
        }
        let symbol = self.symbol(address).map(str::to_owned);
        // No unit has the linker's stubs, and it takes all of them to find that out.
        if let (None, None) = (&in_go, &symbol)
            && let Some(function) = self.stub(address)
        {
            return Some(vec![Source { function, ..Source::default() }]);
        }
        let mut sources = self.in_dwarf(address, search).unwrap_or_default();
        let mut outermost = sources.pop().unwrap_or_default();
        // DWARF gives a function with no linkage name without its namespace, and knows a C function
        // by its inner alias. A symbol such as `parse.cold` is only a part of DWARF's `parse`.
        if let Some(symbol) = symbol
            && !is_mangled(&outermost.function)
            && (outermost.function.is_empty() || is_mangled(&symbol) || !symbol.contains('.'))
        {
            outermost.function = symbol;
        }
        if outermost.function.is_empty() {
            return in_go;
        }
        if sources.iter().any(|inlined| inlined.function.is_empty()) {
            sources.clear();
        }
        sources.push(outermost);
        Some(sources)
    }

    fn in_dwarf(&mut self, address: u64, search: &Search) -> Option<Vec<Source>> {
        let start = Instant::now();
        let found = self.dwarf.as_ref()?.find(address, search);
        self.dwarf_time += start.elapsed();
        if self.dwarf_time > TIME_FOR_DWARF {
            (self.dwarf, self.over_budget) = (None, true);
        }
        found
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
