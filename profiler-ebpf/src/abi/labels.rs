//! Where a process keeps the labels of what its threads are doing, and the record that has one sample's.

use bytemuck::{Pod, Zeroable};

use crate::unwind::VariablePath;

/// The capacity of the `LABEL_SOURCES` map.
pub const MAX_LABELLED_PROCESSES: u32 = 1024;
/// Of a goroutine's labels, this many are read.
pub const MAX_LABELS: usize = 16;
pub const MAX_KEY_BYTES: usize = 64;
pub const MAX_VALUE_BYTES: usize = 128;

/// The values of [`GoLabels::form`].
pub mod go_label_form {
    /// The process has no goroutines with labels.
    pub const NONE: u32 = 0;
    /// Up to Go 1.23, the labels are a `map[string]string`.
    pub const MAP: u32 = 1;
    pub const SLICE: u32 = 2;
}

/// How to find the pprof labels of the goroutine that a thread runs.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct GoLabels {
    pub form: u32,
    /// The offset of `labels` in the runtime's struct `g`.
    pub offset: u32,
    /// On x86-64, the offset from the thread pointer of the pointer to the present `g`. arm64 has that in a register.
    pub goroutine: u64,
}

/// A value of the `LABEL_SOURCES` map, whose key is a pid.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct LabelSources {
    /// See [`super::Generation::process_key`].
    pub process_key: u64,
    pub go: GoLabels,
    /// Nonzero if the process has `trace_context`.
    pub has_trace_context: u64,
    /// The thread-local variable that points to a thread's OpenTelemetry context.
    pub trace_context: VariablePath,
}

/// A key and its value. Each length is that of the whole text, of which only the start may be here.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Label {
    pub key_length: u64,
    pub value_length: u64,
    pub key: [u8; MAX_KEY_BYTES],
    pub value: [u8; MAX_VALUE_BYTES],
}

/// The start of the record that OpenTelemetry's thread context points to.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TraceContext {
    pub trace_id: [u8; 16],
    pub span_id: [u8; 8],
    /// This is 1 unless the thread is changing the record, or has no span.
    pub valid: u8,
    pub flags: u8,
}

/// The start of the record that comes before a sample with labels. The [`Label`]s follow it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct LabelsHeader {
    pub kind: u8,
    pub count: u8,
    pub trace: TraceContext,
    pub padding: [u8; 4],
    /// The time of the sample that the labels belong to.
    pub time: u64,
}
