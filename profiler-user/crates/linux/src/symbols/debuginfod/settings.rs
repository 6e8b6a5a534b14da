//! The `DEBUGINFOD_` variables, as elfutils' client reads them.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use ureq::http::{HeaderName, HeaderValue};

use crate::os::files::open_as_user;

const MAX_HEADERS_BYTES: u64 = 64 << 10;

pub struct DebuginfodSettings {
    /// The servers' URLs, each without a final `/buildid`.
    pub servers: Vec<String>,
    pub headers: Vec<(String, String)>,
    /// How long a server may take to start its response, or to send more of it.
    pub idle_timeout: Duration,
    /// The time budget for all downloads together.
    pub time: Duration,
    /// The size limit for one file.
    pub max_bytes: u64,
}

impl DebuginfodSettings {
    /// Returns `None` if no server is configured. As in elfutils, a setting that is not a positive
    /// number gets its default.
    pub fn from_environment() -> Option<Self> {
        let number =
            |name| std::env::var(name).ok()?.parse::<u64>().ok().filter(|number| *number > 0);
        let seconds =
            |name, default| Duration::from_secs(number(name).unwrap_or(default).min(86_400));
        let servers = Some(servers(&std::env::var("DEBUGINFOD_URLS").ok()?))
            .filter(|servers| !servers.is_empty())?;
        let file = std::env::var_os("DEBUGINFOD_HEADERS_FILE").filter(|path| !path.is_empty());
        Some(Self {
            servers,
            headers: file.map(|path| read_headers(path.as_ref())).unwrap_or_default(),
            idle_timeout: seconds("DEBUGINFOD_TIMEOUT", 10),
            time: seconds("DEBUGINFOD_MAXTIME", 60),
            max_bytes: number("DEBUGINFOD_MAXSIZE").unwrap_or(1 << 30),
        })
    }
}

/// Parses `DEBUGINFOD_URLS`. A word such as `ima:enforcing` is a policy for signatures, and is
/// skipped.
fn servers(urls: &str) -> Vec<String> {
    let server = |url: &str| {
        let url = url.trim_end_matches('/');
        let url = url.strip_suffix("/buildid").unwrap_or(url);
        if url.contains("://") { url.to_owned() } else { format!("http://{url}") }
    };
    urls.split_whitespace().filter(|word| !word.starts_with("ima:")).map(server).collect()
}

fn read_headers(path: &Path) -> Vec<(String, String)> {
    let mut bytes = Vec::new();
    let read =
        open_as_user(path).and_then(|file| file.take(MAX_HEADERS_BYTES).read_to_end(&mut bytes));
    if let Err(error) = read {
        log::info!(
            "debuginfod: cannot read {}: {error}; check DEBUGINFOD_HEADERS_FILE",
            path.display()
        );
    }
    headers(&encoding_rs::UTF_8.decode(&bytes).0)
}

/// Parses a headers file. A line that is not a header is skipped.
fn headers(text: &str) -> Vec<(String, String)> {
    let header = |line: &str| {
        let (name, value) =
            line.split_once(':').map(|(name, value)| (name.trim(), value.trim()))?;
        let is_valid = HeaderName::try_from(name).is_ok() && HeaderValue::try_from(value).is_ok();
        is_valid.then(|| (name.to_owned(), value.to_owned()))
    };
    text.lines().filter_map(header).collect()
}

#[test]
fn urls_and_headers_are_read_as_distributions_write_them() {
    let urls = "ima:enforcing https://a.example/ ima:ignore\thttp://b.example/x/buildid/ c:8002";
    assert_eq!(servers(urls), ["https://a.example", "http://b.example/x", "http://c:8002"]);
    let expected = [("Authorization".into(), "Bearer a:b".into())];
    assert_eq!(headers("no header\r\n\r\nAuthorization: Bearer a:b \r\nbad name: x"), expected);
}
