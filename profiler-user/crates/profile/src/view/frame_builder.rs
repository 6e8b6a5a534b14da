//! Turns the locations of a stack into the frames that the view options ask for.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use super::{
    Frame, FrameKind, FrameList, Group, Interrupts, Mode, StackPart, ViewOptions, WaitFrames,
};
use crate::waits::blocking_call;
use crate::{
    Function, Id, Interner, Line, Location, Module, ModuleKind, Profile, Stack, StackEnd, Task,
    Waker, text,
};

/// The start and the end of a range in [`FrameBuilder::runs`].
type FrameRange = (u32, u32);
type SharedFrameKey = (Option<Id<Module>>, Option<Id<Function>>, FrameKind);

pub struct FrameBuilder<'a> {
    profile: &'a Profile,
    options: &'a ViewOptions,
    has_scripts: bool,
    pub frames: Interner<Frame>,
    is_hidden: FxHashMap<Id<Frame>, bool>,
    /// The frames of all locations, one after another. Each location's are outermost first.
    runs: Vec<Id<Frame>>,
    /// For each location, the range of its frames in `runs`, which is empty until it is first used.
    /// The three lists are for user code, kernel code and interrupt handlers.
    by_location: [Vec<FrameRange>; 3],
    /// The ranges that several locations share, because they show only their function or only their
    /// module.
    shared: FxHashMap<SharedFrameKey, FrameRange>,
    /// The group frames for each task and CPU. The task is `None` for an interrupt that is drawn
    /// under its own root.
    groups: FxHashMap<(Option<Id<Task>>, Option<u32>), FrameList>,
}

impl<'a> FrameBuilder<'a> {
    pub fn new(profile: &'a Profile, options: &'a ViewOptions) -> Self {
        Self {
            profile,
            options,
            has_scripts: profile.locations.iter().any(|location| profile.is_managed(location)),
            is_hidden: FxHashMap::default(),
            frames: Interner::default(),
            runs: Vec::new(),
            by_location: [(); 3].map(|()| vec![(0, 0); profile.locations.len()]),
            shared: FxHashMap::default(),
            groups: FxHashMap::default(),
        }
    }

