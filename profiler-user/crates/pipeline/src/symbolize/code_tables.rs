//! The modules, functions and locations of one interval. Each distinct instruction has one location.

use std::collections::{BTreeSet, VecDeque};

use bpfprof_profile::{
    DebugInfoError, Function, GUEST, Id, Interner, Line, List, Location, Module, ModuleKind,
    Profile, Unnamed, Warning,
};
use bpfprof_runtimes::ScriptFunction;
use profiler_ebpf::abi::{RuntimeFrame, frame_flag};
use rustc_hash::FxHashMap;

use super::cache::SymbolCache;
use super::compiled::{CompiledLocations, Tables};
use crate::address_space::{FileAddress, Region};
use crate::functions::{FunctionCache, FunctionKey};
use crate::{FileId, JitModule, MappedFile};

/// A process may make functions without end, so the map from their keys is emptied at this size.
const MAX_SCRIPT_KEYS: usize = 1 << 16;

#[derive(Default)]
pub struct CodeTables {
    modules: List<Module>,
    functions: Interner<Function>,
    locations: List<Location>,
    unknown: Option<Id<Location>>,
    guest: Option<Id<Location>>,

    file_locations: FxHashMap<FileAddress, Id<Location>>,
    file_modules: FxHashMap<FileId, Id<Module>>,
    /// The locations in files that still lack their lines.
    awaiting_lines: VecDeque<(Id<Location>, FileAddress)>,
    /// Maps a function's id in its file's part of the symbol cache to its id in `functions`.
    copied_functions: FxHashMap<(FileId, Id<Function>), Id<Function>>,

    /// The id of each runtime's function that this interval has met lately.
    script_functions: FxHashMap<FunctionKey, Id<Function>>,
    /// The key is `None` for the one location of all functions that could not be read.
    script_locations: FxHashMap<Option<Line>, Id<Location>>,
    script_module: Option<Id<Module>>,
    compiled: CompiledLocations,

    kernel_locations: FxHashMap<Location, Id<Location>>,
    kernel_modules: FxHashMap<String, Id<Module>>,
}

impl CodeTables {
    /// Returns the one location of all addresses that are in no known code. Such an address means
    /// nothing once its process has exited, so it is not kept.
    pub fn unknown_location(&mut self) -> Id<Location> {
        *self.unknown.get_or_insert_with(|| self.locations.push(Location::default()))
    }

    /// Returns the location of an address in `region`, or `None` if the region maps no file.
    pub fn file_location<F: MappedFile + Clone>(
        &mut self,
        region: &Region<F>,
        address: u64,
        cache: &mut SymbolCache<F>,
    ) -> Option<Id<Location>> {
        let (file, key) = (region.file.as_ref()?, region.file_address(address)?);
        Some(*self.file_locations.entry(key).or_insert_with(|| {
            // `finish` fills the module in.
            let module = self
                .file_modules
                .entry(key.file)
                .or_insert_with(|| self.modules.push(Module::default()));
            let location = self.locations.push(Location {
                module: Some(*module),
                offset: key.offset,
                ..Location::default()
            });
            cache.want(file, key.offset);
            self.awaiting_lines.push_back((location, key));
            location
        }))
    }

    pub fn has_file(&self, file: FileId) -> bool {
        self.file_modules.contains_key(&file)
    }

    /// Adds a location that gets its module and function from [`Self::add_jit_modules`].
    pub fn new_jit_location(&mut self, address: u64) -> Id<Location> {
        self.locations.push(Location { offset: address, ..Location::default() })
    }

    pub fn add_jit_modules(&mut self, jit_modules: Vec<JitModule>) {
        for JitModule { module, locations } in jit_modules {
            let module = Some(self.modules.push(module));
            for (id, function) in locations {
                let lines = Vec::from_iter(function.map(|function| self.line_in(function)));
                (self.locations[id].module, self.locations[id].lines) = (module, lines);
            }
        }
    }

    /// Returns the location of a runtime's frame.
    pub fn script_location(
        &mut self,
        key: FunctionKey,
        frame: &RuntimeFrame,
        known: &mut FunctionCache,
    ) -> Id<Location> {
        let is_certain = |script: &&ScriptFunction| {
            frame.flags & frame_flag::LATE == 0 || !script.function.file.starts_with('[')
        };
        let (known, position) = (known.get(key).filter(is_certain), frame.position);
        if let Some(ScriptFunction { function, compiled: Some(code), .. }) = known {
            let Self { modules, functions, locations, compiled, .. } = self;
            let place = (key, frame.id.wrapping_add(position.into()));
            return compiled.location(
                Tables { modules, functions, locations },
                place,
                function,
                code,
            );
        }
        let line = known.map(|script| {
            if self.script_functions.len() >= MAX_SCRIPT_KEYS {
                self.script_functions.clear();
            }
            let intern = || self.functions.intern(script.function.clone());
            let function = *self.script_functions.entry(key).or_insert_with(intern);
            Line { function, number: script.line_at(position) }
        });
        self.location_of_script_line(line)
    }

