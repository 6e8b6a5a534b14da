//! The exporter for OpenTelemetry's protocol, OTLP, over HTTP or gRPC. What is tried again is as its specification says.

mod grpc;
mod settings;

use std::sync::Once;

use anyhow::Result;
use bpfprof_formats::otlp;
use bpfprof_profile::Profile;
use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceResponse;
use prost::Message;

use super::connection::{self, MAX_RESPONSE_BYTES, Tls};
use super::exporter::{Exporter, Refusal, Request, SendError, Setback};
use grpc::{Status, code};
use settings::{Settings, Variables};

const GRPC_METHOD: &str =
    "/opentelemetry.proto.collector.profiles.v1development.ProfilesService/Export";
/// A Collector tells a request that is too large from a bad one only in words.
const TOO_LARGE: [&str; 2] = ["too large", "larger than max"];
/// A shorter value of a header, such as a tenant's number, is no secret and may be a part of any word.
const MIN_SECRET_BYTES: usize = 6;

const RAISE_LIMIT: &str = "raise its limit on a request's size";
const ENABLE_PROFILES: &str = "check --otlp; a Collector needs a pipeline for profiles, and --feature-gates=+service.profilesSupport";
const CHECK_SECRET: &str = "check --header and OTEL_EXPORTER_OTLP_HEADERS";
const SEE_LOG: &str = "see its log";

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "OTLP")]
pub struct OtlpOptions {
    /// Export each profile over OTLP: by HTTP, or by gRPC with OTEL_EXPORTER_OTLP_PROTOCOL=grpc [default: $OTEL_EXPORTER_OTLP_ENDPOINT]
    #[arg(long, value_name = "URL")]
    pub otlp: Option<Option<String>>,
    /// Add this header to each of its requests (repeatable)
    #[arg(long = "header", value_name = "K=V")]
    pub headers: Vec<String>,
}

const ENVIRONMENT: Variables = Variables(&|name| std::env::var(name).ok());

pub fn has_endpoint_variable() -> bool {
    ENVIRONMENT.setting("ENDPOINT").is_some()
}

enum Transport {
    Http(ureq::Agent),
    Grpc(grpc::Client),
}

pub struct Otlp {
    settings: Settings,
    transport: Transport,
    warning: Once,
}

impl Otlp {
    pub fn new(options: &OtlpOptions, labels: &[(String, String)]) -> Result<Self> {
        let settings = Settings::new(options, labels, &ENVIRONMENT)?;
        let Settings { uri, time_limit, .. } = &settings;
        let own =
            settings.own_certificate.as_ref().map(|paths| paths.each_ref().map(|path| &**path));
        let tls = Tls::read(settings.roots.as_deref(), own)?;
        if settings.headers.contains_key("authorization") {
            connection::note_if_unencrypted(uri);
        }
        let transport = match settings.is_grpc {
            true => Transport::Grpc(grpc::Client::new(uri, GRPC_METHOD, tls, *time_limit)?),
            false => Transport::Http(tls.into_client(uri, *time_limit)?),
        };
        Ok(Self { settings, transport, warning: Once::new() })
    }

    fn quote(&self, status: impl std::fmt::Display, said: &str) -> String {
        let values = self.settings.headers.values().flat_map(|value| value.to_str());
        let words = values.flat_map(|value| value.rsplit(' ').next());
        connection::quote(status, said, words.filter(|word| word.len() >= MIN_SECRET_BYTES))
    }

    fn send_by_http(&self, client: &ureq::Agent, body: &[u8]) -> Result<(), SendError> {
        let mut request = client.post(&self.settings.uri).content_type("application/x-protobuf");
        if self.settings.compresses {
            request = request.header("Content-Encoding", "gzip");
        }
        request.headers_mut().into_iter().for_each(|all| all.extend(self.settings.headers.clone()));
        let mut response = request.send(body).map_err(SendError::transient)?;
        let body = response.body_mut().with_config().limit(MAX_RESPONSE_BYTES as u64);
        let (body, status) = (body.read_to_vec().unwrap_or_default(), response.status());
        if status.is_success() {
            return self.check_response(&body);
        }
        // A proxy answers in plain text.
        let said = Status::decode(&*body)
            .map_or_else(|_| String::from_utf8_lossy(&body).into(), |status| status.message);
        let (cause, status) = (self.quote(status, &said), status.as_u16());
        let refusal = |advice| Refusal { status, cause: cause.clone(), advice };
        Err(match status {
            429 | 502..=504 => SendError::Transient(Setback {
                cause,
                retry_after: connection::retry_after(response.headers()),
                is_answer: true,
            }),
            _ if status == 413 || is_too_large(&said) => SendError::TooLarge(refusal(RAISE_LIMIT)),
            401 | 403 => SendError::Refused(refusal(CHECK_SECRET)),
            404 | 405 | 415 => SendError::Refused(refusal(ENABLE_PROFILES)),
            _ => SendError::Refused(refusal(SEE_LOG)),
        })
    }

