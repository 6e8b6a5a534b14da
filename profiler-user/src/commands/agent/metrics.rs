//! The agent's counters, and the page that serves them to Prometheus.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bpfprof_linux::procfs;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

const MAX_CLIENTS: usize = 16;
const TIME_FOR_A_CLIENT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub enum Metric {
    Intervals,
    Samples,
    LostSamples,
    Pushed,
    Retries,
    DroppedFull,
    DroppedRefused,
    DroppedUnwritten,
    Spooled,
    SpooledBytes,
}

/// The name and the help of each series, in the order of [`Metric`]. A series with no help shares
/// that of the one before it.
const SERIES: [(&str, &str); 10] = [
    ("intervals_total", "Intervals that were recorded."),
    ("samples_total", "Samples in them."),
    ("lost_samples_total", "Samples that were lost before they reached the agent."),
    ("pushed_intervals_total", "Intervals that the server took."),
    ("push_retries_total", "Pauses after a request that failed and will be sent again."),
    ("dropped_intervals_total{reason=\"spool-full\"}", "Intervals that were given up."),
    ("dropped_intervals_total{reason=\"refused\"}", ""),
    ("dropped_intervals_total{reason=\"disk\"}", ""),
    ("spooled_intervals", "Intervals that wait to be sent."),
    ("spooled_bytes", "Their size."),
];

#[derive(Default)]
pub struct Metrics([AtomicU64; SERIES.len()]);

impl Metrics {
    /// Adds to a counter, and returns its previous value.
    pub fn add(&self, metric: Metric, amount: u64) -> u64 {
        self.0[metric as usize].fetch_add(amount, Ordering::Relaxed)
    }

    /// Sets one `part` of a gauge that is the sum of several.
    pub fn set_part(&self, metric: Metric, part: &AtomicU64, value: u64) {
        self.add(metric, value.wrapping_sub(part.swap(value, Ordering::Relaxed)));
    }

    pub fn get(&self, metric: Metric) -> u64 {
        self.0[metric as usize].load(Ordering::Relaxed)
    }

    fn page(&self) -> String {
        let ours = SERIES.iter().zip(&self.0).map(|((name, help), value)| {
            (format!("bpfprof_{name}"), *help, value.load(Ordering::Relaxed) as f64)
        });
        let usual = [
            (
                "process_cpu_seconds_total",
                "CPU time, without the workers'.",
                procfs::cpu_seconds(0),
            ),
            (
                "process_resident_memory_bytes",
                "Memory, without the workers'.",
                procfs::resident_bytes().map(|bytes| bytes as f64),
            ),
            (
                "process_open_fds",
                "Open descriptors.",
                // A figure that cannot be read is left off the page.
                std::fs::read_dir("/proc/self/fd").ok().map(|entries| entries.count() as f64),
            ),
        ];
        let mut page = String::new();
        for (series, help, value) in ours.chain(
            usual.into_iter().filter_map(|(name, help, value)| Some((name.into(), help, value?))),
        ) {
            let name = series.split('{').next().unwrap_or_default();
            if !help.is_empty() {
                let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
                let _ = writeln!(page, "# HELP {name} {help}\n# TYPE {name} {kind}");
            }
            let _ = writeln!(page, "{series} {value}");
        }
        page
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let room = Arc::new(Semaphore::new(MAX_CLIENTS));
        while let Ok(permit) = room.clone().acquire_owned().await {
            let Ok((client, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let metrics = self.clone();
            tokio::spawn(async move {
                let _ = tokio::time::timeout(TIME_FOR_A_CLIENT, metrics.answer(client)).await;
                drop(permit);
            });
        }
    }

    async fn answer(&self, mut client: TcpStream) -> std::io::Result<()> {
        let (mut request, mut length) = ([0; 8192], 0);
        while memchr::memmem::find(&request[..length], b"\r\n\r\n").is_none() {
            match client.read(&mut request[length..]).await? {
                0 => return Ok(()),
                more => length += more,
            }
        }
        let (status, body) = match request.strip_prefix(b"GET /metrics") {
            Some([b' ' | b'?', ..]) => ("200 OK", self.page()),
            _ => ("404 Not Found", "GET /metrics\n".into()),
        };
        let headers = format!(
            "Content-Type: text/plain; version=0.0.4\r\nContent-Length: {}\r\nConnection: close",
            body.len()
        );
        client.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").as_bytes()).await
    }
}
