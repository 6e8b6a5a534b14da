//! Gives each distinct instruction one `Location`, and gets it named.

use std::collections::{BTreeSet, VecDeque};

use bpfprof_profile::interrupts::{self, Role};
use bpfprof_profile::{
    Function, Id, Interner, Line, List, Location, Module, ModuleKind, Profile, Unnamed, Warning,
};
use profiler_ebpf::wire::frame;
use rustc_hash::FxHashMap;

use super::interpreted;
use super::names::Names;
use crate::capture;
use crate::jit::{self, Jit};
use crate::process::{Code, FileId, Region};
use crate::symbols::{Namer, kernel};

#[derive(Clone, Copy)]
pub struct KernelFrame {
    pub location: Id<Location>,
    pub role: Role,
    /// Whether the next frame out is an interrupted instruction, and not a return address.
    pub saves_registers: bool,
    /// Whether it is the function that switches tasks.
    pub is_scheduler: bool,
}

pub struct Locations {
    tables: Tables,
    kernel: kernel::Symbols,
    pub names: Names,
    pub jit: Jit,
}

/// The code of one interval.
#[derive(Default)]
pub struct Tables {
    modules: List<Module>,
    functions: Interner<Function>,
    locations: List<Location>,
    by_code: FxHashMap<Code, Id<Location>>,
    by_file: FxHashMap<FileId, Id<Module>>,
    /// Locations in files that still lack their lines, each with its number from [`Names::want`].
    waiting: VecDeque<(Id<Location>, FileId, u32)>,
    /// Which of `functions` each file's own are.
    copied: FxHashMap<(FileId, Id<Function>), Id<Function>>,
    interpreted: FxHashMap<Vec<u8>, Id<Location>>,
    interpreters: Option<Id<Module>>,
    kernel_frames: FxHashMap<u64, KernelFrame>,
    kernel_locations: FxHashMap<Location, Id<Location>>,
    kernel_modules: FxHashMap<String, Id<Module>>,
    /// Addresses in BPF programs of which there is no record, and when the kernel named them.
    presumed: Vec<(u64, u64, Id<Location>)>,
}

impl Locations {
    pub fn new(kernel: kernel::Symbols, namer: Namer, jit: Jit) -> Self {
        Self { tables: Tables::default(), kernel, names: Names::new(namer), jit }
    }

    /// The location of every address that is in no known file.
    pub fn unknown(&mut self) -> Id<Location> {
        self.user(None, 0)
    }

    pub fn user(&mut self, region: Option<&Region>, address: u64) -> Id<Location> {
        // An address outside any file means nothing once its process has gone.
        let region = region.filter(|region| region.file.is_some());
        let code = region.map_or(Code { file: None, file_offset: 0 }, |it| it.code_at(address));
        let Tables { modules, locations, by_code, by_file, waiting, .. } = &mut self.tables;
        *by_code.entry(code).or_insert_with(|| {
            let id = locations.push(Location { offset: code.file_offset, ..Location::default() });
            locations[id].module = region.and_then(|region| region.file.as_ref()).map(|file| {
                waiting.push_back((id, file.id, self.names.want(file, code.file_offset) as u32));
                *by_file.entry(file.id).or_insert_with(|| modules.push(Module::default()))
            });
            id
        })
    }

    /// Asks for the names of new locations, and takes in those that have come.
    pub fn exchange_names(&mut self) {
        self.names.send();
        self.names.receive();
        self.tables.add_lines(&self.names);
    }

    pub fn generated(&mut self, process: jit::Number, address: u64, time: u64) -> Id<Location> {
        let new =
            || self.tables.locations.push(Location { offset: address, ..Location::default() });
        self.jit.location(process, address, time, new).unwrap_or_else(|| self.unknown())
    }

    pub fn interpreted(&mut self, (bits, class, name): interpreted::Frame) -> Id<Location> {
        let Tables { modules, functions, locations, interpreted, interpreters, .. } =
            &mut self.tables;
        let key = if class.is_empty() { name.to_vec() } else { [class, b"::", name].concat() };
        *interpreted.entry(key).or_insert_with_key(|name| {
            let mut function = Function::named(&String::from_utf8_lossy(name));
            if bits & frame::FILE != 0 {
                function.name = function.full_name.rsplit('/').next().unwrap_or_default().into();
            }
            let module = || Module {
                kind: ModuleKind::Interpreted,
                path: "[interpreted]".into(),
                ..Module::default()
            };
            let module = Some(*interpreters.get_or_insert_with(|| modules.push(module())));
            let lines = vec![Line { function: functions.intern(function), number: 0 }];
            locations.push(Location { module, offset: locations.len() as u64, lines })
        })
    }

