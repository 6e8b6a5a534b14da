//! The BPF program's unwind tables and process mappings. Both have a budget, and when it is reached
//! the oldest entries are evicted. The program defers the walks that need a missing entry, which is
//! slower and gives the same stacks, so a failure to update these maps is ignored.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use aya::Ebpf;
use aya::maps::{HashMap, Map, MapData};
use indexmap::IndexSet;
use lru::LruCache;
use profiler_ebpf::abi::{
    LabelSources, MAX_PROCESSES, ProcessMappings, TableLocation, TableRow, mappings_key, page_key,
};
use profiler_ebpf::unwind::{Rule, RuleRow, base};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::chunks::Chunks;
use super::loading::take_map;
use super::ring_allocator::RingAllocator;
use super::runtime_programs::RuntimePrograms;

/// A page with more distinct rules than this is not unwound. A page of real code has about a hundred.
const MAX_DISTINCT_RULES: usize = 2048;
/// A BPF program that was reading a table when it was removed has finished after this long.
const GRACE_PERIOD: Duration = Duration::from_millis(500);

type MappingsBytes = [u8; size_of::<ProcessMappings>()];

pub type LabelSourcesMap = HashMap<MapData, u32, [u8; size_of::<LabelSources>()]>;

/// All that the userspace unwinder writes to.
pub struct UnwinderMaps {
    pub tables: KernelTables,
    pub programs: RuntimePrograms,
    pub labels: LabelSourcesMap,
}

pub struct KernelTables {
    chunks: Chunks,
    allocator: RingAllocator,
    pages_map: HashMap<MapData, u64, TableLocation>,
    /// A copy of `pages_map`, which userspace reads without a system call.
    pages: FxHashMap<u64, TableLocation>,
    has_evicted: bool,
    /// When tables were last removed that a BPF program may have been reading.
    removed_at: Option<Instant>,
    mappings_map: HashMap<MapData, u64, MappingsBytes>,
    /// How many parts each pid has in `mappings_map`, and their sum.
    published: LruCache<u32, u64>,
    published_parts: u64,
}

impl KernelTables {
    pub(super) fn take(ebpf: &mut Ebpf) -> Result<Self> {
        let mut take = |name| take_map(ebpf, name);
        let Map::ArrayOfMaps(chunks) = take("CHUNKS")? else {
            bail!("the map CHUNKS is of the wrong type")
        };
        Ok(Self {
            chunks: Chunks::new(chunks),
            allocator: RingAllocator::default(),
            pages_map: take("PAGES")?.try_into()?,
            pages: FxHashMap::default(),
            has_evicted: false,
            removed_at: None,
            mappings_map: take("MAPPINGS")?.try_into()?,
            published: LruCache::unbounded(),
            published_parts: 0,
        })
    }

    /// Returns the rule at an offset within a page, or `None` if that page has no table yet.
    pub fn rule(&self, key: u64, offset: u64) -> Option<Rule> {
        let &[first, count] = self.pages.get(&key)?;
        let (rules, from_first) = self.chunks.split_at_slot(first)?;
        let rows: &[TableRow] = &bytemuck::cast_slice(from_first)[..count as usize];
        let [_, slots_back] =
            rows[..rows.partition_point(|row| u64::from(row[0]) <= offset)].last()?;
        Some(rules[rules.len() - usize::from(*slots_back)])
    }

    /// Adds the table of a page, which has at least one rule and at most one for each of its bytes.
    pub fn add_page(&mut self, key: u64, rules: &[RuleRow]) {
        let mut distinct = IndexSet::<Rule, FxBuildHasher>::default();
        let mut slots_back = |rule| distinct.insert_full(rule).0 as u16 + 1;
        let rows: Vec<TableRow> =
            rules.iter().map(|row| [row.start as u16, slots_back(row.rule)]).collect();
        if distinct.len() > MAX_DISTINCT_RULES {
            return self.add_page(key, &[RuleRow::whole_page(Rule::from_base(base::UNSUPPORTED))]);
        }
        let size = (distinct.len() + rows.len().div_ceil(4)) as u32;
        self.allocator.spares_holes = self.removed_at.is_some_and(|at| at.elapsed() < GRACE_PERIOD);
        let start = self.allocator.allocate(key, size, |oldest| {
            if !std::mem::replace(&mut self.has_evicted, true) {
                log::debug!("unwind tables are at their budget, so the oldest are evicted");
            }
            let _ = self.pages_map.remove(&oldest);
            self.pages.remove(&oldest);
        });
        let (rule_slots, row_slots) = self.chunks.starting_at(start).split_at_mut(distinct.len());
        rule_slots.iter_mut().rev().zip(&distinct).for_each(|(slot, rule)| *slot = *rule);
        bytemuck::cast_slice_mut(row_slots)[..rows.len()].copy_from_slice(&rows);

        let location = [start + distinct.len() as u32, rows.len() as u32];
        let _ = self.pages_map.insert(key, location, 0);
        self.pages.insert(key, location);
    }

    /// Removes the tables of files that no process maps any more. `ids` are as in [`page_key`].
    pub fn remove_files(&mut self, ids: impl Iterator<Item = u64>) {
        let first_keys = FxHashSet::from_iter(ids.map(|id| page_key(id, 0)));
        let page_mask = page_key(0, u64::MAX);
        for (key, [first_row, _]) in
            self.pages.extract_if(|key, _| first_keys.contains(&(key & !page_mask)))
        {
            let _ = self.pages_map.remove(&key);
            self.allocator.free(first_row);
        }
    }

    /// Removes the tables with these keys, whose code may still be mapped.
    pub fn remove_pages(&mut self, keys: impl Iterator<Item = u64>) {
        for key in keys {
            if let Some([first_row, _]) = self.pages.remove(&key) {
                let _ = self.pages_map.remove(&key);
                self.allocator.free(first_row);
                self.removed_at = Some(Instant::now());
            }
        }
    }

    pub fn publish(&mut self, pid: u32, parts: &[ProcessMappings]) {
        let count = parts.len() as u64;
        let old_count = self.published.put(pid, count).unwrap_or(0);
        self.published_parts += count;
        self.published_parts -= old_count;
        self.remove_parts(pid, count..old_count);
        while self.published_parts > MAX_PROCESSES.into()
            && let Some((&oldest, _)) = self.published.peek_lru()
        {
            self.retract(oldest);
        }
        // Part 0 leads to the others, so it goes in last.
        for (number, part) in parts.iter().enumerate().rev() {
            self.write_part(mappings_key(pid, number as u64), *part);
        }
    }

    /// Keeps a process's mappings only for the stacks that are too large to defer.
    pub fn outdate(&mut self, pid: u32) {
        let key = mappings_key(pid, 0);
        if let Ok(bytes) = self.mappings_map.get(&key, 0) {
            let mut mappings: ProcessMappings = bytemuck::cast(bytes);
            mappings.generation.code_pages = 0;
            self.write_part(key, mappings);
        }
    }

    pub fn retract(&mut self, pid: u32) {
        let count = self.published.pop(&pid).unwrap_or(0);
        self.published_parts -= count;
        self.remove_parts(pid, 0..count);
    }

    fn write_part(&mut self, key: u64, part: ProcessMappings) {
        let _ = self.mappings_map.insert(key, bytemuck::cast::<_, MappingsBytes>(part), 0);
    }

    fn remove_parts(&mut self, pid: u32, numbers: std::ops::Range<u64>) {
        for number in numbers {
            let _ = self.mappings_map.remove(&mappings_key(pid, number));
        }
    }
}
