//! The requests to the `bpf` system call that aya cannot make from a bare descriptor.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use aya_obj::Function;
use aya_obj::generated::bpf_attr__bindgen_ty_4;

const MAP_CREATE: i32 = 0;
const MAP_UPDATE_ELEM: i32 = 2;
const PROG_LOAD: i32 = 5;
const PROG_RUN: i32 = 10;
const RAW_TRACEPOINT_OPEN: i32 = 17;
const BTF_LOAD: i32 = 18;
const LINK_CREATE: i32 = 28;
const ITER_CREATE: i32 = 33;
const PROG_TYPE_PERF_EVENT: u32 = 7;
const PROG_TYPE_RAW_TRACEPOINT: u32 = 17;
const PROG_TYPE_TRACING: u32 = 26;
const ATTACH_TRACE_ITER: u32 = 28;
const MAP_TYPE_HASH: u32 = 1;
const MAP_TYPE_ARRAY: u32 = 2;
const MAP_TYPE_PROG_ARRAY: u32 = 3;
const MAP_TYPE_RINGBUF: u32 = 27;
const NO_PREALLOC: u32 = 1;
const MMAPABLE: u32 = 1 << 10;

#[derive(Clone, Copy)]
pub enum ProgramKind {
    PerfEvent,
    Tracepoint,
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
    pub const fn new(opcode: u64, destination: u64, source: u64, immediate: i32) -> Self {
        Self(opcode | destination << 8 | source << 12 | (immediate as u64) << 32)
    }
}

pub fn load_perf_event_program(code: &[Instruction]) -> io::Result<OwnedFd> {
    let type_and_length = u64::from(PROG_TYPE_PERF_EVENT) | (code.len() as u64) << 32;
    new_object(PROG_LOAD, &mut [type_and_length, code.as_ptr() as u64, c"GPL".as_ptr() as u64])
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
    // SAFETY: the struct has only integers.
    let mut request: bpf_attr__bindgen_ty_4 = unsafe { std::mem::zeroed() };
    (request.prog_type, request.expected_attach_type, request.attach_btf_id) = match kind {
        ProgramKind::PerfEvent => (PROG_TYPE_PERF_EVENT, 0, 0),
        ProgramKind::Tracepoint => (PROG_TYPE_RAW_TRACEPOINT, 0, 0),
        ProgramKind::Iterator(target) => (PROG_TYPE_TRACING, ATTACH_TRACE_ITER, target),
    };
    request.license = license.as_ptr() as u64;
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
