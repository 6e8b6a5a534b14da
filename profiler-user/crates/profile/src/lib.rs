//! The model of a profile, and pure functions over it. It does no I/O.

pub mod activity;
mod code;
pub mod compare;
pub mod demangle;
pub mod feedback;
pub mod flame;
mod inlined;
pub mod interrupts;
mod list;
pub mod merge;
mod recording;
pub mod rows;
mod runtime_hint;
mod sample_type;
mod service;
mod task;
pub mod text;
mod value;
pub mod view;
pub mod waits;

#[cfg(any(test, feature = "example"))]
pub mod example;

pub use code::{
    DebugInfoError, Function, Line, Listing, Location, Module, ModuleKind, Segment, Unnamed,
};
pub use inlined::{InlineTable, Scope};
pub use list::{Id, Interner, List};
pub use recording::{
    AllocationProbes, Attached, CallGraph, FOLDED_EVENT, Handler, HandlerKind, Overhead, Rate,
    Recording, RuntimeSamples, Warning,
};

pub use runtime_hint::RuntimeHint;
pub use sample_type::{Descriptor, SampleType, SampleTypes, Values};
pub use service::Service;
pub use task::{Container, Labels, Pod, Task, task_key};
pub use value::Value;
pub use waits::{Blocked, SingleWait, Waits, Waker};

use interrupts::Interrupt;

/// The function and the module of the frame that stands for all code of a KVM guest.
pub const GUEST: &str = "[guest]";

/// Everything that a recording learned. Every output is drawn from this and nothing else.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    pub recording: Recording,
    pub modules: List<Module>,
    pub functions: List<Function>,
    pub locations: List<Location>,
    pub stacks: List<Stack>,
    pub tasks: List<Task>,
    pub waits: List<Waits>,
    pub rows: Vec<Row>,
}

/// The samples that share a stack, a thread, a CPU and a slice of time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Row {
    pub stack: Id<Stack>,
    pub task: Id<Task>,
    /// This is `None` once the rows of different CPUs have been merged.
    pub cpu: Option<u32>,
    pub slice: Slice,
    /// How many samples of the perf event the row adds up. It is 0 in a row of another sample type.
    pub samples: u64,
    pub values: Values,
    pub waits: Option<Id<Waits>>,
}

impl Row {
    /// The sum of the samples' periods, in the unit of the perf event. Beside time off the CPU, those of the clock are
    /// scaled to their thread's exact time on the CPU.
    pub fn events(&self) -> u64 {
        self.values[SampleType::Cpu]
    }
}

/// A span of time, in nanoseconds from the start of the recording.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Slice {
    pub start: u64,
    pub length: u64,
}

impl Slice {
    pub fn end(self) -> u64 {
        self.start.saturating_add(self.length)
    }
}

/// A stack, made of interrupt handlers, the kernel code that they interrupted, and the user code.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stack {
    /// The frames, innermost first.
    pub frames: Vec<Id<Location>>,
    /// How many of the frames are the kernel's.
    pub kernel_frames: usize,
    /// Whether the kernel stack lacks its outer frames.
    pub kernel_truncated: bool,
    pub end: StackEnd,
    pub interrupt: Option<Interrupt>,
    /// The instruction that a precise event reported. The stack was taken a moment later, perhaps
    /// in another function, so joining the two could invent a call.
    pub exact: Option<Id<Location>>,
    pub blocked: Option<Blocked>,
}

/// What lies beyond a stack's outermost frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum StackEnd {
    /// There are no more frames: the stack is complete.
    #[default]
    Root,
    /// There are more frames, past the depth limit.
    Truncated,
    /// The walk failed, so the outer frames are unknown.
    Broken,
}

impl StackEnd {
    /// Returns the name of the frame that stands where the missing ones would be.
    pub fn marker(self) -> Option<&'static str> {
        match self {
            Self::Root => None,
            Self::Truncated => Some("[truncated]"),
            Self::Broken => Some("[broken stack]"),
        }
    }
}

