//! Turns the user addresses of a sample into locations, and hands the sample to the sink.
//!
//! A location in a file gets its functions and lines later, when the host has symbolized its offset.
//! A sample in JIT code waits here until the host has read the process's JIT symbols up to its time,
//! because an address may be reused.

mod cache;
mod code_tables;
mod compiled;
mod repeats;
mod script_frames;

use std::collections::VecDeque;

use bpfprof_profile::{Id, Location, Stack};
use profiler_ebpf::abi::{MAX_RANGES, RuntimeFrame, RuntimeInstance, frame_flag, sample_flag};
use profiler_ebpf::unwind::runtimes::{EveryRuntime, Walker};

pub(crate) use code_tables::CodeTables;

use crate::address_space::Region;
use crate::completeness::{self, UserFrame};
use crate::functions::{FunctionCache, FunctionKey};
use crate::unwind::PartialSample;
use crate::{
    Host, MappedFile, RawSample, RuntimeStack, Sample, SampleSink, SampleStack, SampledTask,
    WalkOutcome,
};
use cache::SymbolCache;
use repeats::RepeatCache;
use script_frames::{Code, Placed};

pub(crate) struct SymbolizeStage<F> {
    /// The locations of the present interval.
    pub code: CodeTables,
    /// The symbols of files, which serve every interval.
    pub cache: SymbolCache<F>,
    /// The functions of runtimes, which serve every interval too.
    pub functions: FunctionCache,
    waiting_for_jit: VecDeque<PartialSample<F>>,
    repeats: RepeatCache,
    kernel_walker_depth: usize,
}

impl<F: MappedFile + Clone> SymbolizeStage<F> {
    pub fn new(kernel_walker_depth: usize) -> Self {
        let (code, cache, functions, waiting_for_jit, repeats) = Default::default();
        Self { code, cache, functions, waiting_for_jit, repeats, kernel_walker_depth }
    }

    pub fn add(
        &mut self,
        sample: PartialSample<F>,
        host: &mut impl Host<File = F>,
        sink: &mut impl SampleSink,
    ) {
        if let (Some(process), Some(space)) = (sample.jit_process, &sample.space)
            && unnamed_addresses(&sample.raw).any(|address| space.may_have_jit_code_at(address))
        {
            host.want_jit_symbols(process, &sample.raw, space);
            self.waiting_for_jit.push_back(sample);
        } else {
            self.emit(sample, host, sink);
        }
    }

    /// Emits the samples whose JIT symbols have been read, and all those from before `overdue`.
    pub fn release_jit_samples(
        &mut self,
        overdue: u64,
        host: &mut impl Host<File = F>,
        sink: &mut impl SampleSink,
    ) {
        for sample in std::mem::take(&mut self.waiting_for_jit) {
            let time = sample.raw.header.time;
            if time < overdue
                || sample.jit_process.is_none_or(|process| host.has_jit_symbols(process, time))
            {
                self.emit(sample, host, sink);
            } else {
                self.waiting_for_jit.push_back(sample);
            }
        }
    }

    /// Returns the time of the oldest sample that waits for JIT symbols.
    pub fn oldest(&self) -> Option<u64> {
        self.waiting_for_jit.iter().map(|sample| sample.raw.header.time).min()
    }

    /// Returns the locations of the interval that has just ended.
    pub fn start_interval(&mut self) -> CodeTables {
        self.repeats = RepeatCache::default();
        std::mem::take(&mut self.code)
    }

    fn emit(
        &mut self,
        mut sample: PartialSample<F>,
        host: &mut impl Host<File = F>,
        sink: &mut impl SampleSink,
    ) {
        let stack = match self.repeats.find(&sample) {
            Some(known) => SampleStack::Known(known),
            None => {
                let mut stack = std::mem::take(&mut sample.kernel.stack);
                let outcome = self.add_user_frames(&sample, &mut stack, host);
                SampleStack::Frames(stack, outcome)
            }
        };
        let labels = std::mem::take(&mut sample.raw.labels);
        let header = &sample.raw.header;
        let is_idle = header.flags & sample_flag::IDLE != 0;
        let task = SampledTask {
            pid: header.pid,
            tid: header.tid,
            // Each CPU's idle task has a name of its own, and a graph should show them as one.
            process_name: if is_idle { *b"swapper\0\0\0\0\0\0\0\0\0" } else { header.process_name },
            thread_name: header.thread_name,
            executable: sample.space.as_ref().and_then(|space| space.executable.clone()),
            cgroups: header.cgroups,
            runtime: sample.runtime_label(),
            service_name: sample.service_name.take(),
            labels,
        };
        let (time, value) = (header.time, header.value);
        let (cpu, sample_type) = (sample.raw.cpu, sample.raw.sample_type);
        let wait = sample.raw.wait.take();
        self.repeats.remember(sink.add(Sample {
            time,
            cpu,
            task,
            stack,
            sample_type,
            value,
            wait,
        }));
    }

