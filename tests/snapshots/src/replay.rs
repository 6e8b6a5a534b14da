//! Replays a snapshot through the pipeline that a recording uses. The snapshot is both the event
//! source and the host.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use bpfprof_binary::Image;
use bpfprof_binary::symbols::{Binary, DebugFileSearch};
use bpfprof_binary::unwind::Compiler;
use bpfprof_pipeline::address_space::Region;
use bpfprof_pipeline::functions::{self, FunctionRequest};
use bpfprof_pipeline::kernel::KernelModule;
use bpfprof_pipeline::read_ahead::{PausedWalk, read_ahead};
use bpfprof_pipeline::unwind::{UnwindRequest, WalkHost, finish_walk};
use bpfprof_pipeline::{
    Aggregator, AggregatorOptions, CopiedMemory, Event, FileId, FileKey, Host, JitSymbols,
    Pipeline, PipelineOptions, ProcessScan, RawSample, RuntimeStack, SymbolResponse, TaskCgroup,
};
use bpfprof_profile::{ModuleKind, Profile, SampleType, StackEnd, Unnamed};
use bpfprof_runtimes::SourceCache;
use bpfprof_runtimes::inspect::{InspectedProcess, MappedBinary, Walkable, is_libc};
use bytemuck::Zeroable;
use profiler_ebpf::abi::{
    PAGE_BYTES, RuntimeInstance, SampleHeader, WalkEnd, jit_code, sample_flag,
};
use profiler_ebpf::unwind::{Memory, Rule, RuleRow, base};

use crate::{Architecture, BLOCK_BYTES, Blocks, CodePosition, Frame, Mapping, Snapshot, Stack};

const PID: u32 = 1;
const MAX_STACK_BLOCKS: u64 = 16;
const BUDGET_BYTES: usize = 1 << 20;

type SnapshotFile = (FileId, Arc<Path>);

/// Returns the stack of the snapshot's thread.
pub fn replay(snapshot: &Snapshot) -> Result<Stack> {
    let host = SnapshotHost { snapshot, unwound: Vec::new(), symbols: Vec::new() };
    let options =
        PipelineOptions { keep_idle: false, kernel_text_start: None, kernel_walker_depth: 127 };
    let mut pipeline = Pipeline::new(
        host,
        Aggregator::new(0, AggregatorOptions::with_budget(BUDGET_BYTES)),
        options,
    );
    pipeline.ingest_event(1, Event::Scan(scan(snapshot)));
    pipeline.advance(1);
    // Every region of one scan has the same sequence number.
    let sequence =
        pipeline.with_host(|_, state| Some(state.processes.space(PID)?.regions().next()?.sequence));
    pipeline.ingest_event(2, Event::Sample(sample(snapshot, sequence.unwrap_or(0))?.into()));
    pipeline.advance(u64::MAX);
    let (interval, mut profile) = (
        pipeline.end_interval(Aggregator::new(0, AggregatorOptions::with_budget(BUDGET_BYTES))),
        Profile::default(),
    );
    pipeline.receive_symbols();
    pipeline
        .finish_interval(interval, &mut profile)
        .finish(&mut profile, |_| Some(TaskCgroup::default()));
    stack_of(&profile)
}

/// Returns the unwind table of each page of the file at `path` that has a frame of `stack`.
pub fn unwind_tables(snapshot: &Snapshot, path: &str, stack: &Stack) -> Vec<Vec<RuleRow>> {
    let positions = stack.positions.iter().filter(|position| position.path == path);
    let compiler = compiler(snapshot, path);
    positions.map(|position| page_rules(compiler.as_ref(), position.file_offset)).collect()
}

fn image(snapshot: &Snapshot, path: &str) -> Result<Image, Unnamed> {
    let file = snapshot.files.get(path).ok_or(Unnamed::FileGone)?;
    Image::map(file.open().expect("a memory file can be made"))
}

/// Returns `None` for a file that has lost the blocks that make it ELF.
fn compiler(snapshot: &Snapshot, path: &str) -> Option<Compiler> {
    Compiler::new(image(snapshot, path).ok()?).ok()
}

fn page_rules(compiler: Option<&Compiler>, file_offset: u64) -> Vec<RuleRow> {
    compiler.map_or(vec![RuleRow::whole_page(Rule::from_base(base::FP_FALLBACK))], |compiler| {
        compiler.page(file_offset / PAGE_BYTES)
    })
}

fn scan(snapshot: &Snapshot) -> ProcessScan {
    let convert = |&Mapping { start, end, file_offset, ref path }: &Mapping| {
        // A file's position among the snapshot's files serves as its inode.
        let index = snapshot.files.keys().position(|known| Some(known) == path.as_ref());
        let file = FileKey::new(
            0,
            0,
            index.map_or(0, |index| index as u64 + 1),
            path.as_deref().unwrap_or("").as_bytes(),
        );
        bpfprof_pipeline::Mapping { start, end, file_offset, file, generation: 0 }
    };
    ProcessScan {
        pid: PID,
        tid: PID,
        executable: None,
        mappings: snapshot.mappings.iter().map(convert).collect(),
    }
}

