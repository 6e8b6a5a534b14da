//! Runs made-up events through the whole pipeline.

use std::path::Path;
use std::sync::Arc;

use bpfprof_binary::symbols::{SymbolFrame, Symbolized};
use bpfprof_profile::{Profile, SampleType, Unnamed};
use bytemuck::Zeroable;
use profiler_ebpf::abi::{SampleHeader, SnapshotHeader, UnwindError, WalkEnd, sample_flag};
use profiler_ebpf::unwind::{Isa, Registers, Rule, base};
use proptest::prelude::*;

use crate::kernel::KernelModule;
use crate::unwind::{UnwindRequest, finish_walk};
use crate::*;

type TestFile = (FileId, Arc<Path>);

const PID: u32 = 7;
/// Each file is mapped here. Its function number N is at offset N * 0x100.
const TEXT: u64 = 0x10000;
const FUNCTIONS: [&str; 3] = ["leaf", "main", "_start"];
const LEAF: u64 = TEXT;
const MAIN: u64 = TEXT + 0x108;
const START: u64 = TEXT + 0x208;
/// The kernel's function number N is N bytes from here.
const KERNEL_TEXT: u64 = 1 << 63;
const KERNEL_FUNCTIONS: [&str; 2] = ["entry_SYSCALL_64", "syscall_return_via_sysret"];

/// A host on which `/app` has [`FUNCTIONS`], `/gone` cannot be opened, and the functions of any
/// other file all have the name of the file.
#[derive(Default)]
struct TestHost {
    unwound: Vec<UnwindRequest<TestFile>>,
    symbols: Vec<SymbolResponse>,
    symbolized_offsets: usize,
}

impl JitSymbols<TestFile> for TestHost {}

/// The code at 0x10200 is the outermost, and no other function has a frame.
struct TestRules;

impl crate::unwind::WalkHost<TestFile> for TestRules {
    fn rule(&mut self, _: &crate::address_space::Region<TestFile>, address: u64) -> Rule {
        match address {
            ..0x10200 => Rule { cfa: 8, ..Rule::from_base(base::SP) },
            _ => Rule::from_base(base::ROOT),
        }
    }

    fn code_before(&mut self, _: &crate::address_space::Region<TestFile>, _: u64) -> Option<u64> {
        None
    }

    fn read_ahead(
        &mut self,
        _: crate::read_ahead::PausedWalk,
        _: &[(u64, Vec<u64>)],
    ) -> crate::CopiedMemory {
        Default::default()
    }
}

impl Host for TestHost {
    type File = TestFile;

    fn now(&self) -> u64 {
        0
    }

    fn open_mapping(&mut self, _: u32, mapping: &Mapping, _: Option<u64>) -> Option<TestFile> {
        Some((FileId(mapping.file.inode), Path::new(&mapping.file.path).into()))
    }

    fn kernel_symbol(&mut self, address: u64) -> Option<String> {
        Some(format!("{}+0x0/0x1", KERNEL_FUNCTIONS.get((address - KERNEL_TEXT) as usize)?))
    }

    fn kernel_modules(&mut self) -> Vec<KernelModule> {
        Vec::new()
    }

    fn submit_unwind(&mut self, mut request: UnwindRequest<TestFile>) {
        finish_walk(Isa::X86_64, &mut request, &mut TestRules);
        self.unwound.push(request);
    }

    fn take_unwound(&mut self) -> Vec<UnwindRequest<TestFile>> {
        std::mem::take(&mut self.unwound)
    }

    fn submit_symbols(&mut self, (file, path): TestFile, offsets: Vec<u64>) {
        let path = path.to_str().unwrap();
        let frames = |offset: &u64| {
            let name = if path == "/app" { FUNCTIONS[*offset as usize >> 8] } else { &path[1..] };
            vec![SymbolFrame { name: name.into(), ..SymbolFrame::default() }]
        };
        let result = match path {
            "/gone" => Err(Unnamed::FileGone),
            _ => Ok(Symbolized {
                frames: offsets.iter().map(frames).collect(),
                ..Symbolized::default()
            }),
        };
        self.symbolized_offsets += offsets.len();
        self.symbols.push(SymbolResponse { file, offsets: offsets.len(), result });
    }

