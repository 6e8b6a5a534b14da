//! The worker process that parses a `perf.data` file.

use std::fs::File;
use std::io::{BufReader, Seek};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use bpfprof_pipeline::kernel::CORE_KERNEL;
use bpfprof_profile::Rate;
use linux_perf_data::{PerfFileReader, PerfFileRecord};
use linux_perf_event_reader::constants::{
    PERF_CONTEXT_KERNEL, PERF_CONTEXT_MAX, PERF_CONTEXT_USER, PERF_RECORD_MISC_FORK_EXEC,
};
use linux_perf_event_reader::{
    CpuMode, EventRecord, Mmap2FileId, RawEventRecord, RecordType, SampleRecord,
};
use rustc_hash::FxHashMap;

use super::header;
use super::records::{Header, KernelMmap, Mmap, Record, Request, Response, Sample};
use crate::capture::kernel_code;

pub const SUBCOMMAND: &str = "perf-data-worker";
pub(super) const DAMAGED: &str = "it is a perf.data file that is damaged or cut short\n  copy it again; if `perf report` reads it, run `perf script -i FILE | bpfprof report -`";

/// A batch has fewer samples than the pipeline lets wait for the unwinder.
const BATCH_SAMPLES: usize = 1024;
const BATCH_BYTES: usize = 4 << 20;
/// The size that the header of `perf record -o -` gives itself.
const PIPE_HEADER_BYTES: u64 = 16;
/// For each word of `pt_regs` on x86-64, perf's number for that register. `orig_ax` has none.
const X86_64_REGISTERS: [u64; 21] =
    [23, 22, 21, 20, 6, 1, 19, 18, 17, 16, 0, 2, 3, 4, 5, 63, 8, 10, 9, 7, 11];
/// On arm64, perf numbers this many registers as `pt_regs` does.
const ARM64_REGISTERS: u64 = 33;

pub fn serve() -> Result<()> {
    let mut parser = None;
    crate::worker::serve(|request, mut fds| {
        let response = match (request, fds.pop(), &mut parser) {
            (Request::Open { event }, Some(file), _) => Parser::open(file.into(), event.as_deref())
                .map(|opened| Response::Header(parser.insert(opened).header.clone().into())),
            (Request::Next, _, Some(parser)) => parser.next_batch().map(Response::Records),
            // This worker replaces one that the file has crashed.
            _ => Ok(Response::Refused(DAMAGED.into())),
        };
        response.unwrap_or_else(|error| {
            let cause = error.to_string();
            Response::Refused(if cause.contains('\n') { cause } else { DAMAGED.into() })
        })
    })
}

struct Parser {
    reader: PerfFileReader<BufReader<File>>,
    translator: Translator,
    header: Header,
}

struct Translator {
    /// Whether the samples of each attribute are read.
    is_chosen: Vec<bool>,
    build_ids: FxHashMap<Vec<u8>, String>,
    /// perf's numbers of the registers to send.
    registers: Vec<u64>,
    fixed_period: u64,
}

impl Parser {
    fn open(mut file: File, event: Option<&str>) -> Result<Self> {
        // The header starts with the magic and its own size. Its seventh word is the size of the records.
        let mut words = [0u64; 7];
        file.read_exact_at(bytemuck::cast_slice_mut(&mut words), 0)?;
        file.rewind()?;
        let file = BufReader::with_capacity(256 << 10, file);
        let reader = if words[1] == PIPE_HEADER_BYTES {
            PerfFileReader::parse_pipe(file)?
        } else {
            ensure!(
                words[6] != 0,
                "it is a perf.data file that perf has not finished writing\n  end `perf record` with Ctrl-C, and not with SIGKILL"
            );
            PerfFileReader::parse_file(file)?
        };
        let (header, is_chosen) = header::describe(&reader.perf_file, event)?;
        let build_ids = reader.perf_file.build_ids()?.into_values();
        let translator = Translator {
            is_chosen,
            build_ids: build_ids.map(|file| (file.path, hex::encode(file.build_id))).collect(),
            registers: if header.is_arm64() {
                (0..ARM64_REGISTERS).collect()
            } else {
                X86_64_REGISTERS.into()
            },
            fixed_period: match header.rate {
                Rate::Period(period) => period,
                Rate::Frequency(_) => 1,
            },
        };
        Ok(Self { reader, translator, header })
    }

    fn next_batch(&mut self) -> Result<Vec<(u64, Record)>> {
        let (mut batch, mut samples, mut bytes) = (Vec::new(), 0, 0);
        let PerfFileReader { perf_file, record_iter } = &mut self.reader;
        while samples < BATCH_SAMPLES
            && bytes < BATCH_BYTES
            && let Some(next) = record_iter.next_record(perf_file)?
        {
            if let PerfFileRecord::EventRecord { attr_index, record: raw } = next
                && (raw.record_type != RecordType::SAMPLE || self.translator.is_chosen[attr_index])
                && let Some(record) = self.translator.record(&raw)?
            {
                samples += usize::from(matches!(record, Record::Sample(_)));
                bytes += raw.data.len();
                batch.push((raw.timestamp().unwrap_or(0), record));
            }
        }
        Ok(batch)
    }
}

