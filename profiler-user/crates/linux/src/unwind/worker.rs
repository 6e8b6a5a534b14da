//! The worker process that compiles unwind tables and looks for interpreters.

use std::os::fd::OwnedFd;

use bpfprof_binary::Image;
use bpfprof_binary::unwind::Compiler;
use bpfprof_runtimes::RuntimeId;
use bpfprof_runtimes::interpreter::InterpreterInFile;
use bpfprof_runtimes::jit::reader::bytes_at;
use lru::LruCache;
use profiler_ebpf::abi::PAGE_BYTES;
use profiler_ebpf::unwind::Rule;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::files::FileVersion;
use crate::worker::{MAX_PARSED_FILES, broker};

pub const SUBCOMMAND: &str = "unwind-worker";

#[derive(Serialize, Deserialize)]
pub(super) enum TableRequest {
    /// Compiles the table of one page of the file that the broker opens. The request comes with that
    /// file's `O_PATH` descriptor.
    Page { key: u64, version: FileVersion, page: u64 },
    /// Looks for an interpreter in the file that the broker opens.
    Interpreter,
    /// Compiles the tables of an arena of JIT code. The broker opens the process's memory.
    Arena { runtime: RuntimeId, start: u64, bytes: u64 },
    /// Removes the files with these keys from the worker's cache, which closes them.
    Close { keys: Vec<u64> },
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct TableResponse {
    /// Each page's rules are sent as bytes, which are quicker to copy than to serialize one by one.
    pages: Vec<ByteBuf>,
    pub interpreter: Option<InterpreterInFile>,
}

impl TableResponse {
    fn with_pages(pages: Vec<Vec<Rule>>) -> Self {
        let pages = pages.iter().map(|rules| ByteBuf::from(bytemuck::cast_slice(rules))).collect();
        Self { pages, interpreter: None }
    }

    /// Returns the rules of each page. The worker is untrusted, so this stops at a malformed page.
    pub fn pages(&self) -> impl Iterator<Item = Vec<Rule>> {
        let pages = self.pages.iter().map(|bytes| bytemuck::pod_collect_to_vec::<_, Rule>(bytes));
        pages.take_while(|rules| {
            rules.len() <= PAGE_BYTES as usize && rules.first().is_some_and(|rule| rule.start == 0)
        })
    }
}

pub fn serve() -> anyhow::Result<()> {
    let mut cache = LruCache::new(MAX_PARSED_FILES);
    crate::worker::serve(|request, fds| {
        handle(request, fds.first(), &mut cache).unwrap_or_default()
    })
}

/// Returns `None` if a file cannot be opened or parsed. The walk then falls back on frame pointers,
/// and the summary counts the samples for which that fails.
fn handle(
    request: TableRequest,
    file: Option<&OwnedFd>,
    cache: &mut LruCache<u64, Compiler>,
) -> Option<TableResponse> {
    let image = || broker::open(&()).and_then(Image::map).ok();
    match request {
        TableRequest::Page { key, version, page } => {
            if !FileVersion::of(file?)?.is_same_size(version) {
                return None;
            }
            let compiler = cache.pop(&key).or_else(|| Compiler::for_host(image()?).ok())?;
            let rules = compiler.page(page);
            cache.put(key, compiler);
            Some(TableResponse::with_pages(vec![rules]))
        }
        TableRequest::Interpreter => Some(TableResponse {
            interpreter: InterpreterInFile::find(&image()?),
            pages: Vec::new(),
        }),
        TableRequest::Arena { runtime, start, bytes } => {
            let arena = bytes_at(&broker::open(&()).ok()?, start, bytes).ok()?;
            runtime.arena_rules(&arena).map(TableResponse::with_pages)
        }
        TableRequest::Close { keys } => {
            keys.iter().for_each(|key| drop(cache.pop(key)));
            None
        }
    }
}
