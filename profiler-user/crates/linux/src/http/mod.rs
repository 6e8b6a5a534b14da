//! HTTP clients that use proxies as curl does. This folder imports only `os`.

mod download;
mod forward;
mod proxy;

use anyhow::Result;
use ureq::config::{Config, ConfigBuilder};
use ureq::http::Uri;
use ureq::typestate::AgentScope;
use ureq::{Agent, ProxyProtocol};

pub use download::Download;

/// Returns a client for the server of `url`, and for no other. It follows no redirect, and it
/// treats no HTTP status as an error.
pub fn client_for(url: &Uri, settings: ConfigBuilder<AgentScope>) -> Result<Agent> {
    let settings = settings
        .user_agent(concat!("bpfprof/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0);
    Ok(match proxy::for_url(url, |name| std::env::var(name).ok())? {
        Some(proxy)
            if proxy.protocol() == ProxyProtocol::Http && url.scheme_str() == Some("http") =>
        {
            forward::client(settings.proxy(None).build(), proxy)
        }
        proxy => settings.proxy(proxy).build().new_agent(),
    })
}

pub fn settings() -> ConfigBuilder<AgentScope> {
    Config::builder()
}

/// Returns a URL's host and port, without its user name and password.
pub fn host_and_port(url: &Uri) -> &str {
    url.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default()
}