    /// Appends the locations of the sample's user frames to `stack`, which has its kernel frames.
    fn add_user_frames(
        &mut self,
        sample: &PartialSample<F>,
        stack: &mut Stack,
        host: &mut impl Host<File = F>,
    ) -> WalkOutcome {
        let (raw, space) = (&*sample.raw, sample.space.as_deref());
        if (raw.header.exact_address as i64) > 0 {
            let address = raw.header.exact_address;
            let frame =
                UserFrame { address, region: space.and_then(|space| space.region_at(address)) };
            let script = raw.runtime_stack.as_deref();
            let is_walked = frame.region.is_some_and(Region::may_hold_jit_code)
                && script.is_some_and(|script| {
                    script.instances().any(|one| walks_code_at(one, address))
                });
            // In the rest of the code that a runtime's step walks, the exact location is not known.
            stack.exact = script
                .and_then(|script| self.in_innermost_compilation(script, address))
                .or_else(|| (!is_walked).then(|| self.location(sample, &frame, host)));
        }
        if sample.kernel.is_late {
            return WalkOutcome::NOT_WALKED;
        } else if sample.kernel.is_in_exec || raw.is_waker() && stack.interrupt.is_some() {
            return WalkOutcome::default();
        } else if sample.kernel.has_stale_registers {
            return WalkOutcome::IN_KERNEL_ENTRY;
        } else if raw.header.flags & sample_flag::IN_GUEST != 0 {
            stack.frames.push(self.code.guest_location());
        }
        let first = stack.frames.len();
        stack.frames.reserve_exact(raw.user_addresses().len());
        let (frames, outcome) = completeness::assess(raw, space, first, self.kernel_walker_depth);
        let Some(script) = raw.runtime_stack.as_deref().filter(|script| !script.frames.is_empty())
        else {
            stack.frames.extend(frames.iter().map(|frame| self.location(sample, frame, host)));
            return outcome;
        };
        let code_at = |address| match space.and_then(|space| space.region_at(address)) {
            Some(region) if region.may_hold_jit_code() => Code::Generated,
            region => Code::Mapped(region.map(|region| region.start)),
        };
        let addresses = &raw.user_addresses()[..frames.len()];
        for placed in script_frames::merge(addresses, outcome.reached_root(), code_at, script) {
            stack.frames.push(match placed {
                Placed::Native(index) => self.location(sample, &frames[index], host),
                Placed::Script(frame) if has_better_symbol(sample, &frame, host) => {
                    self.location(sample, &frames[usize::from(frame.native_depth)], host)
                }
                Placed::Script(frame) => {
                    let key = FunctionKey::of(script.instance_of(&frame), &frame);
                    self.code.script_location(key, &frame, &mut self.functions)
                }
                Placed::Unread => self.code.unknown_script_location(),
                Placed::Truncated => return outcome.cut_by_runtime(),
            });
        }
        outcome
    }

    /// Returns the location of `address` if the innermost frame is in the same compilation.
    fn in_innermost_compilation(
        &mut self,
        script: &RuntimeStack,
        address: u64,
    ) -> Option<Id<Location>> {
        let frame = script.frames.first().filter(|frame| frame.native_depth == 0)?;
        let key = FunctionKey::of(script.instance_of(frame), frame);
        let code = self.functions.get(key)?.compiled.as_ref()?;
        let [end, _] = code.inlined.starts.last()?;
        let frame = RuntimeFrame { position: address.wrapping_sub(frame.id) as u32, ..*frame };
        (address.wrapping_sub(code.start) < u64::from(*end))
            .then(|| self.code.script_location(key, &frame, &mut self.functions))
    }

    fn location(
        &mut self,
        sample: &PartialSample<F>,
        frame: &UserFrame<F>,
        host: &mut impl Host<File = F>,
    ) -> Id<Location> {
        let known = match (frame.region, sample.jit_process) {
            (Some(region), Some(process)) if region.may_hold_jit_code() => {
                let new_location = || self.code.new_jit_location(frame.address);
                host.jit_location(process, frame.address, sample.raw.header.time, new_location)
            }
            (Some(region), _) => self.code.file_location(region, frame.address, &mut self.cache),
            (None, _) => None,
        };
        known.unwrap_or_else(|| self.code.unknown_location())
    }
}

/// Returns the addresses of the user frames that no runtime's step has named.
fn unnamed_addresses(raw: &RawSample) -> impl Iterator<Item = u64> {
    let walked = raw.runtime_stack.iter().flat_map(|stack| stack.jit_frames());
    let mut named = walked.filter(|frame| frame.flags & frame_flag::KIND_ONLY == 0).peekable();
    (0..).zip(raw.user_addresses()).filter_map(move |(depth, address)| {
        named.next_if(|frame| frame.native_depth == depth).is_none().then_some(*address)
    })
}

fn walks_code_at(instance: &RuntimeInstance, address: u64) -> bool {
    EveryRuntime::finds_own_code(instance)
        || instance.is_jit() && (0..MAX_RANGES).any(|range| instance.range_holds(range, address))
}

/// Whether the runtime knows only what kind of code a frame is in, and a perf map or a jitdump file has its name.
fn has_better_symbol<F>(
    sample: &PartialSample<F>,
    frame: &RuntimeFrame,
    host: &impl Host<File = F>,
) -> bool {
    let address = sample.raw.user_addresses().get(usize::from(frame.native_depth));
    frame.flags & frame_flag::KIND_ONLY != 0
        && sample.jit_process.zip(address).is_some_and(|(process, address)| {
            host.has_jit_symbol_at(process, *address, sample.raw.header.time)
        })
}
