//! Finds the unwind rule for an address, in the tables that userspace keeps in the kernel.

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::btf_maps::{Array, ArrayOfMaps};
use aya_ebpf::macros::{btf_map, map};
use aya_ebpf::maps::{HashMap, PerCpuArray};
use profiler_ebpf::tables::{
    CHUNK_SLOTS, MAX_CHUNKS, MAX_REGIONS, PAGE_BYTES, Page, Row, View, generated, page_key,
};
use profiler_ebpf::unwind::{Rule, SKIPPED_FRAME, base};

use crate::kernel::{opaque, rolled};

const CACHE_BITS: u32 = 10;

/// By pid. Userspace sets the sizes of these two.
#[map]
static VIEWS: HashMap<u32, View> = HashMap::with_max_entries(1, 0);

#[map]
static PAGES: HashMap<u64, Page> = HashMap::with_max_entries(1, 0);

const SLOTS: usize = CHUNK_SLOTS as usize;
/// One value, so that a search within it calls nothing.
type Chunk = Array<[u32; 4 * SLOTS], 1, { BPF_F_MMAPABLE as usize }>;

#[btf_map]
static CHUNKS: ArrayOfMaps<Chunk, { MAX_CHUNKS as usize }> = ArrayOfMaps::new();

/// Most frames are return addresses that this CPU has seen before.
#[map]
static CACHE: PerCpuArray<Cached> = PerCpuArray::with_max_entries(1 << CACHE_BITS, 0);

struct Cached {
    address: u64,
    view: u64,
    rule: Rule,
}

/// The process's view, if it has one that holds.
#[inline(always)]
pub fn view_of(pid: u32, stamp: u64) -> Option<&'static View> {
    // SAFETY: a view that is replaced meanwhile has another serial, which `look_up` checks.
    unsafe { VIEWS.get(pid) }.filter(|view| view.stamp == stamp)
}

/// `None` if only userspace can tell.
#[inline(always)]
pub fn find(pid: u32, view: u64, address: u64) -> Option<&'static Rule> {
    let slot = (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - CACHE_BITS)) as u32;
    // SAFETY: only one walk at a time uses this CPU's cache, as `on_this_cpu` says.
    let cached = unsafe { &mut *CACHE.get_ptr_mut(slot).filter(|_| view != 0)? };
    if cached.address != address || cached.view != view {
        if !look_up(pid, view, address, &mut cached.rule) {
            return None;
        }
        (cached.address, cached.view) = (address, view);
    }
    Some(&cached.rule)
}

/// All ones if `a <= b`, without a branch: the verifier would follow both sides at every level.
#[inline(always)]
fn mask_if_at_most(a: u64, b: u64) -> usize {
    !opaque(((b.wrapping_sub(a) as i64) >> 63) as usize)
}

/// Writes `rule` only if it returns true.
#[inline(never)]
fn look_up(pid: u32, serial: u64, address: u64, rule: &mut Rule) -> bool {
    // SAFETY: the serial is checked again after the region has been read.
    let Some(view) = (unsafe { VIEWS.get(pid) }) else { return false };
    let mut index = 0;
    for level in rolled(MAX_REGIONS.ilog2() as usize).rev() {
        let half = 1 << level;
        index +=
            half & mask_if_at_most(view.regions[opaque(index + half) % MAX_REGIONS].start, address);
    }
    let region = &view.regions[opaque(index) % MAX_REGIONS];
    let is_mapped = address.wrapping_sub(region.start) < region.end - region.start;
    let (file, offset) =
        (region.file, address.wrapping_sub(region.start).wrapping_add(region.file_offset));
    if crate::kernel::fresh(&view.serial) != serial {
        return false;
    }
    let found = match (is_mapped, file) {
        _ if address == SKIPPED_FRAME => Some(Rule::plain(base::GUESS)),
        (false, _) => (view.is_whole != 0).then_some(Rule::plain(base::UNKNOWN)),
        (true, generated::PLAIN | generated::ON_OWN_STACK) => Some(Rule::of_generated(file)),
        (true, _) => in_page(file, offset),
    };
    found.map(|found| *rule = found).is_some()
}

#[inline(always)]
fn in_page(file: u64, offset: u64) -> Option<Rule> {
    // SAFETY: userspace leaves a page's rules alone for long after it has removed the page.
    let [first, mut count] = *unsafe { PAGES.get(page_key(file, offset)) }?;
    let chunk = CHUNKS.get(first / CHUNK_SLOTS)?.get(0)?;
    let (rows, rules): (&[Row; 4 * SLOTS], &[Rule; SLOTS]) =
        (bytemuck::cast_ref(chunk), bytemuck::cast_ref(chunk));
    let row = |index: u32| rows[opaque(4 * first as usize + index as usize) % rows.len()];
    let mut index = 0;
    for _ in rolled(PAGE_BYTES.ilog2() as usize) {
        let half = count / 2;
        index += half & mask_if_at_most(row(index + half)[0].into(), offset % PAGE_BYTES) as u32;
        count -= half;
    }
    Some(rules[opaque(first.wrapping_sub(row(index)[1].into()) as usize) % SLOTS])
}
