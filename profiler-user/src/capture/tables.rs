//! The kernel's unwind tables and views of processes. Both have a budget, and the oldest make room.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, bail};
use aya::Ebpf;
use aya::maps::{HashMap, Map, MapData};
use indexmap::IndexSet;
use memmap2::{MmapMut, MmapOptions};
use profiler_ebpf::tables::{MAX_PAGES, MAX_SLOTS, MAX_VIEWS, Page, Row, View};
use profiler_ebpf::unwind::{Rule, base};
use rustc_hash::{FxBuildHasher, FxHashMap};

/// Tables are written in a circle. Those this far ahead are taken out of use early, so that a BPF
/// program that is still reading them has long finished by the time they are overwritten.
const CLEAR_AHEAD: u32 = MAX_SLOTS / 8;
/// A page of real code has about a hundred.
const MAX_DISTINCT_RULES: usize = 2048;

pub struct Tables {
    rules: MmapMut,
    next_slot: u32,
    kernel_pages: HashMap<MapData, u64, Page>,
    pages: FxHashMap<u64, Page>,
    /// The oldest first, each with its first slot.
    page_order: VecDeque<(u64, u32)>,
    has_evicted: bool,
    kernel_views: HashMap<MapData, u32, [u8; size_of::<View>()]>,
    view_order: IndexSet<u32>,
}

impl Tables {
    pub(super) fn take(ebpf: &mut Ebpf) -> Result<Self> {
        let mut take = |name| ebpf.take_map(name).with_context(|| format!("no map {name}"));
        let Map::Array(rules) = take("RULES")? else {
            bail!("the map of rules is of the wrong type")
        };
        let length = MAX_SLOTS as usize * size_of::<Rule>();
        Ok(Self {
            // SAFETY: the kernel only reads this map.
            rules: unsafe {
                MmapOptions::new().len(length).map_mut(rules.fd().as_fd().as_raw_fd())
            }?,
            next_slot: 0,
            kernel_pages: take("PAGES")?.try_into()?,
            pages: FxHashMap::default(),
            page_order: VecDeque::new(),
            has_evicted: false,
            kernel_views: take("VIEWS")?.try_into()?,
            view_order: IndexSet::new(),
        })
    }

    /// The rule at an offset within a page, if the page is there.
    pub fn rule(&self, key: u64, offset: u64) -> Option<Rule> {
        let [first, count] = self.pages.get(&key)?.map(|it| it as usize);
        let slots: &[Rule] = bytemuck::cast_slice(&self.rules);
        let rows: &[Row] = &bytemuck::cast_slice(&slots[first..])[..count];
        let [_, back] = rows[..rows.partition_point(|row| u64::from(row[0]) <= offset)].last()?;
        Some(slots[first - usize::from(*back)])
    }

    /// A page has at least one rule, and at most one for each of its bytes.
    pub fn add_page(&mut self, key: u64, rules: &[Rule]) {
        let mut distinct = IndexSet::<Rule, FxBuildHasher>::default();
        let mut back = |rule: &Rule| distinct.insert_full(Rule { start: 0, ..*rule }).0 as u16 + 1;
        let rows: Vec<Row> = rules.iter().map(|rule| [rule.start, back(rule)]).collect();
        if distinct.len() > MAX_DISTINCT_RULES {
            return self.add_page(key, &[Rule::plain(base::UNKNOWN)]);
        }
        self.make_room();
        let size = (distinct.len() + rows.len().div_ceil(4)) as u32;
        let start = if self.next_slot + size > MAX_SLOTS { 0 } else { self.next_slot };
        let slots: &mut [Rule] = bytemuck::cast_slice_mut(&mut self.rules);
        let (for_rules, for_rows) = slots[start as usize..].split_at_mut(distinct.len());
        for_rules.iter_mut().rev().zip(&distinct).for_each(|(slot, rule)| *slot = *rule);
        bytemuck::cast_slice_mut(for_rows)[..rows.len()].copy_from_slice(&rows);
        self.next_slot = (start + size) % MAX_SLOTS;

        let page = [start + distinct.len() as u32, rows.len() as u32];
        // If the kernel does not get it, it goes on deferring, which is slower and as right.
        let _ = self.kernel_pages.insert(key, page, 0);
        self.pages.insert(key, page);
        self.page_order.push_back((key, start));
    }

    fn make_room(&mut self) {
        while let Some(&(oldest, start)) = self.page_order.front() {
            let distance = (start + MAX_SLOTS - self.next_slot) % MAX_SLOTS;
            if distance > CLEAR_AHEAD && self.pages.len() < MAX_PAGES as usize {
                break;
            }
            if !std::mem::replace(&mut self.has_evicted, true) {
                log::debug!("unwind tables are at their budget, so the oldest are evicted");
            }
            let _ = self.kernel_pages.remove(&oldest);
            self.pages.remove(&oldest);
            self.page_order.pop_front();
        }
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
