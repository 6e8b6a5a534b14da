//! Adds to inferno's document, as XML, what its options cannot express: a legend, the thin boxes, and a script of our own.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use inferno::flamegraph::color::Color;
use quick_xml::events::{BytesCData, BytesStart, BytesText, Event};
use quick_xml::{Reader, Writer};

use super::thin::{OUTLINE_WIDTH, ThinFrames};
use super::{BACKGROUND, LegendItem};

const LEGEND_HEIGHT: usize = 24;
const ROW_HEIGHT: usize = 16;
const SCRIPT: &str = include_str!("script.js");

type XmlWriter<'a> = Writer<BufWriter<&'a mut dyn Write>>;

pub struct Additions<'a> {
    pub legend: &'a [LegendItem],
    pub thin: ThinFrames,
    /// How many rows stand on the root's in inferno's picture, and how many with the thin boxes.
    pub rows: [usize; 2],
    pub is_inverted: bool,
}

/// Copies `picture`, which inferno wrote, to `out`. It makes room for the rows that only thin boxes are in, and has the
/// additions at the end of its root element.
pub fn write(picture: &[u8], additions: &Additions, out: &mut dyn Write) -> Result<()> {
    let (mut reader, mut writer) = (Reader::from_reader(picture), Writer::new(BufWriter::new(out)));
    let added = (additions.rows[1] - additions.rows[0]) * ROW_HEIGHT;
    let (mut height, mut top, mut is_in_frames) = (0, f64::MAX, false);
    loop {
        let mut event = reader.read_event()?;
        match &mut event {
            Event::Start(element) | Event::Empty(element) if is_in_frames => {
                if element.name().as_ref() == b"rect" {
                    top = top.min(pixels(element, "y")?);
                }
                if matches!(element.name().as_ref(), b"rect" | b"text") && !additions.is_inverted {
                    move_down(element, added)?;
                }
            }
            Event::Start(element) | Event::Empty(element) => {
                let id = element.try_get_attribute("id")?.map(|id| id.value.into_owned());
                match (element.name().as_ref(), id.as_deref()) {
                    (b"svg", Some(b"frames")) => is_in_frames = true,
                    (b"svg", _) => {
                        height = pixels(element, "height")? as usize + added;
                        let view_box =
                            format!("0 0 {} {}", pixels(element, "width")?, height + LEGEND_HEIGHT);
                        set(element, "viewBox", &view_box)?;
                        set(element, "height", &(height + LEGEND_HEIGHT).to_string())?;
                    }
                    (b"rect", _) => set(element, "height", &height.to_string())?,
                    (b"text", Some(b"details")) if additions.is_inverted => {}
                    (b"text", Some(b"details" | b"matched")) => move_down(element, added)?,
                    _ => {}
                }
            }
            Event::End(element) if element.name().as_ref() == b"svg" && is_in_frames => {
                is_in_frames = false
            }
            Event::End(element) if element.name().as_ref() == b"svg" => {
                write_outline(&mut writer, additions, top)?;
                write_legend(&mut writer, additions.legend, height)?;
                write_script(&mut writer, &additions.thin)?;
            }
            Event::Eof => return finish(writer),
            _ => {}
        }
        writer.write_event(event)?;
    }
}

/// Writes a picture that has only some centered lines of text.
pub fn write_text_only(lines: &[&str], out: &mut dyn Write) -> Result<()> {
    let mut writer = Writer::new(BufWriter::new(out));
    let root = writer.create_element("svg").with_attributes([
        ("xmlns", "http://www.w3.org/2000/svg"),
        ("width", "1200"),
        ("height", "120"),
        ("font-family", "monospace"),
        ("text-anchor", "middle"),
    ]);
    root.write_inner_content(|writer| {
        (1..).zip(lines).try_for_each(|(number, line)| write_text(writer, "50%", 30 * number, line))
    })?;
    finish(writer)
}

fn finish(mut writer: XmlWriter) -> Result<()> {
    writer.write_event(Event::Text(BytesText::new("\n")))?;
    Ok(writer.into_inner().flush()?)
}