/// Returns the sample that the BPF program would send for a process whose mappings it lacks.
fn sample(snapshot: &Snapshot, sequence: u64) -> Result<RawSample> {
    let mut stack = snapshot.at_sample()?;
    let runtime_stack = runtime_stack(snapshot, sequence);
    let is_jit =
        runtime_stack.iter().flat_map(|stack| stack.instances()).any(RuntimeInstance::is_jit);
    let as_words = |(start, bytes): (u64, Vec<u8>)| (start, bytemuck::pod_collect_to_vec(&bytes));
    let runs = if is_jit {
        vec![stack_memory(snapshot, stack.header.registers.sp)]
    } else {
        snapshot.memory.runs()
    };
    stack.memory = runs.into_iter().map(as_words).collect();
    let flags = if is_after_system_call(snapshot, stack.header.registers.pc) {
        sample_flag::AFTER_SYSTEM_CALL
    } else {
        0
    };
    let walk_end = WalkEnd::Deferred.to_byte();
    Ok(RawSample {
        wait: None,
        labels: Default::default(),
        header: SampleHeader {
            pid: PID,
            tid: PID,
            value: 1,
            flags,
            walk_end,
            ..SampleHeader::zeroed()
        },
        sample_type: SampleType::Cpu,
        cpu: 0,
        addresses: Vec::new(),
        walked_in_kernel: 0,
        stack_snapshot: Some(stack.into()),
        runtime_stack,
    })
}

/// Returns the start and the bytes of the stack, from a little below `sp`.
fn stack_memory(snapshot: &Snapshot, sp: u64) -> (u64, Vec<u8>) {
    let start = sp.saturating_sub(128) / BLOCK_BYTES * BLOCK_BYTES;
    let block = |index| {
        (&snapshot.memory).read_value::<[u8; BLOCK_BYTES as usize]>(start + index * BLOCK_BYTES)
    };
    (start, (0..MAX_STACK_BLOCKS).map_while(block).flatten().collect())
}

/// A core file does not say whether a thread was in the kernel, so only the instruction is checked.
fn is_after_system_call(snapshot: &Snapshot, pc: u64) -> bool {
    let mut memory = &snapshot.memory;
    match snapshot.architecture {
        Architecture::X86_64 => memory.read_value(pc.wrapping_sub(2)) == Some([0x0f_u8, 0x05]),
        Architecture::Arm64 => memory.read_value(pc.wrapping_sub(4)) == Some(0xd400_0001_u32),
    }
}

/// Returns the state before the first step, if a mapping holds a runtime. For an interpreter, all
/// of the snapshot's memory goes with the sample, so that the userspace walk finds every frame. For a JIT compiler only
/// the stack does, and the host reads the rest as it would from a live process.
fn runtime_stack(snapshot: &Snapshot, sequence: u64) -> Option<Box<RuntimeStack>> {
    let instance = snapshot.mappings.iter().find_map(|mapping| {
        let Ok(image) = image(snapshot, mapping.path.as_ref()?) else { return None };
        let process = &mut SnapshotProcess(snapshot);
        match MappedBinary::new(&image, mapping.start, mapping.file_offset, process)?
            .inspect()?
            .walk()
        {
            // V8 maps a part of its binary again, which says nothing of where the rest is.
            Walkable::Yes(instance)
                if (mapping.start..mapping.end).contains(&instance.first_address()) =>
            {
                Some(RuntimeInstance { sequence, ..instance })
            }
            _ => None,
        }
    })?;
    let memory = CopiedMemory(if instance.is_jit() { Vec::new() } else { snapshot.memory.runs() });
    let mut stack = RuntimeStack { memory, ..RuntimeStack::default() };
    stack.state.slots[0].instance = instance;
    stack.state.begin(snapshot.thread_pointer(), 0);
    Some(stack.into())
}

struct SnapshotProcess<'a>(&'a Snapshot);

impl Memory for SnapshotProcess<'_> {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        self.0.memory.read(address, into)
    }
}

impl InspectedProcess for SnapshotProcess<'_> {
    fn libc_files(&mut self) -> Vec<Image> {
        let paths = self.0.files.keys().filter(|path| is_libc(Path::new(path)));
        paths.flat_map(|path| image(self.0, path)).collect()
    }
}

impl Memory for &Blocks {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        Blocks::read(self, address, into)
    }
}

