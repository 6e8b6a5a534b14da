use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use bpfprof_tests::http::Mock;
use bpfprof_tests::{
    Folded, Recorded, Recorder, Running, bpfprof, scratch, succeed, wait_until, within,
};
use tempfile::TempDir;

use super::debug_files::{SPLIT, assert_has_dwarf, prepared, record_app};

fn client(address: &str, cache: &TempDir) -> Command {
    let mut command = bpfprof(&[]);
    command.env("DEBUGINFOD_URLS", format!("http://{address}/")).env("DEBUGINFOD_TIMEOUT", "2");
    command
        .env("XDG_CACHE_HOME", cache.path())
        .env_remove("DEBUGINFOD_CACHE_PATH")
        .env("NO_PROXY", "*");
    command
}

fn record_with(client: Command, folder: &TempDir) -> Recorded {
    Recorder::start_with(client, &["--", &within(folder, "app"), "0.3"]).wait()
}

fn listener() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

#[test]
fn elfutils_server_names_a_recording_and_a_stored_profile() {
    let folder = prepared(&format!("{SPLIT}; mkdir served; mv app.debug served"));
    let address = listener().1;
    let port = address.rsplit(':').next().unwrap();
    let mut server = Command::new("sh");
    server.args(["-c", "echo; exec debuginfod -F -d :memory: -p $0 served", port]);
    let server = Running::spawn(
        server.current_dir(&folder).env_remove("DEBUGINFOD_URLS").stderr(Stdio::null()),
    );
    wait_until("the server has read its folder", || {
        let mut metrics = String::new();
        let asked = TcpStream::connect(&address).and_then(|mut stream| {
            stream
                .write_all(b"GET /metrics HTTP/1.0\r\n\r\n")
                .and_then(|()| stream.read_to_string(&mut metrics))
        });
        asked.is_ok() && metrics.contains("found_debuginfo_total")
    });

    let unnamed = record_app(&folder, &[]);
    assert_eq!(unnamed.folded.under(&["digest"]), 0);
    let text =
        succeed(client(&address, &scratch()).args(["report", &unnamed.profile(), "-o", "-"]));
    Folded { text }.assert_mostly(0.85, &["digest", "hash_[i]"]);

    let cache = scratch();
    let mut small = client(&address, &cache);
    small.env("DEBUGINFOD_MAXSIZE", "100");
    let refused = record_with(small, &folder);
    assert!(
        refused.messages.contains("DEBUGINFOD_MAXSIZE") && refused.folded.under(&["digest"]) == 0
    );
    let recorded = record_with(client(&address, &cache), &folder);
    assert_has_dwarf(&recorded, &[]);
    assert!(
        recorded.messages.contains("downloading the debug file of")
            && cache.path().join("debuginfod_client").is_dir()
    );
    drop(server);
    assert_has_dwarf(&record_with(client(&address, &cache), &folder), &[]);
}

#[test]
fn a_server_that_is_down_or_silent_costs_only_names() {
    let folder = prepared("strip app");
    let (_silent, address) = listener();
    for address in [address, listener().1] {
        let recorded = record_with(client(&address, &scratch()), &folder);
        recorded.folded.assert_mostly(0.9, &["[app]", "[app]"]);
        assert_eq!(recorded.messages.matches("failed on").count(), 1, "{}", recorded.messages);
    }
}

#[test]
fn a_download_that_is_slow_but_moving_arrives_with_its_headers_after_a_redirect() {
    let folder = prepared(&format!("{SPLIT}; echo 'X-Key: open sesame' > headers"));
    let debug_file = std::fs::read(folder.path().join("app.debug")).unwrap();
    let store = Mock::start(move |_, client| {
        write!(client, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", debug_file.len())?;
        // Together, these pauses take twice `DEBUGINFOD_TIMEOUT`.
        debug_file.chunks(debug_file.len() / 10).try_for_each(|part| {
            std::thread::sleep(std::time::Duration::from_millis(400));
            client.write_all(part)
        })
    });
    let location = format!("http://{}/file", store.address);
    let id = bpfprof_tests::sh(&folder, "readelf -n app | sed -n 's/.*Build ID: //p'", &[]);
    let wanted = format!("GET /base/buildid/{}/debuginfo ", id.trim());
    let server = Mock::start(move |head, client| {
        let status =
            if head.starts_with(&wanted) && head.contains("open sesame") { 302 } else { 404 };
        write!(client, "HTTP/1.1 {status} X\r\nLocation: {location}\r\nContent-Length: 0\r\n\r\n")
    });
    let cache = scratch();
    let mut command = client("", &cache);
    command.env(
        "DEBUGINFOD_URLS",
        format!("ima:enforcing http://{}/base/buildid ima:ignore", server.address),
    );
    command.env("DEBUGINFOD_HEADERS_FILE", within(&folder, "headers"));
    let recorded = record_with(command, &folder);
    assert_has_dwarf(&recorded, &[]);
    assert!(
        !recorded.messages.contains("failed on") && !store.heads()[0].contains("sesame"),
        "{}",
        recorded.messages
    );
}
