//! Turns a profile into the stacks of named frames that a graph or a table shows.

mod costs;
mod frame_builder;
mod script_frames;
mod tree;

use indexmap::IndexMap;
use regex::Regex;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::interrupts::Context;
use super::{Id, List, Profile, Stack, Task, Value};
pub use costs::{costs, costs_with_waits, hottest};
use frame_builder::FrameBuilder;
pub use frame_builder::{function_name, name_with_offset, names};
pub use script_frames::{Frames, dispatch_frames, evaluators};
pub use tree::{TreeNode, tree};

#[derive(Clone, Debug)]
pub struct ViewOptions {
    pub split: bool,
    pub only: Option<StackPart>,
    pub interrupts: Interrupts,
    pub group_by: Vec<Group>,
    pub inlined: bool,
    pub lines: bool,
    /// Whether to show code that has no symbol by the start of its function, and not by its file alone.
    pub offsets: bool,
    pub frames: Frames,
    /// A frame of code that matches one of these is left out.
    pub hidden: Vec<Regex>,
    /// Whether to merge stacks from the leaf instead of from the root.
    pub reverse: bool,
    pub value: Value,
    pub waits: WaitFrames,
}

impl Default for ViewOptions {
    fn default() -> Self {
        let group_by = vec![Group::Container, Group::Process];
        Self {
            split: false,
            only: None,
            interrupts: Interrupts::Split,
            group_by,
            inlined: true,
            lines: false,
            offsets: false,
            frames: Frames::Mixed,
            hidden: Vec::new(),
            reverse: false,
            value: Value::CPU,
            waits: WaitFrames::WithWaker,
        }
    }
}