    fn take_symbols(&mut self) -> Vec<SymbolResponse> {
        std::mem::take(&mut self.symbols)
    }
}

fn mmap(path: &str) -> Event {
    let inode = path.bytes().map(u64::from).sum();
    let file = FileKey::new(0, 0, inode, path.as_bytes());
    let mapping = Mapping { start: TEXT, end: TEXT + 0x300, file_offset: 0, file, generation: 0 };
    Event::Mmap { pid: PID, tid: PID, mapping }
}

fn raw_sample(addresses: &[u64], end: WalkEnd) -> RawSample {
    let (walk_end, user_frames) = (end.to_byte(), addresses.len() as u16);
    RawSample {
        header: SampleHeader {
            pid: PID,
            tid: PID,
            value: 1,
            walk_end,
            user_frames,
            ..SampleHeader::zeroed()
        },
        sample_type: SampleType::Cpu,
        cpu: 0,
        addresses: addresses.to_vec(),
        walked_in_kernel: addresses.len(),
        stack_snapshot: None,
        runtime_stack: None,
        wait: None,
        labels: Default::default(),
    }
}

fn leaf_sample() -> Event {
    Event::Sample(raw_sample(&[LEAF], WalkEnd::Root).into())
}

fn new_pipeline() -> Pipeline<TestHost, Aggregator> {
    let options = PipelineOptions {
        keep_idle: false,
        kernel_text_start: Some(KERNEL_TEXT),
        kernel_walker_depth: 127,
    };
    Pipeline::new(
        TestHost::default(),
        Aggregator::new(0, AggregatorOptions::with_budget(1 << 20)),
        options,
    )
}

fn end_interval(pipeline: &mut Pipeline<TestHost, Aggregator>) -> Profile {
    let (interval, mut profile) = (
        pipeline.end_interval(Aggregator::new(0, AggregatorOptions::with_budget(1 << 20))),
        Profile::default(),
    );
    pipeline.receive_symbols();
    assert!(pipeline.has_symbols_of(&interval));
    pipeline
        .finish_interval(interval, &mut profile)
        .finish(&mut profile, |_| Some(TaskCgroup::default()));
    profile
}

fn run(mut events: Vec<(u64, Event)>) -> Profile {
    let mut pipeline = new_pipeline();
    pipeline.ingest(&mut events, u64::MAX);
    end_interval(&mut pipeline)
}

/// A source that streams its samples, the latest first.
struct Streamed(Vec<(u64, Event)>);

impl EventSource for Streamed {
    fn poll(&mut self) -> Vec<(u64, Event)> {
        self.0.extract_if(.., |(_, event)| !matches!(event, Event::Sample(_))).collect()
    }

    fn stream_samples(&mut self, mut take: impl FnMut(u64, Event)) {
        self.0.drain(..).rev().for_each(|(time, event)| take(time, event));
    }
}

