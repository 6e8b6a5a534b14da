//! A real OpenTelemetry Collector on loopback, which writes what it receives to a file.

use std::collections::BTreeMap;
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::recording::plain;
use crate::{running, scratch, target_dir, wait_until, within};

pub struct Collector {
    pub address: String,
    folder: TempDir,
    child: Option<Child>,
}

#[derive(Debug)]
pub struct Sample {
    /// The attributes of the sample and of its resource.
    pub attributes: BTreeMap<String, String>,
    /// The sample type and its unit, and those of the period.
    pub kind: String,
    pub span: String,
    /// The names of the frames, outermost first and joined by semicolons.
    pub stack: String,
    pub value: u64,
}

impl Collector {
    /// `protocol` is `grpc` or `http`, and `settings` are its receiver's. The Collector is not started yet.
    pub fn new(protocol: &str, mut settings: Value) -> Self {
        // Outgoing connections take their ports from a higher range, so none can take this one during an outage.
        static PORT: std::sync::atomic::AtomicU16 = std::sync::atomic::AtomicU16::new(24_317);
        let next =
            || format!("127.0.0.1:{}", PORT.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
        let address = std::iter::repeat_with(next)
            .find(|address| TcpListener::bind(address).is_ok())
            .unwrap();
        let folder = scratch();
        settings["endpoint"] = json!(address);
        let config = json!({
            "receivers": {"otlp": {"protocols": {protocol: settings}}},
            "exporters": {"file": {"path": within(&folder, "received"), "append": true}},
            "service": {
                "telemetry": {"metrics": {"level": "none"}, "logs": {"level": "fatal"}},
                "pipelines": {"profiles": {"receivers": ["otlp"], "exporters": ["file"]}},
            },
        });
        std::fs::write(folder.path().join("config.yaml"), config.to_string()).unwrap();
        Self { address, folder, child: None }
    }

    pub fn start(&mut self) {
        let mut command = plain(target_dir().join("collector/collector"));
        command.args(["--feature-gates=+service.profilesSupport", "--config=config.yaml"]);
        let child = command.current_dir(&self.folder).stdout(Stdio::null()).spawn();
        let child =
            self.child
                .insert(child.expect(
                    "CANNOT RUN HERE: no Collector; use `cargo xtask test --only servers`",
                ));
        wait_until("the Collector listens", || {
            assert_eq!(child.try_wait().unwrap(), None);
            TcpStream::connect(&self.address).is_ok()
        });
    }

    pub fn stop(&mut self) {
        if let Some(mut child) = self.child.take() {
            running::signal(&child, rustix::process::Signal::TERM);
            child.wait().unwrap();
        }
    }

    /// Stops the Collector, and returns the samples of each request that it took.
    pub fn finish(mut self) -> Vec<Vec<Sample>> {
        self.stop();
        let text = std::fs::read_to_string(self.folder.path().join("received")).unwrap();
        text.lines().map(|line| samples(&serde_json::from_str(line).unwrap())).collect()
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        self.stop();
    }
}

fn items(list: &Value) -> std::slice::Iter<'_, Value> {
    list.as_array().map_or(&[][..], Vec::as_slice).iter()
}

fn samples(request: &Value) -> Vec<Sample> {
    let entry = |table: &str, index: &Value| {
        &request["dictionary"][table][index.as_u64().unwrap_or(0) as usize]
    };
    let string = |index: &Value| entry("stringTable", index).as_str().unwrap();
    // A text is either in its place or in the table.
    let text = |holder: &Value, name: &str| {
        holder[name]
            .as_str()
            .unwrap_or_else(|| string(&holder[format!("{name}Strindex")]))
            .to_owned()
    };
    let attribute = |pair: &Value| {
        let number = pair["value"]["intValue"].as_str();
        (
            text(pair, "key"),
            number.map_or_else(|| text(&pair["value"], "stringValue"), String::from),
        )
    };
    // The OpenTelemetry profiler leaves native frames without lines, and such a frame is named by its type.
    let names_of = |location: &Value| {
        let name = |line: &Value| {
            string(&entry("functionTable", &line["functionIndex"])["nameStrindex"]).to_owned()
        };
        let kinds = items(&location["attributeIndices"])
            .map(|index| attribute(entry("attributeTable", index)));
        match items(&location["lines"]).len() {
            0 => Vec::from_iter(
                kinds
                    .filter(|(key, _)| key == "profile.frame.type")
                    .map(|(_, kind)| format!("[{kind}]")),
            ),
            _ => items(&location["lines"]).map(name).collect(),
        }
    };
    let mut samples = Vec::new();
    for resource in items(&request["resourceProfiles"]) {
        for profile in items(&resource["scopeProfiles"][0]["profiles"]) {
            let kind = ["sampleType", "periodType"].map(|kind| {
                ["typeStrindex", "unitStrindex"].map(|part| string(&profile[kind][part]))
            });
            for sample in items(&profile["samples"]) {
                let own =
                    items(&sample["attributeIndices"]).map(|index| entry("attributeTable", index));
                let all = items(&resource["resource"]["attributes"]).chain(own);
                let locations =
                    items(&entry("stackTable", &sample["stackIndex"])["locationIndices"]);
                let names = locations.flat_map(|index| names_of(entry("locationTable", index)));
                samples.push(Sample {
                    attributes: all.map(attribute).collect(),
                    kind: kind.as_flattened().join(" "),
                    span: entry("linkTable", &sample["linkIndex"])["spanId"]
                        .as_str()
                        .unwrap_or_default()
                        .into(),
                    stack: Vec::from_iter(names.rev()).join(";"),
                    // A sample without values counts once for each of its times.
                    value: sample["values"][0].as_str().map_or_else(
                        || items(&sample["timestampsUnixNano"]).len() as u64,
                        |value| value.parse().unwrap(),
                    ),
                });
            }
        }
    }
    samples
}
