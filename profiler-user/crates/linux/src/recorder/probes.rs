//! Tells the uprobes' thread which processes are in the target, and brings what it finds to the profile.

use std::sync::{Arc, mpsc};

use anyhow::Result;
use bpfprof_pipeline::ProbePause;
use bpfprof_profile::{Overhead, Recording, SampleType, Warning};
use rustc_hash::{FxHashMap, FxHashSet};

use super::LivePipeline;
use super::source::KernelSource;
use crate::capture::{LiveAllocations, SamplingEvent};
use crate::filter::Target;
use crate::uprobes::named::RunningTarget;
use crate::uprobes::{AllocationOptions, SampledCommand, Uprobes};

pub struct TargetProbes {
    pub uprobes: Uprobes,
    heap: Option<(LiveAllocations, mpsc::Receiver<ProbePause>)>,
    /// The pauses whose windows may still have samples on their way.
    pauses: Vec<ProbePause>,
    /// The sampled processes that the thread has been told of since the last housekeeping.
    announced: FxHashSet<u32>,
}

/// What the probes add to the last profile of a recording.
#[derive(Default)]
pub struct ProbeFindings {
    recording: Recording,
    pub overhead: Overhead,
}

impl ProbeFindings {
    pub fn add_to(self, recording: &mut Recording) {
        (recording.allocation_probes, recording.sample_types) =
            (self.recording.allocation_probes, self.recording.sample_types);
        recording.warnings.extend(self.recording.warnings);
    }
}

impl TargetProbes {
    /// Returns `None` if the recording has no uprobes. The pipeline must know the running processes.
    pub fn new(
        target: &Target,
        source: &mut KernelSource,
        pipeline: &mut LivePipeline,
        allocations: Option<AllocationOptions>,
        command: SampledCommand,
    ) -> Result<Option<Self>> {
        let Some(programs) = source.capture.program.uprobes.take() else { return Ok(None) };
        let (uprobes, heap) = match (
            &source.capture.event,
            source.capture.program.allocations.take().zip(allocations),
        ) {
            (SamplingEvent::Uprobe(function), _) => {
                let running = running_target(target, source, pipeline);
                (
                    Uprobes::for_function(
                        programs,
                        function,
                        &running,
                        command,
                        target.request.selects_ids(),
                    )?,
                    None,
                )
            }
            (_, Some(((maps, live), options))) => {
                let (uprobes, pauses) = Uprobes::for_allocations(programs, maps, options, command)?;
                (uprobes, Some((live, pauses)))
            }
            _ => return Ok(None),
        };
        source.sampled.pids = uprobes.follows_processes.then(FxHashSet::default);
        Ok(Some(Self { uprobes, heap, pauses: Vec::new(), announced: FxHashSet::default() }))
    }

    /// Has the target's processes probed that are new or have `remapped`. One that has moved into the target is found by its samples.
    pub fn follow(
        &mut self,
        remapped: FxHashSet<u32>,
        source: &mut KernelSource,
        pipeline: &mut LivePipeline,
    ) {
        let Some(sampled) = source.sampled.pids.as_mut().map(std::mem::take) else { return };
        let mut pids =
            Vec::from_iter(remapped.into_iter().filter(|pid| source.selects_process(*pid)));
        pids.extend(sampled.into_iter().filter(|pid| self.announced.insert(*pid)));
        pipeline.with_host(|_, state| {
            for pid in pids.into_iter().filter(|pid| *pid != std::process::id()) {
                let Some(space) = state.processes.space(pid) else { continue };
                self.uprobes
                    .probe(pid, space.regions().filter_map(|region| region.file.clone()).collect());
            }
        });
    }

    pub fn do_housekeeping(&mut self, pipeline: &mut LivePipeline) {
        self.announced.clear();
        let complete_until = pipeline.complete_until();
        self.fill_pauses(complete_until, pipeline);
        if let Some((live, _)) =
            self.heap.as_ref().filter(|_| pipeline.sink.allocations.has_grown())
            && let Ok(live) = live.ids()
        {
            pipeline.sink.allocations.forget_freed(&live, complete_until);
        }
    }

    fn fill_pauses(&mut self, complete_until: u64, pipeline: &mut LivePipeline) {
        self.pauses.extend(self.heap.iter().flat_map(|(_, pauses)| pauses.try_iter()));
        for pause in self.pauses.extract_if(.., |pause| pause.window.end <= complete_until) {
            pipeline.sink.allocations.fill(&pause);
        }
    }

    /// Ends the sampling of allocations, and removes the probes. The function that it returns is to be called once every
    /// sample has reached the sink.
    pub fn stop(mut self) -> impl FnOnce(&mut LivePipeline) -> ProbeFindings {
        let outcome = self.uprobes.stop();
        let live = self.heap.as_ref().and_then(|(live, _)| live.ids().ok());
        self.uprobes.remove();
        move |pipeline| {
            let mut findings = ProbeFindings::default();
            let Some(outcome) = outcome else {
                let message = "some calls may be missing, because the probes were held up by a file that could not be read";
                findings.recording.warnings.push(Warning::new("probes-missing", message));
                return findings;
            };
            (findings.recording.warnings, findings.overhead) = (outcome.warnings, outcome.overhead);
            self.fill_pauses(u64::MAX, pipeline);
            if let Some(heap) = outcome.heap {
                if let Some(live) = live.filter(|_| heap.saw_every_free) {
                    pipeline.sink.allocations.settle(&live);
                    findings.recording.sample_types = SampleType::HEAP.into_iter().collect();
                }
                findings.recording.allocation_probes = Some(heap.probes);
                findings.recording.warnings.extend(heap.warnings);
            }
            findings
        }
    }
}

fn running_target(
    target: &Target,
    source: &KernelSource,
    pipeline: &mut LivePipeline,
) -> RunningTarget {
    pipeline.with_host(|host, state| {
        let (mut files, mut is_selected) = (FxHashMap::default(), FxHashMap::default());
        for (id, pid, region) in state.processes.file_regions() {
            if *is_selected.entry(pid).or_insert_with(|| source.selects_process(pid)) {
                files.extend(region.file.clone().map(|file| (id, file)));
            }
        }
        let pids = is_selected
            .into_iter()
            .filter(|(_, is_selected)| *is_selected && target.selects_tasks());
        let mut roots = Vec::from_iter(pids.filter_map(|(pid, _)| host.files.root_of(pid)));
        roots.dedup_by(|a, b| Arc::ptr_eq(a, b));
        RunningTarget { files: files.into_values().collect(), roots }
    })
}
