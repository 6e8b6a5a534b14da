//! Reads a `perf.data` file through the pipeline that a recording uses.
//!
//! | module | job |
//! |---|---|
//! | [`worker`], `header` | Parse the file in a sandbox, because the parser trusts the sizes in it |
//! | `records` | The messages of that worker |
//! | `source`, `sample` | Turn its records into the pipeline's events |
//! | `host` | Stands for the machine that perf ran on, with the help of the next three |
//! | `files`, `kernel`, `perf_maps` | Find the very builds, kernel symbols and JIT symbols of the recording |

mod files;
mod header;
mod host;
mod kernel;
mod perf_maps;
mod records;
mod sample;
mod source;
pub mod worker;

use std::fs::File;
use std::path::PathBuf;

use anyhow::Result;
use bpfprof_pipeline::{Aggregator, AggregatorOptions, Pipeline, PipelineOptions, TaskCgroup};
use bpfprof_profile::{Profile, Warning};

use files::RecordedFiles;
use host::RecordedHost;
use kernel::RecordedKernel;
use perf_maps::PerfMaps;
use source::PerfSource;

/// The first bytes of a file from a little-endian machine.
pub const MAGIC: [u8; 8] = *b"PERFILE2";
/// The memory for stacks and rows, as in a recording without `--memory-limit`.
const BUDGET_BYTES: usize = 256 << 20;

/// Reads the samples of the event that is `wanted`, or else of the first. An error's second line gives the fix.
pub fn read(file: &File, wanted: Option<&str>, debug_dirs: &[PathBuf]) -> Result<Profile> {
    let (mut source, status) = (PerfSource::open(file, wanted)?, file.metadata()?);
    let header = source.header.clone();
    let files = RecordedFiles::new(&header, status.modified()?, debug_dirs)?;
    let kernel = RecordedKernel::find(&header, &source.kernel_mappings(), files.folders());
    let options = PipelineOptions {
        keep_idle: false,
        kernel_text_start: kernel.as_ref().map(RecordedKernel::text_start),
        kernel_walker_depth: header.max_frames,
    };
    let perf_maps = PerfMaps::new(&header, &status, debug_dirs);
    let host = RecordedHost::new(header.is_arm64(), files, kernel, perf_maps, debug_dirs)?;
    let aggregator = || Aggregator::new(0, AggregatorOptions::with_budget(BUDGET_BYTES));
    let mut pipeline = Pipeline::new(host, aggregator(), options);
    loop {
        // A change has the time of the sample before it, so only their order in the batch tells them apart.
        pipeline.ingest(&mut source, u64::MAX);
        pipeline.release_jit_samples(u64::MAX);
        pipeline.exchange_symbols();
        pipeline.sink.compact(pipeline.complete_until(), |tid| source.is_running(tid));
        if !source.read_next_batch()? {
            break;
        }
    }
    let interval = pipeline.end_interval(aggregator());
    pipeline.host.wait_for_symbols();
    pipeline.receive_symbols();

    let mut profile =
        Profile { recording: source.recording(status.modified()?), ..Profile::default() };
    let aggregator = pipeline.finish_interval(interval, &mut profile);
    aggregator.finish(&mut profile, |_| Some(TaskCgroup::default()));
    if !header.has_cpus {
        profile.rows.iter_mut().for_each(|row| row.cpu = None);
    }
    if options.kernel_text_start.is_none()
        && profile.stacks.iter().any(|stack| stack.kernel_frames > 0)
    {
        profile.recording.warnings.push(Warning::new("kernel-names-hidden", kernel::ADVICE));
    }
    Ok(profile)
}
