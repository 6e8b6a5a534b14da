//! Picks the proxy for a URL from the environment, by curl's rules.

use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use ureq::http::Uri;
use ureq::{Proxy, ProxyProtocol};

/// curl's default port for a proxy that is not spoken to over TLS.
const DEFAULT_PORT: u16 = 1080;

pub fn for_url(url: &Uri, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Proxy>> {
    let first_set = |names: &[&'static str]| {
        names
            .iter()
            .find_map(|name| Some((*name, variable(name).filter(|value| !value.is_empty())?)))
    };
    // A web server sets `HTTP_PROXY` from a request's header for CGI programs, so that spelling is
    // never read.
    let names: &[&str] = match url.scheme_str() {
        Some("https") => &["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"],
        _ => &["http_proxy", "all_proxy", "ALL_PROXY"],
    };
    let exceptions = first_set(&["no_proxy", "NO_PROXY"]).unwrap_or_default().1;
    let chosen =
        first_set(names).filter(|_| !is_excepted(url.host().unwrap_or_default(), &exceptions));
    // The error does not repeat the value, since it may hold a password.
    let parse = |(name, value): (&str, String)| {
        parse(value.trim()).with_context(|| {
            format!("{name} is not a proxy's address\n  write it as in http://proxy.example:3128")
        })
    };
    chosen.map(parse).transpose()
}

/// Returns `None` for an invalid address, which the caller reports.
fn parse(address: &str) -> Option<Proxy> {
    let proxy = Proxy::new(address).ok()?;
    if proxy.uri().port().is_some() || proxy.protocol() != ProxyProtocol::Http {
        return Some(proxy);
    }
    Proxy::new(&format!("http://{}:{DEFAULT_PORT}", proxy.uri().authority()?)).ok()
}

fn is_excepted(host: &str, exceptions: &str) -> bool {
    let plain = |name: &str| name.trim_matches(['[', ']', '.']).to_ascii_lowercase();
    let host = plain(host);
    let matches = |exception: String| match host.parse::<IpAddr>() {
        Ok(address) => {
            exception.parse() == Ok(address)
                || exception.parse::<IpNet>().is_ok_and(|network| network.contains(&address))
        }
        Err(_) => {
            host.strip_suffix(&exception).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        }
    };
    let exceptions = exceptions.trim();
    exceptions == "*"
        || exceptions
            .split([',', ' ', '\t'])
            .map(plain)
            .filter(|entry| !entry.is_empty())
            .any(matches)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(url: &str, variables: &[(&str, &str)]) -> String {
        let variable =
            |name: &str| Some(variables.iter().find(|pair| pair.0 == name)?.1.to_owned());
        let proxy = for_url(&url.parse().unwrap(), variable).unwrap();
        proxy.map(|proxy| format!("{}:{}", proxy.host(), proxy.port())).unwrap_or_default()
    }

    #[test]
    fn each_scheme_has_its_own_variables() {
        for (url, variables, expected) in [
            ("http://a/", &[("HTTPS_PROXY", "p:1"), ("HTTP_PROXY", "p:2")][..], ""),
            ("https://a/", &[("HTTPS_PROXY", "p:1"), ("http_proxy", "p:2")], "p:1"),
            ("https://a/", &[("HTTPS_PROXY", "p:1"), ("https_proxy", "http://p:2/")], "p:2"),
            ("http://a/", &[("ALL_PROXY", "p:1"), ("http_proxy", "p:2")], "p:2"),
            ("http://a/", &[("ALL_PROXY", "socks5h://p:1"), ("http_proxy", "")], "p:1"),
            ("http://a/", &[("http_proxy", "me:word@p")], "p:1080"),
            ("http://a/", &[("http_proxy", "p:1"), ("no_proxy", "b"), ("NO_PROXY", "a")], "p:1"),
        ] {
            assert_eq!(chosen(url, variables), expected, "{url} {variables:?}");
        }
    }

    #[test]
    fn exceptions_are_domains_addresses_and_networks() {
        let list = "localhost, .Corp.example ,10.0.0.0/8 192.168.1.7,fd00::/8,::1";
        for host in [
            "localhost",
            "corp.example",
            "a.b.CORP.example.",
            "10.9.8.7",
            "192.168.1.7",
            "[fd12::1]",
            "[::1]",
        ] {
            assert!(is_excepted(host, list), "{host}");
        }
        for host in ["mycorp.example", "example", "11.0.0.1", "192.168.1.70", "[fe80::1]"] {
            assert!(!is_excepted(host, list) && is_excepted(host, "*"), "{host}");
        }
    }
}
