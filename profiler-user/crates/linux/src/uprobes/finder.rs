//! Asks the worker where to place uprobes, and remembers what it says of each file.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use bpfprof_binary::probes::{Allocator, FunctionError, MAX_SITES, Role, Site};
use bpfprof_profile::Overhead;
use lru::LruCache;

use super::worker::{SUBCOMMAND, SiteRequest, SiteResponse};
use crate::files::{FileVersion, HeldFile};
use crate::worker::{Opener, Worker};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_FILES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// A file's device and version. Two paths may lead to one file, which must not be probed twice.
pub type FileIdentity = ((u32, u32), FileVersion);

pub fn identity(file: &HeldFile) -> Option<FileIdentity> {
    file.status().map(|status| ((status.stx_dev_major, status.stx_dev_minor), file.version))
}

#[derive(Clone)]
pub struct ProbedFile {
    pub file: Arc<HeldFile>,
    pub identity: FileIdentity,
    /// These are in the order in which they are to be attached.
    pub sites: Arc<[Site]>,
}

pub struct Finder {
    worker: Worker,
    allocators: LruCache<FileIdentity, Arc<Allocator>>,
}

impl Finder {
    pub fn new() -> Self {
        Self {
            worker: Worker::new(SUBCOMMAND, REQUEST_TIMEOUT),
            allocators: LruCache::sparse(MAX_FILES),
        }
    }

    /// Returns `None` for a file that cannot be read as a program for this machine.
    fn ask(&mut self, request: &SiteRequest, file: &Arc<HeldFile>) -> Option<SiteResponse> {
        let file = file.clone();
        self.worker.call(request, &[], Some(&Opener::new(move |()| file.open()))).ok()?
    }

    /// Returns a file's allocator, which has no sites if there is none.
    pub fn allocator(&mut self, file: &Arc<HeldFile>) -> Option<(ProbedFile, Arc<Allocator>)> {
        let identity = identity(file)?;
        if !self.allocators.contains(&identity) {
            let allocator = match self.ask(&SiteRequest::Allocator, file) {
                // The worker is untrusted.
                Some(SiteResponse::Allocator(found))
                    if found.sites.len() <= MAX_SITES
                        && found.sites.iter().all(|site| site.role != Role::Call) =>
                {
                    found
                }
                _ => Allocator::default(),
            };
            self.allocators.put(identity, allocator.into());
        }
        let allocator = self.allocators.get(&identity)?.clone();
        Some((
            ProbedFile { file: file.clone(), identity, sites: allocator.sites[..].into() },
            allocator,
        ))
    }

    pub fn function(
        &mut self,
        file: &Arc<HeldFile>,
        name: &str,
    ) -> Result<ProbedFile, FunctionError> {
        let (Some(identity), Some(SiteResponse::Function(sites))) =
            (identity(file), self.ask(&SiteRequest::Function(name.into()), file))
        else {
            return Err(FunctionError::Unsupported);
        };
        let sites = sites?
            .into_iter()
            .take(MAX_SITES)
            .map(|site| Site { role: Role::Call, ..site })
            .collect();
        Ok(ProbedFile { file: file.clone(), identity, sites })
    }

    pub fn interpreter(&mut self, file: &Arc<HeldFile>) -> Option<String> {
        if let SiteResponse::Interpreter(path) = self.ask(&SiteRequest::Interpreter, file)? {
            Some(path)
        } else {
            None
        }
    }

    /// Stops the worker, and returns its overhead.
    pub fn finish(&mut self) -> Overhead {
        std::mem::replace(&mut self.worker, Worker::new(SUBCOMMAND, REQUEST_TIMEOUT)).finish()
    }
}