/// Returns each stack as a folded line, in sorted order.
fn folded(profile: &Profile) -> Vec<String> {
    let name = |id: &_| {
        let location: &bpfprof_profile::Location = &profile.locations[*id];
        location.lines.last().map_or("?", |line| &profile.functions[line.function].name)
    };
    let mut lines = Vec::from_iter(profile.stack_weights().map(|(stack, weight)| {
        let frames = stack.end.marker().into_iter().chain(stack.frames.iter().rev().map(name));
        format!("{} {weight}", Vec::from_iter(frames).join(";"))
    }));
    lines.sort();
    lines
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..bpfprof_profile::example::seeded() })]

    #[test]
    fn a_sample_gets_the_file_of_its_own_moment_in_whatever_order_events_arrive(
        order in Just(Vec::from_iter(0..8u64)).prop_shuffle(),
        batch in 1..8usize,
    ) {
        let event = |time: &u64| match time {
            1 => mmap("/old"),
            4 => mmap("/new"),
            6 => Event::Exec { pid: PID },
            _ => leaf_sample(),
        };
        let mut pipeline = new_pipeline();
        for times in order.chunks(batch) {
            pipeline.ingest(&mut Vec::from_iter(times.iter().map(|time| (*time, event(time)))), 0);
        }
        pipeline.advance(u64::MAX);
        prop_assert_eq!(folded(&end_interval(&mut pipeline)), ["? 2", "new 1", "old 2"]);
    }

    #[test]
    fn streamed_samples_give_the_same_profile_as_samples_that_all_wait_for_their_turn(
        kinds in prop::collection::vec(0..16u8, 1..40),
        polls in prop::collection::btree_set(0..40u64, 0..12),
        lead in 0..3u64,
    ) {
        const CHILD: u32 = PID + 1;
        let event = |(time, kind): (u64, &u8)| {
            let mut sample = Box::new(raw_sample(&[LEAF], WalkEnd::Root));
            sample.header.pid = PID + u32::from(kind % 2);
            let event = match kind {
                0 => mmap("/old"),
                1 => mmap("/new"),
                2 => Event::Exec { pid: PID },
                3 => Event::Fork { pid: CHILD, parent: PID },
                4 => Event::Exit { pid: CHILD },
                5 => Event::RecordsLost,
                6 | 7 => Event::RecordsResumed,
                _ => Event::Sample(sample),
            };
            (time, event)
        };
        let all = || (0..).zip(&kinds).map(event);
        let (mut pipeline, mut unread) = (new_pipeline(), Vec::from_iter(all()));
        for watermark in polls.into_iter().chain([100]) {
            // Samples may come before the records that they depend on, if both are past the watermark.
            let has_come = |(time, event): &mut (u64, Event)| {
                *time <= watermark + if matches!(event, Event::Sample(_)) { lead } else { 0 }
            };
            pipeline.ingest(&mut Streamed(unread.extract_if(.., has_come).collect()), watermark);
        }
        prop_assert_eq!(folded(&end_interval(&mut pipeline)), folded(&run(all().collect())));
    }
}

#[test]
fn a_deferred_walk_is_finished_from_its_stack_snapshot() {
    let registers =
        Registers { pc: LEAF, sp: 0x7000, flags: Registers::INTERRUPTED, ..Registers::default() };
    let deferred = |words: &[u64]| {
        let header = SnapshotHeader { registers, ..SnapshotHeader::zeroed() };
        let stack_snapshot =
            Some(StackSnapshot { header, memory: vec![(0x7000, words.to_vec())] }.into());
        Event::Sample(RawSample { stack_snapshot, ..raw_sample(&[], WalkEnd::Deferred) }.into())
    };
    let profile =
        run(vec![(1, mmap("/app")), (2, deferred(&[MAIN, START])), (3, deferred(&[MAIN]))]);
    assert_eq!(folded(&profile), ["[broken stack];main;leaf 1", "_start;main;leaf 1"]);
    assert_eq!(profile.recording.unwind_errors, [("unreadable_stack".into(), 1)].into());
}

#[test]
fn each_way_that_a_walk_ends_has_its_stack_and_its_counted_reason() {
    use UnwindError::*;
    // A sequence number of 0 means a walk by frame pointers, and 1 is older than any mapping.
    const CURRENT: u64 = u64::MAX;
    let all = &[LEAF, MAIN, START][..];
    for (file, addresses, error, sequence, before_fallback, expected, reason) in [
        ("/app", all, ZeroFramePointer, 0, 0, "_start;main;leaf", None),
        (
            "/app",
            &all[..2],
            ZeroFramePointer,
            0,
            0,
            "[broken stack];main;leaf",
            Some("zero_frame_pointer"),
        ),
        ("/app", all, TooDeep, CURRENT, 0, "[truncated];_start;main;leaf", Some("too_deep")),
        (
            "/app",
            all,
            UnsupportedRule,
            CURRENT,
            0,
            "[broken stack];_start;main;leaf",
            Some("unsupported_rule"),
        ),
        (
            "/app",
            &[LEAF, 0x50, START],
            NoRule,
            CURRENT,
            0,
            "[broken stack];leaf",
            Some("outside_mappings"),
        ),
        ("/app", all, NoRule, 1, 0, "[broken stack];leaf", Some("stale_mappings")),
        ("/app", all, ZeroFramePointer, CURRENT, 1, "_start;main;leaf", None),
        (
            "/app",
            &all[..2],
            ZeroFramePointer,
            CURRENT,
            1,
            "[broken stack];leaf",
            Some("no_unwind_table"),
        ),
        ("/app", all, NoRule, CURRENT, 1, "[broken stack];leaf", Some("no_unwind_table")),
        ("/app", all, NoRule, CURRENT, 3, "_start;main;leaf", None),
        ("/gone", all, NoRule, CURRENT, 1, "[broken stack];?", Some("file_unavailable")),
    ] {
        let mut sample = raw_sample(addresses, WalkEnd::Failed(error));
        (sample.header.mappings_sequence, sample.header.frames_before_fallback) =
            (sequence, before_fallback);
        let profile = run(vec![(1, mmap(file)), (2, Event::Sample(sample.into()))]);
        assert_eq!(folded(&profile), [format!("{expected} 1")], "{error:?}");
        let errors = profile.recording.unwind_errors;
        assert_eq!(
            errors,
            reason.map(|reason| (reason.into(), 1)).into_iter().collect(),
            "{expected}"
        );
    }
}

