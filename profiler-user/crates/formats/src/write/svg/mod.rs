//! The flame graph. inferno lays it out and draws it from folded stacks, which `folded_input`
//! prepares. `document` then adds the legend, the `thin` boxes and a script.

mod boxes;
mod document;
mod folded_input;
#[cfg(test)]
mod tests;
mod thin;

use std::hash::BuildHasher;
use std::io::Write;

use anyhow::Result;
use bpfprof_profile::text::{count, percent, printable, ratio};
use bpfprof_profile::view::{Frame, FrameKind};
use inferno::flamegraph::color::{BackgroundColor, Color};
use inferno::flamegraph::{self, Direction, TextTruncateDirection};
use regex::bytes::{Captures, Regex};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{Difference, Drawing, FormatWriter};
use boxes::Boxes;
use document::Additions;
use folded_input::FoldedInput;
use thin::ThinFrames;

pub const WRITER: FormatWriter = FormatWriter {
    write_diff: Some(write_diff),
    is_picture: true,
    ignores: &[],
    ..FormatWriter::new("svg", ".svg", write)
};

/// A color and what it means.
type LegendItem = (&'static str, Color);

const BACKGROUND: Color = Color::new(252, 252, 250);
const GREY: Color = Color::new(205, 208, 212);
const SLOWER: Color = Color::new(238, 119, 92);
const FASTER: Color = Color::new(102, 170, 230);

const KINDS_IN_LEGEND: [FrameKind; 8] = [
    FrameKind::User,
    FrameKind::Inlined,
    FrameKind::Managed,
    FrameKind::Kernel,
    FrameKind::Interrupt,
    FrameKind::Group,
    FrameKind::Gap,
    FrameKind::Waiting,
];

/// The hues stay distinct under the common kinds of color blindness.
fn legend_item(kind: FrameKind) -> LegendItem {
    match kind {
        FrameKind::User => ("user", Color::new(245, 176, 65)),
        FrameKind::Inlined => ("inlined", Color::new(240, 222, 110)),
        FrameKind::Managed => ("JIT or interpreted", Color::new(92, 196, 160)),
        FrameKind::Kernel => ("kernel", Color::new(110, 180, 235)),
        FrameKind::Interrupt => ("interrupt", Color::new(214, 130, 180)),
        FrameKind::Group => ("process or group", GREY),
        FrameKind::Gap => ("missing frames", Color::new(235, 110, 85)),
        FrameKind::Waiting => ("waiting", Color::new(160, 150, 205)),
    }
}

/// Lightens `hue` by an amount that depends only on `name`, so that neighboring boxes differ.
fn shade(hue: Color, name: &str) -> Color {
    let percent = (FxBuildHasher.hash_one(name) % 36) as u16;
    let lighten = |level: u8| level + (u16::from(255 - level) * percent / 100) as u8;
    Color::new(lighten(hue.r), lighten(hue.g), lighten(hue.b))
}

/// The text and the color of a frame's boxes.
struct BoxStyle {
    text: String,
    color: Color,
    /// The color in the legend, of which `color` may be a shade.
    hue: Color,
}

impl BoxStyle {
    fn shaded(text: String, hue: Color, frame: &Frame) -> Self {
        Self { text, color: shade(hue, &frame.name), hue }
    }
}

/// The text around the boxes.
struct Captions<'a> {
    title: &'a str,
    subtitle: &'a str,
    /// The unit of the weights in tooltips.
    unit: &'a str,
    /// Whether each weight gets the multiple of that unit which fits it, such as KiB.
    has_fitting_unit: bool,
    legend: &'a [LegendItem],
}

fn write(drawing: &Drawing, out: &mut dyn Write) -> Result<()> {
    let recording = &drawing.profile.recording;
    let parts = [
        recording.host.clone(),
        if recording.foreign { String::new() } else { recording.describe_sampling() },
        drawing.describe_total(),
    ];
    let kinds = KINDS_IN_LEGEND
        .into_iter()
        .filter(|kind| *kind != FrameKind::Waiting || drawing.options.value.has_waits());
    let captions = Captions {
        title: &drawing.title(),
        subtitle: &Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(" · "),
        unit: drawing.unit(),
        has_fitting_unit: recording.has_fitting_unit(drawing.options.value),
        legend: &Vec::from_iter(kinds.map(legend_item)),
    };
    let (view, mut towers) = (drawing.view(), FxHashMap::<&Frame, u64>::default());
    for (frames, weight) in view.stacks.iter().filter(|_| drawing.options.split && !view.reverse) {
        *towers.entry(&view.frames[frames[0]]).or_default() += weight;
    }
    let share = |frame: &Frame| towers.get(frame).and_then(|weight| ratio(*weight, view.total()));
    let style = |frame: &Frame| {
        let text = share(frame).map_or_else(
            || frame.name.clone(),
            |share| format!("{} {}", frame.name, percent(share)),
        );
        BoxStyle::shaded(text, legend_item(frame.kind).1, frame)
    };
    draw(drawing, &captions, style, out)
}

