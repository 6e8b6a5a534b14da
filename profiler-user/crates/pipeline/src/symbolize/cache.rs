//! The symbols of the sampled offsets in each file. Each offset is symbolized once, and the result
//! serves every interval for as long as the offset goes on being sampled.

use bpfprof_profile::{Function, Interner, Line, Module, Unnamed};
use indexmap::IndexMap;
use profiler_ebpf::abi::PAGE_BYTES;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::{FileId, Host, MappedFile, SymbolResponse};

/// This many new offsets in one file are worth a request of their own.
const MANY_OFFSETS: usize = 200;
/// A request wakes three threads, which costs more than a few offsets do. So each time that a file has had a request,
/// the next is put off twice as often, up to two to the power of this.
const MAX_DOUBLINGS: u32 = 4;

#[derive(Default)]
pub struct FileSymbols {
    pub module: Module,
    pub functions: Interner<Function>,
    /// Whether each offset has been wanted since the last eviction. The offsets are submitted, and their responses
    /// come, in this order.
    offsets: IndexMap<u64, bool, FxBuildHasher>,
    /// How many of the offsets have been submitted.
    submitted: usize,
    /// How many requests they made, and how often the next has been put off.
    requests: u32,
    put_off: u32,
    /// The lines of all the offsets that have had a response, and the index at which each one's end.
    lines: Vec<Line>,
    line_ends: Vec<u32>,
    /// Where the function of each unsymbolized offset starts.
    function_starts: FxHashMap<u64, u64>,
}

impl FileSymbols {
    /// Returns the lines of an offset, or `None` if its response has not come.
    pub fn lines(&self, offset: u64) -> Option<&[Line]> {
        self.lines_at(self.offsets.get_index_of(&offset)?)
    }

    fn lines_at(&self, index: usize) -> Option<&[Line]> {
        let end = *self.line_ends.get(index)? as usize;
        Some(&self.lines[self.line_ends[..index].last().map_or(0, |start| *start as usize)..end])
    }

    pub fn function_start(&self, offset: u64) -> u64 {
        self.function_starts.get(&offset).copied().unwrap_or(0)
    }

    /// Drops the offsets that have not been wanted since the last call, and the functions that only they had. Returns the
    /// pages of the file that so lose their last offset.
    fn evict_cold(&mut self) -> FxHashSet<u64> {
        let (mut kept, mut pages) = (Self::default(), FxHashSet::default());
        for (index, (&offset, &is_wanted)) in self.offsets.iter().enumerate() {
            match self.lines_at(index) {
                Some(_) if !is_wanted => {
                    pages.insert(offset / PAGE_BYTES);
                    continue;
                }
                Some(lines) => {
                    kept.lines.extend(lines.iter().map(|line| Line {
                        function: kept.functions.intern_borrowed(&self.functions[line.function]),
                        ..*line
                    }));
                    kept.line_ends.push(kept.lines.len() as u32);
                    kept.function_starts.extend(self.function_starts.get_key_value(&offset));
                }
                None => {}
            }
            kept.offsets.insert(offset, false);
        }
        for offset in kept.offsets.keys() {
            pages.remove(&(offset / PAGE_BYTES));
        }
        *self = Self {
            module: std::mem::take(&mut self.module),
            submitted: self.submitted - (self.offsets.len() - kept.offsets.len()),
            requests: self.requests,
            put_off: self.put_off,
            ..kept
        };
        pages
    }

    fn add_response(&mut self, response: SymbolResponse) {
        let module = &mut self.module;
        let mut frames_by_offset = match response.result {
            Ok(symbolized) => {
                (module.build_id, module.segments) = (symbolized.build_id, symbolized.segments);
                if module.unnamed == Unnamed::NoSymbols && !symbolized.is_stripped {
                    module.unnamed = Unnamed::BetweenSymbols;
                }
                module.debug_info_error = symbolized.debug_info_error.or(module.debug_info_error);
                let offsets = self.offsets[self.line_ends.len()..].keys().copied();
                let starts = offsets.zip(symbolized.function_starts).take(response.offsets);
                self.function_starts.extend(starts.filter(|(_, start)| *start != 0));
                symbolized.frames.into_iter()
            }
            Err(reason) => {
                module.unnamed = reason;
                Vec::new().into_iter()
            }
        };
        for _ in 0..response.offsets {
            let frames = frames_by_offset.next().unwrap_or_default();
            self.lines.extend(frames.into_iter().map(|frame| frame.into_line(&mut self.functions)));
            self.line_ends.push(self.lines.len() as u32);
        }
    }
}