impl Translator {
    /// Returns `None` for a record that is of no use to us.
    fn record(&self, raw: &RawEventRecord) -> Result<Option<Record>> {
        let mode = CpuMode::from_misc(raw.misc);
        let mapped = |pid: i32, start: u64, length: u64, file_offset: u64, path: Vec<u8>| Mmap {
            pid: pid as u32,
            start,
            end: start.saturating_add(length),
            file_offset,
            device: (0, 0),
            inode: 0,
            generation: 0,
            build_id: self.build_id_of(&path),
            path: path.into(),
        };
        let mmap = match raw.parse()? {
            EventRecord::Mmap(mmap) if mmap.is_executable => mapped(
                mmap.pid,
                mmap.address,
                mmap.length,
                mmap.page_offset,
                mmap.path.as_slice().into(),
            ),
            EventRecord::Mmap2(mmap)
                if mode == CpuMode::Kernel || mmap.protection & libc::PROT_EXEC as u32 != 0 =>
            {
                let plain = mapped(
                    mmap.pid,
                    mmap.address,
                    mmap.length,
                    mmap.page_offset,
                    mmap.path.as_slice().into(),
                );
                match mmap.file_id {
                    Mmap2FileId::BuildId(id) => Mmap { build_id: hex::encode(id), ..plain },
                    Mmap2FileId::InodeAndVersion(id) => Mmap {
                        device: (id.major, id.minor),
                        inode: id.inode,
                        generation: id.inode_generation as u32,
                        ..plain
                    },
                }
            }
            other => return self.other_record(other, raw.misc),
        };
        Ok(match mode {
            CpuMode::User => Some(Record::Mmap(mmap)),
            CpuMode::Kernel => Some(Record::KernelMmap(KernelMmap {
                start: mmap.start,
                end: mmap.end,
                name: String::from_utf8_lossy(&mmap.path).into_owned(),
                symbol_address: mmap.file_offset,
                build_id: mmap.build_id,
            })),
            _ => None,
        })
    }

    /// The record of the kernel's text has the name of a symbol after that of the kernel.
    fn build_id_of(&self, path: &[u8]) -> String {
        let kernel = CORE_KERNEL.as_bytes();
        self.build_ids
            .get(if path.starts_with(kernel) { kernel } else { path })
            .cloned()
            .unwrap_or_default()
    }

    fn other_record(&self, record: EventRecord, misc: u16) -> Result<Option<Record>> {
        Ok(Some(match record {
            EventRecord::Sample(sample) => Record::Sample(self.sample(&sample)),
            EventRecord::Comm(comm) => {
                let mut name = [0; 16];
                name.iter_mut().zip(&*comm.name.as_slice()).for_each(|(to, from)| *to = *from);
                Record::Name {
                    pid: comm.pid as u32,
                    tid: comm.tid as u32,
                    name,
                    is_exec: comm.is_execve,
                }
            }
            EventRecord::Fork(fork) => {
                let is_real = misc & PERF_RECORD_MISC_FORK_EXEC == 0 && fork.timestamp != 0;
                let parent = is_real.then_some((fork.ppid as u32, fork.ptid as u32));
                Record::Fork { pid: fork.pid as u32, tid: fork.tid as u32, parent }
            }
            EventRecord::Exit(exit) => Record::Exit { tid: exit.tid as u32 },
            EventRecord::Lost(lost) => Record::Lost { count: lost.count },
            EventRecord::Raw(RawEventRecord { record_type: RecordType::KSYMBOL, data, .. }) => {
                let (start, length, name) = kernel_code(data).context("a record is cut short")?;
                Record::KernelCode { start, length, name }
            }
            _ => return Ok(None),
        }))
    }

    fn sample(&self, record: &SampleRecord) -> Sample {
        let mut sample = Sample {
            pid: record.pid.unwrap_or(-1) as u32,
            tid: record.tid.unwrap_or(-1) as u32,
            cpu: record.cpu.unwrap_or(0),
            period: record.period.unwrap_or(self.fixed_period),
            is_in_guest: matches!(record.cpu_mode, CpuMode::GuestKernel | CpuMode::GuestUser),
            address: record.ip.unwrap_or(0),
            ..Sample::default()
        };
        let mut context = 0;
        for word in record
            .callchain
            .iter()
            .flat_map(|chain| (0..chain.len()).filter_map(|at| chain.get(at)))
        {
            match context {
                _ if word >= PERF_CONTEXT_MAX => context = word,
                PERF_CONTEXT_KERNEL => sample.kernel.push(word),
                PERF_CONTEXT_USER => sample.user.push(word),
                _ => {}
            }
        }
        match record.cpu_mode {
            CpuMode::Kernel if sample.kernel.is_empty() => sample.kernel.push(sample.address),
            CpuMode::User if sample.user.is_empty() => sample.user.push(sample.address),
            _ => {}
        }
        if let (Some(registers), Some((stack, used))) = (&record.user_regs, record.user_stack) {
            sample.registers =
                self.registers.iter().map(|number| registers.get(*number).unwrap_or(0)).collect();
            sample.stack = stack
                .get(0..stack.len().min(used as usize))
                .map(|copied| copied.as_slice().into_owned())
                .unwrap_or_default()
                .into();
        }
        sample
    }
}
