//! Makes one unary gRPC call. A call has a connection of its own, since there is one for each interval.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use bytes::Bytes;
use percent_encoding::percent_decode;
use prost::Message;
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};
use ureq::http::{HeaderMap, Request, StatusCode, Uri};

use crate::commands::agent::connection::{MAX_RESPONSE_BYTES, Tls};

/// A message follows a byte that says whether it is compressed, and its length.
const PREFIX_BYTES: usize = 5;

pub mod code {
    pub const OK: i32 = 0;
    pub const CANCELLED: i32 = 1;
    pub const UNKNOWN: i32 = 2;
    pub const DEADLINE_EXCEEDED: i32 = 4;
    pub const PERMISSION_DENIED: i32 = 7;
    pub const RESOURCE_EXHAUSTED: i32 = 8;
    pub const ABORTED: i32 = 10;
    pub const OUT_OF_RANGE: i32 = 11;
    pub const UNIMPLEMENTED: i32 = 12;
    pub const UNAVAILABLE: i32 = 14;
    pub const DATA_LOSS: i32 = 15;
    pub const UNAUTHENTICATED: i32 = 16;
}

/// `google.rpc.Status`, which is also the body of a failure over HTTP.
#[derive(Message)]
pub struct Status {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(string, tag = "2")]
    pub message: String,
    #[prost(message, repeated, tag = "3")]
    details: Vec<Detail>,
}

/// `google.protobuf.Any`.
#[derive(Message)]
struct Detail {
    #[prost(string, tag = "1")]
    type_url: String,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
}

#[derive(Message)]
struct RetryInfo {
    #[prost(message, required, tag = "1")]
    delay: Delay,
}

#[derive(Message)]
struct Delay {
    #[prost(uint64, tag = "1")]
    seconds: u64,
    #[prost(uint32, tag = "2")]
    nanoseconds: u32,
}

impl Status {
    /// Returns how long the server has asked us to wait.
    pub fn retry_after(&self) -> Option<Duration> {
        let detail = self
            .details
            .iter()
            .find(|detail| detail.type_url.ends_with("/google.rpc.RetryInfo"))?;
        let Delay { seconds, nanoseconds } = RetryInfo::decode(&*detail.value).ok()?.delay;
        Some(Duration::from_secs(seconds).saturating_add(Duration::from_nanos(nanoseconds.into())))
    }

    fn of_headers(headers: &HeaderMap) -> Option<Self> {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let details = text("grpc-status-details-bin").and_then(|text| {
            let bytes = BASE64_STANDARD_NO_PAD.decode(text.trim_end_matches('=')).ok()?;
            Some(Self::decode(&*bytes).ok()?.details)
        });
        let message = percent_decode(text("grpc-message").unwrap_or_default().as_bytes());
        let (code, message) =
            (text("grpc-status")?.parse().ok()?, message.decode_utf8_lossy().into());
        Some(Self { code, message, details: details.unwrap_or_default() })
    }

    /// A proxy answers with a status of HTTP alone, which gRPC's specification translates.
    fn of_http(status: StatusCode) -> Self {
        let code = match status.as_u16() {
            401 => code::UNAUTHENTICATED,
            403 => code::PERMISSION_DENIED,
            404 => code::UNIMPLEMENTED,
            413 => code::RESOURCE_EXHAUSTED,
            429 | 502..=504 => code::UNAVAILABLE,
            _ => code::UNKNOWN,
        };
        Self { code, message: status.to_string(), details: Vec::new() }
    }
}

pub struct Client {
    /// The server and the method.
    uri: Uri,
    tls: Option<TlsConnector>,
    time_limit: Duration,
}

impl Client {
    pub fn new(server: &Uri, method: &'static str, tls: Tls, time_limit: Duration) -> Result<Self> {
        let uri = ureq::http::uri::Builder::from(server.clone()).path_and_query(method).build()?;
        let tls = (uri.scheme_str() == Some("https")).then(|| connector(tls)).transpose()?;
        Ok(Self { uri, tls, time_limit })
    }

    /// Returns the status and the response. An error means that there was no answer.
    pub fn call(
        &self,
        headers: &HeaderMap,
        message: &[u8],
        is_gzipped: bool,
    ) -> Result<(Status, Vec<u8>)> {
        let mut request = Request::post(&self.uri)
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .header("user-agent", concat!("bpfprof/", env!("CARGO_PKG_VERSION")))
            .header("grpc-timeout", format!("{}m", self.time_limit.as_millis()))
            .header("grpc-encoding", if is_gzipped { "gzip" } else { "identity" })
            .body(())?;
        request.headers_mut().extend(headers.clone());
        let length = u32::try_from(message.len())?.to_be_bytes();
        let body = Bytes::from([&[is_gzipped.into()], &length[..], message].concat());
        let host = self.uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let port = self.uri.port_u16().unwrap_or(if self.tls.is_some() { 443 } else { 80 });
        let call = async {
            let stream = TcpStream::connect((host, port)).await?;
            stream.set_nodelay(true)?;
            match &self.tls {
                Some(tls) => {
                    exchange(tls.connect(host.to_owned().try_into()?, stream).await?, request, body)
                        .await
                }
                None => exchange(stream, request, body).await,
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let answer = runtime.block_on(async { tokio::time::timeout(self.time_limit, call).await });
        // The lookup of a name may still be running.
        runtime.shutdown_background();
        answer.ok().context("the server did not answer in time")?
    }
}

fn connector(Tls { roots, own }: Tls) -> Result<TlsConnector> {
    let der =
        |certificate: &ureq::tls::Certificate| CertificateDer::from(certificate.der().to_vec());
    let provider = Arc::new(crypto::aws_lc_rs::default_provider());
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let builder = match roots {
        Some(roots) => {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(roots.iter().map(der));
            builder.with_root_certificates(store)
        }
        None => builder.with_platform_verifier()?,
    };
    let mut config = match own {
        Some(own) => {
            let key = PrivateKeyDer::try_from(own.private_key().der().to_vec())
                .map_err(anyhow::Error::msg)?;
            builder.with_client_auth_cert(own.certs().iter().map(der).collect(), key)?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".into()];
    Ok(Arc::new(config).into())
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<()>,
    body: Bytes,
) -> Result<(Status, Vec<u8>)> {
    let (client, connection) = h2::client::handshake(stream).await?;
    tokio::spawn(connection);
    let (response, mut sender) = client.ready().await?.send_request(request, false)?;
    sender.send_data(body, true)?;
    let (head, mut body) = response.await?.into_parts();
    if let Some(status) = Status::of_headers(&head.headers) {
        return Ok((status, Vec::new()));
    } else if head.status != StatusCode::OK {
        return Ok((Status::of_http(head.status), Vec::new()));
    }
    let mut framed = Vec::new();
    while let Some(chunk) = body.data().await.transpose()? {
        framed.extend_from_slice(&chunk);
        body.flow_control().release_capacity(chunk.len())?;
        ensure!(framed.len() <= MAX_RESPONSE_BYTES, "the response is too long");
    }
    let Some(status) = body.trailers().await?.as_ref().and_then(Status::of_headers) else {
        bail!("the response is not gRPC");
    };
    let message = framed.get(PREFIX_BYTES..).unwrap_or_default();
    if framed.first() != Some(&1) {
        return Ok((status, message.into()));
    }
    // A server may compress its response as the request was. If that is damaged, the status still holds.
    let (decoder, mut plain) = (flate2::read::GzDecoder::new(message), Vec::new());
    let _ = decoder.take(MAX_RESPONSE_BYTES as u64).read_to_end(&mut plain);
    Ok((status, plain))
}
