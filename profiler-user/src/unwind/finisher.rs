//! Walks the rest of a deferred sample, and gives the kernel what it lacked.

use bpfprof_binary::unwind::NATIVE;
use bpfprof_profile::Overhead;
use profiler_ebpf::tables::{
    self, Interpreter, MAX_REGIONS, PAGE_BYTES, View, generated, page_key,
};
use profiler_ebpf::unwind::{Rule, SKIPPED_FRAME, Thread, WalkEnd, base, step};
use profiler_ebpf::wire::MAX_USER_FRAMES;
use rustc_hash::FxHashMap;

use super::Layout;
use super::sources::Sources;
use crate::capture::{Sample, Tables, Unwalked};
use crate::process::Region;

impl Thread for Unwalked {
    fn word(&mut self, address: u64) -> Option<u64> {
        let mut stretches = self.stretches.iter();
        stretches
            .find_map(|(start, words)| words.get((address.checked_sub(*start)? / 8) as usize))
            .copied()
    }

    fn register(&mut self, index: u8) -> Option<u64> {
        self.resume.saved.get(usize::from(index)).copied()
    }
}

/// What the kernel has been told of a process.
#[derive(Default)]
struct Told {
    stamp: u64,
    serial: u64,
    /// The starts of the regions that walks have met, the latest last.
    regions: Vec<u64>,
    interpreter: Option<Interpreter>,
}

pub struct Finisher {
    tables: Tables,
    pub sources: Sources,
    told: FxHashMap<u32, Told>,
}

impl Finisher {
    pub fn new(tables: Tables) -> Self {
        Self { tables, sources: Sources::new(), told: FxHashMap::default() }
    }

    pub fn cost(self) -> Overhead {
        self.sources.cost()
    }

    pub fn retract(&mut self, pid: u32) {
        self.told.remove(&pid);
        self.tables.retract(pid);
    }

    pub fn finish(&mut self, sample: &mut Sample, layout: &Layout) {
        let Some(mut stack) = sample.rest.take() else { return };
        let (header, mut registers, mut met) =
            (&mut sample.header, stack.resume.registers, Vec::new());
        let end = loop {
            if usize::from(header.user_frames) >= MAX_USER_FRAMES {
                break WalkEnd::TooDeep;
            }
            let rule = self.rule(header.pid, layout, registers.instruction(), &mut met);
            sample.frames.push(registers.shown(&rule));
            header.user_frames += 1;
            if rule.base == base::GUESS && header.sure_frames == 0 {
                header.sure_frames = header.user_frames.into();
            }
            match step(NATIVE, &rule, &registers, &mut *stack) {
                Ok(caller) => registers = caller,
                Err(end) => break end,
            }
        };
        header.walk_end = end as u8;
        self.tell(header.pid, header.view != 0, stack.resume.stamp, layout, met);
        if header.view == 0 {
            header.view = layout.serial;
        }
    }

    fn rule(&mut self, pid: u32, layout: &Layout, address: u64, met: &mut Vec<u64>) -> Rule {
        let Some(region) = layout.space.region_at(address) else {
            return Rule::plain(if address == SKIPPED_FRAME { base::GUESS } else { base::UNKNOWN });
        };
        met.push(region.start);
        let (number, first) = self.sources.tables_of(pid, layout, region);
        if [generated::PLAIN, generated::ON_OWN_STACK].contains(&number) {
            return Rule::of_generated(number);
        }
        let offset = first.wrapping_add(address - region.start);
        let key = page_key(number, offset);
        self.tables.rule(key, offset % PAGE_BYTES).unwrap_or_else(|| {
            let file = region.file.as_ref();
            self.tables.add_page(key, &self.sources.page(number, file, offset / PAGE_BYTES));
            self.tables.rule(key, offset % PAGE_BYTES).unwrap_or_default()
        })
    }

    /// A process with more regions than a view holds gets those that its walks meet.
    fn tell(
        &mut self,
        pid: u32,
        kernel_has_view: bool,
        stamp: u64,
        layout: &Layout,
        met: Vec<u64>,
    ) {
        if self.told.len() > 4 * tables::MAX_VIEWS as usize {
            self.told.clear();
        }
        let (told, space) = (self.told.entry(pid).or_default(), &layout.space);
        let region_at = |start: &u64| space.region_at(*start);
        let mut is_news = !kernel_has_view || (told.stamp, told.serial) != (stamp, layout.serial);
        if told.serial != layout.serial {
            *told = Told::default();
        }
        if told.interpreter.is_none() {
            // A walk that ends in a JIT's code never meets the interpreter.
            let mut regions =
                met.iter().filter_map(region_at).chain(space.runtime().map(|it| it.1));
            told.interpreter = regions.find_map(|region| self.sources.interpreter(region));
            is_news |= told.interpreter.is_some();
        }
        (told.stamp, told.serial) = (stamp, layout.serial);
        let is_whole = space.region_count() <= MAX_REGIONS;
        for start in if is_whole { space.regions().map(|it| it.start).collect() } else { met } {
            if !told.regions.contains(&start) {
                told.regions.push(start);
                is_news = true;
            }
        }
        told.regions.drain(..told.regions.len().saturating_sub(MAX_REGIONS));
        if !is_news {
            return;
        }
        let top = i64::MAX as u64;
        let mut regions =
            [tables::Region { start: top, end: top, file_offset: 0, file: 0 }; MAX_REGIONS];
        for (slot, region) in regions.iter_mut().zip(told.regions.iter().filter_map(region_at)) {
            // The kernel's search compares with sign, which leaves out only the vsyscall page.
            if let &Region { start, end: end @ ..=0x7fff_ffff_ffff_ffff, .. } = region {
                let (file, file_offset) = self.sources.tables_of(pid, layout, region);
                *slot = tables::Region { start, end, file_offset, file };
            }
        }
        regions.sort_by_key(|region| region.start);
        self.tables.publish(
            pid,
            &View {
                stamp,
                serial: layout.serial,
                is_whole: is_whole.into(),
                interpreter: told.interpreter.unwrap_or_default(),
                regions,
            },
        );
    }
}
