//! speedscope's file format, as one sampled profile.

use std::io::Write;

use anyhow::Result;
use serde_json::json;

use super::{Drawing, FormatWriter};

pub const WRITER: FormatWriter = FormatWriter::new("speedscope", ".speedscope.json", write);

fn write(drawing: &Drawing, out: &mut dyn Write) -> Result<()> {
    let view = drawing.view();
    let frames = Vec::from_iter(view.frames.iter().map(|frame| json!({"name": frame.folded()})));
    let indices = |(frames, weight): &(Vec<_>, u64)| {
        (Vec::from_iter(view.as_drawn(frames).map(|id| id.index())), *weight)
    };
    let (samples, weights): (Vec<Vec<usize>>, Vec<u64>) = view.stacks.iter().map(indices).unzip();
    let unit = Some(drawing.unit())
        .filter(|unit| unit.ends_with("seconds") || *unit == "bytes")
        .unwrap_or("none");
    let file = json!({
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "exporter": concat!("bpfprof@", env!("CARGO_PKG_VERSION")),
        "name": drawing.title(),
        "shared": {"frames": frames},
        "profiles": [{
            "type": "sampled",
            "name": drawing.title(),
            "unit": unit,
            "startValue": 0,
            "endValue": view.total(),
            "samples": samples,
            "weights": weights,
        }],
    });
    Ok(out.write_all(&serde_json::to_vec(&file)?)?)
}
