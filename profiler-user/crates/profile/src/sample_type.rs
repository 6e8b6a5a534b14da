//! The kinds of value that a row can hold.
//!
//! A new kind of sample needs a variant of [`SampleType`], its entry in [`SampleType::ALL`] and its
//! [`Descriptor`], all in this file. Views, merging, comparison, the readers and the writers work
//! from the descriptors.

use std::ops::{Index, IndexMut};

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A quantity that samples measure, as in pprof's `sample_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SampleType {
    /// The sum of the samples' periods, in the unit of the perf event. Every profile has it.
    Cpu,
    /// Nanoseconds for which a thread was blocked.
    OffCpu,
    /// Estimates of what was requested of the heap.
    AllocatedObjects,
    AllocatedBytes,
    /// The part of that which had not been freed when the recording ended.
    RetainedObjects,
    RetainedBytes,
}

/// Everything that differs between sample types.
pub struct Descriptor {
    /// The type's name in a pprof file. It is stored, so it must never change.
    pub pprof_type: &'static str,
    /// The unit of the values in rows and in a pprof file.
    pub pprof_unit: &'static str,
    /// The word that `--value` takes.
    pub value_name: &'static str,
    /// The help for that word.
    pub help: &'static str,
    /// What the type measures, as a phrase for messages.
    pub title: &'static str,
    /// The option of `record` that collects the type.
    pub record_option: &'static str,
    /// The unit of the weights in graphs and tables.
    pub display_unit: &'static str,
    /// How many of `pprof_unit` make one `display_unit`.
    pub display_divisor: u64,
    /// How many of `pprof_unit` count as one sample in a comparison. Time is counted at the
    /// recording's own period instead, if the recording sampled the clock.
    pub nominal_period: u64,
}

const ALLOCATED_BYTES: Descriptor = Descriptor {
    pprof_type: "alloc_space",
    pprof_unit: "bytes",
    value_name: "allocated",
    help: "Bytes that were allocated",
    title: "allocations",
    record_option: "--alloc",
    display_unit: "bytes",
    display_divisor: 1,
    nominal_period: 512 << 10,
};

const RETAINED_BYTES: Descriptor = Descriptor {
    pprof_type: "inuse_space",
    value_name: "retained",
    help: "Bytes that were allocated and never freed",
    title: "a record of every free",
    record_option: "--alloc, and with --alloc-limit none if the probes reach their limit",
    ..ALLOCATED_BYTES
};

impl SampleType {
    /// Every type, in the order of the variants.
    /// A BPF probe gives the type of its samples as a position in this list.
    pub const ALL: [Self; 6] = [
        Self::Cpu,
        Self::OffCpu,
        Self::AllocatedObjects,
        Self::AllocatedBytes,
        Self::RetainedObjects,
        Self::RetainedBytes,
    ];
    /// The types of a heap profile, in pprof's usual order.
    pub const HEAP: [Self; 4] =
        [Self::AllocatedObjects, Self::AllocatedBytes, Self::RetainedObjects, Self::RetainedBytes];

    pub const fn descriptor(self) -> &'static Descriptor {
        match self {
            // These are the clock's names and units. `Recording` supplies those of other events.
            Self::Cpu => &Descriptor {
                pprof_type: "cpu",
                pprof_unit: "nanoseconds",
                value_name: "cpu",
                help: "On the CPU",
                title: "time on the CPU",
                record_option: "-e cpu-clock",
                display_unit: "nanoseconds",
                display_divisor: 1,
                nominal_period: 10_000_000,
            },
            Self::OffCpu => &Descriptor {
                pprof_type: "off_cpu",
                pprof_unit: "nanoseconds",
                value_name: "off-cpu",
                help: "Asleep, or waiting for a CPU",
                title: "time off the CPU",
                record_option: "--off-cpu",
                display_unit: "microseconds",
                display_divisor: 1000,
                nominal_period: 10_000_000,
            },
            Self::AllocatedObjects => &Descriptor {
                pprof_type: "alloc_objects",
                pprof_unit: "count",
                value_name: "allocated-objects",
                help: "The number of allocations",
                display_unit: "allocations",
                ..ALLOCATED_BYTES
            },
            Self::AllocatedBytes => &ALLOCATED_BYTES,
            Self::RetainedObjects => &Descriptor {
                pprof_type: "inuse_objects",
                pprof_unit: "count",
                value_name: "retained-objects",
                help: "The number of allocations that were never freed",
                display_unit: "allocations",
                ..RETAINED_BYTES
            },
            Self::RetainedBytes => &RETAINED_BYTES,
        }
    }

    /// The type that counts the things whose sizes this one adds up.
    pub fn count_type(self) -> Option<Self> {
        match self {
            Self::AllocatedBytes => Some(Self::AllocatedObjects),
            Self::RetainedBytes => Some(Self::RetainedObjects),
            _ => None,
        }
    }

    /// The types that a recording has only on request: all but [`Self::Cpu`].
    pub fn optional() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|sample_type| *sample_type != Self::Cpu)
    }
}

