//! What the kernel reports.

use std::ffi::OsString;

use profiler_ebpf::unwind::WalkEnd;
use profiler_ebpf::wire::{Blocked, CgroupRecord, InterpretedHeader, Resume, SampleHeader, kind};

#[derive(Debug)]
pub enum Event {
    Sample(Box<Sample>),
    Blocked(Blocked),
    /// Executable memory was mapped, by the given thread.
    Mapped {
        pid: u32,
        tid: u32,
        mapping: Mapping,
    },
    Exec {
        pid: u32,
    },
    /// A new process, not a new thread.
    Fork {
        pid: u32,
        parent: u32,
    },
    ThreadExit {
        pid: u32,
    },
    /// Records of the kinds above were dropped from now on, for a while.
    RecordsLost,
    /// Kernel code came (with a name) or went: a BPF program or a trampoline.
    KernelCode {
        start: u64,
        length: u64,
        name: Option<String>,
    },
    /// One level of the path of a cgroup that is new to us.
    Cgroup {
        slot: usize,
        id: u64,
        parent: u64,
        name: String,
    },
}

#[derive(Debug)]
pub struct Sample {
    pub header: SampleHeader,
    pub cpu: u32,
    /// The kernel half and then the user half, each innermost first.
    pub frames: Vec<u64>,
    /// How many of the user frames the kernel found.
    pub walked_in_kernel: usize,
    /// For a walk that the kernel could not finish.
    pub rest: Option<Box<Unwalked>>,
    pub interpreted: Option<Box<Interpreted>>,
}

/// An interpreter's frames, as the BPF program wrote them.
#[derive(Debug)]
pub struct Interpreted {
    pub header: InterpretedHeader,
    pub frames: Vec<u8>,
}

/// The records that come before a sample.
#[derive(Default)]
pub struct Preamble {
    unwalked: Option<Box<Unwalked>>,
    interpreted: Option<Box<Interpreted>>,
}

/// Where a walk stopped, and the stack from there up. It never leaves memory.
#[derive(Debug)]
pub struct Unwalked {
    pub resume: Resume,
    /// Each stretch that was sent: its address, and its words.
    pub stretches: Vec<(u64, Vec<u64>)>,
}

impl Sample {
    /// The kernel's addresses and the user's.
    pub fn halves(&self) -> (&[u64], &[u64]) {
        self.frames.split_at(usize::from(self.header.kernel_frames).min(self.frames.len()))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    pub file: FileKey,
    /// Tells apart the files that have had one inode number; 0 if it is not known.
    pub generation: u32,
}

/// A mapped file, as the kernel identifies it. The inode is 0 where there is no file.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FileKey {
    pub device: u64,
    pub inode: u64,
    pub path: OsString,
}

impl FileKey {
    pub fn new(major: u32, minor: u32, inode: u64, path: &[u8]) -> Self {
        let path = path.strip_suffix(b" (deleted)").unwrap_or(path).to_vec();
        let path = std::os::unix::ffi::OsStringExt::from_vec(path);
        Self { device: rustix::fs::makedev(major, minor), inode, path }
    }
}

/// One record of the BPF program, with its time. Those without one have time 0.
pub fn from_ring(cpu: u32, bytes: &[u8], preamble: &mut Preamble) -> Option<(u64, Event)> {
    let Preamble { unwalked, interpreted } = preamble;
    match *bytes.first()? {
        kind::SAMPLE => {
            let (header, frames) = bytes.split_at_checked(size_of::<SampleHeader>())?;
            let header: SampleHeader = bytemuck::pod_read_unaligned(header);
            let frames = bytemuck::try_cast_slice(frames).ok()?.to_vec();
            let rest = unwalked.take().filter(|_| header.walk_end == WalkEnd::Deferred as u8);
            Some((
                header.time,
                Event::Sample(Box::new(Sample {
                    header,
                    cpu,
                    frames,
                    walked_in_kernel: header.user_frames.into(),
                    rest,
                    interpreted: interpreted.take().filter(|it| it.header.time == header.time),
                })),
            ))
        }
        kind::RESUME => {
            let resume = bytemuck::try_pod_read_unaligned(bytes).ok();
            *unwalked = resume.map(|resume| Box::new(Unwalked { resume, stretches: Vec::new() }));
            None
        }
        kind::STACK => {
            let (([_, start, _], words), stack) = (
                bytemuck::try_cast_slice(bytes).ok()?.split_first_chunk::<3>()?,
                unwalked.as_mut()?,
            );
            match stack.stretches.last_mut() {
                Some((first, all)) if first.wrapping_add(8 * all.len() as u64) == *start => {
                    all.extend_from_slice(words)
                }
                _ => stack.stretches.push((*start, words.to_vec())),
            }
            None
        }
        kind::BLOCKED | kind::THREAD_EXIT => {
            Some((0, Event::Blocked(bytemuck::try_pod_read_unaligned(bytes).ok()?)))
        }
        kind::INTERPRETED => {
            let (header, frames) = bytes.split_at_checked(size_of::<InterpretedHeader>())?;
            let header = bytemuck::pod_read_unaligned(header);
            *interpreted = Some(Box::new(Interpreted { header, frames: frames.to_vec() }));
            None
        }
        kind::CGROUP => {
            let CgroupRecord { hierarchy, id, parent, name, .. } =
                bytemuck::try_pod_read_unaligned(bytes).ok()?;
            let name = bpfprof_profile::text::until_nul(&name);
            Some((0, Event::Cgroup { slot: hierarchy.into(), id, parent, name }))
        }
        _ => None,
    }
}
