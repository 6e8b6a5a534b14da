//! Requests go through the proxy that curl would use, in the form that curl would give them.

use std::io::Write;

use bpfprof_tests::agent::Agent;
use bpfprof_tests::http::Mock;
use bpfprof_tests::programs::ALPHA;
use bpfprof_tests::recording::plain;
use bpfprof_tests::{Running, bpfprof, scratch, wait_until, within};

#[test]
fn a_push_goes_where_curls_request_goes() {
    let target = Running::start(&ALPHA.path(), &["600"]);
    for (scheme, variables) in [
        ("http", &[("HTTPS_PROXY", "PROXY"), ("HTTP_PROXY", "PROXY")][..]),
        ("http", &[("http_proxy", "http://me:word@PROXY")]),
        ("http", &[("ALL_PROXY", "PROXY"), ("NO_PROXY", "example.org, 10.0.0.0/8")]),
        ("http", &[("ALL_PROXY", "PROXY"), ("NO_PROXY", "example.org, 127.0.0.0/8")]),
        ("http", &[("http_proxy", "PROXY"), ("no_proxy", "example.org , 127.0.0.1")]),
        ("https", &[("HTTPS_PROXY", "PROXY")]),
    ] {
        let refuse = |_: &str, client: &mut std::net::TcpStream| {
            client.write_all(b"HTTP/1.1 503 No\r\nContent-Length: 0\r\n\r\n")
        };
        let ([server, proxy], folder) = ([(); 2].map(|()| Mock::start(refuse)), scratch());
        let variables = Vec::from_iter(
            variables.iter().map(|(name, value)| (name, value.replace("PROXY", &proxy.address))),
        );
        let url = format!("{scheme}://{}", server.address);
        let mut curl = plain("curl");
        curl.args(["-q", "-s", "-d", "x", &format!("{url}/push.v1.PusherService/Push")])
            .envs(variables.clone())
            .output()
            .unwrap();
        let by_curl = if proxy.heads().is_empty() { &server } else { &proxy };
        assert_eq!(by_curl.heads().len(), 1, "{variables:?}");

        let mut command = bpfprof(&[]);
        command.envs(variables.clone());
        let options = [
            "--interval",
            "100ms",
            "-F",
            "99",
            "-p",
            &target.pid(),
            "--push",
            &url,
            "--spool-dir",
            &within(&folder, ""),
        ];
        let agent = Agent::start(command, &options);
        wait_until("it has tried", || agent.metric("bpfprof_push_retries_total") > 0.0);
        let essentials = |head: &String| {
            let credentials =
                head.lines().find(|line| line.to_lowercase().starts_with("proxy-authorization"));
            [head.lines().next(), credentials].map(|line| line.map(str::to_owned))
        };
        let heads = by_curl.heads();
        assert_eq!(heads.get(1).map(essentials), Some(essentials(&heads[0])), "{variables:?}");
    }
}
