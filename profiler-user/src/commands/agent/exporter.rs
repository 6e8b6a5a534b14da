//! The interface to a server that the agent pushes profiles to.

use std::time::Duration;

use anyhow::Result;
use bpfprof_profile::Profile;

/// Speaks one server's protocol. The spool does the rest: it keeps requests on disk, sends them in
/// order, and retries.
pub trait Exporter: Send + Sync {
    /// Returns the body of the request for a profile, or `None` if there is nothing to send.
    fn encode(&self, profile: &Profile) -> Result<Option<Vec<u8>>>;

    /// Sends a body that [`Self::encode`] returned, perhaps in an earlier run of the agent.
    fn send(&self, body: &[u8]) -> Result<(), SendError>;

    /// Identifies where requests go. Each destination has its own spool, so that no profile goes to
    /// a server or a tenant that it was not meant for.
    fn destination(&self) -> String;
}

pub enum SendError {
    /// The request may succeed later, and is kept.
    Transient { cause: String, retry_after: Option<Duration> },
    /// The server will never take the request, which is dropped.
    Refused { status: u16, cause: String },
}