    /// Returns the frames of a stack, or `None` if the options leave its sample out.
    pub fn stack(
        &mut self,
        stack: &Stack,
        task: Id<Task>,
        cpu: Option<u32>,
        waker: Option<Waker>,
    ) -> Option<Vec<Id<Frame>>> {
        let (options, user) = (self.options, &stack.frames[stack.kernel_frames..]);
        let handler = &stack.frames[..stack.interrupt.map_or(0, |interrupt| interrupt.frames)];
        let dropped = match options.only {
            Some(StackPart::User) => user.is_empty() || stack.interrupt.is_some(),
            Some(StackPart::Kernel) => stack.kernel_frames == 0,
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
                FrameKind::Group,
            );
        }
        let apart = stack.interrupt.filter(|_| options.interrupts == Interrupts::Split);
        let groups =
            self.groups.entry((apart.is_none().then_some(task), cpu)).or_insert_with(|| {
                // An interrupt's work is not that of the task that it landed on, so it is grouped
                // only by CPU.
                let groups = options
                    .group_by
                    .iter()
                    .filter(|group| apart.is_none() || **group == Group::Cpu);
                let names = groups.filter_map(|group| group.name(&self.profile.tasks[task], cpu));
                let frame =
                    |name: String| Frame { name: text::frame(&name), kind: FrameKind::Group };
                names.map(|name| self.frames.intern(frame(name))).collect()
            });
        out.extend_from_slice(groups);
        if let Some(interrupt) = apart {
            if !options.split {
                self.label(&mut out, mode.root(), FrameKind::Group);
            }
            if let Some(name) = interrupt.context.label() {
                self.label(&mut out, name, FrameKind::Group);
            }
        } else if let Some(state) = stack.blocked {
            let is_cut = options.waits == WaitFrames::UpToCall;
            let first = if is_cut {
                blocking_call(self.profile, stack, options.only == Some(StackPart::Kernel))
            } else {
                0
            };
            self.task_code(&mut out, stack, first);
            // A function of libc has others inlined in it.
            let is_in_libc = is_cut
                && options.frames != super::Frames::Script
                && stack.frames.get(first).is_some_and(|id| self.profile.is_in_libc(*id));
            while is_in_libc
                && out.pop_if(|id| self.frames[*id].kind == FrameKind::Inlined).is_some()
            {
            }
            state
                .markers()
                .iter()
                .for_each(|marker| self.label(&mut out, marker, FrameKind::Waiting));
            if let Some(waker) = waker.filter(|_| options.waits == WaitFrames::WithWaker) {
                self.waker(&mut out, waker);
            }
        } else {
            self.task_code(&mut out, stack, handler.len());
        }
        self.code(&mut out, handler, FrameKind::Interrupt);
        if !options.hidden.is_empty() {
            out.retain(|id| {
                let frame = &self.frames[*id];
                !*self
                    .is_hidden
                    .entry(*id)
                    .or_insert_with(|| frame.is_code() && frame.matches(&options.hidden))
            });
        }
        if out.is_empty() {
            self.label(&mut out, "[unknown]", FrameKind::Gap);
        }
        Some(out)
    }

    /// Adds a stack's user and kernel code, from its outermost frame to the one at the index `first`.
    fn task_code(&mut self, out: &mut Vec<Id<Frame>>, stack: &Stack, first: usize) {
        let (kernel, user) =
            stack.frames[first..].split_at(stack.kernel_frames.saturating_sub(first));
        let mut shows_kernel = first <= stack.kernel_frames;
        let mut has_gap = false;
        if self.options.only != Some(StackPart::Kernel) {
            self.gap(out, stack.end);
            has_gap = user.is_empty() && stack.end == StackEnd::Truncated;
            shows_kernel &= self.user_code(out, user);
        }
        if self.options.only != Some(StackPart::User) && shows_kernel {
            if stack.kernel_truncated && !has_gap {
                self.gap(out, StackEnd::Truncated);
            }
            self.code(out, kernel, FrameKind::Kernel);
        }
    }

    fn waker(&mut self, out: &mut Vec<Id<Frame>>, waker: Waker) {
        let stack = &self.profile.stacks[waker.stack];
        self.label(out, &waker.marker(self.profile), FrameKind::Waiting);
        if stack.interrupt.is_none() {
            self.task_code(out, stack, 0);
        } else if self.options.only != Some(StackPart::User) {
            self.code(out, &stack.frames, FrameKind::Interrupt);
        }
    }

    fn label(&mut self, out: &mut Vec<Id<Frame>>, name: &str, kind: FrameKind) {
        out.push(self.frames.intern(Frame { name: text::frame(name), kind }));
    }

    fn gap(&mut self, out: &mut Vec<Id<Frame>>, end: StackEnd) {
        if let Some(marker) = end.marker() {
            self.label(out, marker, FrameKind::Gap);
        }
    }

    /// Returns whether the kernel's frames are shown too.
    fn user_code(&mut self, out: &mut Vec<Id<Frame>>, user: &[Id<Location>]) -> bool {
        if !self.has_scripts {
            self.code(out, user, FrameKind::User);
            return true;
        }
        let (shown, shows_kernel) = self.options.frames.select(self.profile, user);
        let evaluators = super::evaluators(self.profile, user);
        for id in shown.iter().rev() {
            if evaluators.contains(id) {
                let name = function_name(self.profile, &self.profile.locations[*id]);
                self.label(out, &name, FrameKind::User);
            } else {
                self.code(out, &[*id], FrameKind::User);
            }
        }
        shows_kernel
    }

    fn code(&mut self, out: &mut Vec<Id<Frame>>, locations: &[Id<Location>], kind: FrameKind) {
        let slot = usize::from(kind != FrameKind::User) + usize::from(kind == FrameKind::Interrupt);
        for &id in locations.iter().rev() {
            if self.by_location[slot][id.index()] == (0, 0) {
                self.by_location[slot][id.index()] =
                    self.location(&self.profile.locations[id], kind);
            }
            let (start, end) = self.by_location[slot][id.index()];
            match self.runs[start as usize..end as usize] {
                [only] => out.push(only),
                ref run => out.extend_from_slice(run),
            }
        }
    }

    fn location(&mut self, location: &'a Location, kind: FrameKind) -> FrameRange {
        let Self { profile, options, frames, runs, shared, .. } = self;
        let mut shown = || {
            let frame = |(depth, name): (usize, &Cow<str>)| {
                let kind = match kind {
                    FrameKind::User if depth > 0 => FrameKind::Inlined,
                    FrameKind::User if profile.is_managed(location) => FrameKind::Managed,
                    _ => kind,
                };
                frames.intern(Frame { name: text::frame(name), kind })
            };
            let start = runs.len() as u32;
            runs.extend(names(profile, location, options).iter().enumerate().map(frame));
            (start, runs.len() as u32)
        };
        if options.lines
            || options.inlined && location.lines.len() > 1
            || options.offsets && location.lines.is_empty()
        {
            return shown();
        }
        let function = location.lines.last().map(|line| line.function);
        *shared.entry((location.module, function, kind)).or_insert_with(shown)
    }
}

/// Returns the names of a location's frames, outermost first.
pub fn names<'a>(
    profile: &'a Profile,
    location: &Location,
    options: &ViewOptions,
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
    let with_offset = options.offsets.then(|| name_with_offset(profile, location)).flatten();
    vec![with_offset.map_or_else(|| function_name(profile, location), Cow::Owned)]
}

/// Returns the name that `--offsets` gives to the function of an unsymbolized location, if its start is known.
pub fn name_with_offset(profile: &Profile, location: &Location) -> Option<String> {
    let name = function_name(profile, location);
    let file = name.strip_suffix(']').filter(|_| location.function_start != 0)?;
    Some(format!("{file}+{:#x}]", location.function_start))
}

/// Returns the name of the function that holds a location's code, or else that of its file.
pub fn function_name<'a>(profile: &'a Profile, location: &Location) -> Cow<'a, str> {
    if let Some(line) = location.lines.last() {
        return profile.functions[line.function].name.as_str().into();
    }
    let module = location.module.map(|id| &profile.modules[id]);
    match module.filter(|module| module.kind == ModuleKind::File) {
        Some(module) if module.path.starts_with('[') => module.path.as_str().into(),
        Some(module) => format!("[{}]", module.file_name()).into(),
        None => "[unknown]".into(),
    }
}