#[test]
fn user_registers_are_believed_on_the_way_out_of_the_kernel_and_not_on_the_way_in() {
    let at_boundary = |function: u64| {
        let mut sample = raw_sample(&[KERNEL_TEXT + function, LEAF, START], WalkEnd::Root);
        (sample.header.kernel_frames, sample.header.user_frames) = (1, 2);
        sample.header.flags = sample_flag::AT_KERNEL_BOUNDARY;
        Event::Sample(sample.into())
    };
    let profile = run(vec![(1, mmap("/app")), (2, at_boundary(0)), (3, at_boundary(1))]);
    let expected = ["[broken stack];entry_SYSCALL_64 1", "_start;leaf;syscall_return_via_sysret 1"];
    assert_eq!(folded(&profile), expected);
    assert_eq!(profile.recording.unwind_errors, [("in_kernel_entry".into(), 1)].into());
}

#[test]
fn intervals_divide_the_samples_and_share_the_symbols() {
    let mut pipeline = new_pipeline();
    pipeline.ingest(
        &mut vec![(1, mmap("/app")), (2, leaf_sample()), (4, leaf_sample()), (5, leaf_sample())],
        3,
    );
    assert_eq!(folded(&end_interval(&mut pipeline)), ["leaf 1"]);
    pipeline.advance(9);
    assert_eq!(folded(&end_interval(&mut pipeline)), ["leaf 2"]);
    assert_eq!(pipeline.host.symbolized_offsets, 1);
}

#[test]
fn symbols_are_evicted_only_when_their_offsets_have_gone_without_samples() {
    let mut pipeline = new_pipeline();
    let mut interval = |addresses: &[&[u64]], evicts_after: usize| {
        let mut cold_pages = Vec::new();
        for (index, stack) in addresses.iter().enumerate() {
            pipeline.ingest_event(0, mmap("/app"));
            pipeline.ingest_event(1, Event::Sample(raw_sample(stack, WalkEnd::Root).into()));
            pipeline.advance(u64::MAX);
            if index == 0 {
                pipeline.exchange_symbols();
            }
            if index == evicts_after {
                cold_pages = pipeline.evict_cold_offsets();
            }
        }
        let stacks = folded(&end_interval(&mut pipeline)).join(", ");
        (stacks, pipeline.host.symbolized_offsets, cold_pages.len())
    };
    assert_eq!(interval(&[&[LEAF, MAIN]], 0), ("main;leaf 1".into(), 2, 0));
    // `leaf` goes while `main` has been copied and `_start` is yet to be submitted, and it is then symbolized again.
    let stacks = "_start 1, main 1, main;leaf 1";
    assert_eq!(interval(&[&[MAIN], &[START], &[LEAF, MAIN]], 1), (stacks.into(), 4, 0));
    assert_eq!(interval(&[&[LEAF]], 0), ("leaf 1".into(), 4, 0));
    let cold_page = (FileId("/app".bytes().map(u64::from).sum()), 0);
    assert_eq!(pipeline.evict_cold_offsets(), [cold_page]);
}

#[test]
fn a_repeated_stack_is_not_taken_for_one_in_a_later_mapping() {
    let samples = |times: std::ops::Range<u64>| times.map(|time| (time, leaf_sample()));
    let mmaps = [(0, mmap("/old")), (10_010, mmap("/new"))];
    let profile = run(samples(1..10_010).chain(samples(10_011..10_020)).chain(mmaps).collect());
    assert_eq!(folded(&profile), ["new 9", "old 10009"]);
}