fn stack_of(profile: &Profile) -> Result<Stack> {
    let recorded = profile.stacks.first().context("the pipeline gave no stack")?;
    let mut stack = Stack {
        frames: Vec::new(),
        positions: Vec::new(),
        is_complete: recorded.end == StackEnd::Root,
    };
    for location in recorded.frames.iter().map(|id| &profile.locations[*id]) {
        let module = location.module.map(|id| &profile.modules[id]);
        if let Some(file) = module.filter(|module| module.kind == ModuleKind::File) {
            stack
                .positions
                .push(CodePosition { path: file.path.clone(), file_offset: location.offset });
        }
        let module = module.map_or("[unknown]", |module| module.file_name());
        if location.lines.is_empty() {
            stack.frames.push(Frame { function: None, module: module.into(), source: None });
        }
        for line in &location.lines {
            let function = &profile.functions[line.function];
            let file_name = function.file.rsplit('/').next().unwrap_or_default();
            let source = (line.number != 0).then(|| (file_name.into(), line.number));
            stack.frames.push(Frame {
                function: Some(function.name.clone()),
                module: module.into(),
                source,
            });
        }
    }
    Ok(stack)
}

struct SnapshotWalk<'a> {
    snapshot: &'a Snapshot,
    compilers: BTreeMap<Arc<Path>, Option<Compiler>>,
}

impl SnapshotWalk<'_> {
    fn compiler(&mut self, path: &Arc<Path>) -> Option<&Compiler> {
        self.compilers
            .entry(path.clone())
            .or_insert_with(|| compiler(self.snapshot, &path.to_string_lossy()))
            .as_ref()
    }
}

impl WalkHost<SnapshotFile> for SnapshotWalk<'_> {
    fn rule(&mut self, region: &Region<SnapshotFile>, address: u64) -> Rule {
        let (Some((_, path)), Some(position)) = (&region.file, region.file_address(address)) else {
            return Rule::for_jit_code(jit_code::PLAIN);
        };
        let rows = page_rules(self.compiler(path), position.offset);
        rows[rows.partition_point(|row| u64::from(row.start) <= position.offset % PAGE_BYTES) - 1]
            .rule
    }

    fn code_before(&mut self, region: &Region<SnapshotFile>, address: u64) -> Option<u64> {
        match &region.file {
            Some((_, path)) => {
                self.compiler(path)?.code_before(region.file_address(address - 1)?.offset + 1)
            }
            None => (&self.snapshot.memory).read_value(address - 8),
        }
    }

    fn read_ahead(&mut self, walk: PausedWalk, stack: &[(u64, Vec<u64>)]) -> CopiedMemory {
        read_ahead(
            self.snapshot.architecture.isa(),
            walk,
            stack.to_vec(),
            &mut &self.snapshot.memory,
        )
    }
}

/// A host that does each piece of work at once, with the files of a snapshot.
struct SnapshotHost<'a> {
    snapshot: &'a Snapshot,
    unwound: Vec<UnwindRequest<SnapshotFile>>,
    symbols: Vec<SymbolResponse>,
}

impl JitSymbols<SnapshotFile> for SnapshotHost<'_> {}

impl Host for SnapshotHost<'_> {
    type File = SnapshotFile;

    fn now(&self) -> u64 {
        0
    }

    fn open_mapping(
        &mut self,
        _: u32,
        mapping: &bpfprof_pipeline::Mapping,
        _: Option<u64>,
    ) -> Option<SnapshotFile> {
        let FileKey { inode, path, .. } = &mapping.file;
        (*inode != 0).then(|| (FileId(*inode), Path::new(path).into()))
    }

    fn kernel_symbol(&mut self, _: u64) -> Option<String> {
        None
    }

    fn kernel_modules(&mut self) -> Vec<KernelModule> {
        Vec::new()
    }

    fn submit_unwind(&mut self, mut request: UnwindRequest<SnapshotFile>) {
        let mut host = SnapshotWalk { snapshot: self.snapshot, compilers: BTreeMap::new() };
        finish_walk(self.snapshot.architecture.isa(), &mut request, &mut host);
        let stack = request.sample().runtime_stack.as_deref();
        let (process, cache) = (&mut SnapshotProcess(self.snapshot), &mut SourceCache::default());
        let read = |(instance, frame): (&RuntimeInstance, &_)| {
            let response = functions::read_live(instance, frame, process, cache);
            FunctionRequest { instance: *instance, frame: *frame, response }
        };
        let frames = stack
            .into_iter()
            .flat_map(|stack| stack.frames.iter().map(|frame| (stack.instance_of(frame), frame)));
        request.functions = frames.map(read).collect();
        self.unwound.push(request);
    }

    fn take_unwound(&mut self) -> Vec<UnwindRequest<SnapshotFile>> {
        std::mem::take(&mut self.unwound)
    }

    fn submit_symbols(&mut self, (file, path): SnapshotFile, offsets: Vec<u64>) {
        let symbolize =
            |image| Binary::from_image(image).symbolize(&offsets, &DebugFileSearch::nowhere());
        let result = image(self.snapshot, &path.to_string_lossy()).map(symbolize);
        self.symbols.push(SymbolResponse { file, offsets: offsets.len(), result });
    }

    fn take_symbols(&mut self) -> Vec<SymbolResponse> {
        std::mem::take(&mut self.symbols)
    }
}
