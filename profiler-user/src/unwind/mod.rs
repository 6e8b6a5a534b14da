//! Keeps the kernel's unwind tables filled, and finishes the walks that the kernel could not.
//! Tables are compiled only in a worker process. Imports `symbols` and above.

mod cfi;
mod compile;
mod finisher;
mod frames;
mod go;
mod interpreters;
mod sources;
mod trampolines;
pub mod worker;

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use profiler_ebpf::unwind::{Isa, Rule, base};

use crate::capture::{Sample, Tables};
use crate::process::{AddressSpace, File, Files, Region, Runtime};
use crate::profile::Overhead;
use crate::worker::Stopping;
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

pub struct Unwinder {
    orders: mpsc::Sender<Order>,
    finished: mpsc::Receiver<Sample>,
    thread: JoinHandle<Overhead>,
}

impl Unwinder {
    pub fn start(tables: Tables) -> Self {
        let ((orders, queue), (done, finished)) = (mpsc::channel(), mpsc::channel());
        // Its worker starts before any command does, or it would be taken for the command.
        let mut finisher = Finisher::new(tables);
        let thread = std::thread::spawn(move || {
            for order in queue {
                match order {
                    Order::Retract { pid } => finisher.retract(pid),
                    Order::Finish(mut sample, layout) => {
                        finisher.finish(&mut sample, &layout);
                        let _ = done.send(*sample);
                    }
                }
            }
            drop(done);
            finisher.cost()
        });
        Self { orders, finished, thread }
    }

    /// Samples come back in the order in which they were given.
    pub fn submit(&self, sample: Box<Sample>, layout: Arc<Layout>) {
        let _ = self.orders.send(Order::Finish(sample, layout));
    }

    /// Takes away the kernel's view of a process.
    pub fn retract(&self, pid: u32) {
        let _ = self.orders.send(Order::Retract { pid });
    }

    pub fn ready(&self) -> Vec<Sample> {
        self.finished.try_iter().collect()
    }

    /// Waits for the remaining samples.
    pub fn finish(self) -> (Vec<Sample>, Stopping) {
        drop(self.orders);
        (self.finished.iter().collect(), Stopping::new(self.thread))
    }
}
