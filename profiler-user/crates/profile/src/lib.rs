//! The model of a profile, and pure functions over it. It does no I/O.

mod code;
pub mod compare;
pub mod demangle;
pub mod flame;
pub mod interrupts;
mod list;
pub mod merge;
mod recording;
pub mod rows;
pub mod text;
pub mod view;

#[cfg(any(test, feature = "example"))]
pub mod example;

pub use code::{Function, Line, Listing, Location, Module, ModuleKind, Segment, Unnamed};
pub use list::{Id, Interner, List};
pub use recording::{
    Attached, FOLDED_EVENT, Handler, HandlerKind, Overhead, Rate, Recording, Warning,
};

use interrupts::Interrupt;

/// Everything that a recording learned. Every output is drawn from this and nothing else.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    pub recording: Recording,
    pub modules: List<Module>,
    pub functions: List<Function>,
    pub locations: List<Location>,
    pub stacks: List<Stack>,
    pub tasks: List<Task>,
    pub rows: Vec<Row>,
}

/// The samples that share a stack, a thread, a CPU and a slice of time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Row {
    pub stack: Id<Stack>,
    pub task: Id<Task>,
    /// `None` once CPUs have been merged.
    pub cpu: Option<u32>,
    pub slice: Slice,
    pub samples: u64,
    /// The sum of the samples' periods, in the event's unit.
    pub events: u64,
    /// Nanoseconds, for a stack that is blocked. Such a row has no samples and no events.
    pub off_cpu: u64,
}

/// Nanoseconds from the start of the recording.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Slice {
    pub start: u64,
    pub length: u64,
}

/// A whole stack: interrupt handlers, the kernel code that they interrupted, and the user code.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stack {
    /// Innermost first.
    pub frames: Vec<Id<Location>>,
    /// How many of the frames are the kernel's.
    pub kernel_frames: usize,
    /// Whether the kernel half lacks its outer frames.
    pub kernel_truncated: bool,
    pub end: StackEnd,
    pub interrupt: Option<Interrupt>,
    /// The instruction that a precise event blames. The stack was taken a moment later, perhaps in
    /// another function, so joining the two could invent a call.
    pub exact: Option<Id<Location>>,
    pub blocked: Option<Blocked>,
}

/// Why a thread was off the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Blocked {
    Sleeping,
    Waiting,
}

impl Blocked {
    pub const ALL: [Self; 2] = [Self::Sleeping, Self::Waiting];

    /// The frame on top of its stack.
    pub fn marker(self) -> &'static str {
        ["[sleeping]", "[waiting for CPU]"][self as usize]
    }
}

/// Which time a graph shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Value {
    /// On the CPU
    #[default]
    Cpu,
    /// Asleep, or waiting for a CPU
    OffCpu,
    /// Both
    Wall,
}

impl Value {
    pub const ALL: [Self; 3] = [Self::Cpu, Self::OffCpu, Self::Wall];
}

/// What lies beyond a stack's outermost frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum StackEnd {
    /// Nothing: the stack is whole.
    #[default]
    Root,
    /// Frames past the depth limit.
    Truncated,
    /// Unknown: the walk failed.
    Broken,
}

impl StackEnd {
    /// The frame that stands where the missing ones would be.
    pub fn marker(self) -> Option<&'static str> {
        match self {
            Self::Root => None,
            Self::Truncated => Some("[truncated]"),
            Self::Broken => Some("[broken stack]"),
        }
    }
}

/// A thread, as it was when it was sampled.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Task {
    pub pid: u32,
    /// 0 once a process's threads have been merged.
    pub tid: u32,
    pub process: String,
    pub thread: String,
    /// The file name of the process's executable.
    pub executable: String,
    pub cgroup: String,
    pub container: Option<Container>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Container {
    pub id: String,
    /// Empty if the runtime's state gave none.
    pub name: String,
    pub pod: Option<Pod>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
}

impl Container {
    /// The id as the runtimes' own tools abbreviate it.
    pub fn short_id(&self) -> &str {
        let is_hash = self.id.len() == 64 && self.id.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_hash { &self.id[..12] } else { &self.id }
    }

    pub fn name_or_id(&self) -> &str {
        if self.name.is_empty() { self.short_id() } else { &self.name }
    }

    /// What a person would call it.
    pub fn label(&self) -> String {
        let name = self.name_or_id();
        match &self.pod {
            Some(pod) => format!("{}/{}/{name}", pod.namespace, pod.name),
            None => name.to_owned(),
        }
    }
}

impl Profile {
    /// Whether it comes from a file with nothing in it, which goes with a profile of any event.
    pub fn is_blank(&self) -> bool {
        self.rows.is_empty() && self.recording.event == FOLDED_EVENT
    }

    /// Whether it is a named function of a managed runtime.
    pub fn is_managed(&self, location: &Location) -> bool {
        let kind = location.module.map(|id| self.modules[id].kind);
        matches!(kind, Some(ModuleKind::Jit | ModuleKind::Interpreted))
            && !location.lines.is_empty()
    }

    /// The number that a row stands for in a graph or a folded file.
    pub fn weight(&self, row: &Row) -> u64 {
        if self.recording.weighs_samples() { row.samples } else { row.events }
    }

    /// The same for any value. The other two are in microseconds.
    pub fn weight_as(&self, value: Value, row: &Row) -> u64 {
        match value {
            Value::Cpu => self.weight(row),
            Value::OffCpu => (row.off_cpu + 500) / 1000,
            Value::Wall => row.off_cpu.saturating_add(row.events).saturating_add(500) / 1000,
        }
    }

    /// The summed weight of each stack.
    pub fn stack_weights(&self) -> impl Iterator<Item = (&Stack, u64)> {
        let mut weights = vec![0u64; self.stacks.len()];
        for row in &self.rows {
            weights[row.stack.index()] += self.weight(row);
        }
        self.stacks.iter().zip(weights).filter(|(_, weight)| *weight > 0)
    }
}
