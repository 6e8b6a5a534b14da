//! Keeps the kernel's unwind tables filled, and finishes the walks that the kernel could not.
//! Tables are compiled only in a worker process. Imports `symbols` and above.

mod canvas;
mod cfi;
mod compile;
mod finisher;
mod frames;
mod go;
mod interpreters;
mod sources;
mod trampolines;
pub mod worker;

use std::sync::Arc;

use profiler_ebpf::unwind::{Isa, Rule, base};

use crate::capture::{Sample, Tables};
use crate::process::{AddressSpace, File, Files, Region, Runtime};
use crate::worker::{Queue, Stopping};
use finisher::Finisher;

const IS_ARM: bool = cfg!(target_arch = "aarch64");
const NATIVE: Isa = if IS_ARM { Isa::Arm64 } else { Isa::X86_64 };
/// The rule at a function's first instruction.
const JUST_CALLED: Rule = Rule { cfa: if IS_ARM { 0 } else { 8 }, ..Rule::plain(base::SP) };

/// An address space, in a form that another thread can have.
pub struct Layout {
    serial: u32,
    runtime: Option<Runtime>,
    runtime_region: Option<usize>,
    /// In order.
    regions: Vec<(Region, Option<Arc<File>>)>,
}

impl Layout {
    pub fn of(space: Option<&AddressSpace>, files: &Files, serial: u32) -> Self {
        let runtime = space.and_then(|space| Runtime::of(space, files));
        let with_file = |region: &Region| (*region, region.file.map(|id| files.get(id).clone()));
        Self {
            serial,
            runtime: runtime.map(|(runtime, _)| runtime),
            runtime_region: space
                .zip(runtime)
                .and_then(|(space, (_, own))| space.regions().position(|it| *it == own)),
            regions: space.into_iter().flat_map(AddressSpace::regions).map(with_file).collect(),
        }
    }
}

enum Order {
    Finish(Box<Sample>, Arc<Layout>),
    Retract { pid: u32 },
}

pub struct Unwinder(Queue<Order, Sample>);

impl Unwinder {
    pub fn start(tables: Tables) -> Self {
        let obey = |finisher: &mut Finisher, order| match order {
            Order::Retract { pid } => {
                finisher.retract(pid);
                None
            }
            Order::Finish(mut sample, layout) => {
                finisher.finish(&mut sample, &layout);
                Some(*sample)
            }
        };
        // Its worker starts before any command does, or it would be taken for the command.
        Self(Queue::start(Finisher::new(tables), obey, Finisher::cost))
    }

    /// Samples come back in the order in which they were given.
    pub fn submit(&self, sample: Box<Sample>, layout: Arc<Layout>) {
        self.0.submit(Order::Finish(sample, layout));
    }

    /// Takes away the kernel's view of a process.
    pub fn retract(&self, pid: u32) {
        self.0.submit(Order::Retract { pid });
    }

    pub fn ready(&self) -> Vec<Sample> {
        self.0.ready()
    }

    /// Waits for the remaining samples.
    pub fn finish(self) -> (Vec<Sample>, Stopping) {
        self.0.finish()
    }
}
