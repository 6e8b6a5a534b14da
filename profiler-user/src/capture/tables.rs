//! The kernel's unwind tables and views of processes. Both have a budget, and the oldest make room.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, bail};
use aya::Ebpf;
use aya::maps::{HashMap, Map, MapData};
use indexmap::IndexSet;
use memmap2::{MmapMut, MmapOptions};
use profiler_ebpf::tables::{MAX_PAGES, MAX_RULES, MAX_VIEWS, Page, View};
use profiler_ebpf::unwind::Rule;
use rustc_hash::FxHashMap;

/// Rules are written in a circle. Those this far ahead are taken out of use early, so that a BPF
/// program that is still reading them has long finished by the time they are overwritten.
const CLEAR_AHEAD: u32 = MAX_RULES / 8;

pub struct Tables {
    rules: MmapMut,
    next_rule: u32,
    kernel_pages: HashMap<MapData, u64, Page>,
    pages: FxHashMap<u64, Page>,
    /// The oldest first.
    page_order: VecDeque<u64>,
    kernel_views: HashMap<MapData, u32, [u8; size_of::<View>()]>,
    view_order: IndexSet<u32>,
}

impl Tables {
    pub(super) fn take(ebpf: &mut Ebpf) -> Result<Self> {
        let mut take = |name| ebpf.take_map(name).with_context(|| format!("no map {name}"));
        let Map::Array(rules) = take("RULES")? else {
            bail!("the map of rules is of the wrong type")
        };
        let length = MAX_RULES as usize * size_of::<Rule>();
        Ok(Self {
            // SAFETY: the kernel only reads this map.
            rules: unsafe {
                MmapOptions::new().len(length).map_mut(rules.fd().as_fd().as_raw_fd())
            }?,
            next_rule: 0,
            kernel_pages: take("PAGES")?.try_into()?,
            pages: FxHashMap::default(),
            page_order: VecDeque::new(),
            kernel_views: take("VIEWS")?.try_into()?,
            view_order: IndexSet::new(),
        })
    }

    pub fn page(&self, key: u64) -> Option<&[Rule]> {
        let &[first, count] = self.pages.get(&key)?;
        Some(&bytemuck::cast_slice(&self.rules)[first as usize..][..count as usize])
    }

    /// A page has at least one rule, and at most one for each of its bytes.
    pub fn add_page(&mut self, key: u64, rules: &[Rule]) {
        let count = rules.len() as u32;
        while let Some(&oldest) = self.page_order.front() {
            let distance = (self.pages[&oldest][0] + MAX_RULES - self.next_rule) % MAX_RULES;
            if distance > CLEAR_AHEAD && self.pages.len() < MAX_PAGES as usize {
                break;
            }
            log::debug!("unwind tables are at their budget; evicting one");
            let _ = self.kernel_pages.remove(&oldest);
            self.pages.remove(&oldest);
            self.page_order.pop_front();
        }
        let first = if self.next_rule + count > MAX_RULES { 0 } else { self.next_rule };
        bytemuck::cast_slice_mut(&mut self.rules)[first as usize..][..rules.len()]
            .copy_from_slice(rules);
        self.next_rule = (first + count) % MAX_RULES;
        // If the kernel does not get it, it goes on deferring, which is slower and as right.
        let _ = self.kernel_pages.insert(key, [first, count], 0);
        self.pages.insert(key, [first, count]);
        self.page_order.push_back(key);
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
