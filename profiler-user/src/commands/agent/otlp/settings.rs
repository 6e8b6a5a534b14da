//! The OTLP exporter's settings, from its options and from OpenTelemetry's standard variables.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use bpfprof_formats::otlp::SERVICE_NAME;
use bpfprof_profile::text::printable;
use percent_encoding::percent_decode_str;
use ureq::http::{HeaderMap, HeaderName, HeaderValue, Uri};

use super::OtlpOptions;
use crate::commands::UsageError;
use crate::commands::agent::connection;

const PREFIX: &str = "OTEL_EXPORTER_OTLP_";
const HTTP_ROUTE: &str = "/v1development/profiles";
const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(10);
/// A limit of zero means none, but a request that is never answered must not hold up the spool for ever.
const MAX_TIME_LIMIT: Duration = Duration::from_secs(3600);

/// Looks up a variable of the environment.
pub struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// An empty variable counts as unset.
    fn get(&self, name: &str) -> Option<String> {
        self.0(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// Returns one of the exporter's settings. The one for profiles wins over the general one.
    pub fn setting(&self, name: &str) -> Option<String> {
        self.get(&format!("{PREFIX}PROFILES_{name}"))
            .or_else(|| self.get(&format!("{PREFIX}{name}")))
    }

    /// Returns whether a setting is the second of two words. The first is its default.
    fn is_second(&self, name: &str, words: [&str; 2]) -> Result<bool> {
        match self.setting(name).map(|word| word.to_lowercase()) {
            Some(word) if !words.contains(&word.as_str()) => {
                bail!(UsageError(format!(
                    "{PREFIX}{name} is {}\n  set it to {}",
                    printable(&word),
                    words.join(" or ")
                )))
            }
            word => Ok(word.is_some_and(|word| word == words[1])),
        }
    }
}

#[derive(Debug)]
pub struct Settings {
    pub is_grpc: bool,
    /// Over HTTP, this has the whole path.
    pub uri: Uri,
    pub headers: HeaderMap,
    pub attributes: Vec<(String, String)>,
    pub compresses: bool,
    pub time_limit: Duration,
    pub roots: Option<PathBuf>,
    pub own_certificate: Option<[PathBuf; 2]>,
}

impl Settings {
    pub fn new(
        options: &OtlpOptions,
        labels: &[(String, String)],
        variables: &Variables,
    ) -> Result<Self> {
        let is_grpc = variables.is_second("PROTOCOL", ["http/protobuf", "grpc"])?;
        let mut attributes =
            pairs("OTEL_RESOURCE_ATTRIBUTES", variables.get("OTEL_RESOURCE_ATTRIBUTES"))?;
        attributes
            .extend(variables.get("OTEL_SERVICE_NAME").map(|name| (SERVICE_NAME.into(), name)));
        attributes.extend_from_slice(labels);
        let time_limit = match variables.setting("TIMEOUT").map(|text| text.parse()) {
            None => DEFAULT_TIME_LIMIT,
            Some(Ok(0)) => MAX_TIME_LIMIT,
            Some(Ok(milliseconds)) => Duration::from_millis(milliseconds).min(MAX_TIME_LIMIT),
            Some(Err(_)) => bail!(UsageError(format!(
                "{PREFIX}TIMEOUT is not a number\n  give it in milliseconds, as in 10000"
            ))),
        };
        let path = |name| variables.setting(name).map(PathBuf::from);
        let with_key =
            |certificate: PathBuf| [certificate.clone(), path("CLIENT_KEY").unwrap_or(certificate)];
        Ok(Self {
            is_grpc,
            uri: uri(options, is_grpc, variables)?,
            headers: headers(options, variables)?,
            attributes,
            compresses: !variables.is_second("COMPRESSION", ["gzip", "none"])?,
            time_limit,
            roots: path("CERTIFICATE"),
            own_certificate: path("CLIENT_CERTIFICATE").map(with_key),
        })
    }
}

fn uri(options: &OtlpOptions, is_grpc: bool, variables: &Variables) -> Result<Uri> {
    let default = if is_grpc { "http://localhost:4317" } else { "http://localhost:4318" };
    let given = options.otlp.clone().flatten();
    let source = if given.is_some() { "--otlp".into() } else { format!("{PREFIX}ENDPOINT") };
    let is_whole =
        given.is_none() && variables.get(&format!("{PREFIX}PROFILES_ENDPOINT")).is_some();
    let mut url = given.or(variables.setting("ENDPOINT")).unwrap_or(default.into());
    if is_grpc && !url.contains("://") {
        let is_plain = variables.is_second("INSECURE", ["false", "true"])?;
        url.insert_str(0, if is_plain { "http://" } else { "https://" });
    } else if !is_grpc && !is_whole && !url.ends_with(HTTP_ROUTE) {
        url = format!("{}{HTTP_ROUTE}", url.trim_end_matches('/'));
    }
    connection::address(&url, &source, default, &format!("{PREFIX}HEADERS"))
}

/// No error repeats a header, since it may be a secret.
fn headers(options: &OtlpOptions, variables: &Variables) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    let listed = pairs(&format!("{PREFIX}HEADERS"), variables.setting("HEADERS"))?;
    let given = options.headers.iter().map(|text| text.split_once('='));
    for pair in
        listed.iter().map(|(name, value)| Some((name.as_str(), value.as_str()))).chain(given)
    {
        let header = pair.and_then(|(name, value)| {
            HeaderName::try_from(name.trim()).ok().zip(HeaderValue::try_from(value.trim()).ok())
        });
        let (name, mut value) = header.ok_or(UsageError(format!(
            "--header or {PREFIX}HEADERS has something that is not a header\n  write it as NAME=VALUE, on one line"
        )))?;
        value.set_sensitive(true);
        headers.insert(name, value);
    }
    Ok(headers)
}