impl Profile {
    /// Whether the profile was read from an empty file. Such a profile can be merged with one of
    /// any event.
    pub fn is_blank(&self) -> bool {
        self.rows.is_empty() && self.recording.event == FOLDED_EVENT
    }

    /// Whether a location is in a symbolized function of a JIT compiler or an interpreter.
    pub fn is_managed(&self, location: &Location) -> bool {
        let kind = location.module.map(|id| self.modules[id].kind);
        matches!(kind, Some(ModuleKind::Jit | ModuleKind::Interpreted))
            && !location.lines.is_empty()
    }

    /// Whether a location is one of an interpreter's frames, symbolized or not.
    pub fn is_interpreted(&self, location: &Location) -> bool {
        location.module.is_some_and(|id| self.modules[id].kind == ModuleKind::Interpreted)
    }

    pub fn is_in_libc(&self, location: Id<Location>) -> bool {
        self.locations[location].module.is_some_and(|id| self.modules[id].is_libc())
    }

    /// Returns why a location in `module` is unsymbolized, if it is.
    pub fn why_unnamed(&self, module: Option<Id<Module>>) -> Unnamed {
        module.map_or(Unnamed::OutsideAnyFile, |id| self.modules[id].unnamed)
    }

    /// The number that a row stands for in a graph or a folded file.
    pub fn weight(&self, row: &Row) -> u64 {
        if self.recording.weighs_samples() { row.samples } else { row.events() }
    }

    /// The weight of `row` under any `--value`, in the unit that [`Recording::unit_of`] gives.
    pub fn weight_as(&self, value: Value, row: &Row) -> u64 {
        if value == Value::CPU {
            return self.weight(row);
        }
        let divisor = value.units().display_divisor;
        value.sum(row.values).saturating_add(divisor / 2) / divisor
    }

    /// Returns how many samples of the perf event would have the noise that a row has under `value`.
    pub fn equivalent_samples(&self, value: Value, row: &Row) -> u64 {
        let (recording, units) = (&self.recording, value.units());
        let samples = |sum: u64, period: u64| (sum as f64 / period.max(1) as f64).round() as u64;
        let of_heap = SampleType::HEAP
            .as_chunks()
            .0
            .iter()
            .find(|types: &&[SampleType; 2]| types.map(Value::Of).contains(&value));
        match of_heap {
            _ if value == Value::CPU => row.samples,
            // Objects are sampled by their bytes, and none is sampled twice.
            Some([objects, bytes]) => {
                let interval = recording
                    .allocation_probes
                    .as_ref()
                    .map_or(units.nominal_period, |probes| probes.interval_bytes);
                samples(row.values[*bytes], interval).min(row.values[*objects])
            }
            None => samples(
                value.sum(row.values),
                if recording.is_clock() { recording.period() } else { units.nominal_period },
            ),
        }
    }

    /// Rewrites the rows as if the perf event had sampled `value`, so that a comparison, which
    /// takes its noise from counts of samples, can judge any sample type.
    pub fn resample_as_cpu(&mut self, value: Value) {
        if value == Value::CPU {
            return;
        }
        let resampled = |row: Row| {
            let values = Values::of(SampleType::Cpu, value.sum(row.values));
            Row { samples: self.equivalent_samples(value, &row), values, waits: None, ..row }
        };
        self.rows = self.rows_by_slice().into_iter().map(resampled).collect();
        self.recording.sample_types = SampleTypes::default();
    }

    /// Returns each stack with the summed weight of its rows.
    pub fn stack_weights(&self) -> impl Iterator<Item = (&Stack, u64)> {
        let mut weights = vec![0u64; self.stacks.len()];
        for row in &self.rows {
            weights[row.stack.index()] += self.weight(row);
        }
        self.stacks.iter().zip(weights).filter(|(_, weight)| *weight > 0)
    }
}