/// A row's value for each sample type. Index it with a [`SampleType`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Values([u64; SampleType::ALL.len()]);

impl Values {
    /// Holds `value` for `sample_type`, and zero for every other type.
    pub fn of(sample_type: SampleType, value: u64) -> Self {
        let mut values = Self::default();
        values[sample_type] = value;
        values
    }
}

impl Index<SampleType> for Values {
    type Output = u64;
    fn index(&self, sample_type: SampleType) -> &u64 {
        &self.0[sample_type as usize]
    }
}

impl IndexMut<SampleType> for Values {
    fn index_mut(&mut self, sample_type: SampleType) -> &mut u64 {
        &mut self.0[sample_type as usize]
    }
}

/// The set of sample types that a recording collected. It always contains [`SampleType::Cpu`].
///
/// It is stored as one boolean for each optional type, under the type's pprof name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SampleTypes([bool; SampleType::ALL.len()]);

impl SampleTypes {
    pub fn contains(self, sample_type: SampleType) -> bool {
        sample_type == SampleType::Cpu || self.0[sample_type as usize]
    }

    pub fn iter(self) -> impl Iterator<Item = SampleType> {
        SampleType::ALL.into_iter().filter(move |sample_type| self.contains(*sample_type))
    }

    pub fn intersection(self, other: Self) -> Self {
        self.iter().filter(|sample_type| other.contains(*sample_type)).collect()
    }
}

impl FromIterator<SampleType> for SampleTypes {
    fn from_iter<I: IntoIterator<Item = SampleType>>(sample_types: I) -> Self {
        let mut set = Self::default();
        for sample_type in sample_types {
            // The flag of `Cpu` stays clear, so that equal sets compare equal.
            set.0[sample_type as usize] = sample_type != SampleType::Cpu;
        }
        set
    }
}

impl Serialize for SampleTypes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(
            SampleType::optional().map(|sample_type| {
                (sample_type.descriptor().pprof_type, self.contains(sample_type))
            }),
        )
    }
}

impl<'de> Deserialize<'de> for SampleTypes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(SampleTypesVisitor)
    }
}

struct SampleTypesVisitor;

impl<'de> Visitor<'de> for SampleTypesVisitor {
    type Value = SampleTypes;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a boolean for each sample type")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<SampleTypes, A::Error> {
        let mut set = SampleTypes::default();
        while let Some(key) = map.next_key::<String>()? {
            match SampleType::optional().find(|known| known.descriptor().pprof_type == key) {
                Some(sample_type) => set.0[sample_type as usize] = map.next_value()?,
                // A later release may store keys that this one does not know.
                None => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(set)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    use crate::Recording;

    #[test]
    fn the_list_of_types_is_in_the_order_of_the_variants() {
        assert!(SampleType::ALL.iter().map(|listed| *listed as usize).eq(0..SampleType::ALL.len()));
    }

    #[test]
    fn a_recording_stores_its_types_as_booleans_and_skips_unknown_keys() {
        let stored = r#"{"has_target":true,"off_cpu":true,"from_a_later_release":[1]}"#;
        let recording: Recording = serde_json::from_str(stored).unwrap();
        assert!(recording.sample_types.iter().eq([SampleType::Cpu, SampleType::OffCpu]));
        let json = serde_json::to_string(&recording).unwrap();
        assert!(json.contains(r#""has_target":true,"off_cpu":true,"#), "{json}");
        assert!(!json.contains("unwind_errors"), "{json}");
    }
}
