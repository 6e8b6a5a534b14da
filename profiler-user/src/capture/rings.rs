//! The ring buffer maps that carry samples, one for each CPU.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, RingBuf};

use crate::profile::Rate;
use crate::target::cpus;

pub type Ring = RingBuf<MapData>;

const BPF_MAP_CREATE: i32 = 0;
const BPF_MAP_UPDATE_ELEM: i32 = 2;
const BPF_MAP_TYPE_RINGBUF: u32 = 27;

const SMALLEST: u64 = 128 << 10;
const LARGEST: u64 = 8 << 20;
const ALL_CPUS_TOGETHER: u64 = 256 << 20;
const MAX_THREADS: usize = 64;

/// Room for half a second of 110-frame samples, and as much again for the stacks of deferred ones.
pub fn bytes_for(rate: Rate, use_tables: bool) -> u32 {
    // Nobody knows how fast the events of a fixed period will come.
    let hertz = if let Rate::Frequency(hertz) = rate { hertz } else { 10_000 };
    let cpus = cpus::online().map_or(1, |online| online.iter().count() as u64);
    let fair_share = 1 << (ALL_CPUS_TOGETHER / cpus).ilog2();
    let mut wanted = (hertz * 512).next_power_of_two().max(SMALLEST);
    if use_tables {
        // A few CPUs can afford room for the first stacks even at a low rate.
        wanted = (2 * wanted).max((fair_share / 16).min(1 << 20));
    }
    wanted.min(fair_share).clamp(SMALLEST, LARGEST) as u32
}

/// Makes a ring for each of `cpus` and enters it in the map of rings.
pub fn create(rings: &MapData, cpus: &[u32], bytes: u32) -> Result<Vec<Ring>> {
    let new_ring = |_| {
        let fd = bpf(BPF_MAP_CREATE, &[BPF_MAP_TYPE_RINGBUF, 0, 0, bytes])?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        let data = MapData::from_fd(unsafe { OwnedFd::from_raw_fd(fd) })?;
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
        let threads: Vec<_> = parts
            .map(|part| scope.spawn(move || part.iter().try_for_each(|entry| enter(rings, *entry))))
            .collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("entering a ring does not panic"))
    })?;
    Ok(new)
}

fn enter(rings: BorrowedFd, (cpu, ring): (u32, BorrowedFd)) -> io::Result<()> {
    let ring = ring.as_raw_fd();
    let request = [rings.as_raw_fd() as u64, &raw const cpu as u64, &raw const ring as u64, 0];
    bpf(BPF_MAP_UPDATE_ELEM, &request).map(drop)
}

/// aya can neither make a ring on its own nor share a map between threads that update it.
fn bpf<T>(command: i32, request: &T) -> io::Result<i32> {
    // SAFETY: the kernel only reads the request, and takes the rest of `bpf_attr` to be zero.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, request, size_of::<T>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}
