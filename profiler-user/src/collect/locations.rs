//! Gives each distinct instruction one `Location`, and gets it named.

use std::collections::BTreeSet;

use profiler_ebpf::wire::frame;
use rustc_hash::FxHashMap;

use super::interpreted;
use crate::capture;
use crate::jit::{self, Jit};
use crate::process::{Code, File, Files};
use crate::profile::interrupts::{self, Role};
use crate::profile::{
    Function, Id, Interner, Line, List, Location, Module, ModuleKind, Profile, Unnamed, Warning,
};
use crate::symbols::{Job, Namer, Reply, Subject, kernel};

#[derive(Clone, Copy)]
pub struct KernelFrame {
    pub location: Id<Location>,
    pub role: Role,
    /// Whether the next frame out is an interrupted instruction, and not a return address.
    pub saves_registers: bool,
}

pub struct Locations {
    tables: Tables,
    kernel: kernel::Symbols,
    kernel_frames: FxHashMap<u64, KernelFrame>,
    kernel_locations: FxHashMap<Location, Id<Location>>,
    kernel_modules: FxHashMap<String, Id<Module>>,
    /// Addresses in BPF programs of which there is no record, and when the kernel named them.
    presumed: Vec<(u64, u64, Id<Location>)>,
    /// File offsets that have not been sent for naming.
    unsent: FxHashMap<Id<File>, Vec<u64>>,
    namer: Namer,
    pub jit: Jit,
}

#[derive(Default)]
struct Tables {
    modules: List<Module>,
    functions: Interner<Function>,
    locations: List<Location>,
    by_code: FxHashMap<Code, Id<Location>>,
    by_file: FxHashMap<Id<File>, Id<Module>>,
    interpreted: FxHashMap<Vec<u8>, Id<Location>>,
    interpreters: Option<Id<Module>>,
    /// The names of files whose debug info was past the budget.
    over_budget: BTreeSet<String>,
}

impl Locations {
    pub fn new(kernel: kernel::Symbols, namer: Namer, jit: Jit) -> Self {
        Self {
            tables: Tables::default(),
            kernel,
            kernel_frames: <_>::default(),
            kernel_locations: <_>::default(),
            kernel_modules: <_>::default(),
            presumed: Vec::new(),
            unsent: <_>::default(),
            namer,
            jit,
        }
    }

    /// `None` stands for an address in no known mapping.
    pub fn user(&mut self, code: Option<Code>) -> Id<Location> {
        // An address outside any file means nothing once its process has gone.
        let code =
            code.filter(|code| code.file.is_some()).unwrap_or(Code { file: None, file_offset: 0 });
        let Tables { modules, locations, by_code, by_file, .. } = &mut self.tables;
        *by_code.entry(code).or_insert_with(|| {
            let module = code.file.map(|file| {
                self.unsent.entry(file).or_default().push(code.file_offset);
                *by_file.entry(file).or_insert_with(|| modules.push(Module::default()))
            });
            locations.push(Location { module, offset: code.file_offset, lines: Vec::new() })
        })
    }

    pub fn generated(&mut self, process: jit::Number, address: u64, time: u64) -> Id<Location> {
        let new =
            || self.tables.locations.push(Location { offset: address, ..Location::default() });
        self.jit.location(process, address, time, new).unwrap_or_else(|| self.user(None))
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
        self.kernel_frames.clear();
    }

    pub fn kernel(&mut self, address: u64) -> KernelFrame {
        if let Some(known) = self.kernel_frames.get(&address) {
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
        let module = *self.kernel_modules.entry(place.module.clone()).or_insert_with(|| {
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
            location: *self
                .kernel_locations
                .entry(location)
                .or_insert_with_key(|it| tables.locations.push(it.clone())),
            role: name.map_or(Role::Ordinary, Role::of),
            saves_registers: name.is_some_and(interrupts::saves_registers),
        };
        self.presumed.extend(place.is_presumed.then(|| (address, capture::now(), frame.location)));
        self.kernel_frames.insert(address, frame);
        frame
    }

    pub fn update_kernel(&mut self, time: u64, start: u64, length: u64, name: Option<String>) {
        let within = |it: &mut (u64, _, _)| it.0.wrapping_sub(start) < length;
        for (_, asked, id) in self.presumed.extract_if(.., within) {
            // The kernel was asked about an earlier program's sample, and named this one.
            if name.is_some() && time < asked {
                self.kernel_locations.remove(&self.tables.locations[id]);
                self.tables.locations[id].lines.clear();
            }
        }
        self.kernel.update(start, length, name);
        self.kernel_frames.retain(|address, _| address.wrapping_sub(start) >= length);
    }

    /// Naming as we go leaves little for the end, and reads a file before it can be rewritten.
    pub fn exchange_names(&mut self, files: &Files) {
        for (id, file_offsets) in self.unsent.drain() {
            self.namer.submit(Job {
                key: id.index(),
                subject: Subject::Mapped(files.get(id).clone()),
                file_offsets,
            });
        }
        self.namer
            .ready()
            .into_iter()
            .for_each(|(job, reply)| self.tables.take_in(&job, reply, files));
    }

    /// Waits for the last names, and fills in the profile's code and the cost of naming it.
    pub fn finish(mut self, files: &Files, profile: &mut Profile) {
        self.exchange_names(files);
        self.name_generated(true);
        profile.recording.attached = self.jit.take_attached();
        let (replies, cost) = self.namer.finish();
        let cost = cost + self.jit.finish();
        replies.into_iter().for_each(|(job, reply)| self.tables.take_in(&job, reply, files));
        profile.recording.overhead = Some(profile.recording.overhead.unwrap_or_default() + cost);
        if !self.tables.over_budget.is_empty() {
            let files = Vec::from_iter(self.tables.over_budget.into_iter().take(3)).join(", ");
            let message = format!(
                "the debug info of {files} is past the budget of time or memory, so functions keep their names and lose lines and inlined frames; build with -g1 for less of it"
            );
            profile.recording.warnings.push(Warning::new("debug-info-budget", message));
        }
        profile.modules = self.tables.modules;
        profile.functions = self.tables.functions.into_list();
        profile.locations = self.tables.locations;
    }
}

impl Tables {
    fn take_in(&mut self, job: &Job, reply: Reply, files: &Files) {
        let file = Id::at(job.key);
        let module = &mut self.modules[self.by_file[&file]];
        module.path = files.get(file).path.to_string_lossy().into_owned();
        let answer = match reply {
            Ok(answer) => answer,
            Err(reason) => return module.unnamed = reason,
        };
        (module.build_id, module.segments) = (answer.build_id, answer.segments);
        if module.unnamed == Unnamed::NoSymbols && !answer.is_stripped {
            module.unnamed = Unnamed::BetweenSymbols;
        }
        self.over_budget.extend(answer.over_budget.then(|| module.file_name().to_owned()));
        for (&file_offset, frames) in job.file_offsets.iter().zip(answer.frames) {
            let lines = frames.into_iter().map(|frame| frame.into_line(&mut self.functions));
            self.locations[self.by_code[&Code { file: Some(file), file_offset }]].lines =
                lines.collect();
        }
    }
}
