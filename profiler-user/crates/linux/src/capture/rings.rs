//! The ring buffer maps that carry samples, one for each CPU.

use std::os::fd::AsFd;

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, RingBuf};
use bpfprof_profile::{Rate, SampleType};

use super::{CaptureOptions, syscall};
use crate::filter::cpus;

pub type Ring = RingBuf<MapData>;

const MIN_BYTES: u64 = 128 << 10;
const MAX_BYTES: u64 = 8 << 20;
const MAX_TOTAL_BYTES: u64 = 256 << 20;
/// The samples a second for which a ring has room, for waits and again for allocations.
const HERTZ_OF_OTHER_PROBE: u64 = 2000;
const MAX_THREADS: usize = 64;

/// Returns the size of each ring. A ring has room for half a second of samples of 110 frames, and as
/// much again for the stack snapshots of deferred walks.
pub fn bytes_for(&CaptureOptions { rate, use_tables, sample_types, .. }: &CaptureOptions) -> u32 {
    // Nobody knows how fast the events of a fixed period will come.
    let hertz = if let Rate::Frequency(hertz) = rate { hertz } else { 10_000 };
    let hertz = hertz
        + HERTZ_OF_OTHER_PROBE
            * (u64::from(sample_types.contains(SampleType::OffCpu))
                + u64::from(sample_types.contains(SampleType::AllocatedBytes)));
    let cpus = cpus::online().map_or(1, |online| online.iter().count() as u64);
    let fair_share = 1 << (MAX_TOTAL_BYTES / cpus).ilog2();
    let mut wanted = (hertz * 512).next_power_of_two().max(MIN_BYTES);
    if use_tables {
        // A few CPUs can afford room for the first stacks even at a low rate.
        wanted = (2 * wanted).max((fair_share / 16).min(512 << 10));
    }
    wanted.min(fair_share).clamp(MIN_BYTES, MAX_BYTES) as u32
}

/// Makes a ring for each of `cpus` and inserts it into the map of rings.
pub fn create(rings: &MapData, cpus: &[u32], bytes: u32) -> Result<Vec<Ring>> {
    let new_ring = |_| {
        let data = MapData::from_fd(syscall::new_ring(bytes)?)?;
        anyhow::Ok(RingBuf::try_from(Map::RingBuf(data))?)
    };
    let new: Vec<Ring> = cpus
        .iter()
        .map(new_ring)
        .collect::<Result<_>>()
        .context("cannot make the sample buffers; free some memory, or lower -F")?;
    // Each update of a map of maps waits for an RCU grace period. Threads share their waits.
    let entries: Vec<_> = cpus.iter().zip(&new).map(|(cpu, ring)| (*cpu, ring.as_fd())).collect();
    let rings = rings.fd().as_fd();
    std::thread::scope(|scope| {
        let parts = entries.chunks(entries.len().div_ceil(MAX_THREADS).max(1));
        let mut threads = Vec::new();
        for part in parts {
            let insert = move || {
                part.iter()
                    .try_for_each(|(cpu, ring)| syscall::insert_descriptor(rings, *cpu, *ring))
            };
            match std::thread::Builder::new().spawn_scoped(scope, insert) {
                Ok(thread) => threads.push(thread),
                Err(_) => insert()?,
            }
        }
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("inserting a ring does not panic"))
    })?;
    Ok(new)
}
