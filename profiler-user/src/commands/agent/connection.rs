//! What the exporters share about reaching a server: its address, TLS and HTTP.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bpfprof_linux::http;
use bpfprof_linux::os::files::open_as_user;
use ureq::http::{HeaderMap, Uri};
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig};

use super::delivery::MAX_CONNECTIONS;
use crate::commands::UsageError;

/// No more of a response is read.
pub const MAX_RESPONSE_BYTES: usize = 64 << 10;
const MAX_QUOTED_LETTERS: usize = 300;

/// Parses the address that `option` was given. No error repeats the address, since it may hold a password.
pub fn address(url: &str, option: &str, example: &str, for_password: &str) -> Result<Uri> {
    let uri = url
        .parse::<Uri>()
        .ok()
        .filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none());
    let uri = uri.ok_or(UsageError(format!(
        "{option} takes a server's address\n  write it as in {example}"
    )))?;
    ensure!(
        uri.authority().is_some_and(|authority| !authority.as_str().contains('@')),
        UsageError(format!(
            "a password in {option} would show in the list of processes\n  use {for_password}"
        ))
    );
    Ok(uri)
}

pub fn note_if_unencrypted(uri: &Uri) {
    let is_local = matches!(uri.host(), Some("localhost" | "127.0.0.1" | "[::1]"));
    if uri.scheme_str() == Some("http") && !is_local {
        log::info!("the secret is sent unencrypted; use an https address");
    }
}

pub fn read(path: &Path) -> Result<String> {
    let file = open_as_user(path).map(|file| std::io::Read::take(file, 1 << 20));
    file.and_then(std::io::read_to_string)
        .with_context(|| format!("cannot read {}", path.display()))
}

fn certificates(path: &Path) -> Result<Vec<Certificate<'static>>> {
    let text = read(path)?;
    let items = ureq::tls::parse_pem(text.as_bytes()).flatten();
    let all = Vec::from_iter(items.filter_map(|item| {
        if let PemItem::Certificate(certificate) = item { Some(certificate) } else { None }
    }));
    ensure!(!all.is_empty(), "{} has no certificate\n  give a file in PEM form", path.display());
    Ok(all)
}

/// The certificates to trust instead of the system's, and our own with their key.
pub struct Tls {
    pub roots: Option<Vec<Certificate<'static>>>,
    pub own: Option<ClientCert>,
}

impl Tls {
    /// `own` has the files of our certificate and of its key, which may be one file.
    pub fn read(roots: Option<&Path>, own: Option<[&Path; 2]>) -> Result<Self> {
        let own = own.map(|[certificate, key_file]| {
            let key = PrivateKey::from_pem(read(key_file)?.as_bytes()).ok();
            let key = key.with_context(|| {
                format!("{} has no private key\n  put it after the certificate", key_file.display())
            })?;
            anyhow::Ok(ClientCert::new_with_certs(&certificates(certificate)?, key))
        });
        Ok(Self { roots: roots.map(certificates).transpose()?, own: own.transpose()? })
    }

    /// The client follows no redirect, which could take the profile, and the secret, anywhere.
    pub fn into_client(self, uri: &Uri, time_limit: Duration) -> Result<ureq::Agent> {
        let tls = TlsConfig::builder()
            .root_certs(self.roots.map_or(RootCerts::PlatformVerifier, RootCerts::from))
            .client_cert(self.own);
        let settings = http::settings()
            .tls_config(tls.build())
            .timeout_global(Some(time_limit))
            .max_idle_connections_per_host(MAX_CONNECTIONS);
        http::client_for(uri, settings)
    }
}

/// Reads `Retry-After`, which has seconds or a date.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("retry-after")?.to_str().ok()?;
    let until_date = || {
        let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok()?;
        date.duration_since(jiff::Timestamp::now()).try_into().ok()
    };
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

/// Returns a status and the start of what the server said. A server may quote the request, so the secrets are removed.
pub fn quote<'a>(
    status: impl std::fmt::Display,
    said: &str,
    secrets: impl IntoIterator<Item = &'a str>,
) -> String {
    let said =
        secrets.into_iter().fold(said.to_owned(), |said, secret| said.replace(secret, "[secret]"));
    let start = String::from_iter(said.trim().chars().take(MAX_QUOTED_LETTERS));
    format!("{status} {start}").trim_end().to_owned()
}

#[test]
fn a_retry_waits_for_seconds_or_until_a_date() {
    let wait = |text: &str| {
        retry_after(&HeaderMap::from_iter([(
            ureq::http::header::RETRY_AFTER,
            text.parse().unwrap(),
        )]))
    };
    assert_eq!(wait("7"), Some(Duration::from_secs(7)));
    assert!(wait("Fri, 31 Dec 2100 23:59:59 GMT").unwrap() > Duration::from_secs(86_400));
    assert_eq!([wait("Sun, 06 Nov 1994 08:49:37 GMT"), wait("soon"), wait("-1")], [None; 3]);
}
