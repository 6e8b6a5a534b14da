//! A machine of 256 CPUs, as a stream of records. `cargo xtask stress` runs this.

use bpfprof_profile::Rate;
use bytemuck::Zeroable;
use profiler_ebpf::wire::{SampleHeader, kind};

use super::{Collector, Keep};
use crate::capture::{self, Capture, Settings};
use crate::jit::{self, Jit};
use crate::process::Change;
use crate::symbols::{Namer, kernel};
use crate::target::{Cgroups, Request, Target, procfs};

const CPUS: u32 = 256;
const HERTZ: u64 = 999;
const SECONDS: u64 = 10;
const PROCESSES: u64 = 250;
const THREADS_EACH: u64 = 8;
const STACKS_EACH: u64 = 80;
const DEPTH: u64 = 30;
/// Above any real pid.
const FIRST_PID: u64 = 1 << 23;

fn mixed(number: u64) -> u64 {
    let number = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (number ^ number >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32
}

/// The processes are copies of this one, and a third of their stacks go on in the kernel.
fn record(serial: u64, time: u64, code: (u64, u64), kernel_start: u64) -> Vec<u8> {
    let random = mixed(serial);
    let (process, stack) = (random % PROCESSES, random % (PROCESSES * STACKS_EACH));
    let header = SampleHeader {
        kind: kind::SAMPLE,
        kernel_frames: if stack % 3 == 0 { 10 } else { 0 },
        user_frames: DEPTH as u16,
        time,
        period: 1_000_000_000 / HERTZ,
        pid: (FIRST_PID + process) as u32,
        tid: (FIRST_PID + process + PROCESSES * (mixed(!serial) % THREADS_EACH)) as u32,
        ..SampleHeader::zeroed()
    };
    let in_kernel = (0..header.kernel_frames.into())
        .map(|depth: u64| kernel_start + 64 * (mixed(stack + depth) % 2000));
    let in_user =
        (0..DEPTH).map(|depth| code.0 + mixed(mixed(stack * DEPTH + depth) % 20_000) % code.1);
    [bytemuck::bytes_of(&header), bytemuck::cast_slice(&Vec::from_iter(in_kernel.chain(in_user)))]
        .concat()
}

#[tokio::test]
#[ignore = "measures time, and needs root"]
async fn one_core_keeps_up_with_256_cpus() {
    let target = Target::resolve(Request::default(), None).unwrap();
    let settings =
        Settings { use_tables: false, ..Settings::plain(&target, Rate::Frequency(HERTZ)) };
    let mut capture = Capture::open(&settings).unwrap();
    let (describer, kernel_start) = (capture.program.describer().unwrap(), kernel::text_start());
    let kernel =
        kernel::Symbols::new(Box::new(move |at| describer.describe(at)), kernel_start, Vec::new());
    let (cgroups, jit) = (
        Cgroups::resolve(&target.request, &[]).unwrap(),
        Jit::new(jit::Settings { may_ask: false, keep_code: false }),
    );
    let keep = Keep { idle: false, bytes: 256 << 20 };
    let mut collector = Collector::new(
        &target,
        cgroups,
        kernel,
        keep,
        Namer::start(&[], false).unwrap(),
        jit,
        &mut capture,
    )
    .unwrap();
    collector.pump(&mut capture);
    let parent = std::process::id();
    (FIRST_PID..FIRST_PID + PROCESSES)
        .for_each(|pid| collector.processes.apply(Change::Fork { pid: pid as u32, parent }));
    let own = collector
        .processes
        .space(parent)
        .unwrap()
        .region_at(mixed as fn(u64) -> u64 as usize as u64)
        .unwrap()
        .clone();

    // The stream lies in the past, so that none of it has to be waited for.
    let start = capture::now() - SECONDS * 1_000_000_000;
    let (mut serials, mut spent) = (0.., 0.0);
    collector.samples.start = start;
    for tenth in 0..SECONDS * 10 {
        let ticks = tenth * HERTZ / 10..(tenth + 1) * HERTZ / 10;
        let samples = (0..CPUS).flat_map(|cpu| {
            ticks.clone().map(move |tick| {
                (cpu, start + tick * 1_000_000_000 / HERTZ + u64::from(cpu) * 3900)
            })
        });
        let write = |((cpu, time), serial)| {
            (cpu, record(serial, time, (own.start, own.end - own.start), kernel_start.unwrap()))
        };
        capture.replayed = samples.zip(&mut serials).map(write).collect();
        if tenth % 5 == 4 {
            collector.last_chores -= super::CHORE_INTERVAL;
        }
        let before = procfs::cpu_seconds(0).unwrap();
        collector.pump(&mut capture);
        spent += procfs::cpu_seconds(0).unwrap() - before;
    }
    println!("{} samples took {:.2} of a core", collector.count(), spent / SECONDS as f64);
    assert_eq!(collector.count(), u64::from(CPUS) * HERTZ * SECONDS);
    assert!(spent < SECONDS as f64);
}