fn pixels(element: &BytesStart, attribute: &str) -> Result<f64> {
    let found = element.try_get_attribute(attribute)?;
    let found = found.with_context(|| format!("inferno's picture has no {attribute}"))?;
    Ok(str::from_utf8(&found.value)?.parse()?)
}

/// Gives another value to one of an element's attributes.
fn set(element: &mut BytesStart, name: &str, value: &str) -> Result<()> {
    let old = element.clone();
    element.clear_attributes();
    for attribute in old.attributes().with_checks(false) {
        let attribute = attribute?;
        element.push_attribute(if attribute.key.as_ref() == name.as_bytes() {
            (name, value).into()
        } else {
            attribute
        });
    }
    Ok(())
}

fn move_down(element: &mut BytesStart, distance: usize) -> Result<()> {
    match distance {
        0 => Ok(()),
        _ => set(element, "y", &(pixels(element, "y")? + distance as f64).to_string()),
    }
}

/// `top` is the upper edge of the highest row. The outline has the margins of inferno's boxes.
fn write_outline(writer: &mut XmlWriter, additions: &Additions, top: f64) -> io::Result<()> {
    if additions.thin.outline.is_empty() {
        return Ok(());
    }
    let (rows, scale) = (additions.rows[1] + 1, 1180.0 / OUTLINE_WIDTH as f64);
    let transform = match additions.is_inverted {
        true => format!("translate(10 {top}) scale({scale} {ROW_HEIGHT})"),
        false => format!(
            "translate(10 {}) scale({scale} -{ROW_HEIGHT})",
            top - 1.0 + (rows * ROW_HEIGHT) as f64
        ),
    };
    let group = writer.create_element("g").with_attributes([
        ("id", "outline"),
        ("opacity", "0.6"),
        ("pointer-events", "none"),
        ("transform", &transform),
    ]);
    group.write_inner_content(|writer| {
        additions.thin.outline.iter().try_for_each(|(&[red, green, blue], data)| {
            let fill = Color::new(red, green, blue).to_string();
            writer
                .create_element("path")
                .with_attributes([("fill", &*fill), ("d", data)])
                .write_empty()
                .map(drop)
        })
    })?;
    Ok(())
}

/// Writes the legend as a strip whose upper edge is at `top`.
fn write_legend(writer: &mut XmlWriter, legend: &[LegendItem], top: usize) -> io::Result<()> {
    let group = writer.create_element("g").with_attribute(("id", "legend"));
    group.write_inner_content(|writer| {
        write_rect(writer, [0, top], "100%", LEGEND_HEIGHT, BACKGROUND)?;
        let mut x = 10;
        for &(meaning, color) in legend {
            write_rect(writer, [x, top + 2], "12", 12, color)?;
            write_text(writer, &(x + 17).to_string(), top + 12, meaning)?;
            x += 40 + meaning.len() * 7;
        }
        Ok(())
    })?;
    Ok(())
}

fn write_script(writer: &mut XmlWriter, thin: &ThinFrames) -> Result<()> {
    let json = serde_json::to_string(thin)?;
    let data = writer.create_element("metadata").with_attribute(("id", "thin-frames"));
    data.write_text_content(BytesText::from_escaped(quick_xml::escape::partial_escape(json)))?;
    let script = writer.create_element("script").with_attribute(("type", "text/ecmascript"));
    script.write_cdata_content(BytesCData::new(SCRIPT))?;
    Ok(())
}

fn write_rect(
    writer: &mut XmlWriter,
    [x, y]: [usize; 2],
    width: &str,
    height: usize,
    fill: Color,
) -> io::Result<()> {
    let rect = writer.create_element("rect").with_attributes([
        ("x", &*x.to_string()),
        ("y", &y.to_string()),
        ("width", width),
        ("height", &height.to_string()),
        ("fill", &fill.to_string()),
    ]);
    rect.write_empty().map(drop)
}

fn write_text(writer: &mut XmlWriter, x: &str, y: usize, text: &str) -> io::Result<()> {
    let element = writer.create_element("text").with_attributes([("x", x), ("y", &y.to_string())]);
    element.write_text_content(BytesText::new(text)).map(drop)
}
