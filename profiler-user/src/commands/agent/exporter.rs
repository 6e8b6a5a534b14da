//! The interface to a server that the agent pushes profiles to.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use bpfprof_profile::Profile;

/// Speaks one server's protocol. The spool does the rest: it keeps requests on disk, sends them in
/// order, and retries. Where a request is given as bytes, they are not compressed.
pub trait Exporter: Send + Sync {
    /// Returns one request for all of a profile, or `None` if there is nothing to send.
    fn encode(&self, profile: &Profile) -> Result<Option<Vec<u8>>>;

    /// Divides a request, perhaps of an earlier release, into those that are sent. The server takes or
    /// refuses each of them as a whole, and a server with its default limits takes them all.
    fn divide(&self, request: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Returns two requests that add up to one that [`Self::divide`] or this returned, unless it is too small.
    fn halve(&self, request: &[u8]) -> Option<[Vec<u8>; 2]>;

    fn send(&self, request: &Request) -> Result<(), SendError>;

    /// The option that names the server, for messages.
    fn option(&self) -> &'static str;

    /// Says what to check if the server cannot be reached.
    fn how_to_reach(&self) -> String;

    /// Identifies where requests go. Each destination has its own spool, so that no profile goes to
    /// a server or a tenant that it was not meant for.
    fn destination(&self) -> String;
}

/// An encoded message, and the same gzipped, as the spool has it and as most servers get it.
pub struct Request {
    pub plain: Vec<u8>,
    pub gzipped: Vec<u8>,
}

impl Request {
    pub fn new(plain: Vec<u8>) -> Self {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::new(2));
        let gzipped = encoder.write_all(&plain).and_then(|()| encoder.finish());
        Self { gzipped: gzipped.expect("writing to memory does not fail"), plain }
    }
}

pub enum SendError {
    /// The request may succeed later, and is kept.
    Transient(Setback),
    /// The same, but the server gives this answer also to a request that it will always find too large.
    RateLimited(Setback),
    /// The server may take the request in parts.
    TooLarge(Refusal),
    /// The server will never take the request, which is dropped.
    Refused(Refusal),
}

impl SendError {
    /// The server could not be reached, or gave no answer.
    pub fn transient(error: impl std::fmt::Display) -> Self {
        Self::Transient(Setback {
            cause: format!("{error:#}"),
            retry_after: None,
            is_answer: false,
        })
    }
}

pub struct Setback {
    pub cause: String,
    pub retry_after: Option<Duration>,
    /// Whether the server was reached, and the cause is what it said.
    pub is_answer: bool,
}

pub struct Refusal {
    pub status: u16,
    pub cause: String,
    pub advice: &'static str,
}
