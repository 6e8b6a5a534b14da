//! The exporter for a Pyroscope server, and its options.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bpfprof_formats::pyroscope;
use bpfprof_linux::http;
use bpfprof_linux::os::files::open_as_user;
use bpfprof_profile::Profile;
use ureq::http::{HeaderValue, Uri};
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig};

use super::delivery::MAX_CONNECTIONS;
use super::exporter::{Exporter, Refusal, SendError, Setback, gzip};
use crate::commands::UsageError;

const ROUTE: &str = "push.v1.PusherService/Push";
const TIME_LIMIT: Duration = Duration::from_secs(15);
/// The server tells its refusals apart only in words.
const TOO_LARGE: [&str; 3] =
    ["exceeds the samples count limit", "exceeds the size limit", "larger than configured max"];
const TOKEN_VARIABLE: &str = "BPFPROF_TOKEN";
const PASSWORD_VARIABLE: &str = "BPFPROF_PASSWORD";

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Where to push")]
pub struct PushOptions {
    /// Send each profile to the Pyroscope server at this address
    #[arg(long, value_name = "URL", env = "BPFPROF_PUSH", hide_env_values = true)]
    pub push: Option<String>,
    /// Sent as X-Scope-OrgID
    #[arg(long, value_name = "ID", requires = "push")]
    tenant: Option<String>,
    /// A file that holds a bearer token [default: $BPFPROF_TOKEN]
    #[arg(long, value_name = "FILE", requires = "push", conflicts_with = "user")]
    token_file: Option<PathBuf>,
    /// The user for basic authorization
    #[arg(long, value_name = "NAME", requires = "push")]
    user: Option<String>,
    /// A file that holds that user's password [default: $BPFPROF_PASSWORD]
    #[arg(long, value_name = "FILE", requires = "user")]
    password_file: Option<PathBuf>,
    /// Trust the certificates in this PEM file, instead of the system's
    #[arg(long, value_name = "FILE", requires = "push")]
    ca_file: Option<PathBuf>,
    /// A PEM file with our own certificate and its key
    #[arg(long, value_name = "FILE", requires = "push")]
    cert_file: Option<PathBuf>,
}

pub struct Pyroscope {
    /// The server's address, without a final slash.
    base_url: String,
    options: PushOptions,
    labels: Vec<(String, String)>,
    agent: ureq::Agent,
}

