//! What tells a process's service, which the host reads while the process's samples go on.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};

/// Either text is empty if the process has none.
#[derive(Debug, Default)]
pub struct ServiceFacts {
    pub own_name: String,
    /// Under cgroup v1, systemd has a hierarchy of its own, and puts its units in the others only if they are limited.
    pub systemd_cgroup: String,
}

/// All samples of one process, from one exec to the next, share this.
#[derive(Clone, Debug, Default)]
pub struct ServiceName(Arc<OnceLock<ServiceFacts>>);

impl ServiceName {
    pub fn set(&self, facts: ServiceFacts) {
        self.0.get_or_init(|| facts);
    }

    /// Returns `None` until they have been read.
    pub fn get(&self) -> Option<&ServiceFacts> {
        self.0.get()
    }
}

impl PartialEq for ServiceName {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for ServiceName {}

impl Hash for ServiceName {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}
