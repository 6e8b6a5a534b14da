//! The worker process that compiles unwind tables, looks for runtimes and reads their functions.

use std::cell::OnceCell;
use std::fs::File;
use std::hash::BuildHasher;
use std::os::unix::fs::FileExt;

use bpfprof_binary::Image;
use bpfprof_binary::unwind::{Compiler, HOST_ISA, generated};
use bpfprof_pipeline::functions;
use bpfprof_pipeline::read_ahead::{PausedWalk, read_ahead};
use bpfprof_runtimes::inspect::{FoundLabels, InspectedProcess, Inspection, MappedBinary};
use bpfprof_runtimes::jit::reader::bytes_at;
use bpfprof_runtimes::{RuntimeId, ScriptFunction, SourceCache};
use lru::LruCache;
use profiler_ebpf::abi::{PAGE_BYTES, SNAPSHOT_PAGE_BYTES};
use profiler_ebpf::unwind::{Isa, Memory, RuleRow};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::files::FileVersion;
use crate::worker::{MAX_PARSED_FILES, broker};

pub const SUBCOMMAND: &str = "unwind-worker";

#[derive(Serialize, Deserialize)]
pub(super) enum TableRequest {
    /// Compiles the table of one page of the file that the broker opens.
    Page { file: TableFile, page: u64 },
    /// Reads the code before an offset of such a file.
    FileCode { file: TableFile, offset: u64 },
    /// Reads eight bytes of a process's code.
    LiveCode { address: u64 },
    /// Reads one page of a process's memory.
    LivePage { start: u64 },
    /// Infers the table of the page at the address `page` from a process's memory, unless that has the hash of last time.
    Generated { start: u64, bytes: u64, page: u64, known_hash: Option<u64> },
    /// Looks for a runtime in a binary, of which a process has mapped the code from `file_offset` on
    /// at `start`. The broker opens each [`ProcessFile`].
    Inspect { start: u64, file_offset: u64 },
    /// Looks in such a binary for the places where the process keeps labels.
    FindLabels { start: u64, file_offset: u64 },
    /// Reads functions from a process's memory, given the bytes of each one's instance and frame.
    Functions { frames: Vec<[ByteBuf; 2]>, keep_code: bool },
    /// Reads what a [`PausedWalk`], given by its bytes, needs from a process's memory.
    ReadAhead { walk: ByteBuf, stack: Vec<(u64, ByteBuf)> },
    /// Compiles the tables of an arena of JIT code. The broker opens the process's memory.
    Arena { runtime: RuntimeId, start: u64, bytes: u64 },
    /// Removes the files with these keys from the worker's cache, which closes them.
    Close { keys: Vec<u64> },
}

#[derive(Serialize, Deserialize)]
pub(super) struct TableFile {
    pub key: u64,
    pub version: FileVersion,
    /// A file of the other architecture has no tables.
    pub is_arm64: bool,
}

/// What the worker asks its broker for, when it looks into a process.
#[derive(Serialize, Deserialize)]
pub(super) enum ProcessFile {
    Memory,
    Binary,
    /// One of the files that may be the process's libc.
    Libc(usize),
    /// The PDB file beside the DLL that is mapped at this address.
    Pdb(u64),
}

/// The process of the present request. Its memory is opened only if it is needed.
#[derive(Default)]
pub(crate) struct LiveProcess(OnceCell<Option<File>>);

impl LiveProcess {
    pub fn with_memory(memory: File) -> Self {
        Self(Some(memory).into())
    }
}

impl Memory for LiveProcess {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        // The caller treats memory that cannot be opened like memory that is not mapped.
        let memory = self.0.get_or_init(|| broker::open(&ProcessFile::Memory).ok());
        memory.as_ref()?.read_exact_at(into, address).ok()
    }
}

impl InspectedProcess for LiveProcess {
    fn libc_files(&mut self) -> Vec<Image> {
        // The broker refuses the index after the last. A file that is not ELF is not a libc.
        let files = (0..).map_while(|index| broker::open(&ProcessFile::Libc(index)).ok());
        files.flat_map(Image::map).collect()
    }