/// Where the stack of a wait ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitFrames {
    /// The call that blocked is the last frame of code, and so has the wait as its self time.
    UpToCall,
    WithoutWaker,
    WithWaker,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StackPart {
    User,
    Kernel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Interrupts {
    /// Under roots of their own
    Split,
    /// On top of the task that they interrupted, as perf draws them
    Inline,
    /// Left out
    Hide,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Group {
    Pod,
    Container,
    Process,
    Pid,
    Thread,
    Cpu,
    /// The value that [`Task::label`] gives for this key.
    Label(String),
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

    pub fn root(self) -> &'static str {
        ["[user]", "[kernel]", "[softirq]", "[hardirq]"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FrameKind {
    /// A frame that groups stacks and is not code: a process, a container, or a root of `--split`.
    Group,
    /// A marker that stands for missing frames.
    Gap,
    User,
    /// User code that the compiler inlined into its caller.
    Inlined,
    Kernel,
    /// Kernel code in a softirq or hardirq.
    Interrupt,
    /// A function that a JIT compiler made or an interpreter ran.
    Managed,
    /// A marker that says why a thread was off the CPU, or who woke it.
    Waiting,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    /// The name, which is safe to print and has no `;`.
    pub name: String,
    pub kind: FrameKind,
}

impl Frame {
    pub fn is_code(&self) -> bool {
        !matches!(self.kind, FrameKind::Group | FrameKind::Gap | FrameKind::Waiting)
    }

    /// Whether a pattern matches the frame's name, with or without its suffix.
    pub fn matches(&self, patterns: &[Regex]) -> bool {
        patterns
            .iter()
            .any(|pattern| pattern.is_match(&self.name) || pattern.is_match(&self.folded()))
    }

    /// Returns the name of the frame's function, which is the same whether or not a build inlines
    /// it.
    pub fn function(&self) -> String {
        if self.kind == FrameKind::Inlined { self.name.clone() } else { self.folded() }
    }

    /// Returns the name as a folded stack spells it.
    pub fn folded(&self) -> String {
        self.name.clone() + self.suffix()
    }

    /// Returns what follows the name in a folded stack, such as `_[k]`.
    pub fn suffix(&self) -> &'static str {
        match self.kind {
            FrameKind::Kernel | FrameKind::Interrupt => "_[k]",
            FrameKind::Inlined => "_[i]",
            FrameKind::Managed => "_[j]",
            _ => "",
        }
    }
}

/// The frames of one stack, outermost first.
pub type FrameList = std::rc::Rc<[Id<Frame>]>;

pub struct FoldedStacks {
    pub frames: List<Frame>,
    /// Distinct stacks, each outermost first, with their weights.
    pub stacks: Vec<(Vec<Id<Frame>>, u64)>,
    pub reverse: bool,
}

impl FoldedStacks {
    pub fn of(profile: &Profile, options: &ViewOptions) -> Self {
        let by_cpu = options.group_by.contains(&Group::Cpu);
        let mut rows =
            IndexMap::<_, u64, _>::with_capacity_and_hasher(profile.stacks.len(), FxBuildHasher);
        for row in &profile.rows {
            let key = (row.stack, row.task, row.cpu.filter(|_| by_cpu), profile.waker_of(row));
            *rows.entry(key).or_default() += profile.weight_as(options.value, row);
        }
        let mut frame_builder = FrameBuilder::new(profile, options);
        let mut stacks = IndexMap::<_, u64, _>::with_capacity_and_hasher(rows.len(), FxBuildHasher);
        for ((stack, task, cpu, waker), weight) in
            rows.into_iter().filter(|(_, weight)| *weight > 0)
        {
            if let Some(frames) = frame_builder.stack(&profile.stacks[stack], task, cpu, waker) {
                *stacks.entry(frames).or_default() += weight;
            }
        }
        Self {
            frames: frame_builder.frames.into_list(),
            stacks: stacks.into_iter().collect(),
            reverse: options.reverse,
        }
    }

    /// Returns all frames, and the stack of each row of the profile. A row that the options leave
    /// out has `None`.
    pub fn by_row(
        profile: &Profile,
        options: &ViewOptions,
    ) -> (List<Frame>, Vec<Option<FrameList>>) {
        let (mut frame_builder, mut known) =
            (FrameBuilder::new(profile, options), FxHashMap::default());
        let by_cpu = options.group_by.contains(&Group::Cpu);
        let shown = |row: &super::Row| {
            if options.value == Value::CPU && row.samples == 0 && row.events() == 0 {
                return None;
            }
            let frames = || {
                frame_builder
                    .stack(&profile.stacks[row.stack], row.task, row.cpu, profile.waker_of(row))
                    .map(FrameList::from)
            };
            known
                .entry((row.stack, row.task, row.cpu.filter(|_| by_cpu), profile.waker_of(row)))
                .or_insert_with(frames)
                .clone()
        };
        let rows = profile.rows.iter().map(shown).collect();
        (frame_builder.frames.into_list(), rows)
    }

    /// Returns a stack's frames in the order in which a graph draws them, starting at its root.
    pub fn as_drawn(&self, frames: &[Id<Frame>]) -> impl Iterator<Item = Id<Frame>> {
        (0..frames.len()).filter_map(|level| self.drawn_at(frames, level))
    }

    pub fn drawn_at(&self, frames: &[Id<Frame>], level: usize) -> Option<Id<Frame>> {
        if self.reverse { frames.iter().nth_back(level) } else { frames.get(level) }.copied()
    }

    /// Returns each frame's position in the order of their names, which is how a graph orders neighbors.
    pub fn frame_ranks(&self) -> Vec<u32> {
        self.frames.ranks(|frame| (frame.name.as_str(), frame.kind as u8))
    }

    pub fn total(&self) -> u64 {
        self.stacks.iter().map(|(_, weight)| weight).sum()
    }
}

impl Group {
    pub const FIXED: [Self; 7] =
        [Self::Pod, Self::Container, Self::Process, Self::Pid, Self::Thread, Self::Cpu, Self::None];

    /// Returns the group as `--group-by` spells it.
    pub fn word(&self) -> String {
        let fixed = match self {
            Self::Pod => "pod",
            Self::Container => "container",
            Self::Process => "process",
            Self::Pid => "pid",
            Self::Thread => "thread",
            Self::Cpu => "cpu",
            Self::Label(key) => return format!("label:{key}"),
            Self::None => "none",
        };
        fixed.into()
    }

    pub fn name(&self, task: &Task, cpu: Option<u32>) -> Option<String> {
        let container = task.container.as_ref();
        match self {
            Self::Pod => {
                let pod = container?.pod.as_ref()?;
                Some(format!("[pod {}/{}]", pod.namespace, pod.name))
            }
            Self::Container => Some(format!("[container {}]", container?.label())),
            Self::Label(key) => Some(match task.label(key) {
                Some(value) => format!("[{key}={value}]"),
                None => format!("[no {key}]"),
            }),
            _ if task.is_anonymous() => None,
            Self::Process => Some(task.process.clone()),
            Self::Pid => Some(format!("[pid {}]", task.pid)),
            Self::Thread if task.tid == 0 && task.pid != 0 => Some("[ended threads]".to_owned()),
            Self::Thread => Some(format!("[thread {} {}]", task.thread, task.tid)),
            Self::Cpu => Some(cpu.map_or("[all cpus]".to_owned(), |cpu| format!("[cpu {cpu}]"))),
            Self::None => None,
        }
    }
}

#[test]
fn a_row_of_another_tools_heap_profile_counts_as_samples_too() {
    let mut profile = crate::example::profile(&[("p;f", 3)]);
    profile.rows[0].values[crate::SampleType::AllocatedBytes] = 4096;
    assert!(FoldedStacks::by_row(&profile, &ViewOptions::default()).1[0].is_some());
}
