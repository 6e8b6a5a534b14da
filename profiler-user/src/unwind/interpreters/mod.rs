//! Finds an interpreter whose frames the BPF program can walk. Runs only in the worker.

mod php;

use bpfprof_binary::Image;
use bpfprof_profile::Segment;
use object::{Object, ObjectSymbol};
use profiler_ebpf::tables::Interpreter;
use serde::{Deserialize, Serialize};

use crate::process::Region;

/// An interpreter in a file, wherever that is mapped.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Found {
    language: u32,
    offsets: [u32; 3],
    evaluator_file_offset: u64,
    evaluator_size: u64,
    /// From the evaluator to the state, in memory.
    distance: u64,
}

pub fn find(image: &Image) -> Option<Found> {
    php::find(image)
}

impl Found {
    /// From the exported names of the evaluator and of the struct that has the state.
    fn by_symbols(image: &Image, evaluator: &str, state: &str) -> Option<Self> {
        // Most files have neither, and this shows it without reading each of their symbols.
        memchr::memmem::find(image.section(".dynstr")?.bytes(), state.as_bytes())?;
        let elf = image.elf()?;
        let symbol = |name: &str| {
            elf.dynamic_symbols()
                .find(|it| it.is_definition() && it.name_bytes() == Ok(name.as_bytes()))
        };
        let (evaluator, state) = (symbol(evaluator)?, symbol(state)?);
        Some(Self {
            language: 0,
            offsets: [0; 3],
            evaluator_file_offset: Segment::file_offset(&image.segments(), evaluator.address())?,
            evaluator_size: evaluator.size(),
            distance: state.address().wrapping_sub(evaluator.address()),
        })
    }

    /// `None` unless the region holds the evaluator.
    pub fn within(&self, region: &Region) -> Option<Interpreter> {
        let start = region
            .start
            .checked_add(self.evaluator_file_offset.checked_sub(region.file_offset)?)?;
        let end = start.checked_add(self.evaluator_size).filter(|end| *end <= region.end)?;
        let Self { language, offsets, distance, .. } = *self;
        Some(Interpreter {
            language,
            offsets,
            state: start.wrapping_add(distance),
            evaluator: [start, end],
        })
    }
}
