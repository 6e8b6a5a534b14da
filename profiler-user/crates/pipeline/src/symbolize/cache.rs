//! The symbols of the sampled offsets in each file. Each offset is symbolized once, and the result
//! serves every interval.

use bpfprof_profile::{Function, Interner, Line, Module, Unnamed};
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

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
    /// The offsets are submitted, and their responses come, in this order.
    offsets: IndexSet<u64, FxBuildHasher>,
    /// How many of the offsets have been submitted.
    submitted: usize,
    /// How many requests they made, and how often the next has been put off.
    requests: u32,
    put_off: u32,
    /// The lines of all the offsets that have had a response, and the index at which each one's end.
    lines: Vec<Line>,
    line_ends: Vec<u32>,
    /// Where the function of each unsymbolized offset starts, by the offset's index.
    function_starts: FxHashMap<u32, u64>,
}

impl FileSymbols {
    /// Returns the lines of the offset for which [`SymbolCache::want`] returned `index`, or `None`
    /// if its response has not come.
    pub fn lines(&self, index: usize) -> Option<&[Line]> {
        let end = *self.line_ends.get(index)? as usize;
        Some(&self.lines[self.line_ends[..index].last().map_or(0, |start| *start as usize)..end])
    }

    pub fn function_start(&self, index: usize) -> u64 {
        self.function_starts.get(&(index as u32)).copied().unwrap_or(0)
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
                let starts = (self.line_ends.len() as u32..)
                    .zip(symbolized.function_starts)
                    .take(response.offsets);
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

    /// Notes that an offset is to be symbolized, and returns its index among those of its file.
    pub fn want(&mut self, file: &F, offset: u64) -> usize {
        let symbols = self.files.entry(file.id()).or_insert_with(|| {
            let module =
                Module { path: file.path().to_string_lossy().into_owned(), ..Module::default() };
            FileSymbols { module, ..FileSymbols::default() }
        });
        let (index, is_new) = symbols.offsets.insert_full(offset);
        if is_new && index == symbols.submitted {
            self.unsubmitted.push(file.clone());
        }
        index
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
            host.submit_symbols(file.clone(), symbols.offsets[first..].iter().copied().collect());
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
}
