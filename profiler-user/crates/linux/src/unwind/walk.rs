//! Gives one deferred walk its rules and the code that it checks, and leaves the tables that it needed with the BPF program.

use std::time::Instant;

use bpfprof_pipeline::CopiedMemory;
use bpfprof_pipeline::read_ahead::PausedWalk;
use bpfprof_pipeline::unwind::WalkHost;
use profiler_ebpf::abi::{PAGE_BYTES, SNAPSHOT_PAGE_BYTES, jit_code, page_key};
use profiler_ebpf::unwind::{Rule, RuleRow, detail};

use super::worker::{TableRequest, TableResponse};
use super::{Unwinder, generated};
use crate::files::{AddressSpace, HeldFile, Region};

pub struct LiveWalk<'a> {
    pub unwinder: &'a mut Unwinder,
    pub pid: u32,
    pub space: &'a AddressSpace,
    /// The start of each region whose rules the walk has needed.
    pub region_starts: &'a mut Vec<u64>,
    /// Whether the BPF program had all that the next step needs, but for the code that its check reads.
    pub may_lack_code: bool,
}

impl LiveWalk<'_> {
    fn ask(&mut self, request: &TableRequest) -> TableResponse {
        self.unwinder.runtimes.call_about(self.pid, request, &mut self.unwinder.source)
    }

    fn generated_rule(&mut self, key: u64, region: &Region, address: u64) -> Rule {
        let (offset, plain) =
            ((address - region.start) % PAGE_BYTES, Rule::for_jit_code(jit_code::PLAIN));
        let known = self.unwinder.tables.rule(key, offset);
        if known.is_none_or(|rule| rule.details & detail::GENERATED != 0)
            && let Some(request) =
                self.unwinder.generated.request(key, region, address, known.is_some())
        {
            let (asked_at, response) = (Instant::now(), self.ask(&request));
            self.unwinder.generated.note_response(self.pid, key, response.hash, asked_at);
            // The memory of a process that has exited cannot be read.
            let unread = known.is_none().then(|| vec![RuleRow::whole_page(plain)]);
            if let Some(rows) = response.pages().next().or(unread) {
                self.unwinder.tables.add_page(key, &rows);
            }
        }
        self.unwinder
            .tables
            .rule(key, offset)
            .filter(|rule| *rule != Rule::NO_CODE_YET)
            .unwrap_or(plain)
    }

    fn live_code_before(&mut self, address: u64) -> Option<u64> {
        self.ask(&TableRequest::LiveCode { address: address.wrapping_sub(8) }).code
    }
}

impl WalkHost<std::sync::Arc<HeldFile>> for LiveWalk<'_> {
    /// Compiles the table of the address's page if there is none yet.
    fn rule(&mut self, region: &Region, address: u64) -> Rule {
        self.region_starts.push(region.start);
        let Unwinder { source, tables, .. } = self.unwinder;
        let (tables_id, start_offset) = source.tables_of(self.pid, self.space, region);
        let offset = start_offset.wrapping_add(address - region.start);
        let key = page_key(tables_id, offset);
        if [jit_code::PLAIN, jit_code::ON_OWN_STACK].contains(&tables_id) {
            return Rule::for_jit_code(tables_id);
        } else if generated::is_tables_id(tables_id) {
            return self.generated_rule(key, region, address);
        }
        let known = tables.rule(key, offset % PAGE_BYTES);
        self.may_lack_code &= known.is_some_and(|rule| rule.details & detail::INFERRED != 0);
        known.unwrap_or_else(|| {
            tables
                .add_page(key, &source.page(tables_id, region.file.as_ref(), offset / PAGE_BYTES));
            tables.rule(key, offset % PAGE_BYTES).unwrap_or_default()
        })
    }

    fn code_before(&mut self, region: &Region, address: u64) -> Option<u64> {
        let Some(file) = &region.file else { return self.live_code_before(address) };
        // A child process has no page of its parent's code until it runs some. Reading the page maps it, for the next
        // check in the kernel.
        let page = (self.pid, region.sequence, address.wrapping_sub(1) / SNAPSHOT_PAGE_BYTES);
        if std::mem::take(&mut self.may_lack_code)
            && self.unwinder.mapped_in.put(page, ()).is_none()
        {
            self.live_code_before(address);
        }
        self.unwinder.source.code_before(file, region.offset_of(address))
    }

    fn read_live(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        let Unwinder { live_pages, runtimes, source, .. } = self.unwinder;
        live_pages.read(address, into, |start| {
            let mut response =
                runtimes.call_about(self.pid, &TableRequest::LivePage { start }, source);
            response.memory.pop().map(|(_, page)| page.into_vec()).unwrap_or_default()
        })
    }

    fn read_ahead(&mut self, walk: PausedWalk, stack: &[(u64, Vec<u64>)]) -> CopiedMemory {
        self.unwinder.runtimes.read_ahead(self.pid, walk, stack, &mut self.unwinder.source)
    }
}
