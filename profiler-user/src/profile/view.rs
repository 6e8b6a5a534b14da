//! Turns a profile into the stacks of named frames that a graph or a table shows.

use std::borrow::Cow;

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::interrupts::Context;
use super::{
    Id, Interner, Line, List, Location, ModuleKind, Profile, Stack, StackEnd, Task, Value, text,
};

#[derive(Clone, Debug)]
pub struct Options {
    pub split: bool,
    pub half: Option<Half>,
    pub interrupts: Interrupts,
    pub group_by: Vec<Group>,
    pub inlined: bool,
    pub lines: bool,
    /// Merge stacks from the leaf.
    pub reverse: bool,
    pub value: Value,
}

impl Default for Options {
    fn default() -> Self {
        let group_by = vec![Group::Container, Group::Process];
        Self {
            split: false,
            half: None,
            interrupts: Interrupts::Split,
            group_by,
            inlined: true,
            lines: false,
            reverse: false,
            value: Value::Cpu,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Half {
    User,
    Kernel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Interrupts {
    /// Under roots of their own
    Split,
    /// On top of the task that they interrupted, as perf draws them
    Inline,
    /// Left out
    Hide,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Group {
    Pod,
    Container,
    Process,
    Pid,
    Thread,
    Cpu,
    None,
}

/// Where the CPU was when a sample was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    User,
    Kernel,
    Softirq,
    Hardirq,
}

impl Mode {
    pub fn of(stack: &Stack) -> Self {
        match stack.interrupt.map(|interrupt| interrupt.context) {
            Some(Context::Softirq(_)) => Self::Softirq,
            Some(Context::Hardirq | Context::Nmi) => Self::Hardirq,
            None if stack.kernel_frames > 0 => Self::Kernel,
            None => Self::User,
        }
    }

    fn root(self) -> &'static str {
        ["[user]", "[kernel]", "[softirq]", "[hardirq]"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Not code: a process, a container, a tower of `--split`.
    Group,
    /// Stands for frames that are missing.
    Gap,
    User,
    /// User code that the compiler put inside its caller.
    Inlined,
    Kernel,
    /// Kernel code in a softirq or hardirq.
    Interrupt,
    /// A function that a JIT compiler made or an interpreter ran.
    Managed,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    /// Safe to print, and free of `;`.
    pub name: String,
    pub kind: Kind,
}

impl Frame {
    pub fn is_code(&self) -> bool {
        !matches!(self.kind, Kind::Group | Kind::Gap)
    }

    /// Its function's name, which is the same whether or not a build inlines it.
    pub fn function(&self) -> String {
        self.name.clone() + if self.kind == Kind::Inlined { "" } else { self.suffix() }
    }

    /// What follows the name in a folded stack.
    pub fn suffix(&self) -> &'static str {
        match self.kind {
            Kind::Kernel | Kind::Interrupt => "_[k]",
            Kind::Inlined => "_[i]",
            Kind::Managed => "_[j]",
            _ => "",
        }
    }
}

/// Outermost first.
pub type Shown = std::rc::Rc<[Id<Frame>]>;

pub struct View {
    pub frames: List<Frame>,
    /// Distinct stacks, each outermost first, with their weights.
    pub stacks: Vec<(Vec<Id<Frame>>, u64)>,
    pub reverse: bool,
}

impl View {
    pub fn of(profile: &Profile, options: &Options) -> Self {
        let by_cpu = options.group_by.contains(&Group::Cpu);
        let mut rows = IndexMap::<_, u64, FxBuildHasher>::default();
        for row in &profile.rows {
            let key = (row.stack, row.task, row.cpu.filter(|_| by_cpu));
            *rows.entry(key).or_default() += profile.weight_as(options.value, row);
        }
        let mut namer = Namer::new(profile, options);
        let mut stacks = IndexMap::<_, u64, FxBuildHasher>::default();
        for ((stack, task, cpu), weight) in rows.into_iter().filter(|(_, weight)| *weight > 0) {
            if let Some(frames) = namer.stack(&profile.stacks[stack], task, cpu) {
                *stacks.entry(frames).or_default() += weight;
            }
        }
        Self {
            frames: namer.frames.into_list(),
            stacks: stacks.into_iter().collect(),
            reverse: options.reverse,
        }
    }

    /// The frames of each row of the profile, or `None` where the view leaves it out.
    pub fn by_row(profile: &Profile, options: &Options) -> (List<Frame>, Vec<Option<Shown>>) {
        let (mut namer, mut known) = (Namer::new(profile, options), FxHashMap::default());
        let by_cpu = options.group_by.contains(&Group::Cpu);
        let shown = |row: &super::Row| {
            (options.value != Value::Cpu || row.off_cpu == 0).then_some(())?;
            let frames =
                || namer.stack(&profile.stacks[row.stack], row.task, row.cpu).map(Shown::from);
            known
                .entry((row.stack, row.task, row.cpu.filter(|_| by_cpu)))
                .or_insert_with(frames)
                .clone()
        };
        let rows = profile.rows.iter().map(shown).collect();
        (namer.frames.into_list(), rows)
    }

    /// A stack's frames in the order that a graph has them, from its root.
    pub fn as_drawn(&self, frames: &[Id<Frame>]) -> impl Iterator<Item = Id<Frame>> {
        (0..frames.len()).filter_map(|level| self.drawn_at(frames, level))
    }

    pub fn drawn_at(&self, frames: &[Id<Frame>], level: usize) -> Option<Id<Frame>> {
        if self.reverse { frames.iter().nth_back(level) } else { frames.get(level) }.copied()
    }

    pub fn total(&self) -> u64 {
        self.stacks.iter().map(|(_, weight)| weight).sum()
    }
}

struct Namer<'a> {
    profile: &'a Profile,
    options: &'a Options,
    frames: Interner<Frame>,
    /// The frames of each location, outermost first: outside an interrupt, and within one.
    known: Vec<[Option<(Kind, Shown)>; 2]>,
    /// The frames of the groups: by task, or `None` for an interrupt that stands apart, and by CPU.
    groups: FxHashMap<(Option<Id<Task>>, Option<u32>), Shown>,
}

impl<'a> Namer<'a> {
    fn new(profile: &'a Profile, options: &'a Options) -> Self {
        Self {
            profile,
            options,
            frames: Interner::default(),
            known: vec![[None, None]; profile.locations.len()],
            groups: FxHashMap::default(),
        }
    }

    /// `None` if the options leave the sample out.
    fn stack(&mut self, stack: &Stack, task: Id<Task>, cpu: Option<u32>) -> Option<Vec<Id<Frame>>> {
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
            match interrupt.context {
                Context::Softirq(Some(vector)) => self.label(&mut out, vector.name(), Kind::Group),
                Context::Nmi => self.label(&mut out, "NMI", Kind::Group),
                _ => {}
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
        for &id in locations.iter().rev() {
            let known = &mut self.known[id.index()][usize::from(kind == Kind::Interrupt)];
            known.take_if(|(other, _)| *other != kind);
            let (_, known) = known.get_or_insert_with(|| {
                let location = &self.profile.locations[id];
                let names = names(self.profile, location, self.options);
                let frame = |(depth, name): (usize, &Cow<str>)| {
                    let kind = match kind {
                        Kind::User if depth > 0 => Kind::Inlined,
                        Kind::User if self.profile.is_managed(location) => Kind::Managed,
                        _ => kind,
                    };
                    self.frames.intern(Frame { name: text::frame(name), kind })
                };
                (kind, names.iter().enumerate().map(frame).collect())
            });
            match **known {
                [only] => out.push(only),
                _ => out.extend_from_slice(known),
            }
        }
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

impl Group {
    pub fn name(self, task: &Task, cpu: Option<u32>) -> Option<String> {
        let container = task.container.as_ref();
        match self {
            Self::Pod => {
                let pod = container?.pod.as_ref()?;
                Some(format!("[pod {}/{}]", pod.namespace, pod.name))
            }
            Self::Container => Some(format!("[container {}]", container?.label())),
            // Another tool's profile has no tasks.
            _ if *task == Task::default() => None,
            Self::Process => Some(task.process.clone()),
            Self::Pid => Some(format!("[pid {}]", task.pid)),
            Self::Thread if task.tid == 0 && task.pid != 0 => Some("[ended threads]".to_owned()),
            Self::Thread => Some(format!("[thread {} {}]", task.thread, task.tid)),
            Self::Cpu => Some(cpu.map_or("[all cpus]".to_owned(), |cpu| format!("[cpu {cpu}]"))),
            Self::None => None,
        }
    }
}