fn write_diff(diff: &Difference, out: &mut dyn Write) -> Result<()> {
    let captions = Captions {
        title: &diff.title(),
        subtitle: &format!("{} · total {:+.1}%", diff.about, diff.comparison.total_change * 100.0),
        unit: "parts",
        has_fitting_unit: false,
        legend: &[("cost rose, or new", SLOWER), ("fell, or gone", FASTER), ("within noise", GREY)],
    };
    let style = |frame: &Frame| match diff.significant(frame) {
        Some(change) => {
            let hue = if change.is_rise() { SLOWER } else { FASTER };
            BoxStyle { text: format!("{} {}", frame.name, change.in_words()), color: hue, hue }
        }
        None => BoxStyle::shaded(frame.name.clone(), GREY, frame),
    };
    draw(&diff.drawing, &captions, style, out)
}

fn draw(
    drawing: &Drawing,
    captions: &Captions,
    style: impl Fn(&Frame) -> BoxStyle,
    out: &mut dyn Write,
) -> Result<()> {
    let [title, subtitle] = [captions.title, captions.subtitle].map(printable);
    if drawing.view().total() == 0 {
        // inferno treats input without samples as an error.
        return document::write_text_only(&[&title, &subtitle, "No samples"], out);
    }
    let (view, recording, value) =
        (drawing.view(), &drawing.profile.recording, drawing.options.value);
    let boxes = Boxes::within(boxes::MAX_BYTES, view)?;
    let mut input = FoldedInput::new(view, &boxes, &style)?;
    // inferno's name for the root box is the empty string.
    input.palette.insert("", GREY);

    let mut options = flamegraph::Options::default();
    (options.title, options.subtitle) = (title, Some(subtitle));
    options.count_name = printable(captions.unit);
    options.direction = if drawing.inverted { Direction::Inverted } else { Direction::Straight };
    options.font_width = 0.61;
    options.bgcolors = Some(BackgroundColor::Flat(BACKGROUND));
    options.text_truncate_direction = TextTruncateDirection::Right;
    // Half a unit less keeps rounding from dropping a frame of exactly the minimum weight.
    options.min_width = (boxes.min_written as f64 - 0.5) / view.total() as f64 * 100.0;
    options.palette_map = Some(&mut input.palette);
    // In this mode inferno keeps the order of the lines, last first, instead of sorting their bytes.
    // That sort would put "a b" between "a" and "a;c", and so split the box of "a" in two.
    options.flame_chart = true;

    let mut picture = Vec::new();
    flamegraph::from_lines(&mut options, input.lines.lines().rev(), &mut picture)?;
    if captions.has_fitting_unit {
        picture = with_fitting_units(&picture, drawing);
    }
    let amount = |weight| match captions.has_fitting_unit {
        true => recording.format_weight(value, weight),
        false => format!("{} {}", count(weight), options.count_name),
    };
    let additions = Additions {
        legend: captions.legend,
        thin: ThinFrames::new(view, &boxes, style, amount)?,
        rows: [boxes.min_written, boxes.min_drawn].map(|weight| boxes.rows(weight)),
        is_inverted: drawing.inverted,
    };
    document::write(&picture, &additions, out)
}

/// inferno gives every tooltip one unit. No name can match the pattern, since a `<` in one is escaped.
fn with_fitting_units(picture: &[u8], drawing: &Drawing) -> Vec<u8> {
    let pattern =
        Regex::new(r"\(([0-9,]+) [a-z]+(, [0-9.]+%\)</title>)").expect("the pattern is valid");
    let fit = |found: &Captures| {
        let digits = found[1].iter().filter(|byte| byte.is_ascii_digit());
        let weight = digits.fold(0u64, |number, digit| {
            number.saturating_mul(10).saturating_add((digit - b'0').into())
        });
        [
            b"(",
            drawing.profile.recording.format_weight(drawing.options.value, weight).as_bytes(),
            &found[2],
        ]
        .concat()
    };
    pattern.replace_all(picture, fit).into_owned()
}
