//! Keeps the kernel's unwind tables filled, and finishes the walks that the kernel could not.
//! Tables are compiled only in a worker process. Imports `symbols` and above.

mod finisher;
mod interpreters;
mod sources;
mod trampolines;
pub mod worker;

use std::sync::Arc;

use crate::capture::{Sample, Tables};
use crate::os::limits::Limit;
use crate::os::threads;
use crate::process::{AddressSpace, FileId};
use crate::worker::{Queue, Stopping};
use finisher::Finisher;

/// A process's address space, as the kernel is told of it.
#[derive(Clone)]
pub struct Layout {
    /// Later than that of any of its regions.
    pub serial: u64,
    pub space: Arc<AddressSpace>,
}

enum Order {
    Finish(Box<Sample>, Layout),
    Retract { pid: u32 },
    Forget(Vec<FileId>),
}

pub struct Unwinder(Queue<Order, Sample>);

impl Unwinder {
    pub fn start(tables: Tables) -> Result<Self, Limit> {
        let obey = |finisher: &mut Finisher, order| match order {
            Order::Retract { pid } => {
                finisher.retract(pid);
                None
            }
            Order::Forget(files) => {
                finisher.sources.forget(&files);
                None
            }
            Order::Finish(mut sample, layout) => {
                threads::survive_panic(|| finisher.finish(&mut sample, &layout));
                Some(*sample)
            }
        };
        // Its worker starts before any command does, or it would be taken for the command.
        Queue::start("unwind", Finisher::new(tables), obey, Finisher::cost).map(Self)
    }

    /// Samples come back in the order in which they were given.
    pub fn submit(&self, sample: Box<Sample>, layout: Layout) {
        self.0.submit(Order::Finish(sample, layout));
    }

    /// Takes away the kernel's view of a process.
    pub fn retract(&self, pid: u32) {
        self.0.submit(Order::Retract { pid });
    }

    /// Has the worker close files that no process maps any more.
    pub fn forget(&self, files: Vec<FileId>) {
        self.0.submit(Order::Forget(files));
    }

    pub fn ready(&self) -> Vec<Sample> {
        self.0.ready()
    }

    /// Waits for the remaining samples.
    pub fn finish(self) -> (Vec<Sample>, Stopping) {
        self.0.finish()
    }
}
