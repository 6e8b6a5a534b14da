//! A download that times out when no data arrives, and not because it is slow.

use std::io::Read;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ureq::Body;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};

use crate::os::{signals, threads};

const MAX_REDIRECTS: usize = 10;
const PART_BYTES: usize = 64 << 10;

enum DownloadEvent {
    Answered {
        status: u16,
        size: Option<u64>,
    },
    /// A piece of the body. An empty piece marks its end.
    Part(Vec<u8>),
}

/// A download in progress. It runs on a thread of its own, so that the caller can abandon a blocked
/// read.
pub struct Download {
    pub status: u16,
    pub size: Option<u64>,
    progress: Receiver<Result<DownloadEvent>>,
    idle_timeout: Duration,
    deadline: Instant,
}

impl Download {
    /// Sends the request and waits for the response's head. The server may be silent for
    /// `idle_timeout`, and the whole download may take `time_limit`. `headers` are sent only to the
    /// server of `url`, and not to one that it redirects to.
    pub fn start(
        url: Uri,
        headers: Vec<(String, String)>,
        idle_timeout: Duration,
        time_limit: Duration,
    ) -> Result<Self> {
        let (sender, progress) = mpsc::sync_channel(4);
        threads::spawn_detached("download", move || {
            if let Err(error) = get(url, &headers, time_limit)
                .and_then(|response| stream_response(response, &sender))
            {
                let _ = sender.send(Err(error));
            }
        })?;
        let deadline = Instant::now() + time_limit;
        let download = Self { status: 0, size: None, progress, idle_timeout, deadline };
        let DownloadEvent::Answered { status, size } = download.wait()? else {
            bail!("it sent no status")
        };
        Ok(Self { status, size, ..download })
    }

    /// Returns the next piece of the body, or `None` at its end.
    pub fn next_part(&self) -> Result<Option<Vec<u8>>> {
        Ok(match self.wait()? {
            DownloadEvent::Part(bytes) if !bytes.is_empty() => Some(bytes),
            _ => None,
        })
    }

    fn wait(&self) -> Result<DownloadEvent> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        let progress = threads::recv_cancellable(&self.progress, self.idle_timeout.min(left));
        ensure!(!signals::is_cancelled(), "a signal cut it short");
        ensure!(Instant::now() < self.deadline, "its time is up");
        progress
            .ok()
            .with_context(|| format!("nothing came for {} s", self.idle_timeout.as_secs()))?
    }
}

fn get(first: Uri, headers: &[(String, String)], time_limit: Duration) -> Result<Response<Body>> {
    let mut url = first.clone();
    for _ in 0..=MAX_REDIRECTS {
        let settings = super::settings()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_global(Some(time_limit));
        let mut request = super::client_for(&url, settings)?.get(&url);
        if url.scheme() == first.scheme()
            && super::host_and_port(&url) == super::host_and_port(&first)
        {
            request =
                headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        }
        let response = request.call()?;
        match response.headers().get("location").filter(|_| response.status().is_redirection()) {
            Some(location) => url = resolve(&url, location.to_str()?)?,
            None => return Ok(response),
        }
    }
    bail!("it redirects more than {MAX_REDIRECTS} times")
}

/// Resolves a `Location` header against the URL of its request.
fn resolve(base: &Uri, location: &str) -> Result<Uri> {
    let (scheme, server) = base.scheme().zip(base.authority()).context("the URL has no server")?;
    let folder = base.path().rsplit_once('/').map_or("", |(folder, _)| folder);
    let url = match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => location.into(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{server}{location}"),
        _ => format!("{scheme}://{server}{folder}/{location}"),
    };
    Ok(url.parse()?)
}

/// Sends the response through the channel, and stops early if the download has been abandoned.
fn stream_response(
    response: Response<Body>,
    sender: &SyncSender<Result<DownloadEvent>>,
) -> Result<()> {
    let (status, size) = (response.status().as_u16(), response.body().content_length());
    let (mut progress, mut body) =
        (DownloadEvent::Answered { status, size }, response.into_body().into_reader());
    while sender.send(Ok(progress)).is_ok() {
        let mut part = vec![0; PART_BYTES];
        let length = body.read(&mut part)?;
        part.truncate(length);
        progress = DownloadEvent::Part(part);
    }
    Ok(())
}