fn read(path: &Path) -> Result<String> {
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

impl Pyroscope {
    pub fn new(url: &str, options: &PushOptions, labels: Vec<(String, String)>) -> Result<Self> {
        // The address is not repeated, since it may hold a password.
        let uri = url.parse::<Uri>().ok().filter(|uri| {
            matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none()
        });
        let uri = uri.ok_or(UsageError(
            "--push takes a server's address\n  write it as in https://pyroscope.example:4040"
                .into(),
        ))?;
        ensure!(
            uri.authority().is_some_and(|authority| !authority.as_str().contains('@')),
            UsageError(format!(
                "a password in --push would show in the list of processes\n  use --user, with --password-file or {PASSWORD_VARIABLE}"
            ))
        );
        let is_header =
            options.tenant.as_deref().is_none_or(|tenant| HeaderValue::from_str(tenant).is_ok());
        ensure!(
            is_header,
            UsageError(
                "--tenant has characters that a header cannot\n  give the tenant's id".into()
            )
        );
        let roots = options.ca_file.as_deref().map(certificates).transpose()?;
        let own = options.cert_file.as_deref().map(|path| {
            let key = PrivateKey::from_pem(read(path)?.as_bytes()).ok();
            let key = key.with_context(|| {
                format!("{} has no private key\n  put it after the certificate", path.display())
            })?;
            anyhow::Ok(ClientCert::new_with_certs(&certificates(path)?, key))
        });
        let tls = TlsConfig::builder()
            .root_certs(roots.map_or(RootCerts::PlatformVerifier, RootCerts::from))
            .client_cert(own.transpose()?);
        let settings = http::settings()
            .tls_config(tls.build())
            .timeout_global(Some(TIME_LIMIT))
            .max_idle_connections_per_host(MAX_CONNECTIONS);
        let server = Self {
            base_url: url.trim_end_matches('/').into(),
            labels,
            options: options.clone(),
            // The client follows no redirect, which could take the profile, and the secret, anywhere.
            agent: http::client_for(&uri, settings)?,
        };
        let is_local = matches!(uri.host(), Some("localhost" | "127.0.0.1" | "[::1]"));
        if server.authorization()?.is_some() && uri.scheme_str() == Some("http") && !is_local {
            log::info!("the secret is sent unencrypted; use an https address");
        }
        Ok(server)
    }

    /// Returns the `Authorization` header and the secret in it. A file is read for each request, so that
    /// the secret can be rotated.
    fn authorization(&self) -> Result<Option<(HeaderValue, String)>> {
        let PushOptions { user, password_file, token_file, .. } = &self.options;
        let (file, variable) = if user.is_some() {
            (password_file, PASSWORD_VARIABLE)
        } else {
            (token_file, TOKEN_VARIABLE)
        };
        let secret = file.as_deref().map(read).transpose()?.or(std::env::var(variable).ok());
        let Some(secret) =
            secret.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
        else {
            ensure!(
                user.is_none() && file.is_none(),
                "the secret is missing or empty\n  put it in its file, or in {variable}"
            );
            return Ok(None);
        };
        let header = match user {
            Some(user) => format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{secret}"))),
            None => format!("Bearer {secret}"),
        };
        let mut header = HeaderValue::from_str(&header).ok().context(
            "the token has characters that a header cannot\n  give it alone, on one line",
        )?;
        header.set_sensitive(true);
        Ok(Some((header, secret)))
    }
}

impl Exporter for Pyroscope {
    fn encode(&self, profile: &Profile) -> Result<Option<Vec<u8>>> {
        Ok(pyroscope::request(profile, &self.labels))
    }

    fn divide(&self, request: &[u8]) -> Result<Vec<Vec<u8>>> {
        pyroscope::divide(request)
    }

    fn halve(&self, request: &[u8]) -> Option<[Vec<u8>; 2]> {
        pyroscope::halve(request)
    }

    fn destination(&self) -> String {
        format!("{} {}", self.base_url, self.options.tenant.as_deref().unwrap_or(""))
    }

    fn send(&self, request: &[u8]) -> Result<(), SendError> {
        let transient = |cause| SendError::Transient(Setback { cause, retry_after: None });
        let body = gzip(request).map_err(|error| transient(error.to_string()))?;
        let authorization =
            self.authorization().map_err(|error| transient(format!("{error:#}")))?;
        let mut request = self
            .agent
            .post(format!("{}/{ROUTE}", self.base_url))
            .content_type("application/proto")
            .header("Content-Encoding", "gzip");
        if let Some((header, _)) = &authorization {
            request = request.header("Authorization", header);
        }
        if let Some(tenant) = &self.options.tenant {
            request = request.header("X-Scope-OrgID", tenant);
        }
        let mut response = request.send(&body).map_err(|error| transient(error.to_string()))?;
        let status = response.status();
        let mut text =
            response.body_mut().with_config().limit(64 << 10).read_to_string().unwrap_or_default();
        // A server may quote the request, so the secret is removed from its response.
        if let Some((header, secret)) = &authorization {
            let encoded =
                header.to_str().map_or(None, |value| value.rsplit(' ').next()).unwrap_or(secret);
            text = text.replace(encoded, "[secret]").replace(secret, "[secret]");
        }
        let cause = format!("{status} {}", String::from_iter(text.trim().chars().take(300)))
            .trim_end()
            .to_owned();
        // Without a `Retry-After` in seconds, the spool uses its own backoff.
        let retry_after = || {
            Some(Duration::from_secs(
                response.headers().get("retry-after")?.to_str().ok()?.parse().ok()?,
            ))
        };
        let (status, says) = (status.as_u16(), |words| text.contains(words));
        let setback = || Setback { cause: cause.clone(), retry_after: retry_after() };
        let refusal = |advice| Refusal { status, cause: cause.clone(), advice };
        Err(match status {
            200..300 => return Ok(()),
            _ if status == 413 || TOO_LARGE.into_iter().any(says) => {
                SendError::TooLarge(refusal("raise its limits, or those of a proxy before it"))
            }
            429 if says("rate limit") => SendError::RateLimited(setback()),
            408 | 429 | 500.. => SendError::Transient(setback()),
            _ if says("outside of ingestion window") => SendError::Refused(refusal(
                "raise its -validation.reject-older-than, which is an hour, for longer outages; if there was none, check this host's clock",
            )),
            400 => SendError::Refused(refusal("check --label and the server's limits")),
            _ => SendError::Refused(refusal("check --push, --tenant and the secret")),
        })
    }
}
