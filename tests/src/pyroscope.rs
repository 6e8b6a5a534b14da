//! A stand-in for a Pyroscope server on loopback, with its schema, its limits and its answers.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, UNIX_EPOCH};

use prost::Message;

#[path = "../../profiler-user/crates/formats/src/pprof/proto.rs"]
pub mod proto;

/// These pseudo-statuses make the server hang up without a response, or never respond.
pub const DOWN: u16 = 0;
pub const STALLED: u16 = 1;

/// These are the messages of `push/v1/push.proto` and `types/v1/types.proto`.
#[derive(Message)]
struct PushRequest {
    #[prost(message, repeated, tag = "1")]
    series: Vec<RawProfileSeries>,
}

#[derive(Message)]
struct RawProfileSeries {
    #[prost(btree_map = "string, string", tag = "1")]
    labels: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<RawSample>,
}

#[derive(Message)]
struct RawSample {
    #[prost(bytes = "vec", tag = "1")]
    raw_profile: Vec<u8>,
    #[prost(string, tag = "2")]
    id: String,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub stacks: usize,
    pub profile_bytes: usize,
    pub burst_bytes: usize,
    pub bytes_per_second: usize,
    pub age: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        let (profile_bytes, burst_bytes, bytes_per_second) = (4 << 20, 2 << 20, 4 << 20);
        let age = Duration::from_secs(3600);
        Self { stacks: 16_000, profile_bytes, burst_bytes, bytes_per_second, age }
    }
}

/// The rate limit is a bucket of tokens.
struct Distributor {
    limits: Limits,
    tokens: f64,
    filled: Instant,
}

impl Distributor {
    fn admit(&mut self, profile: &proto::Profile) -> Result<(), (u16, &'static str)> {
        let (limits, bytes) = (self.limits, profile.encoded_len());
        let seconds = std::mem::replace(&mut self.filled, Instant::now()).elapsed().as_secs_f64();
        self.tokens =
            (self.tokens + seconds * limits.bytes_per_second as f64).min(limits.burst_bytes as f64);
        if bytes as f64 > self.tokens {
            return Err((429, "push rate limit (4.0 MiB) exceeded while adding more"));
        }
        self.tokens -= bytes as f64;
        let age = UNIX_EPOCH
            .elapsed()
            .unwrap()
            .saturating_sub(Duration::from_nanos(profile.time_nanos as u64));
        match () {
            () if age > limits.age => Err((400, "profile is outside of ingestion window")),
            () if bytes > limits.profile_bytes => Err((400, "the profile exceeds the size limit")),
            () if profile.samples.len() > limits.stacks => {
                Err((400, "the profile exceeds the samples count limit"))
            }
            () => Ok(()),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Series {
    pub labels: BTreeMap<String, String>,
    pub id: String,
    pub pprof: proto::Profile,
    /// The server takes or refuses each series of a request by itself.
    pub is_taken: bool,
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
    let series = |RawProfileSeries { labels, samples }| {
        let pprof = proto::Profile::decode(&*samples[0].raw_profile).unwrap();
        Series { labels, id: samples[0].id.clone(), pprof, is_taken: false }
    };
    let series = PushRequest::decode(&*body).unwrap().series.into_iter().map(series).collect();
    Some(Request { line, headers, series, status })
}

impl Server {
    pub fn start() -> Self {
        Self::with_limits(Limits::default())
    }

    pub fn with_limits(limits: Limits) -> Self {
        let mut distributor =
            Distributor { limits, tokens: limits.burst_bytes as f64, filled: Instant::now() };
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
                } else if let Some(mut request) = read(&client, status).filter(|_| status != DOWN) {
                    // The response quotes the credentials, as some servers do when they refuse a
                    // request.
                    let mut body =
                        request.headers.get("authorization").cloned().unwrap_or_default();
                    for series in request.series.iter_mut().filter(|_| status == 200) {
                        match distributor.admit(&series.pprof) {
                            Ok(()) => series.is_taken = true,
                            Err((status, why)) => (request.status, body) = (status, why.into()),
                        }
                    }
                    let status = request.status;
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

    pub fn taken_series(&self) -> Vec<Series> {
        let all = self.requests().into_iter().flat_map(|request| request.series);
        all.filter(|series| series.is_taken).collect()
    }

    /// Returns the start of each interval that the server accepted, in the order of their arrival. One is
    /// repeated if any of its series came again.
    pub fn taken(&self) -> Vec<i64> {
        let (mut times, mut seen) = (Vec::new(), BTreeSet::new());
        for Series { labels, pprof, .. } in self.taken_series() {
            if !seen.insert((pprof.time_nanos, labels)) || times.last() != Some(&pprof.time_nanos) {
                times.push(pprof.time_nanos);
            }
        }
        times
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
