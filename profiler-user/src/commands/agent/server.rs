//! One request to a Pyroscope server.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use ureq::http::{HeaderValue, Uri};
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig};

use crate::commands::Usage;
use crate::http;
use crate::os::files::open_as_user;

const ROUTE: &str = "push.v1.PusherService/Push";
const TIME_LIMIT: Duration = Duration::from_secs(15);
const TOKEN_VARIABLE: &str = "BPFPROF_TOKEN";
const PASSWORD_VARIABLE: &str = "BPFPROF_PASSWORD";

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Where to push")]
pub struct Options {
    /// Send each profile to the Pyroscope server at this address
    #[arg(long, value_name = "URL", env = "BPFPROF_PUSH", hide_env_values = true)]
    pub push: Option<String>,
    /// Sent as X-Scope-OrgID
    #[arg(long, value_name = "ID", requires = "push")]
    pub tenant: Option<String>,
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

pub enum Failure {
    /// With the wait that the server asked for, if it did.
    Passing(String, Option<Duration>),
    Permanent(u16, String),
}

pub struct Server {
    url: String,
    options: Options,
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
    let all = Vec::from_iter(
        items.filter_map(|it| if let PemItem::Certificate(one) = it { Some(one) } else { None }),
    );
    ensure!(!all.is_empty(), "{} has no certificate\n  give a file in PEM form", path.display());
    Ok(all)
}

impl Server {
    pub fn new(url: &str, options: &Options) -> Result<Self> {
        // The address is not repeated, since it may hold a password.
        let uri = url
            .parse::<Uri>()
            .ok()
            .filter(|it| matches!(it.scheme_str(), Some("http" | "https")) && it.query().is_none());
        let uri = uri.ok_or(Usage(
            "--push takes a server's address\n  write it as in https://pyroscope.example:4040"
                .into(),
        ))?;
        ensure!(
            uri.authority().is_some_and(|it| !it.as_str().contains('@')),
            Usage(format!(
                "a password in --push would show in the list of processes\n  use --user, with --password-file or {PASSWORD_VARIABLE}"
            ))
        );
        let is_header =
            options.tenant.as_deref().is_none_or(|it| HeaderValue::from_str(it).is_ok());
        ensure!(
            is_header,
            Usage("--tenant has characters that a header cannot\n  give the tenant's id".into())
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
        let settings = http::settings().tls_config(tls.build()).timeout_global(Some(TIME_LIMIT));
        let server = Self {
            url: format!("{}/{ROUTE}", url.trim_end_matches('/')),
            options: options.clone(),
            // It follows no redirect, which could take the profile, and the secret, anywhere.
            agent: http::client_for(&uri, settings)?,
        };
        let is_local = matches!(uri.host(), Some("localhost" | "127.0.0.1" | "[::1]"));
        if server.authorization()?.is_some() && uri.scheme_str() == Some("http") && !is_local {
            log::info!("the secret is sent unencrypted; use an https address");
        }
        Ok(server)
    }

    /// The header and the secret in it. A file is read each time, so that it can be replaced.
    fn authorization(&self) -> Result<Option<(HeaderValue, String)>> {
        let Options { user, password_file, token_file, .. } = &self.options;
        let (file, variable) = if user.is_some() {
            (password_file, PASSWORD_VARIABLE)
        } else {
            (token_file, TOKEN_VARIABLE)
        };
        let secret = file.as_deref().map(read).transpose()?.or(std::env::var(variable).ok());
        let Some(secret) = secret.map(|it| it.trim().to_owned()).filter(|it| !it.is_empty()) else {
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

    pub fn send(&self, body: &[u8]) -> Result<(), Failure> {
        let authorization =
            self.authorization().map_err(|error| Failure::Passing(format!("{error:#}"), None))?;
        let mut request = self
            .agent
            .post(&self.url)
            .content_type("application/proto")
            .header("Content-Encoding", "gzip");
        if let Some((header, _)) = &authorization {
            request = request.header("Authorization", header);
        }
        if let Some(tenant) = &self.options.tenant {
            request = request.header("X-Scope-OrgID", tenant);
        }
        let mut response =
            request.send(body).map_err(|error| Failure::Passing(error.to_string(), None))?;
        let status = response.status();
        let mut text =
            response.body_mut().with_config().limit(64 << 10).read_to_string().unwrap_or_default();
        // A server may quote the request.
        if let Some((header, secret)) = &authorization {
            let encoded =
                header.to_str().ok().and_then(|it| it.rsplit(' ').next()).unwrap_or(secret);
            text = text.replace(encoded, "[secret]").replace(secret, "[secret]");
        }
        let said = format!("{status} {}", String::from_iter(text.trim().chars().take(300)))
            .trim_end()
            .to_owned();
        let wait = || {
            Some(Duration::from_secs(
                response.headers().get("retry-after")?.to_str().ok()?.parse().ok()?,
            ))
        };
        match status.as_u16() {
            200..300 => Ok(()),
            408 | 429 | 500.. => Err(Failure::Passing(said, wait())),
            status => Err(Failure::Permanent(status, said)),
        }
    }
}
