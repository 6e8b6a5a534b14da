//! The symbolizer as a host of the pipeline uses it.

use std::sync::Arc;

use bpfprof_pipeline::{FileId, SymbolResponse};

use super::protocol::SymbolizeResult;
use super::{SymbolSource, SymbolizeJob, Symbolizer};
use crate::files::HeldFile;
use crate::worker::StoppingWorker;

pub struct SymbolQueue {
    /// This is `None` once it has been stopped.
    symbolizer: Option<Symbolizer>,
    /// The results that were collected then.
    last: Vec<(SymbolizeJob, SymbolizeResult)>,
}

impl SymbolQueue {
    pub fn new(symbolizer: Symbolizer) -> Self {
        Self { symbolizer: Some(symbolizer), last: Vec::new() }
    }

    pub fn submit(&self, file: Arc<HeldFile>, file_offsets: Vec<u64>) {
        if let Some(symbolizer) = &self.symbolizer {
            symbolizer.submit(SymbolizeJob {
                key: file.id.0,
                subject: SymbolSource::Mapped(file),
                file_offsets,
            });
        }
    }

    /// Has the worker close its copies of these files.
    pub fn forget(&self, files: &[FileId]) {
        if let Some(symbolizer) = self.symbolizer.as_ref().filter(|_| !files.is_empty()) {
            symbolizer.forget(files.iter().map(|file| file.0).collect());
        }
    }

    pub fn evict_cold(&self) {
        self.symbolizer.iter().for_each(Symbolizer::evict_cold);
    }

    pub fn take(&mut self) -> Vec<SymbolResponse> {
        let results = self
            .symbolizer
            .as_ref()
            .map_or_else(|| std::mem::take(&mut self.last), Symbolizer::ready);
        let response = |(job, result): (SymbolizeJob, _)| SymbolResponse {
            file: FileId(job.key),
            offsets: job.file_offsets.len(),
            result,
        };
        results.into_iter().map(response).collect()
    }

    /// Waits for the remaining symbols, which the next [`Self::take`] returns.
    pub fn stop(&mut self) -> StoppingWorker {
        let worker;
        (self.last, worker) = self.symbolizer.take().map(Symbolizer::finish).unwrap_or_default();
        worker
    }
}
