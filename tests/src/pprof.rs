//! Writes pprof files as another tool would, and hostile ones.

use std::io::Write;
use std::path::Path;

use prost::Message;

use crate::pyroscope::proto::{Function, Label, Line, Location, Profile, Sample, ValueType};

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    packed.write_all(bytes).unwrap();
    packed.finish().unwrap()
}

pub fn write(path: impl AsRef<Path>, profile: &Profile) {
    std::fs::write(path, gzip(&profile.encode_to_vec())).unwrap();
}

/// Returns a CPU profile as Go writes it, with one stack of one function.
pub fn of_cpu(function: &str, samples: i64, period: i64) -> Profile {
    let clock = ValueType { name: 3, unit: 4 };
    Profile {
        strings: ["", "samples", "count", "cpu", "nanoseconds", function].map(Vec::from).into(),
        sample_types: vec![ValueType { name: 1, unit: 2 }, clock.clone()],
        period_type: Some(clock),
        period,
        functions: vec![Function { id: 1, name: 5, ..Function::default() }],
        locations: vec![location(1, 1)],
        samples: vec![Sample {
            waker: None,
            locations: vec![1],
            values: vec![samples, samples * period],
            labels: Vec::new(),
        }],
        ..Profile::default()
    }
}

fn location(id: u64, frames: usize) -> Location {
    Location {
        id,
        address: id,
        lines: vec![Line { function: 1, number: 0 }; frames],
        ..Location::default()
    }
}

/// Writes small, valid files that expand to gigabytes, and returns their names.
pub fn write_bombs(folder: &Path) -> [&'static str; 4] {
    let mut names = of_cpu(&"A".repeat(1 << 20), 1, 1);
    names.functions.extend((2..10_000).map(|id| Function { id, name: 5, ..Function::default() }));
    write(folder.join("names"), &names);

    let mut labels = of_cpu("f", 1, 1);
    labels.samples[0].labels = vec![Label::default(); 2_000_000];
    write(folder.join("labels"), &labels);

    let mut inlined = of_cpu("f", 1, 1);
    inlined.locations =
        [location(1, 60_000)].into_iter().chain((2..2000).map(|id| location(id, 1))).collect();
    let sample = |id| Sample { locations: vec![1, id], ..inlined.samples[0].clone() };
    inlined.samples = (2..2000).map(sample).collect();
    write(folder.join("inlined"), &inlined);

    // A gzip file may consist of several members, one after another.
    let frames = gzip((";f".repeat(60_000) + " 1\n").as_bytes());
    let lines =
        (0..1000).flat_map(|root| [gzip(root.to_string().as_bytes()), frames.clone()].concat());
    std::fs::write(folder.join("folded"), Vec::from_iter(lines)).unwrap();
    ["names", "labels", "inlined", "folded"]
}
