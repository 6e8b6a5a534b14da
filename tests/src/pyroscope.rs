//! A mock Pyroscope server on loopback.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};

use prost::Message;

#[path = "../../profiler-user/crates/formats/src/pprof/proto.rs"]
pub mod proto;

/// These pseudo-statuses make the server hang up without a response, or never respond.
pub const DOWN: u16 = 0;
pub const STALLED: u16 = 1;

/// `PushRequest`, `RawProfileSeries`, `LabelPair` and `RawSample` all have this shape.
#[derive(Message)]
struct Fields {
    #[prost(bytes = "vec", repeated, tag = "1")]
    first: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "2")]
    second: Vec<Vec<u8>>,
}

#[derive(Clone, Debug)]
pub struct Series {
    pub labels: BTreeMap<String, String>,
    pub id: String,
    pub pprof: proto::Profile,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub line: String,
    /// The request's headers, with their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub series: Vec<Series>,
    pub status: u16,
}

pub struct Server {
    pub url: String,
    status: Arc<AtomicU16>,
    requests: Arc<Mutex<Vec<Request>>>,
}

fn read(client: &TcpStream, status: u16) -> Option<Request> {
    let mut reader = BufReader::new(client);
    let mut lines = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let line = lines.next()?;
    let header = |line: String| {
        line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
    };
    let headers: BTreeMap<_, _> = lines.filter_map(header).collect();
    let mut body = Vec::new();
    flate2::read::GzDecoder::new(reader.take(headers.get("content-length")?.parse().ok()?))
        .read_to_end(&mut body)
        .ok()?;
    let fields = |bytes: &Vec<u8>| Fields::decode(&bytes[..]).unwrap();
    let text = |bytes: &[Vec<u8>]| String::from_utf8(bytes[0].clone()).unwrap();
    let series = |series: Fields| {
        let labels = series
            .first
            .iter()
            .map(fields)
            .map(|pair| (text(&pair.first), text(&pair.second)))
            .collect();
        let raw = fields(&series.second[0]);
        Series {
            labels,
            id: text(&raw.second),
            pprof: proto::Profile::decode(&raw.first[0][..]).unwrap(),
        }
    };
    Some(Request {
        line,
        headers,
        series: fields(&body).first.iter().map(fields).map(series).collect(),
        status,
    })
}

impl Server {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let server = Self { url, status: Arc::new(200.into()), requests: Arc::default() };
        let (status, requests) = (server.status.clone(), server.requests.clone());
        std::thread::spawn(move || {
            let mut stalled = Vec::new();
            for mut client in listener.incoming().flatten() {
                let status = status.load(Ordering::SeqCst);
                if status == STALLED {
                    stalled.push(client);
                } else if let Some(request) = read(&client, status).filter(|_| status != DOWN) {
                    // The response quotes the credentials, as some servers do when they refuse a
                    // request.
                    let body = request.headers.get("authorization").cloned().unwrap_or_default();
                    requests.lock().unwrap().push(request);
                    let _ = write!(
                        client,
                        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                        body.len()
                    );
                }
            }
        });
        server
    }

    pub fn answer_with(&self, status: u16) {
        self.status.store(status, Ordering::SeqCst);
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    /// Returns the start of each interval that the server accepted, in the order of their arrival.
    pub fn taken(&self) -> Vec<i64> {
        self.requests()
            .iter()
            .filter(|request| request.status == 200)
            .map(|request| request.series[0].pprof.time_nanos)
            .collect()
    }
}

impl Series {
    pub fn text(&self, index: u64) -> &str {
        str::from_utf8(&self.pprof.strings[index as usize]).unwrap()
    }

    /// Returns the series' stacks in folded form.
    pub fn folded(&self) -> crate::Folded {
        let name = |id: &u64| {
            let function =
                self.pprof.locations.iter().find(|location| location.id == *id).unwrap().lines[0]
                    .function;
            self.text(
                self.pprof
                    .functions
                    .iter()
                    .find(|candidate| candidate.id == function)
                    .unwrap()
                    .name,
            )
        };
        let line = |sample: &proto::Sample| {
            format!(
                "{} {}\n",
                Vec::from_iter(sample.locations.iter().rev().map(name)).join(";"),
                sample.values[0]
            )
        };
        crate::Folded { text: self.pprof.samples.iter().map(line).collect() }
    }
}
