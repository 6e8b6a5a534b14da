//! The ring buffer maps that carry samples, one for each CPU.

use std::os::fd::AsFd;

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, RingBuf};
use bpfprof_profile::Rate;

use super::{Settings, syscall};
use crate::target::cpus;

pub type Ring = RingBuf<MapData>;

const SMALLEST: u64 = 128 << 10;
const LARGEST: u64 = 8 << 20;
const ALL_CPUS_TOGETHER: u64 = 256 << 20;
const MAX_THREADS: usize = 64;

/// Room for half a second of 110-frame samples, and as much again for the stacks of deferred ones.
pub fn bytes_for(&Settings { rate, use_tables, off_cpu, .. }: &Settings) -> u32 {
    // Nobody knows how fast the events of a fixed period will come.
    let hertz = if let Rate::Frequency(hertz) = rate { hertz } else { 10_000 };
    let hertz = hertz + if off_cpu { 2000 } else { 0 };
    let cpus = cpus::online().map_or(1, |online| online.iter().count() as u64);
    let fair_share = 1 << (ALL_CPUS_TOGETHER / cpus).ilog2();
    let mut wanted = (hertz * 512).next_power_of_two().max(SMALLEST);
    if use_tables {
        // A few CPUs can afford room for the first stacks even at a low rate.
        wanted = (2 * wanted).max((fair_share / 16).min(512 << 10));
    }
    wanted.min(fair_share).clamp(SMALLEST, LARGEST) as u32
}

/// Makes a ring for each of `cpus` and enters it in the map of rings.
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
            let enter = move || part.iter().try_for_each(|it| syscall::enter(rings, it.0, it.1));
            match std::thread::Builder::new().spawn_scoped(scope, enter) {
                Ok(thread) => threads.push(thread),
                Err(_) => enter()?,
            }
        }
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("entering a ring does not panic"))
    })?;
    Ok(new)
}