/// Parses `KEY=VALUE,KEY=VALUE`, in which both are percent-encoded.
fn pairs(variable: &str, list: Option<String>) -> Result<Vec<(String, String)>> {
    let decoded = |text: &str| percent_decode_str(text.trim()).decode_utf8_lossy().into_owned();
    let pair = |text: &str| match text.split_once('=') {
        Some((key, value)) if !key.trim().is_empty() => Ok((decoded(key), decoded(value))),
        _ => bail!(UsageError(format!(
            "{variable} is not a list of pairs\n  write it as KEY=VALUE,KEY=VALUE, with %2C for a comma in a value"
        ))),
    };
    list.unwrap_or_default().split(',').filter(|text| !text.trim().is_empty()).map(pair).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A variable's name lacks its prefix, unless it starts with `OTEL`.
    fn settings(url: Option<&str>, variables: &[(&str, &str)]) -> Result<Settings> {
        let options =
            OtlpOptions { otlp: Some(url.map(String::from)), headers: vec!["B=own".into()] };
        let get = |name: &str| {
            let found = variables.iter().find(|(own, _)| *own == name.trim_start_matches(PREFIX));
            found.map(|(_, value)| value.to_string())
        };
        Settings::new(&options, &[], &Variables(&get))
    }

    #[test]
    fn the_address_follows_the_specification() {
        let (general, own, grpc) = (
            ("ENDPOINT", "https://a/base/"),
            ("PROFILES_ENDPOINT", "http://b/own"),
            ("PROTOCOL", "grpc"),
        );
        for (url, variables, expected) in [
            (None, &[][..], "http://localhost:4318/v1development/profiles"),
            (None, &[general], "https://a/base/v1development/profiles"),
            (None, &[general, own], "http://b/own"),
            (None, &[general, ("PROFILES_ENDPOINT", "")], "https://a/base/v1development/profiles"),
            (Some("http://c:1"), &[own], "http://c:1/v1development/profiles"),
            (Some("http://c/v1development/profiles"), &[], "http://c/v1development/profiles"),
            (None, &[grpc], "http://localhost:4317/"),
            (Some("c:4317"), &[grpc], "https://c:4317/"),
            (Some("c:4317"), &[grpc, ("INSECURE", "TRUE")], "http://c:4317/"),
            (
                None,
                &[grpc, ("PROFILES_PROTOCOL", "http/protobuf")],
                "http://localhost:4318/v1development/profiles",
            ),
        ] {
            assert_eq!(settings(url, variables).unwrap().uri.to_string(), expected);
        }
    }

    #[test]
    fn lists_are_decoded_and_an_option_wins() {
        let variables = [
            ("HEADERS", " a = Basic%20x== , b=other,"),
            ("OTEL_RESOURCE_ATTRIBUTES", "team=a%2Cb,service.name=early"),
            ("OTEL_SERVICE_NAME", "late"),
        ];
        let Settings { headers, attributes, .. } = settings(None, &variables).unwrap();
        assert_eq!([&headers["a"], &headers["b"]], ["Basic x==", "own"]);
        assert_eq!(
            Vec::from_iter(attributes.iter().map(|(_, value)| value)),
            ["a,b", "early", "late"]
        );
    }

    #[test]
    fn a_bad_setting_is_named_and_no_secret_is_repeated() {
        for variable in [
            ("PROTOCOL", "http/json"),
            ("COMPRESSION", "zstd"),
            ("TIMEOUT", "10s"),
            ("HEADERS", "hunter2"),
            ("HEADERS", "a=hunter2%0Ab"),
            ("ENDPOINT", "http://me:hunter2@a"),
            ("OTEL_RESOURCE_ATTRIBUTES", "=a"),
        ] {
            let error = settings(None, &[variable]).unwrap_err().to_string();
            assert!(error.contains(variable.0) && !error.contains("hunter2"), "{error}");
        }
    }
}