    /// Returns the location that stands for a runtime's frames that could not be read.
    pub fn unknown_script_location(&mut self) -> Id<Location> {
        self.location_of_script_line(None)
    }

    fn location_of_script_line(&mut self, line: Option<Line>) -> Id<Location> {
        let module = *self.script_module.get_or_insert_with(|| {
            let (kind, path) = (ModuleKind::Interpreted, "[interpreted]".into());
            self.modules.push(Module {
                kind,
                path,
                unnamed: Unnamed::FunctionGone,
                ..Module::default()
            })
        });
        *self.script_locations.entry(line).or_insert_with(|| {
            // The offset means nothing, but keeps locations distinct for tools that merge by address.
            let (offset, lines) = (self.locations.len() as u64, Vec::from_iter(line));
            self.locations.push(Location { module: Some(module), offset, lines, function_start: 0 })
        })
    }

    /// Returns the one location of all code that runs in a KVM guest.
    pub fn guest_location(&mut self) -> Id<Location> {
        if let Some(known) = self.guest {
            return known;
        }
        let module = Some(self.modules.push(Module { path: GUEST.into(), ..Module::default() }));
        let lines = vec![self.line_in(Function::named(GUEST))];
        *self.guest.insert(self.locations.push(Location {
            module,
            offset: 0,
            lines,
            function_start: 0,
        }))
    }

    pub fn kernel_location(
        &mut self,
        module: &str,
        why_unnamed: Unnamed,
        offset: u64,
        name: Option<&str>,
    ) -> Id<Location> {
        let module = *self.kernel_modules.entry(module.into()).or_insert_with_key(|path| {
            let (kind, path) = (ModuleKind::Kernel, path.clone());
            self.modules.push(Module { kind, path, unnamed: why_unnamed, ..Module::default() })
        });
        let lines = Vec::from_iter(name.map(|name| self.line_in(Function::named(name))));
        let entry = self.kernel_locations.entry(Location {
            module: Some(module),
            offset,
            lines,
            function_start: 0,
        });
        *entry.or_insert_with_key(|location| self.locations.push(location.clone()))
    }

    /// Takes away a kernel location's symbol, which has turned out to be that of later code.
    pub fn remove_kernel_symbol(&mut self, location: Id<Location>) {
        self.kernel_locations.remove(&self.locations[location]);
        self.locations[location].lines.clear();
    }

    /// Returns a line in `function` whose number is not known.
    fn line_in(&mut self, function: Function) -> Line {
        Line { function: self.functions.intern(function), number: 0 }
    }

    /// Copies from the cache the lines of the locations whose responses have come.
    pub fn copy_ready_lines<F: MappedFile + Clone>(&mut self, cache: &SymbolCache<F>) {
        while let Some(&(location, FileAddress { file, offset })) = self.awaiting_lines.front()
            && let Some(symbols) = cache.get(file)
            && let Some(lines) = symbols.lines(offset)
        {
            let copy = |line: &Line| {
                let intern = || self.functions.intern(symbols.functions[line.function].clone());
                let function =
                    *self.copied_functions.entry((file, line.function)).or_insert_with(intern);
                Line { function, ..*line }
            };
            self.locations[location].lines = lines.iter().map(copy).collect();
            self.locations[location].function_start = symbols.function_start(offset);
            self.awaiting_lines.pop_front();
        }
    }

    /// Must be called when the ids of the functions in the symbol cache have changed.
    pub fn forget_cached_ids(&mut self) {
        self.copied_functions.clear();
    }

    /// Moves the tables into `profile`.
    pub fn finish<F: MappedFile + Clone>(mut self, cache: &SymbolCache<F>, profile: &mut Profile) {
        let mut over_budget = BTreeSet::new();
        for (file, module) in &self.file_modules {
            let Some(symbols) = cache.get(*file) else { continue };
            self.modules[*module] = symbols.module.clone();
            if symbols.module.debug_info_error == Some(DebugInfoError::OverBudget) {
                over_budget.insert(symbols.module.file_name());
            }
        }
        self.copy_ready_lines(cache);
        if !over_budget.is_empty() {
            let files = Vec::from_iter(over_budget.into_iter().take(3)).join(", ");
            let message = format!(
                "the debug info of {files} is past the budget of time or memory, so functions keep their names and lose lines and inlined frames; build with -g1 for less of it"
            );
            profile.recording.warnings.push(Warning::new("debug-info-budget", message));
        }
        profile.modules = self.modules;
        profile.functions = self.functions.into_list();
        profile.locations = self.locations;
    }
}
