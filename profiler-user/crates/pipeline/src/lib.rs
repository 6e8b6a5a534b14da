//! Turns a stream of events into symbolized samples. A sample passes each stage once, in this order:
//!
//! | stage | module | what it does |
//! |---|---|---|
//! | ingest | `pipeline` | Polls an [`EventSource`], and has the [`Host`] open newly mapped files |
//! | reorder | `reorder` | Puts the events of all CPUs in the order of their times |
//! | address spaces | [`address_space`] | Gives the sample its process's mappings of that moment |
//! | kernel stack | [`kernel`] | Symbolizes the kernel frames, and finds the interrupt among them |
//! | unwind | [`unwind`] | Finishes the walks that the BPF program could not, and has the runtimes' new [`functions`] read |
//! | symbolize | `symbolize` | Waits for JIT symbols, and turns user addresses into locations |
//! | sink | [`SampleSink`] | Stores the sample. [`Aggregator`] adds samples up into a profile |
//!
//! This crate makes no system call and reads no clock. All that it needs from outside comes through
//! the source and the host, so it runs the same on a live kernel and on saved input.

pub mod address_space;
mod aggregate;
pub mod blocked;
mod completeness;
mod event;
pub mod functions;
mod host;
pub mod kernel;
mod pipeline;
pub mod read_ahead;
mod reorder;
mod sample;
mod service_name;
mod sink;
mod symbolize;
#[cfg(test)]
mod tests;
pub mod unwind;
mod waits;

pub use aggregate::{Aggregator, AggregatorOptions, AllocationAggregator, ProbePause, TaskCgroup};
pub use completeness::{StackFinisher, WalkOutcome};
pub use event::{Event, EventSource, FileKey, Mapping, ProcessScan};
pub use host::{
    FileId, Host, JitModule, JitProcessId, JitSymbols, MappedFile, RuntimeLabel, SymbolResponse,
};
pub use pipeline::{EndedInterval, FileUse, Findings, Pipeline, PipelineOptions};
pub use sample::{CopiedMemory, RawSample, RuntimeStack, StackSnapshot};
pub use service_name::{ServiceFacts, ServiceName};
pub use sink::{Sample, SampleSink, SampleStack, SampledTask};
pub use waits::{SampledWait, ThreadListing};
