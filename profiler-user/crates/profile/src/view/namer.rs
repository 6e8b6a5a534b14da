//! Gives one stack its frames, as the options want them.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use super::{Frame, Group, Half, Interrupts, Kind, Mode, Options, Shown};
use crate::{
    Function, Id, Interner, Line, Location, Module, ModuleKind, Profile, Stack, StackEnd, Task,
    text,
};

/// A start and an end.
type Run = (u32, u32);
type Alike = (Option<Id<Module>>, Option<Id<Function>>, Kind);

pub struct Namer<'a> {
    profile: &'a Profile,
    options: &'a Options,
    pub frames: Interner<Frame>,
    /// Runs of frames, each outermost first.
    runs: Vec<Id<Frame>>,
    /// The run of each location, or an empty one: as user code, kernel code and in an interrupt.
    known: [Vec<Run>; 3],
    /// The same for all locations that show only their function, or only their module.
    alike: FxHashMap<Alike, Run>,
    /// The frames of the groups: by task, or `None` for an interrupt that stands apart, and by CPU.
    groups: FxHashMap<(Option<Id<Task>>, Option<u32>), Shown>,
}

impl<'a> Namer<'a> {
    pub fn new(profile: &'a Profile, options: &'a Options) -> Self {
        Self {
            profile,
            options,
            frames: Interner::default(),
            runs: Vec::new(),
            known: [(); 3].map(|()| vec![(0, 0); profile.locations.len()]),
            alike: FxHashMap::default(),
            groups: FxHashMap::default(),
        }
    }

    /// `None` if the options leave the sample out.
    pub fn stack(
        &mut self,
        stack: &Stack,
        task: Id<Task>,
        cpu: Option<u32>,
    ) -> Option<Vec<Id<Frame>>> {
        let options = self.options;
        let (kernel, user) = stack.frames.split_at(stack.kernel_frames);
        let (handler, kernel) = kernel.split_at(stack.interrupt.map_or(0, |it| it.frames));
        let dropped = match options.half {
            Some(Half::User) => user.is_empty() || stack.interrupt.is_some(),
            Some(Half::Kernel) => stack.kernel_frames == 0,
            None => false,
        };
        if dropped || stack.interrupt.is_some() && options.interrupts == Interrupts::Hide {
            return None;
        }

        let mut out = Vec::with_capacity(stack.frames.len() + 4);
        let mode = Mode::of(stack);
        if options.split {
            self.label(
                &mut out,
                if stack.blocked.is_some() { "[off-cpu]" } else { mode.root() },
                Kind::Group,
            );
        }
        let apart = stack.interrupt.filter(|_| options.interrupts == Interrupts::Split);
        let groups =
            self.groups.entry((apart.is_none().then_some(task), cpu)).or_insert_with(|| {
                // Of all the groups, only the CPU has a part in an interrupt's work.
                let groups =
                    options.group_by.iter().filter(|it| apart.is_none() || **it == Group::Cpu);
                let names = groups.filter_map(|group| group.name(&self.profile.tasks[task], cpu));
                let frame = |name: String| Frame { name: text::frame(&name), kind: Kind::Group };
                names.map(|name| self.frames.intern(frame(name))).collect()
            });
        out.extend_from_slice(groups);
        if let Some(interrupt) = apart {
            if !options.split {
                self.label(&mut out, mode.root(), Kind::Group);
            }
            if let Some(name) = interrupt.context.label() {
                self.label(&mut out, name, Kind::Group);
            }
        } else {
            if options.half != Some(Half::Kernel) {
                self.gap(&mut out, stack.end);
                self.code(&mut out, user, Kind::User);
            }
            if options.half != Some(Half::User) {
                if stack.kernel_truncated {
                    self.gap(&mut out, StackEnd::Truncated);
                }
                self.code(&mut out, kernel, Kind::Kernel);
            }
            if let Some(blocked) = stack.blocked {
                self.label(&mut out, blocked.marker(), Kind::Group);
            }
        }
        self.code(&mut out, handler, Kind::Interrupt);
        if out.is_empty() {
            self.label(&mut out, "[unknown]", Kind::Gap);
        }
        Some(out)
    }

    fn label(&mut self, out: &mut Vec<Id<Frame>>, name: &str, kind: Kind) {
        out.push(self.frames.intern(Frame { name: text::frame(name), kind }));
    }

    fn gap(&mut self, out: &mut Vec<Id<Frame>>, end: StackEnd) {
        if let Some(marker) = end.marker() {
            self.label(out, marker, Kind::Gap);
        }
    }

    fn code(&mut self, out: &mut Vec<Id<Frame>>, locations: &[Id<Location>], kind: Kind) {
        let slot = usize::from(kind != Kind::User) + usize::from(kind == Kind::Interrupt);
        for &id in locations.iter().rev() {
            if self.known[slot][id.index()] == (0, 0) {
                self.known[slot][id.index()] = self.location(&self.profile.locations[id], kind);
            }
            let (start, end) = self.known[slot][id.index()];
            match self.runs[start as usize..end as usize] {
                [only] => out.push(only),
                ref run => out.extend_from_slice(run),
            }
        }
    }

    fn location(&mut self, location: &'a Location, kind: Kind) -> Run {
        let Self { profile, options, frames, runs, alike, .. } = self;
        let mut shown = || {
            let frame = |(depth, name): (usize, &Cow<str>)| {
                let kind = match kind {
                    Kind::User if depth > 0 => Kind::Inlined,
                    Kind::User if profile.is_managed(location) => Kind::Managed,
                    _ => kind,
                };
                frames.intern(Frame { name: text::frame(name), kind })
            };
            let start = runs.len() as u32;
            runs.extend(names(profile, location, options).iter().enumerate().map(frame));
            (start, runs.len() as u32)
        };
        if options.lines || options.inlined && location.lines.len() > 1 {
            return shown();
        }
        let function = location.lines.last().map(|line| line.function);
        *alike.entry((location.module, function, kind)).or_insert_with(shown)
    }
}

/// Outermost first.
pub fn names<'a>(
    profile: &'a Profile,
    location: &Location,
    options: &Options,
) -> Vec<Cow<'a, str>> {
    let name = |line: &Line| {
        let function = &profile.functions[line.function];
        let file = function.file.rsplit('/').next().unwrap_or_default();
        match options.lines && line.number > 0 && !file.is_empty() {
            true => format!("{} ({file}:{})", function.name, line.number).into(),
            false => function.name.as_str().into(),
        }
    };
    if !location.lines.is_empty() {
        return location
            .lines
            .iter()
            .rev()
            .take(if options.inlined { usize::MAX } else { 1 })
            .map(name)
            .collect();
    }
    let module = location.module.map(|id| &profile.modules[id]);
    vec![match module.filter(|module| module.kind == ModuleKind::File) {
        Some(module) if module.path.starts_with('[') => module.path.as_str().into(),
        Some(module) => format!("[{}]", module.file_name()).into(),
        None => "[unknown]".into(),
    }]
}
