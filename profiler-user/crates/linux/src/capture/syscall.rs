//! The requests to the `bpf` system call that aya cannot make from a bare descriptor.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use aya_obj::Function;
use aya_obj::generated::{bpf_attr__bindgen_ty_4, bpf_prog_info};
use bytemuck::Pod;

const MAP_CREATE: i32 = 0;
const MAP_UPDATE_ELEM: i32 = 2;
const PROG_LOAD: i32 = 5;
const PROG_RUN: i32 = 10;
const OBJ_GET_INFO: i32 = 15;
const RAW_TRACEPOINT_OPEN: i32 = 17;
const BTF_LOAD: i32 = 18;
const MAP_LOOKUP_BATCH: i32 = 24;
const LINK_CREATE: i32 = 28;
const ITER_CREATE: i32 = 33;
const PROG_TYPE_KPROBE: u32 = 2;
const PROG_TYPE_TRACEPOINT: u32 = 5;
const PROG_TYPE_PERF_EVENT: u32 = 7;
const PROG_TYPE_RAW_TRACEPOINT: u32 = 17;
const PROG_TYPE_TRACING: u32 = 26;
const ATTACH_TRACE_ITER: u32 = 28;
const ATTACH_UPROBE_MULTI: u32 = 48;
const MAP_TYPE_HASH: u32 = 1;
const MAP_TYPE_ARRAY: u32 = 2;
const MAP_TYPE_PROG_ARRAY: u32 = 3;
const MAP_TYPE_RINGBUF: u32 = 27;
const NO_PREALLOC: u32 = 1;
const MMAPABLE: u32 = 1 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum ProgramKind {
    PerfEvent,
    /// A raw tracepoint, which is attached by its name.
    Tracepoint,
    /// A tracepoint that is attached through its perf event.
    TraceEvent,
    UprobeLink,
    UprobeEvent,
    /// This has the BTF id of the kernel's function that says what is iterated over.
    Iterator(u32),
}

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
    pub const RETURN_ZERO: Self = Self::new(0xb7, 0, 0, 0);
    pub const EXIT: Self = Self::new(0x95, 0, 0, 0);

    pub const fn new(opcode: u64, destination: u64, source: u64, immediate: i32) -> Self {
        Self(opcode | destination << 8 | source << 12 | (immediate as u64) << 32)
    }
}

fn load_request(kind: ProgramKind, license: &CStr) -> bpf_attr__bindgen_ty_4 {
    // SAFETY: the struct has only integers.
    let mut request: bpf_attr__bindgen_ty_4 = unsafe { std::mem::zeroed() };
    (request.prog_type, request.expected_attach_type, request.attach_btf_id) = match kind {
        ProgramKind::PerfEvent => (PROG_TYPE_PERF_EVENT, 0, 0),
        ProgramKind::Tracepoint => (PROG_TYPE_RAW_TRACEPOINT, 0, 0),
        ProgramKind::TraceEvent => (PROG_TYPE_TRACEPOINT, 0, 0),
        ProgramKind::UprobeLink => (PROG_TYPE_KPROBE, ATTACH_UPROBE_MULTI, 0),
        ProgramKind::UprobeEvent => (PROG_TYPE_KPROBE, 0, 0),
        ProgramKind::Iterator(target) => (PROG_TYPE_TRACING, ATTACH_TRACE_ITER, target),
    };
    request.license = license.as_ptr() as u64;
    request
}

pub fn load_instructions(kind: ProgramKind, code: &[Instruction]) -> io::Result<OwnedFd> {
    let mut request = load_request(kind, c"GPL");
    (request.insns, request.insn_cnt) = (code.as_ptr() as u64, code.len() as u32);
    new_object(PROG_LOAD, &mut request)
}

pub fn load_btf(bytes: &[u8]) -> io::Result<OwnedFd> {
    new_object(BTF_LOAD, &mut [bytes.as_ptr() as u64, 0, bytes.len() as u64])
}

