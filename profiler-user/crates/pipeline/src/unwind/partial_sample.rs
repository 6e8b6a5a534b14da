//! A sample between the stages, with all that depends on its moment.

use crate::address_space::{AddressSpace, Region};
use crate::kernel::KernelStack;
use crate::{JitProcessId, MappedFile, RawSample, RuntimeLabel, ServiceName};
use std::sync::Arc;

/// A sample on its way through the stages, with all that was known at the time when it was taken.
pub(crate) struct PartialSample<F> {
    pub raw: Box<RawSample>,
    pub kernel: KernelStack,
    /// The address space is `None` if the process's mappings are not known.
    pub space: Option<Arc<AddressSpace<F>>>,
    pub jit_process: Option<JitProcessId>,
    pub service_name: Option<ServiceName>,
}

impl<F: MappedFile + Clone> PartialSample<F> {
    /// Drops the runtimes' frames if the BPF program took one of them for that of an earlier program.
    pub fn drop_stale_runtimes(&mut self) {
        let sequence_at = |address| Some(self.space.as_ref()?.region_at(address)?.sequence);
        self.raw.runtime_stack.take_if(|stack| {
            stack
                .instances()
                .any(|instance| sequence_at(instance.first_address()) != Some(instance.sequence))
        });
    }

    pub fn runtime_label(&self) -> Option<RuntimeLabel> {
        let space = self.space.as_ref()?;
        let walked = self.raw.runtime_stack.iter().flat_map(|stack| stack.instances()).next();
        let walked = walked.and_then(|instance| space.region_at(instance.first_address()));
        let label_of = |region: &Region<F>| region.file.as_ref()?.runtime_label();
        if let Some(region) = walked.or_else(|| Some(space.runtime()?.1)) {
            return label_of(region);
        }
        // The host finds a runtime in a file of another name when a deferred walk meets that file.
        let deferred = self.raw.user_addresses().get(self.raw.walked_in_kernel..)?;
        deferred.iter().find_map(|address| label_of(space.region_at(*address)?))
    }
}