    fn pdb_file(&mut self, address: u64) -> Option<File> {
        // Most DLLs have none, and their methods have no lines.
        broker::open(&ProcessFile::Pdb(address)).ok()
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct TableResponse {
    /// Each page's rules are sent as bytes, which are quicker to copy than to serialize one by one.
    pages: Vec<ByteBuf>,
    pub code: Option<u64>,
    pub hash: u64,
    pub inspection: Option<Inspection>,
    pub labels: Option<FoundLabels>,
    pub functions: Vec<Option<ScriptFunction>>,
    pub memory: Vec<(u64, ByteBuf)>,
}

impl TableResponse {
    fn with_pages(pages: Vec<Vec<RuleRow>>) -> Self {
        let pages = pages.iter().map(|rules| ByteBuf::from(bytemuck::cast_slice(rules))).collect();
        Self { pages, ..Self::default() }
    }

    /// Returns the rules of each page. The worker is untrusted, so this stops at a malformed page.
    pub fn pages(&self) -> impl Iterator<Item = Vec<RuleRow>> {
        let pages =
            self.pages.iter().map(|bytes| bytemuck::pod_collect_to_vec::<_, RuleRow>(bytes));
        pages.take_while(|rules| {
            rules.len() <= PAGE_BYTES as usize && rules.first().is_some_and(|rule| rule.start == 0)
        })
    }
}

pub fn serve() -> anyhow::Result<()> {
    let (mut cache, mut sources) = (LruCache::new(MAX_PARSED_FILES), SourceCache::default());
    crate::worker::serve(|request, _| handle(request, &mut cache, &mut sources).unwrap_or_default())
}

/// Returns `None` if the file has changed its size since it was mapped, so that its rules would be of other code.
fn compiler(
    TableFile { key, version, is_arm64 }: TableFile,
    cache: &mut LruCache<u64, Compiler>,
) -> Option<&Compiler> {
    let is_unchanged = |image: &Image| {
        image.file().and_then(FileVersion::of).is_some_and(|found| found.is_same_size(version))
    };
    let open = || {
        let image = broker::open(&()).and_then(Image::map).ok().filter(is_unchanged).ok_or(())?;
        let compiler = Compiler::new(image).or(Err(()))?;
        if (compiler.isa() == Isa::Arm64) == is_arm64 { Ok(compiler) } else { Err(()) }
    };
    cache.try_get_or_insert(key, open).ok().filter(|compiler| is_unchanged(compiler.image()))
}

fn with_binary<T>(start: u64, file_offset: u64, work: impl FnOnce(MappedBinary) -> T) -> Option<T> {
    let image = broker::open(&ProcessFile::Binary).and_then(Image::map).ok()?;
    MappedBinary::new(&image, start, file_offset, &mut LiveProcess::default()).map(work)
}

/// Returns `None` if a file cannot be opened or parsed. The walk then falls back on frame pointers,
/// and the summary counts the samples for which that fails.
fn handle(
    request: TableRequest,
    cache: &mut LruCache<u64, Compiler>,
    sources: &mut SourceCache,
) -> Option<TableResponse> {
    match request {
        TableRequest::Page { file, page } => {
            Some(TableResponse::with_pages(vec![compiler(file, cache)?.page(page)]))
        }
        TableRequest::FileCode { file, offset } => Some(TableResponse {
            code: compiler(file, cache)?.code_before(offset),
            ..TableResponse::default()
        }),
        TableRequest::LiveCode { address } => Some(TableResponse {
            code: LiveProcess::default().read_value(address),
            ..TableResponse::default()
        }),
        TableRequest::LivePage { start } => {
            let mut page = vec![0; SNAPSHOT_PAGE_BYTES as usize];
            LiveProcess::default().read(start, &mut page)?;
            Some(TableResponse { memory: vec![(start, page.into())], ..TableResponse::default() })
        }
        TableRequest::Generated { start, bytes, page, known_hash } => {
            let mut code = vec![0; bytes as usize];
            LiveProcess::default().read(start, &mut code)?;
            let hash = rustc_hash::FxBuildHasher.hash_one(&code);
            let rows =
                (known_hash != Some(hash)).then(|| generated::page(HOST_ISA, &code, start, page));
            Some(TableResponse { hash, ..TableResponse::with_pages(Vec::from_iter(rows)) })
        }
        TableRequest::Inspect { start, file_offset } => {
            let inspection = with_binary(start, file_offset, |binary| binary.inspect())?;
            Some(TableResponse { inspection, ..TableResponse::default() })
        }
        TableRequest::FindLabels { start, file_offset } => {
            let labels = with_binary(start, file_offset, |binary| binary.find_labels());
            Some(TableResponse { labels, ..TableResponse::default() })
        }
        TableRequest::Functions { frames, keep_code } => {
            let mut process = LiveProcess::default();
            let read = |[instance, frame]: &[ByteBuf; 2]| {
                let (instance, frame) =
                    (bytemuck::pod_read_unaligned(instance), bytemuck::pod_read_unaligned(frame));
                let mut function = functions::read_live(&instance, &frame, &mut process, sources)?;
                if let Some(compiled) = function.compiled.as_mut().filter(|_| !keep_code) {
                    compiled.code = Vec::new();
                }
                Some(function)
            };
            Some(TableResponse {
                functions: frames.iter().map(read).collect(),
                ..TableResponse::default()
            })
        }
        TableRequest::ReadAhead { walk, stack } => {
            let walk: PausedWalk = bytemuck::pod_read_unaligned(&walk);
            let as_words =
                |(start, bytes): &(_, ByteBuf)| (*start, bytemuck::pod_collect_to_vec(bytes));
            let stack = stack.iter().map(as_words).collect();
            let copied = read_ahead(HOST_ISA, walk, stack, &mut LiveProcess::default());
            let memory = copied.0.into_iter().map(|(start, bytes)| (start, bytes.into())).collect();
            Some(TableResponse { memory, ..TableResponse::default() })
        }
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
