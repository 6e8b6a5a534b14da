//! The machine that perf ran on, as the pipeline's host.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use bpfprof_pipeline::address_space::{ProcessChange, Region};
use bpfprof_pipeline::kernel::KernelModule;
use bpfprof_pipeline::read_ahead::PausedWalk;
use bpfprof_pipeline::unwind::{UnwindRequest, WalkHost, finish_walk};
use bpfprof_pipeline::{
    CopiedMemory, FileId, Host, JitModule, JitProcessId, JitSymbols, MappedFile, Mapping,
    SymbolResponse,
};
use bpfprof_profile::{Id, Location};
use lru::LruCache;
use profiler_ebpf::abi::{PAGE_BYTES, jit_code};
use profiler_ebpf::unwind::{Rule, RuleRow, base, detail};

use super::files::{FileHandle, RecordedFiles};
use super::kernel::RecordedKernel;
use super::perf_maps::PerfMaps;
use super::sample::isa_of;
use crate::symbols::{SymbolQueue, Symbolizer};
use crate::unwind::TableSource;

const MAX_PAGES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub struct RecordedHost {
    is_arm64: bool,
    files: RecordedFiles,
    kernel: Option<RecordedKernel>,
    perf_maps: PerfMaps,
    tables: TableSource,
    pages: LruCache<(FileId, u64), Vec<RuleRow>>,
    unwound: Vec<UnwindRequest<FileHandle>>,
    symbols: SymbolQueue,
}

impl RecordedHost {
    pub fn new(
        is_arm64: bool,
        files: RecordedFiles,
        kernel: Option<RecordedKernel>,
        perf_maps: PerfMaps,
        debug_dirs: &[PathBuf],
    ) -> anyhow::Result<Self> {
        Ok(Self {
            is_arm64,
            files,
            kernel,
            perf_maps,
            tables: TableSource::new(is_arm64),
            pages: LruCache::sparse(MAX_PAGES),
            unwound: Vec::new(),
            symbols: SymbolQueue::new(Symbolizer::start(debug_dirs, true)?),
        })
    }

    pub fn wait_for_symbols(&mut self) {
        self.symbols.stop();
    }
}

impl Host for RecordedHost {
    type File = FileHandle;

    /// Nothing is looked up in a kernel that still changes, so no lookup has a time.
    fn now(&self) -> u64 {
        0
    }

    fn open_mapping(&mut self, _: u32, mapping: &Mapping, _: Option<u64>) -> Option<FileHandle> {
        self.files.handle(mapping)
    }

    fn kernel_symbol(&mut self, address: u64) -> Option<String> {
        self.kernel.as_ref()?.look_up(address)
    }

    fn kernel_modules(&mut self) -> Vec<KernelModule> {
        self.kernel.as_ref().map(|kernel| kernel.modules.clone()).unwrap_or_default()
    }

    fn submit_unwind(&mut self, mut request: UnwindRequest<FileHandle>) {
        finish_walk(isa_of(request.sample(), self.is_arm64), &mut request, self);
        self.unwound.push(request);
    }

    fn take_unwound(&mut self) -> Vec<UnwindRequest<FileHandle>> {
        std::mem::take(&mut self.unwound)
    }

    fn submit_symbols(&mut self, file: FileHandle, file_offsets: Vec<u64>) {
        self.symbols.submit(self.files.open(&file).clone(), file_offsets);
    }

    fn take_symbols(&mut self) -> Vec<SymbolResponse> {
        self.symbols.take()
    }
}

impl WalkHost<FileHandle> for RecordedHost {
    fn rule(&mut self, region: &Region<FileHandle>, address: u64) -> Rule {
        let (Some(file), Some(position)) = (&region.file, region.file_address(address)) else {
            return Rule::for_jit_code(jit_code::PLAIN);
        };
        let page = position.offset / PAGE_BYTES;
        let rows = self.pages.get_or_insert((file.id(), page), || {
            self.tables.file_page(self.files.open(file), page)
        });
        let begun =
            rows.partition_point(|row| u64::from(row.start) <= position.offset % PAGE_BYTES);
        let rule = rows[..begun].last().map(|row| row.rule).unwrap_or_default();
        if self.is_arm64 { rule } else { without_popped_registers(rule) }
    }

    fn code_before(&mut self, region: &Region<FileHandle>, address: u64) -> Option<u64> {
        let offset = region.offset_of(address);
        self.tables.code_before(self.files.open(region.file.as_ref()?), offset)
    }

    /// perf copies no memory but the stack.
    fn read_ahead(&mut self, _: PausedWalk, _: &[(u64, Vec<u64>)]) -> CopiedMemory {
        CopiedMemory::default()
    }
}

/// In an epilogue, a table goes on giving the slot of a register that has been popped. That slot is below the stack
/// pointer, where perf copies nothing, and the register has its caller's value again.
fn without_popped_registers(mut rule: Rule) -> Rule {
    if rule.base == base::SP && rule.details & (detail::FP_BY_SP | detail::EXTRA_BY_SP) == 0 {
        for slot in [&mut rule.fp, &mut rule.extra] {
            if rule.cfa.saturating_add(*slot) < 0 {
                *slot = 0;
            }
        }
    }
    rule
}

impl JitSymbols<FileHandle> for RecordedHost {
    fn change_arrived(&mut self, _: u64, change: &ProcessChange<FileHandle>) {
        if let ProcessChange::Mmap { pid, region, .. } = change
            && region.may_hold_jit_code()
        {
            self.perf_maps.look_for(*pid);
        }
    }

    fn jit_process(&self, pid: u32) -> Option<JitProcessId> {
        self.perf_maps.has_map(pid).then_some(JitProcessId(pid.into()))
    }

    fn jit_location(
        &mut self,
        process: JitProcessId,
        address: u64,
        _: u64,
        new_location: impl FnOnce() -> Id<Location>,
    ) -> Option<Id<Location>> {
        self.perf_maps.location(process.0 as u32, address, new_location)
    }

    fn take_jit_modules(&mut self, _: bool) -> Vec<JitModule> {
        self.perf_maps.take_modules()
    }
}
