//! The choices of `--value`, each of which shows one or more sample types.

use crate::{Descriptor, SampleType, Values};

/// A choice of `--value`: the quantity that weights the stacks of a graph or a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    Of(SampleType),
    /// Wall-clock time: the sum of time on and off the CPU.
    Wall,
}

impl Value {
    pub const CPU: Self = Self::Of(SampleType::Cpu);
    pub const OFF_CPU: Self = Self::Of(SampleType::OffCpu);
    pub const ALLOCATED: Self = Self::Of(SampleType::AllocatedBytes);

    pub fn all() -> impl Iterator<Item = Self> {
        SampleType::ALL.into_iter().map(Self::Of).chain([Self::Wall])
    }

    /// The word that `--value` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Of(sample_type) => sample_type.descriptor().value_name,
            Self::Wall => "wall",
        }
    }

    pub fn help(self) -> &'static str {
        match self {
            Self::Of(sample_type) => sample_type.descriptor().help,
            Self::Wall => "Time both on and off the CPU",
        }
    }

    /// The sample types whose values are added up.
    pub fn sample_types(&self) -> &[SampleType] {
        match self {
            Self::Of(sample_type) => std::slice::from_ref(sample_type),
            Self::Wall => &[SampleType::Cpu, SampleType::OffCpu],
        }
    }

    /// The descriptor that gives the units of the sum.
    pub fn units(self) -> &'static Descriptor {
        match self {
            Self::Of(sample_type) => sample_type.descriptor(),
            Self::Wall => SampleType::OffCpu.descriptor(),
        }
    }

    /// Whether the weights are lengths of time. Those of the CPU are counts of samples or of events.
    pub fn is_time(self) -> bool {
        self != Self::CPU && self.units().pprof_unit == "nanoseconds"
    }

    pub fn is_of_heap(self) -> bool {
        self.sample_types().iter().any(|sample_type| SampleType::HEAP.contains(sample_type))
    }

    pub fn has_waits(self) -> bool {
        self.sample_types().contains(&SampleType::OffCpu)
    }

    /// Adds up those of a row's `values` that this choice shows, in their stored unit.
    pub fn sum(self, values: Values) -> u64 {
        self.sample_types()
            .iter()
            .fold(0, |sum, sample_type| sum.saturating_add(values[*sample_type]))
    }
}
