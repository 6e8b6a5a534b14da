//! Feeds the recorder the records of a made-up machine of 256 CPUs. `cargo xtask stress` runs this.

use std::hint::black_box;

use bpfprof_pipeline::Event;
use bpfprof_profile::Rate;
use bytemuck::Zeroable;
use profiler_ebpf::abi::{SampleHeader, record_kind};

use super::{HOUSEKEEPING_INTERVAL, Recorder, RecorderOptions};
use crate::capture::{Capture, CaptureOptions};
use crate::filter::{CgroupFilter, Target, TargetRequest};
use crate::jit::JitOptions;
use crate::os::clock;
use crate::symbols::Symbolizer;
use crate::{preflight, procfs};

/// The measurement uses the allocator of the static binary.
#[cfg(target_env = "musl")]
#[global_allocator]
static ALLOCATOR: crate::os::allocator::Allocator = crate::os::allocator::Allocator;

const TARGET_CORES: f64 = 0.3;
const CPUS: u32 = 256;
const HERTZ: u64 = 999;
const SECONDS: u64 = 10;
const PROCESSES: u64 = 250;
const THREADS_EACH: u64 = 8;
const STACKS_EACH: u64 = 80;
const DEPTH: u64 = 30;
/// The made-up pids start above any real one.
const FIRST_PID: u64 = 1 << 23;

fn hash(number: u64) -> u64 {
    let number = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (number ^ number >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32
}

/// Returns the bytes of a sample. Its process is a fork of this one, whose code starts at `code.0`
/// and is `code.1` bytes long. A third of the stacks have kernel frames.
fn sample_record(number: u64, time: u64, code: (u64, u64), kernel_start: u64) -> Vec<u8> {
    let random = hash(number);
    let (process, stack) = (random % PROCESSES, random % (PROCESSES * STACKS_EACH));
    let header = SampleHeader {
        kind: record_kind::SAMPLE,
        kernel_frames: if stack % 3 == 0 { 10 } else { 0 },
        user_frames: DEPTH as u16,
        time,
        value: 1_000_000_000 / HERTZ,
        pid: (FIRST_PID + process) as u32,
        tid: (FIRST_PID + process + PROCESSES * (hash(!number) % THREADS_EACH)) as u32,
        ..SampleHeader::zeroed()
    };
    let in_kernel = (0..header.kernel_frames.into())
        .map(|depth: u64| kernel_start + 64 * (hash(stack + depth) % 2000));
    let in_user =
        (0..DEPTH).map(|depth| code.0 + hash(hash(stack * DEPTH + depth) % 20_000) % code.1);
    [bytemuck::bytes_of(&header), bytemuck::cast_slice(&Vec::from_iter(in_kernel.chain(in_user)))]
        .concat()
}

fn cpu_seconds_of(work: impl FnOnce()) -> f64 {
    let before = procfs::cpu_seconds(0).unwrap();
    work();
    procfs::cpu_seconds(0).unwrap() - before
}

#[tokio::test]
#[ignore = "measures time, and needs root"]
async fn one_core_keeps_up_with_256_cpus() {
    let target = Target::resolve(TargetRequest::default(), None).unwrap();
    let options = CaptureOptions {
        use_tables: false,
        ..CaptureOptions::cpu_clock(&target, Rate::Frequency(HERTZ))
    };
    let (capture, kernel_text_start) =
        (Capture::open(&options).unwrap(), preflight::kernel_text_start());
    let (cgroups, symbolizer) =
        (CgroupFilter::new(&target.request, &[]).unwrap(), Symbolizer::start(&[], false).unwrap());
    let jit = JitOptions { may_attach: false, keep_code: false };
    let options = RecorderOptions {
        keep_idle: false,
        budget_bytes: 256 << 20,
        kernel_text_start,
        jit,
        wants_service_names: false,
        allocations: None,
        command: None,
    };
    let mut recorder = Recorder::new(&target, capture, cgroups, symbolizer, options).unwrap();
    let parent = std::process::id();
    for pid in FIRST_PID..FIRST_PID + PROCESSES {
        recorder.pipeline.ingest_event(clock::now(), Event::Fork { pid: pid as u32, parent });
    }
    recorder.poll();
    let own_code = recorder.pipeline.with_host(|_, state| {
        let region = state
            .processes
            .space(parent)
            .unwrap()
            .region_at(hash as fn(u64) -> u64 as usize as u64)
            .unwrap();
        (region.start, region.end - region.start)
    });

    // The samples lie in the past, so that none of them has to wait for the watermark.
    let start = clock::now() - SECONDS * 1_000_000_000;
    let (mut numbers, mut cpu_seconds, mut parsing_seconds) = (0.., 0.0, 0.0);
    recorder.pipeline.sink.start = start;
    for tenth in 0..SECONDS * 10 {
        let ticks = tenth * HERTZ / 10..(tenth + 1) * HERTZ / 10;
        let samples = (0..CPUS).flat_map(|cpu| {
            ticks.clone().map(move |tick| {
                (cpu, start + tick * 1_000_000_000 / HERTZ + u64::from(cpu) * 3900)
            })
        });
        let write = |((cpu, time), number)| {
            (cpu, sample_record(number, time, own_code, kernel_text_start.unwrap()))
        };
        recorder.source.capture.replayed = samples.zip(&mut numbers).map(write).collect();
        if tenth % 5 == 4 {
            recorder.last_housekeeping -= HOUSEKEEPING_INTERVAL;
        }
        cpu_seconds += cpu_seconds_of(|| recorder.poll());
        let capture = &mut recorder.source.capture;
        parsing_seconds +=
            cpu_seconds_of(|| capture.drain_rings(|_, record| drop(black_box(record))));
    }
    let cores = cpu_seconds / SECONDS as f64;
    let verdict = if cores <= TARGET_CORES { "met" } else { "MISSED" };
    println!(
        "{} samples took {cores:.2} of a core, and parsing alone {:.2}  target {TARGET_CORES}: {verdict}",
        recorder.samples(),
        parsing_seconds / SECONDS as f64
    );
    assert_eq!(recorder.samples(), u64::from(CPUS) * HERTZ * SECONDS);
    assert!(cpu_seconds < SECONDS as f64);
}
