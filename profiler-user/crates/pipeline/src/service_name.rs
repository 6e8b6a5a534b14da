//! The name that a process gives its service, which the host reads while the process's samples go on.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};

/// All samples of one process, from one exec to the next, share this.
#[derive(Clone, Debug, Default)]
pub struct ServiceName(Arc<OnceLock<String>>);

impl ServiceName {
    pub fn set(&self, name: String) {
        self.0.get_or_init(|| name);
    }

    /// The name is empty if the process has none, and `None` until it has been read.
    pub fn get(&self) -> Option<&str> {
        self.0.get().map(String::as_str)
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
