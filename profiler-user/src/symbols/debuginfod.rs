//! Fetches debug files from the servers in `DEBUGINFOD_URLS`, into the cache that other tools use.

use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustc_hash::FxHashSet;
use ureq::tls::{RootCerts, TlsConfig};

/// For a server to start answering, unless `DEBUGINFOD_TIMEOUT` says otherwise.
const ANSWER_SECONDS: u64 = 10;
/// For all downloads together, unless `DEBUGINFOD_MAXTIME` says otherwise.
const ALL_SECONDS: u64 = 60;
/// For one file, unless `DEBUGINFOD_MAXSIZE` says otherwise.
const MAX_BYTES: u64 = 1 << 30;
/// A file that no server had is not asked for again this soon, as with elfutils' client.
const MISS_LASTS: Duration = Duration::from_secs(600);
const PROGRESS_EVERY: Duration = Duration::from_secs(2);

pub struct Debuginfod {
    /// Those that have not failed.
    servers: Vec<String>,
    cache: PathBuf,
    time_left: Duration,
    asked: FxHashSet<String>,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name)
        .ok()
        .and_then(|text| text.parse().ok())
        .filter(|it| *it > 0)
        .unwrap_or(default)
}

fn seconds(name: &str, default: u64) -> Duration {
    Duration::from_secs(setting(name, default).min(86_400))
}

impl Debuginfod {
    pub fn from_environment() -> Option<Self> {
        let urls = std::env::var("DEBUGINFOD_URLS").ok()?;
        let servers: Vec<String> =
            urls.split_whitespace().map(|url| url.trim_end_matches('/').to_owned()).collect();
        let folder = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let caches =
            folder("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let cache =
            folder("DEBUGINFOD_CACHE_PATH").or_else(|| Some(caches?.join("debuginfod_client")))?;
        let time_left = seconds("DEBUGINFOD_MAXTIME", ALL_SECONDS);
        (!servers.is_empty()).then(|| Self {
            servers,
            cache,
            time_left,
            asked: FxHashSet::default(),
        })
    }

    pub fn cache(&self) -> &Path {
        &self.cache
    }

    /// Returns whether the cache gained the file. `name` is for messages.
    pub fn fetch(&mut self, build_id: &str, name: &str) -> bool {
        let is_hex = !build_id.is_empty() && build_id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let file = self.cache.join(build_id).join("debuginfo");
        let is_recent_miss = |it: std::fs::Metadata| {
            it.len() == 0
                && it.modified().is_ok_and(|at| at.elapsed().is_ok_and(|ago| ago < MISS_LASTS))
        };
        if !is_hex
            || !self.asked.insert(build_id.to_owned())
            || file.metadata().is_ok_and(is_recent_miss)
        {
            return false;
        }
        let _owner = AsOwner::of(&self.cache);
        let mut all_lack_it = !self.servers.is_empty();
        for server in self.servers.clone() {
            let start = Instant::now();
            let outcome =
                self.download(&format!("{server}/buildid/{build_id}/debuginfo"), &file, name);
            self.time_left = self.time_left.saturating_sub(start.elapsed());
            match outcome {
                Ok(true) => return true,
                Ok(false) => {}
                Err(error) => {
                    all_lack_it = false;
                    // A URL may hold a password.
                    let host = server.rsplit('@').next().unwrap_or_default();
                    log::info!(
                        "debuginfod: {host} failed on {name}, so it keeps the names that it has: {error:#}"
                    );
                    if !error.is::<TooLarge>() {
                        self.servers.retain(|other| *other != server);
                    }
                }
            }
        }
        if all_lack_it {
            let _ = store(&file, |_| Ok(()));
        }
        false
    }

    /// `false` if the server does not have it.
    fn download(&self, url: &str, file: &Path, name: &str) -> Result<bool> {
        let patience = Some(seconds("DEBUGINFOD_TIMEOUT", ANSWER_SECONDS));
        let config = ureq::config::Config::builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .user_agent(concat!("bpfprof/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(patience)
            .timeout_connect(patience)
            .timeout_recv_response(patience)
            .timeout_global(Some(self.time_left));
        let response = match config.build().new_agent().get(url).call() {
            Err(ureq::Error::StatusCode(404)) => return Ok(false),
            response => response?,
        };
        let (limit, size) =
            (setting("DEBUGINFOD_MAXSIZE", MAX_BYTES), response.body().content_length());
        ensure!(size.is_none_or(|size| size <= limit), TooLarge(limit));
        log::info!("debuginfod: downloading the debug file of {name}");
        let mut body = response.into_body().into_reader();
        store(file, |draft| {
            let (mut buffer, mut total, mut told) = (vec![0; 64 << 10], 0, Instant::now());
            while let length @ 1.. = body.read(&mut buffer)? {
                total += length as u64;
                ensure!(total <= limit, TooLarge(limit));
                draft.write_all(&buffer[..length])?;
                if told.elapsed() > PROGRESS_EVERY {
                    told = Instant::now();
                    let of = size.map_or(String::new(), |size| format!(" of {}", size >> 20));
                    log::info!("debuginfod: {}{of} MiB", total >> 20);
                }
            }
            Ok(())
        })?;
        Ok(true)
    }
}

#[derive(Debug)]
struct TooLarge(u64);

impl std::fmt::Display for TooLarge {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "the file has more than {} bytes; DEBUGINFOD_MAXSIZE sets the limit", self.0)
    }
}

/// Makes `file` whole, or not at all.
fn store(file: &Path, fill: impl FnOnce(&mut std::fs::File) -> Result<()>) -> Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(file.with_file_name(""))?;
    let draft = file.with_extension(std::process::id().to_string());
    let stored = fill(&mut std::fs::File::create_new(&draft)?)
        .and_then(|()| Ok(std::fs::rename(&draft, file)?));
    let _ = std::fs::remove_file(&draft);
    stored
}

/// Under `sudo -E` the cache is a user's. While this lives, the thread uses files as that user, so
/// that they own what is added, and no link of theirs is followed with root's rights.
struct AsOwner;

impl AsOwner {
    fn of(cache: &Path) -> Option<Self> {
        let owner = cache
            .ancestors()
            .find_map(|it| it.symlink_metadata().ok().filter(|it| it.uid() != 0))?;
        rustix::process::geteuid()
            .is_root()
            .then(|| Self::set(owner.uid(), owner.gid()))
            .map(|()| Self)
    }

    fn set(uid: u32, gid: u32) {
        // SAFETY: these calls take plain numbers, and change only the calling thread.
        unsafe { (libc::setfsgid(gid), libc::setfsuid(uid)) };
    }
}

impl Drop for AsOwner {
    fn drop(&mut self) {
        Self::set(0, rustix::process::getegid().as_raw());
    }
}