/// Loads a function that aya has linked. The verifier writes to `log` unless that is empty.
pub fn load_program(
    kind: ProgramKind,
    function: &Function,
    license: &CStr,
    btf: BorrowedFd,
    log: &mut [u8],
) -> io::Result<OwnedFd> {
    let functions = function.func_info.func_info_bytes();
    let mut request = load_request(kind, license);
    request.insns = function.instructions.as_ptr() as u64;
    request.insn_cnt = function.instructions.len() as u32;
    (request.prog_btf_fd, request.func_info) = (btf.as_raw_fd() as u32, functions.as_ptr() as u64);
    request.func_info_cnt = function.func_info.len() as u32;
    request.func_info_rec_size = function.func_info_rec_size as u32;
    for (into, byte) in request.prog_name[..15].iter_mut().zip(function.name.bytes()) {
        *into = byte as _;
    }
    if !log.is_empty() {
        (request.log_level, request.log_size) = (1, log.len() as u32);
        request.log_buf = log.as_mut_ptr() as u64;
    }
    new_object(PROG_LOAD, &mut request)
}

/// Has a program run at a tracepoint, until the returned link is closed.
pub fn attach(program: BorrowedFd, tracepoint: &str) -> io::Result<OwnedFd> {
    let name = CString::new(tracepoint)?;
    new_object(RAW_TRACEPOINT_OPEN, &mut [name.as_ptr() as u64, program.as_raw_fd() as u64])
}

/// Has a program run at offsets of a file, in one process or with a `pid` of 0 in all, until the returned link is closed.
pub fn link_uprobes(
    program: BorrowedFd,
    path: &CStr,
    offsets: &[u64],
    pid: i32,
) -> io::Result<OwnedFd> {
    let (program, kind) = (program.as_raw_fd() as u64, ATTACH_UPROBE_MULTI.into());
    let (path, count, offsets) =
        (path.as_ptr() as u64, offsets.len() as u64, offsets.as_ptr() as u64);
    // The two zeros stand for arrays of semaphores and of cookies.
    new_object(LINK_CREATE, &mut [program, kind, path, offsets, 0, 0, count, u64::from(pid as u32)])
}

/// Copies the entries of a hash map, and returns how many there are. Unlike a loop over its keys, this is not started
/// again by a removal.
pub fn read_all<K: Pod, V: Pod>(
    map: BorrowedFd,
    keys: &mut [K],
    values: &mut [V],
) -> io::Result<usize> {
    let (mut position, room) = (0u64, keys.len().min(values.len()) as u64);
    let [end, keys, values] =
        [&raw mut position as u64, keys.as_mut_ptr() as u64, values.as_mut_ptr() as u64];
    let mut request = [0, end, keys, values, room | (map.as_raw_fd() as u64) << 32];
    match bpf(MAP_LOOKUP_BATCH, &mut request) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(request[4] as u32 as usize),
    }
}

/// Returns how often the kernel did not run a program because another was running. It counts that from Linux 6.7 on.
pub fn missed_runs(program: BorrowedFd) -> u64 {
    // SAFETY: the struct has only integers.
    let mut info: bpf_prog_info = unsafe { std::mem::zeroed() };
    let mut request =
        [program.as_raw_fd() as u64 | (size_of_val(&info) as u64) << 32, &raw mut info as u64];
    bpf(OBJ_GET_INFO, &mut request).map_or(0, |_| info.recursion_misses)
}

pub fn link_iterator(program: BorrowedFd) -> io::Result<OwnedFd> {
    new_object(LINK_CREATE, &mut [program.as_raw_fd() as u32, 0, ATTACH_TRACE_ITER])
}

/// Returns a file whose reading runs the iterator, and gives what its program writes.
pub fn open_iterator(link: BorrowedFd) -> io::Result<OwnedFd> {
    new_object(ITER_CREATE, &mut [link.as_raw_fd()])
}

/// `definition` has the map's type, its key size, its value size, its capacity and its flags.
fn new_map(mut definition: [u32; 5]) -> io::Result<OwnedFd> {
    new_object(MAP_CREATE, &mut definition)
}

fn new_object<T>(command: i32, request: &mut T) -> io::Result<OwnedFd> {
    let fd = bpf(command, request)?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Puts a map, a program or a perf event into an array of them.
pub fn insert_descriptor(outer: BorrowedFd, index: u32, inner: BorrowedFd) -> io::Result<()> {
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
