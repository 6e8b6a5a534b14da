//! Sends plain `http` requests to a proxy with the whole URL in the request line. ureq would ask for
//! a tunnel, which most proxies grant only to port 443.

use base64::prelude::{BASE64_STANDARD, Engine};
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, DefaultConnector, NextTimeout, Transport,
};
use ureq::{Agent, Error, Proxy};

/// Returns a client that sends every request to `proxy`. `config` must have no proxy of its own.
pub fn client(config: Config, proxy: Proxy) -> Agent {
    Agent::with_parts(config, ProxyConnector(proxy.clone()), ProxyConnector(proxy))
}

#[derive(Debug)]
struct ProxyConnector(Proxy);

impl Resolver for ProxyConnector {
    fn resolve(
        &self,
        _: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, Error> {
        DefaultResolver::default().resolve(self.0.uri(), config, timeout)
    }
}

impl Connector for ProxyConnector {
    type Out = ProxyTransport;

    fn connect(
        &self,
        details: &ConnectionDetails,
        _: Option<()>,
    ) -> Result<Option<ProxyTransport>, Error> {
        let credentials = self.0.username().map(|user| {
            let secret =
                BASE64_STANDARD.encode(format!("{user}:{}", self.0.password().unwrap_or("")));
            format!("Proxy-Authorization: Basic {secret}\r\n")
        });
        let origin = format!("http://{}", super::host_and_port(details.uri));
        let additions = Some([origin, credentials.unwrap_or_default()]);
        let connection = DefaultConnector::new().connect(details, None)?;
        Ok(connection.map(|connection| ProxyTransport { connection, additions }))
    }
}

/// A connection for one request.
struct ProxyTransport {
    connection: Box<dyn Transport>,
    /// The text to insert before the request's path, and the header to insert after its request
    /// line. It is `None` once they have been sent.
    additions: Option<[String; 2]>,
}

/// This prints no field, because `additions` may hold a password.
impl std::fmt::Debug for ProxyTransport {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.connection.fmt(f)
    }
}

impl Transport for ProxyTransport {
    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        let Some([origin, headers]) = self.additions.take() else {
            return self.connection.transmit_output(amount, timeout);
        };
        let output = self.connection.buffers().output();
        let after = |byte| memchr::memchr(byte, &output[..amount]).map_or(0, |at| at + 1);
        let (line, rest) = output[..amount].split_at(after(b'\n'));
        let (method, target) = line.split_at(after(b' ').min(line.len()));
        let request = [method, origin.as_bytes(), target, headers.as_bytes(), rest].concat();
        for part in request.chunks(output.len()) {
            self.connection.buffers().output()[..part.len()].copy_from_slice(part);
            self.connection.transmit_output(part.len(), timeout)?;
        }
        Ok(())
    }

    fn buffers(&mut self) -> &mut dyn Buffers {
        self.connection.buffers()
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.connection.await_input(timeout)
    }

    /// Always reports the connection as closed, so that ureq does not use it for a second request.
    fn is_open(&mut self) -> bool {
        false
    }
}
