//! The exporter for a Pyroscope server, and its options.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bpfprof_formats::pyroscope;
use bpfprof_profile::Profile;
use ureq::http::HeaderValue;

use super::connection::{self, MAX_RESPONSE_BYTES, Tls, read};
use super::exporter::{Exporter, Refusal, Request, SendError, Setback};
use crate::commands::UsageError;

const ROUTE: &str = "push.v1.PusherService/Push";
const TIME_LIMIT: Duration = Duration::from_secs(15);
/// The server tells its refusals apart only in words.
const TOO_LARGE: [&str; 3] =
    ["exceeds the samples count limit", "exceeds the size limit", "larger than configured max"];
const TOKEN_VARIABLE: &str = "BPFPROF_TOKEN";
const PASSWORD_VARIABLE: &str = "BPFPROF_PASSWORD";

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Pyroscope")]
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

impl Pyroscope {
    pub fn new(url: &str, options: &PushOptions, labels: Vec<(String, String)>) -> Result<Self> {
        let for_password = format!("--user, with --password-file or {PASSWORD_VARIABLE}");
        let uri =
            connection::address(url, "--push", "https://pyroscope.example:4040", &for_password)?;
        let is_header =
            options.tenant.as_deref().is_none_or(|tenant| HeaderValue::from_str(tenant).is_ok());
        ensure!(
            is_header,
            UsageError(
                "--tenant has characters that a header cannot\n  give the tenant's id".into()
            )
        );
        let own = options.cert_file.as_deref().map(|path| [path; 2]);
        let tls = Tls::read(options.ca_file.as_deref(), own)?;
        let server = Self {
            base_url: url.trim_end_matches('/').into(),
            labels,
            options: options.clone(),
            agent: tls.into_client(&uri, TIME_LIMIT)?,
        };
        if server.authorization()?.is_some() {
            connection::note_if_unencrypted(&uri);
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

    fn option(&self) -> &'static str {
        "--push"
    }

    fn how_to_reach(&self) -> String {
        "check --push and its http or https".into()
    }

    fn destination(&self) -> String {
        format!("{} {}", self.base_url, self.options.tenant.as_deref().unwrap_or(""))
    }

    fn send(&self, Request { gzipped, .. }: &Request) -> Result<(), SendError> {
        let authorization = self.authorization().map_err(SendError::transient)?;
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
        let mut response = request.send(gzipped).map_err(SendError::transient)?;
        let status = response.status();
        let body = response.body_mut().with_config().limit(MAX_RESPONSE_BYTES as u64);
        let text = body.read_to_string().unwrap_or_default();
        let secrets = authorization.iter().flat_map(|(header, secret)| {
            let encoded = header.to_str().map_or(None, |value| value.rsplit(' ').next());
            [encoded.unwrap_or(secret), secret]
        });
        let cause = connection::quote(status, &text, secrets);
        let retry_after = connection::retry_after(response.headers());
        let (status, says) = (status.as_u16(), |words| text.contains(words));
        let setback = || Setback { cause: cause.clone(), retry_after, is_answer: true };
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
