//! The results of looking into a binary, which a worker sends to the profiler.

use profiler_ebpf::abi::RuntimeInstance;
use serde::{Deserialize, Serialize};

use crate::RuntimeId;

/// The processes for which the result of an inspection holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ValidFor {
    /// All that map the binary.
    File,
    /// All that map the binary and the same libc.
    Libc,
    Process,
}

/// A runtime that [`crate::Runtime::inspect`] has recognized.
pub struct Recognized {
    pub version: String,
    pub walk: Walkable<RuntimeInstance>,
}

/// Whether the frames of a runtime can be walked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Walkable<Instance> {
    Yes(Instance),
    /// The process has not initialized the runtime yet, or its memory could not be read.
    NotYet,
    /// This version or build of the runtime is not supported.
    Never,
}

impl<T> Walkable<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Walkable<U> {
        self.and_then(|value| Walkable::Yes(convert(value)))
    }

    pub fn and_then<U>(self, convert: impl FnOnce(T) -> Walkable<U>) -> Walkable<U> {
        match self {
            Self::Yes(value) => convert(value),
            Self::NotYet => Walkable::NotYet,
            Self::Never => Walkable::Never,
        }
    }
}

impl Walkable<Vec<u8>> {
    /// Reads a value that a worker has sent as bytes.
    pub(super) fn decoded<T: bytemuck::Pod>(&self) -> Walkable<T> {
        match self {
            Self::Yes(bytes) => {
                bytemuck::try_pod_read_unaligned(bytes).map_or(Walkable::Never, Walkable::Yes)
            }
            Self::NotYet => Walkable::NotYet,
            Self::Never => Walkable::Never,
        }
    }
}

/// What a binary has turned out to hold.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inspection {
    pub runtime: RuntimeId,
    pub version: String,
    /// The bytes of a [`RuntimeInstance`], whose sequence number the caller fills in.
    pub(super) walk: Walkable<Vec<u8>>,
    pub scope: ValidFor,
}

impl Inspection {
    /// Whether this can be used. It comes from a worker, which is not trusted.
    pub fn is_valid(&self) -> bool {
        RuntimeId::all().any(|runtime| runtime == self.runtime) && self.version.len() <= 64
    }

    pub fn walk(&self) -> Walkable<RuntimeInstance> {
        self.walk.decoded()
    }
}
