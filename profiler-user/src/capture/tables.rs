//! The kernel's unwind tables and views of processes. Both have a budget, and the oldest make room.

use anyhow::{Result, bail};
use aya::Ebpf;
use aya::maps::{HashMap, Map, MapData};
use indexmap::IndexSet;
use profiler_ebpf::tables::{MAX_VIEWS, Page, Row, View};
use profiler_ebpf::unwind::{Rule, base};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::chunks::Chunks;
use super::circle::Circle;
use super::loading::take_map;

/// A page of real code has about a hundred.
const MAX_DISTINCT_RULES: usize = 2048;

pub struct Tables {
    chunks: Chunks,
    circle: Circle,
    kernel_pages: HashMap<MapData, u64, Page>,
    pages: FxHashMap<u64, Page>,
    has_evicted: bool,
    kernel_views: HashMap<MapData, u32, [u8; size_of::<View>()]>,
    view_order: IndexSet<u32>,
}

impl Tables {
    pub(super) fn take(ebpf: &mut Ebpf) -> Result<Self> {
        let mut take = |name| take_map(ebpf, name);
        let Map::ArrayOfMaps(chunks) = take("CHUNKS")? else {
            bail!("the map of rules is of the wrong type")
        };
        Ok(Self {
            chunks: Chunks::new(chunks),
            circle: Circle::default(),
            kernel_pages: take("PAGES")?.try_into()?,
            pages: FxHashMap::default(),
            has_evicted: false,
            kernel_views: take("VIEWS")?.try_into()?,
            view_order: IndexSet::new(),
        })
    }

    /// The rule at an offset within a page, if the page is there.
    pub fn rule(&self, key: u64, offset: u64) -> Option<Rule> {
        let &[first, count] = self.pages.get(&key)?;
        let (before, from_first) = self.chunks.around(first)?;
        let rows: &[Row] = &bytemuck::cast_slice(from_first)[..count as usize];
        let [_, back] = rows[..rows.partition_point(|row| u64::from(row[0]) <= offset)].last()?;
        Some(before[before.len() - usize::from(*back)])
    }

    /// A page has at least one rule, and at most one for each of its bytes.
    pub fn add_page(&mut self, key: u64, rules: &[Rule]) {
        let mut distinct = IndexSet::<Rule, FxBuildHasher>::default();
        let mut back = |rule: &Rule| distinct.insert_full(Rule { start: 0, ..*rule }).0 as u16 + 1;
        let rows: Vec<Row> = rules.iter().map(|rule| [rule.start, back(rule)]).collect();
        if distinct.len() > MAX_DISTINCT_RULES {
            return self.add_page(key, &[Rule::plain(base::UNKNOWN)]);
        }
        let size = (distinct.len() + rows.len().div_ceil(4)) as u32;
        let start = self.circle.add(key, size, |oldest| {
            if !std::mem::replace(&mut self.has_evicted, true) {
                log::debug!("unwind tables are at their budget, so the oldest are evicted");
            }
            let _ = self.kernel_pages.remove(&oldest);
            self.pages.remove(&oldest);
        });
        let (for_rules, for_rows) = self.chunks.starting_at(start).split_at_mut(distinct.len());
        for_rules.iter_mut().rev().zip(&distinct).for_each(|(slot, rule)| *slot = *rule);
        bytemuck::cast_slice_mut(for_rows)[..rows.len()].copy_from_slice(&rows);

        let page = [start + distinct.len() as u32, rows.len() as u32];
        // If the kernel does not get it, it goes on deferring, which is slower and as right.
        let _ = self.kernel_pages.insert(key, page, 0);
        self.pages.insert(key, page);
    }

    pub fn publish(&mut self, pid: u32, view: &View) {
        if self.view_order.insert(pid) && self.view_order.len() > MAX_VIEWS as usize {
            self.retract(self.view_order[0]);
        }
        let _ =
            self.kernel_views.insert(pid, bytemuck::cast::<_, [u8; size_of::<View>()]>(*view), 0);
    }

    pub fn retract(&mut self, pid: u32) {
        if self.view_order.shift_remove(&pid) {
            let _ = self.kernel_views.remove(&pid);
        }
    }
}
