//! What the worker sends of a `perf.data` file.

use bpfprof_profile::{CallGraph, Rate};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Starts on the file that comes with the request. The response is a [`Header`].
    Open { event: Option<String> },
    /// The response is the next records in the order of their times, or none at the end.
    Next,
}

#[derive(Serialize, Deserialize)]
pub enum Response {
    Header(Box<Header>),
    Records(Vec<(u64, Record)>),
    /// The cause, and on a second line the fix.
    Refused(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Header {
    pub host: String,
    pub kernel: String,
    pub architecture: String,
    /// The event that is read, spelled as `-e` takes it.
    pub event: String,
    pub other_events: Vec<String>,
    pub rate: Rate,
    pub call_graph: CallGraph,
    /// The most frames in a callchain, of the kernel and the user stack together.
    pub max_frames: usize,
    pub has_cpus: bool,
    pub sees_kernel: bool,
    pub sees_hardirqs: bool,
}

impl Header {
    pub fn is_arm64(&self) -> bool {
        self.architecture == "aarch64"
    }

    pub fn is_of_this_host(&self) -> bool {
        rustix::system::uname().nodename().to_bytes() == self.host.as_bytes()
    }

    pub fn is_of_this_kernel(&self) -> bool {
        self.is_of_this_host()
            && rustix::system::uname().release().to_bytes() == self.kernel.as_bytes()
    }
}

#[derive(Serialize, Deserialize)]
pub enum Record {
    Sample(Sample),
    Mmap(Mmap),
    KernelMmap(KernelMmap),
    Name {
        pid: u32,
        tid: u32,
        name: [u8; 16],
        is_exec: bool,
    },
    /// perf makes up such a record for each task that was already running, and that one has no `parent`.
    Fork {
        pid: u32,
        tid: u32,
        parent: Option<(u32, u32)>,
    },
    Exit {
        tid: u32,
    },
    Lost {
        count: u64,
    },
    KernelCode {
        start: u64,
        length: u64,
        name: Option<String>,
    },
}

#[derive(Default, Serialize, Deserialize)]
pub struct Sample {
    pub pid: u32,
    pub tid: u32,
    pub cpu: u32,
    pub period: u64,
    pub is_in_guest: bool,
    /// The sampled instruction, which for a precise event may not be the innermost frame's.
    pub address: u64,
    /// Both callchains have their innermost frame first.
    pub kernel: Vec<u64>,
    pub user: Vec<u64>,
    /// With `--call-graph dwarf`, the user registers in the order of `pt_regs`, and the stack from the stack pointer up.
    pub registers: Vec<u64>,
    pub stack: ByteBuf,
}

#[derive(Serialize, Deserialize)]
pub struct Mmap {
    pub pid: u32,
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    pub path: ByteBuf,
    /// Each of these is 0 or empty if perf has not recorded it.
    pub device: (u32, u32),
    pub inode: u64,
    pub generation: u32,
    pub build_id: String,
}

/// The kernel's own text, or a module.
#[derive(Clone, Serialize, Deserialize)]
pub struct KernelMmap {
    pub start: u64,
    pub end: u64,
    /// The path of a module or its name in brackets, or `[kernel.kallsyms]` followed by the name of a symbol.
    pub name: String,
    /// The address that this symbol had.
    pub symbol_address: u64,
    pub build_id: String,
}
