//! Puts a profile's stacks, and all that they refer to, into a request's dictionary.

use bpfprof_profile::view::{self, Frames, Mode};
use bpfprof_profile::{Function, Id, Line, Location, Module, ModuleKind, Profile, Stack, StackEnd};
use rustc_hash::FxHashMap;

use super::dictionary::{Dictionary, text};
use super::proto;

pub struct Stacks<'a> {
    profile: &'a Profile,
    frames: Frames,
    stacks: FxHashMap<Id<Stack>, i32>,
    locations: FxHashMap<Id<Location>, i32>,
    functions: FxHashMap<Id<Function>, i32>,
    /// The mapping of each module, and the attribute that says the type of its frames.
    modules: FxHashMap<Id<Module>, (i32, Option<i32>)>,
}

impl<'a> Stacks<'a> {
    pub fn new(profile: &'a Profile, frames: Frames) -> Self {
        let (stacks, locations, functions, modules) = Default::default();
        Self { profile, frames, stacks, locations, functions, modules }
    }

    /// An interrupt's stack ends with its handler, since the task below is not the cause.
    pub fn index(&mut self, id: Id<Stack>, dictionary: &mut Dictionary) -> i32 {
        if let Some(known) = self.stacks.get(&id) {
            return *known;
        }
        let stack = &self.profile.stacks[id];
        let (kernel, user) = stack.frames.split_at(stack.kernel_frames);
        let (shown, shows_kernel) = self.frames.select(self.profile, user);
        let kernel_end = if stack.kernel_truncated { StackEnd::Truncated } else { StackEnd::Root };
        let parts = match stack.interrupt {
            Some(interrupt) => vec![
                (&kernel[..interrupt.frames], interrupt.context.label()),
                (&[], Some(Mode::of(stack).root())),
            ],
            None if shows_kernel => {
                vec![(kernel, kernel_end.marker()), (&shown, stack.end.marker())]
            }
            None => vec![(&*shown, stack.end.marker())],
        };
        let mut location_indices = Vec::with_capacity(stack.frames.len() + 1);
        for (frames, marker) in parts {
            location_indices.extend(frames.iter().map(|id| self.location(*id, dictionary)));
            if let Some(marker) = marker {
                let lines = vec![named(marker, dictionary)];
                location_indices.push(
                    dictionary.locations.index(proto::Location { lines, ..Default::default() }),
                );
            }
        }
        *self.stacks.entry(id).or_insert(dictionary.stacks.index(proto::Stack { location_indices }))
    }

    fn location(&mut self, id: Id<Location>, dictionary: &mut Dictionary) -> i32 {
        let (profile, location) = (self.profile, &self.profile.locations[id]);
        *self.locations.entry(id).or_insert_with(|| {
            let line = |line: &Line| proto::Line {
                function_index: *self
                    .functions
                    .entry(line.function)
                    .or_insert_with(|| function(&profile.functions[line.function], dictionary)),
                line: line.number.into(),
                column: 0,
            };
            let mut lines = Vec::from_iter(location.lines.iter().map(line));
            if lines.is_empty() {
                lines.push(named(&view::function_name(profile, location), dictionary));
            }
            let (mapping_index, kind) = location.module.map_or((0, None), |id| {
                *self.modules.entry(id).or_insert_with(|| {
                    let module = &profile.modules[id];
                    let kind = frame_type(module)
                        .map(|kind| dictionary.attribute("profile.frame.type", text(kind)));
                    (mapping(module, dictionary), kind)
                })
            });
            let attribute_indices = Vec::from_iter(kind);
            dictionary.locations.index(proto::Location {
                mapping_index,
                address: location.offset,
                lines,
                attribute_indices,
            })
        })
    }
}

fn frame_type(module: &Module) -> Option<&'static str> {
    match module.kind {
        ModuleKind::File => Some("native"),
        ModuleKind::Kernel => Some("kernel"),
        // The conventions have a type for each runtime, and a module does not say which it is of.
        ModuleKind::Jit | ModuleKind::Interpreted => None,
    }
}

/// A location's address is an offset in its file, so each mapping starts at 0 and has no end.
fn mapping(module: &Module, dictionary: &mut Dictionary) -> i32 {
    let build_id = (!module.build_id.is_empty())
        .then(|| dictionary.attribute("process.executable.build_id.gnu", text(&module.build_id)));
    let filename_strindex = dictionary.string(&module.path);
    let attribute_indices = Vec::from_iter(build_id);
    dictionary.mappings.index(proto::Mapping {
        memory_limit: u64::MAX,
        filename_strindex,
        attribute_indices,
        ..Default::default()
    })
}

fn function(function: &Function, dictionary: &mut Dictionary) -> i32 {
    let [name_strindex, system_name_strindex, filename_strindex] =
        [&function.name, &function.full_name, &function.file].map(|text| dictionary.string(text));
    let start_line = function.start_line.into();
    dictionary.functions.index(proto::Function {
        name_strindex,
        system_name_strindex,
        filename_strindex,
        start_line,
    })
}

/// Returns the line of a frame that has nothing but a name.
fn named(name: &str, dictionary: &mut Dictionary) -> proto::Line {
    let function = proto::Function { name_strindex: dictionary.string(name), ..Default::default() };
    proto::Line { function_index: dictionary.functions.index(function), ..Default::default() }
}