    fn send_by_grpc(&self, client: &grpc::Client, body: &[u8]) -> Result<(), SendError> {
        let Settings { headers, compresses, .. } = &self.settings;
        let (status, response) =
            client.call(headers, body, *compresses).map_err(SendError::transient)?;
        let cause = self.quote(format!("gRPC status {}:", status.code), &status.message);
        let (retry_after, code) = (status.retry_after(), status.code);
        let refusal = |advice| Refusal { status: code as u16, cause: cause.clone(), advice };
        Err(match code {
            code::OK => return self.check_response(&response),
            code::RESOURCE_EXHAUSTED if retry_after.is_none() && is_too_large(&status.message) => {
                SendError::TooLarge(refusal(RAISE_LIMIT))
            }
            code::RESOURCE_EXHAUSTED if retry_after.is_none() => {
                SendError::Refused(refusal(SEE_LOG))
            }
            code::CANCELLED
            | code::DEADLINE_EXCEEDED
            | code::RESOURCE_EXHAUSTED
            | code::ABORTED
            | code::OUT_OF_RANGE
            | code::UNAVAILABLE
            | code::DATA_LOSS => {
                SendError::Transient(Setback { cause, retry_after, is_answer: true })
            }
            code::PERMISSION_DENIED | code::UNAUTHENTICATED => {
                SendError::Refused(refusal(CHECK_SECRET))
            }
            code::UNIMPLEMENTED => SendError::Refused(refusal(ENABLE_PROFILES)),
            _ => SendError::Refused(refusal(SEE_LOG)),
        })
    }

    /// A server may take only a part of a request, which must then not be sent again. It may also take all, with a warning.
    fn check_response(&self, body: &[u8]) -> Result<(), SendError> {
        let response = ExportProfilesServiceResponse::decode(body).unwrap_or_default();
        let partial = response.partial_success.unwrap_or_default();
        if partial.rejected_profiles > 0 {
            let cause = self.quote(
                format!("{} of its parts were rejected:", partial.rejected_profiles),
                &partial.error_message,
            );
            return Err(SendError::Refused(Refusal { status: 200, cause, advice: SEE_LOG }));
        } else if !partial.error_message.is_empty() {
            self.warning.call_once(|| {
                log::info!("{}", self.quote("the server warns:", &partial.error_message))
            });
        }
        Ok(())
    }
}

fn is_too_large(said: &str) -> bool {
    TOO_LARGE.iter().any(|words| said.to_lowercase().contains(words))
}

impl Exporter for Otlp {
    fn encode(&self, profile: &Profile) -> Result<Option<Vec<u8>>> {
        Ok(otlp::request(profile, &self.settings.attributes))
    }

    fn divide(&self, request: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(otlp::divide(request))
    }

    fn halve(&self, request: &[u8]) -> Option<[Vec<u8>; 2]> {
        otlp::halve(request)
    }

    fn option(&self) -> &'static str {
        "--otlp"
    }

    fn how_to_reach(&self) -> String {
        let Settings { uri, is_grpc, .. } = &self.settings;
        let (protocol, port, other) =
            if *is_grpc { ("gRPC", 4317, "http/protobuf") } else { ("HTTP", 4318, "grpc") };
        let tls = if uri.scheme_str() == Some("https") { "with" } else { "without" };
        format!(
            "check that {} speaks {protocol} {tls} TLS; its usual port is {port}, and OTEL_EXPORTER_OTLP_PROTOCOL={other} chooses the other protocol",
            bpfprof_linux::http::host_and_port(uri)
        )
    }

    /// Of the headers, only the usual one for a tenant counts, so that a secret can be rotated.
    fn destination(&self) -> String {
        let tenant =
            self.settings.headers.get("x-scope-orgid").and_then(|value| value.to_str().ok());
        format!("otlp {} {}", self.settings.uri, tenant.unwrap_or_default())
    }

    fn send(&self, request: &Request) -> Result<(), SendError> {
        let body = if self.settings.compresses { &request.gzipped } else { &request.plain };
        match &self.transport {
            Transport::Http(client) => self.send_by_http(client, body),
            Transport::Grpc(client) => self.send_by_grpc(client, body),
        }
    }
}
