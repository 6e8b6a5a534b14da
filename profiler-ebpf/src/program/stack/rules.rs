//! Finds the unwind rule for an address, in the tables that userspace keeps in BPF maps.

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::btf_maps::{Array, ArrayOfMaps};
use aya_ebpf::macros::{btf_map, map};
use aya_ebpf::maps::{HashMap, PerCpuArray};
use profiler_ebpf::abi::{
    CHUNK_SLOTS, CodeRegion, DIRECTORY, MAX_CHUNKS, MAX_REGIONS, PAGE_BYTES, ProcessMappings,
    SampleHeader, TableLocation, TableRow, jit_code, mappings_key, page_key, sample_flag,
};
use profiler_ebpf::unwind::{Rule, SKIPPED_FRAME, base, detail};
use profiler_ebpf::{barrier, mask_if_at_most};

use crate::kernel::GROWING_MAP;
use crate::verifier::{no_unroll, read_once};

const CACHE_BITS: u32 = 10;

/// The executable mappings of each process, keyed by [`mappings_key`]. Userspace sets the capacity.
#[map]
static MAPPINGS: HashMap<u64, ProcessMappings> = HashMap::with_max_entries(1, GROWING_MAP);

/// Where each unwind table is, keyed by [`page_key`]. Userspace sets the capacity.
#[map]
static PAGES: HashMap<u64, TableLocation> = HashMap::with_max_entries(1, GROWING_MAP);

const SLOTS: usize = CHUNK_SLOTS as usize;
/// A chunk is a single map value, so that a binary search within it calls no helper.
type Chunk = Array<[u32; 4 * SLOTS], 1, { BPF_F_MMAPABLE as usize }>;

#[btf_map]
static CHUNKS: ArrayOfMaps<Chunk, { MAX_CHUNKS as usize }> = ArrayOfMaps::new();

/// A direct-mapped cache of rules. Most frames are return addresses that this CPU has seen before.
#[map]
static RULE_CACHE: PerCpuArray<CachedRule> = PerCpuArray::with_max_entries(1 << CACHE_BITS, 0);

struct CachedRule {
    address: u64,
    /// The [`ProcessMappings::sequence`] under which the rule was found.
    sequence: u64,
    rule: Rule,
}

/// Returns the process's mappings, if userspace has published them since its last exec.
#[inline(always)]
pub fn mappings_of(pid: u32, process_key: u64) -> Option<&'static ProcessMappings> {
    // SAFETY: if userspace replaces the value during the walk, the new one has another sequence
    // number, which `look_up` checks.
    let mappings = unsafe { MAPPINGS.get(mappings_key(pid, 0)) }?;
    (mappings.generation.process_key == process_key).then_some(mappings)
}

#[inline(always)]
fn cache_entry(sequence: u64, address: u64) -> Option<&'static mut CachedRule> {
    let slot = (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - CACHE_BITS)) as u32;
    // SAFETY: only one walk at a time uses this CPU's cache, for the reasons in `on_this_cpu`.
    Some(unsafe { &mut *RULE_CACHE.get_ptr_mut(slot).filter(|_| sequence != 0)? })
}

/// Like [`find`], but returns `None` unless this CPU has found the rule before.
#[inline(always)]
pub fn cached(header: &SampleHeader, address: u64) -> Option<&'static Rule> {
    let sequence = header.mappings_sequence;
    let cached = cache_entry(sequence, address)?;
    (cached.address == address && cached.sequence == sequence).then_some(&cached.rule)
}

/// Returns `None` if the mappings or the table are missing, so that only userspace can find the rule.
#[inline(always)]
pub fn find(header: &SampleHeader, address: u64) -> Option<&'static Rule> {
    let sequence = header.mappings_sequence;
    let cached = cache_entry(sequence, address)?;
    if cached.address != address || cached.sequence != sequence {
        if !look_up(header, address, &mut cached.rule) {
            return None;
        }
        // An address that is unmapped now may be mapped at the next sample, and generated code may be replaced.
        let may_change =
            cached.rule.base == base::UNMAPPED || cached.rule.details & detail::GENERATED != 0;
        let valid_for = if may_change { 0 } else { sequence };
        (cached.address, cached.sequence) = (address, valid_for);
    }
    Some(&cached.rule)
}

/// Searches the mappings and then the table. Returns whether it found a rule, and leaves `rule`
/// unchanged if not.
#[inline(never)]
fn look_up(header: &SampleHeader, address: u64, rule: &mut Rule) -> bool {
    let Some((mut mappings, mut region)) = search_regions(header.pid, 0, address) else {
        return false;
    };
    if region.file == DIRECTORY {
        let Some(found) = search_regions(header.pid, region.file_offset, address) else {
            return false;
        };
        (mappings, region) = found;
    }
    let is_mapped = address.wrapping_sub(region.start) < region.end - region.start;
    let (file, offset) =
        (region.file, address.wrapping_sub(region.start).wrapping_add(region.file_offset));
    if read_once(&mappings.sequence) != header.mappings_sequence {
        return false;
    }
    let knows_all = mappings.is_complete != 0 && header.flags & sample_flag::OUTDATED_MAPPINGS == 0;
    let found = match (is_mapped, file) {
        _ if address == SKIPPED_FRAME => Some(Rule::from_base(base::FP_FALLBACK)),
        (false, _) => knows_all.then_some(Rule::from_base(base::UNMAPPED)),
        (true, jit_code::PLAIN | jit_code::ON_OWN_STACK) => Some(Rule::for_jit_code(file)),
        (true, _) => search_table(file, offset),
    };
    found.map(|found| *rule = found).is_some()
}

/// Returns one part of a process's mappings, and its last region that starts at or before `address`.
#[inline(always)]
fn search_regions(
    pid: u32,
    part: u64,
    address: u64,
) -> Option<(&'static ProcessMappings, &'static CodeRegion)> {
    // SAFETY: the caller checks the sequence number after it has read the region.
    let mappings = unsafe { MAPPINGS.get(mappings_key(pid, part)) }?;
    let mut index = 0;
    for level in no_unroll(MAX_REGIONS.ilog2() as usize).rev() {
        let half = 1 << level;
        index += half
            & mask_if_at_most(mappings.regions[barrier(index + half) % MAX_REGIONS].start, address);
    }
    Some((mappings, &mappings.regions[barrier(index) % MAX_REGIONS]))
}

#[inline(always)]
fn search_table(file: u64, offset: u64) -> Option<Rule> {
    // SAFETY: userspace overwrites a table only long after it has removed the table from this map.
    let [first, mut count] = *unsafe { PAGES.get(page_key(file, offset)) }?;
    let chunk = CHUNKS.get(first / CHUNK_SLOTS)?.get(0)?;
    let (rows, rules): (&[TableRow; 4 * SLOTS], &[Rule; SLOTS]) =
        (bytemuck::cast_ref(chunk), bytemuck::cast_ref(chunk));
    let row = |index: u32| rows[barrier(4 * first as usize + index as usize) % rows.len()];
    let mut index = 0;
    for _ in no_unroll(PAGE_BYTES.ilog2() as usize) {
        let half = count / 2;
        index += half & mask_if_at_most(row(index + half)[0].into(), offset % PAGE_BYTES) as u32;
        count -= half;
    }
    Some(rules[barrier(first.wrapping_sub(row(index)[1].into()) as usize) % SLOTS])
}
