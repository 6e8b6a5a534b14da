//! A download that is given up when it stops moving, and not for being slow.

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

enum Progress {
    Answered {
        status: u16,
        size: Option<u64>,
    },
    /// An empty one is the end.
    Part(Vec<u8>),
}

/// A thread of its own does the waiting, so that we can walk away from it.
pub struct Download {
    pub status: u16,
    pub size: Option<u64>,
    progress: Receiver<Result<Progress>>,
    patience: Duration,
    deadline: Instant,
}

impl Download {
    /// Waits for the server's answer. Each step may take `patience`, and all of them `time_limit`.
    /// `headers` are sent only to the server of `url`, and not to one that it redirects to.
    pub fn start(
        url: Uri,
        headers: Vec<(String, String)>,
        patience: Duration,
        time_limit: Duration,
    ) -> Result<Self> {
        let (sender, progress) = mpsc::sync_channel(4);
        threads::spawn_expendable("download", move || {
            if let Err(error) = get(url, &headers, time_limit).and_then(|it| pass_on(it, &sender)) {
                let _ = sender.send(Err(error));
            }
        })?;
        let deadline = Instant::now() + time_limit;
        let download = Self { status: 0, size: None, progress, patience, deadline };
        let Progress::Answered { status, size } = download.wait()? else {
            bail!("it sent no status")
        };
        Ok(Self { status, size, ..download })
    }

    /// `None` at the end.
    pub fn next_part(&self) -> Result<Option<Vec<u8>>> {
        Ok(match self.wait()? {
            Progress::Part(bytes) if !bytes.is_empty() => Some(bytes),
            _ => None,
        })
    }

    fn wait(&self) -> Result<Progress> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        let progress = threads::receive_within(&self.progress, self.patience.min(left));
        ensure!(!signals::is_hurried(), "a signal cut it short");
        ensure!(Instant::now() < self.deadline, "its time is up");
        progress.ok().with_context(|| format!("nothing came for {} s", self.patience.as_secs()))?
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

/// The URL that a `Location` header means.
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

/// Ends early once nobody listens.
fn pass_on(response: Response<Body>, sender: &SyncSender<Result<Progress>>) -> Result<()> {
    let (status, size) = (response.status().as_u16(), response.body().content_length());
    let (mut progress, mut body) =
        (Progress::Answered { status, size }, response.into_body().into_reader());
    while sender.send(Ok(progress)).is_ok() {
        let mut part = vec![0; PART_BYTES];
        let length = body.read(&mut part)?;
        part.truncate(length);
        progress = Progress::Part(part);
    }
    Ok(())
}