    /// Names the generated code of the processes that have ended, or of `all`.
    pub fn name_generated(&mut self, all: bool) {
        let Tables { modules, functions, locations, .. } = &mut self.tables;
        for named in self.jit.take_named(all) {
            let module = modules.push(named.module);
            for (id, function) in named.locations {
                let line = function.map(|it| Line { function: functions.intern(it), number: 0 });
                (locations[id].module, locations[id].lines) = (Some(module), Vec::from_iter(line));
            }
        }
    }

    pub fn kernel_symbols(&self) -> &kernel::Symbols {
        &self.kernel
    }

    pub fn set_kernel_modules(&mut self, loaded: Vec<kernel::Loaded>) {
        self.kernel.loaded = loaded;
        self.tables.kernel_frames.clear();
    }

    pub fn kernel(&mut self, address: u64) -> KernelFrame {
        if let Some(known) = self.tables.kernel_frames.get(&address) {
            return *known;
        }
        let nowhere = kernel::Place {
            module: kernel::CORE.into(),
            offset: 0,
            name: None,
            is_presumed: false,
        };
        let place = self.kernel.find(address).unwrap_or(nowhere);
        let (tables, name) = (&mut self.tables, place.name.as_deref());
        let module = *tables.kernel_modules.entry(place.module.clone()).or_insert_with(|| {
            let unnamed = if self.kernel.are_hidden() {
                Unnamed::KernelHidden
            } else {
                Unnamed::BetweenSymbols
            };
            let path = place.module;
            tables.modules.push(Module {
                kind: ModuleKind::Kernel,
                path,
                unnamed,
                ..Module::default()
            })
        });
        let line =
            |name| Line { function: tables.functions.intern(Function::named(name)), number: 0 };
        let lines = Vec::from_iter(name.map(line));
        let location = Location { module: Some(module), offset: place.offset, lines };
        let frame = KernelFrame {
            location: *tables
                .kernel_locations
                .entry(location)
                .or_insert_with_key(|it| tables.locations.push(it.clone())),
            role: name.map_or(Role::Ordinary, Role::of),
            is_scheduler: name == Some("__schedule"),
            saves_registers: name.is_some_and(interrupts::saves_registers),
        };
        self.tables
            .presumed
            .extend(place.is_presumed.then(|| (address, capture::now(), frame.location)));
        self.tables.kernel_frames.insert(address, frame);
        frame
    }

    pub fn update_kernel(&mut self, time: u64, start: u64, length: u64, name: Option<String>) {
        let within = |it: &mut (u64, _, _)| it.0.wrapping_sub(start) < length;
        for (_, asked, id) in self.tables.presumed.extract_if(.., within) {
            // The kernel was asked about an earlier program's sample, and named this one.
            if name.is_some() && time < asked {
                self.tables.kernel_locations.remove(&self.tables.locations[id]);
                self.tables.locations[id].lines.clear();
            }
        }
        self.kernel.update(start, length, name);
        self.tables.kernel_frames.retain(|address, _| address.wrapping_sub(start) >= length);
    }

    /// Whether the present interval has a location in the file.
    pub fn has_file(&self, file: FileId) -> bool {
        self.tables.by_file.contains_key(&file)
    }

    /// Drops the names of files that have gone. No earlier interval may be waiting for them.
    pub fn sweep_names(&mut self) {
        self.names.sweep(|file| self.tables.by_file.contains_key(&file));
    }

    /// Ends an interval. Its files' names are complete once all that has been sent is answered.
    pub fn take(&mut self) -> Tables {
        self.names.send();
        self.name_generated(true);
        std::mem::take(&mut self.tables)
    }
}

impl Tables {
    fn add_lines(&mut self, names: &Names) {
        while let Some(&(id, file, number)) = self.waiting.front()
            && let Some(known) = names.files.get(&file)
            && let Some(lines) = known.lines(number as usize)
        {
            let line = |line: &Line| {
                let copy = || self.functions.intern(known.functions[line.function].clone());
                let function = *self.copied.entry((file, line.function)).or_insert_with(copy);
                Line { function, ..*line }
            };
            self.locations[id].lines = lines.iter().map(line).collect();
            self.waiting.pop_front();
        }
    }

    /// Fills in the profile's code.
    pub fn finish(mut self, names: &Names, profile: &mut Profile) {
        let mut over_budget = BTreeSet::new();
        for (known, id) in
            self.by_file.iter().filter_map(|(file, id)| Some((names.files.get(file)?, id)))
        {
            self.modules[*id] = known.module.clone();
            over_budget.extend(known.over_budget.then(|| known.module.file_name()));
        }
        self.add_lines(names);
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