pub struct SymbolCache<F> {
    files: FxHashMap<FileId, FileSymbols>,
    /// The files that have offsets which have not been submitted. Holding a file keeps it open.
    unsubmitted: Vec<F>,
    /// The files that the host has closed, and that so get no more offsets.
    closed: Vec<FileId>,
    /// How many requests have been submitted, and how many have had their response.
    pub submitted: usize,
    pub received: usize,
}

impl<F> Default for SymbolCache<F> {
    fn default() -> Self {
        let (files, unsubmitted, closed) = Default::default();
        Self { files, unsubmitted, closed, submitted: 0, received: 0 }
    }
}

impl<F: MappedFile + Clone> SymbolCache<F> {
    pub fn get(&self, file: FileId) -> Option<&FileSymbols> {
        self.files.get(&file)
    }

    /// Notes that an offset is to be symbolized.
    pub fn want(&mut self, file: &F, offset: u64) {
        let symbols = self.files.entry(file.id()).or_insert_with(|| {
            let module =
                Module { path: file.path().to_string_lossy().into_owned(), ..Module::default() };
            FileSymbols { module, ..FileSymbols::default() }
        });
        let (index, earlier) = symbols.offsets.insert_full(offset, true);
        if earlier.is_none() && index == symbols.submitted {
            self.unsubmitted.push(file.clone());
        }
    }

    pub fn unsubmitted_files(&self) -> impl Iterator<Item = FileId> {
        self.unsubmitted.iter().map(F::id)
    }

    pub fn has_many_unsubmitted(&self) -> bool {
        let mut files = self.unsubmitted_files().filter_map(|file| self.files.get(&file));
        files.any(|symbols| symbols.offsets.len() - symbols.submitted >= MANY_OFFSETS)
    }

    /// Submits all new offsets. Doing this during the recording leaves little for its end, and reads
    /// a file before it can be rewritten.
    pub fn submit(&mut self, host: &mut impl Host<File = F>) {
        self.submit_if(host, |_| true);
    }

    /// Submits the new offsets of the files whose requests have been put off often enough.
    pub fn submit_due(&mut self, host: &mut impl Host<File = F>) {
        self.submit_if(host, |symbols| {
            symbols.put_off += 1;
            symbols.put_off >= 1 << symbols.requests.saturating_sub(1).min(MAX_DOUBLINGS)
        });
    }

    fn submit_if(
        &mut self,
        host: &mut impl Host<File = F>,
        is_due: impl Fn(&mut FileSymbols) -> bool,
    ) {
        self.unsubmitted.retain(|file| {
            let Some(symbols) = self.files.get_mut(&file.id()) else { return false };
            if !is_due(symbols) {
                return true;
            }
            let first = std::mem::replace(&mut symbols.submitted, symbols.offsets.len());
            (symbols.requests, symbols.put_off) = (symbols.requests.saturating_add(1), 0);
            host.submit_symbols(file.clone(), symbols.offsets[first..].keys().copied().collect());
            self.submitted += 1;
            false
        });
    }

    pub fn receive(&mut self, host: &mut impl Host<File = F>) {
        for response in host.take_symbols() {
            self.received += 1;
            if let Some(symbols) = self.files.get_mut(&response.file) {
                symbols.add_response(response);
            }
        }
    }

    /// Notes that the host has closed these files, and returns those of them that are in the cache.
    pub fn mark_closed(&mut self, files: &[FileId]) -> Vec<FileId> {
        let cached =
            Vec::from_iter(files.iter().copied().filter(|file| self.files.contains_key(file)));
        self.closed.extend(&cached);
        cached
    }

    /// Drops the symbols of the closed files, except those for which `is_needed` holds.
    pub fn evict_closed(&mut self, is_needed: impl Fn(FileId) -> bool) {
        for file in self.closed.extract_if(.., |file| !is_needed(*file)) {
            self.files.remove(&file);
        }
    }

    /// Drops the offsets that have not been wanted since the last call, which changes the ids of the functions. Returns the
    /// pages of files that so lose their last offset.
    pub fn evict_cold(&mut self) -> Vec<(FileId, u64)> {
        let pages = |(&file, symbols): (&FileId, &mut FileSymbols)| {
            symbols.evict_cold().into_iter().map(move |page| (file, page))
        };
        self.files.iter_mut().flat_map(pages).collect()
    }
}
