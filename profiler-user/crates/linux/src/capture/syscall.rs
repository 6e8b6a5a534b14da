//! The requests to the `bpf` system call that aya cannot make from a bare descriptor.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

const MAP_CREATE: i32 = 0;
const MAP_UPDATE_ELEM: i32 = 2;
const PROG_LOAD: i32 = 5;
const PROG_RUN: i32 = 10;
const PROG_TYPE_PERF_EVENT: u64 = 7;
const MAP_TYPE_HASH: u32 = 1;
const MAP_TYPE_ARRAY: u32 = 2;
const MAP_TYPE_PROG_ARRAY: u32 = 3;
const MAP_TYPE_RINGBUF: u32 = 27;
const NO_PREALLOC: u32 = 1;
const MMAPABLE: u32 = 1 << 10;

pub fn new_ring(bytes: u32) -> io::Result<OwnedFd> {
    new_map([MAP_TYPE_RINGBUF, 0, 0, bytes, 0])
}

/// Creates an array map of one value, which userspace can map into its memory.
pub fn new_mappable_array(bytes: u32) -> io::Result<OwnedFd> {
    new_map([MAP_TYPE_ARRAY, 4, bytes, 1, MMAPABLE])
}

pub fn new_growing_hash() -> io::Result<OwnedFd> {
    new_map([MAP_TYPE_HASH, 4, 4, 1, NO_PREALLOC])
}

pub fn new_program_array() -> io::Result<OwnedFd> {
    new_map([MAP_TYPE_PROG_ARRAY, 4, 4, 1, 0])
}

/// A BPF instruction whose offset is 0.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Instruction(u64);

impl Instruction {
    pub const fn new(opcode: u64, destination: u64, source: u64, immediate: i32) -> Self {
        Self(opcode | destination << 8 | source << 12 | (immediate as u64) << 32)
    }
}

pub fn load_perf_event_program(code: &[Instruction]) -> io::Result<OwnedFd> {
    let type_and_length = PROG_TYPE_PERF_EVENT | (code.len() as u64) << 32;
    let fd = bpf(PROG_LOAD, &mut [type_and_length, code.as_ptr() as u64, c"GPL".as_ptr() as u64])?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// `definition` has the map's type, its key size, its value size, its capacity and its flags.
fn new_map(mut definition: [u32; 5]) -> io::Result<OwnedFd> {
    let fd = bpf(MAP_CREATE, &mut definition)?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Puts `inner` into a map of maps.
pub fn insert_inner_map(outer: BorrowedFd, index: u32, inner: BorrowedFd) -> io::Result<()> {
    let inner = inner.as_raw_fd();
    let (key, value) = (&raw const index as u64, &raw const inner as u64);
    bpf(MAP_UPDATE_ELEM, &mut [outer.as_raw_fd() as u64, key, value, 0]).map(drop)
}

/// Runs a tracepoint's program once, with one argument.
pub fn run(program: BorrowedFd, argument: u64) -> io::Result<()> {
    // The sixth word has the size of the arguments, and the seventh their address.
    let (program, arguments) = (program.as_raw_fd() as u64, &raw const argument as u64);
    bpf(PROG_RUN, &mut [program, 0, 0, 0, 0, 8, arguments]).map(drop)
}

fn bpf<T>(command: i32, request: &mut T) -> io::Result<i32> {
    // SAFETY: the kernel stays within the request, and takes the rest of `bpf_attr` to be zero.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, request, size_of::<T>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}
