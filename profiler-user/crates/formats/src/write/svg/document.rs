//! Adds to inferno's document, as XML, the two things that its options cannot express: a legend, and a script of our own.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use inferno::flamegraph::color::Color;
use quick_xml::events::{BytesCData, BytesStart, BytesText, Event};
use quick_xml::{Reader, Writer};

use super::folded_input::ThinFrames;
use super::{BACKGROUND, LegendItem};

const LEGEND_HEIGHT: usize = 24;
const SCRIPT: &str = include_str!("script.js");

type XmlWriter<'a> = Writer<BufWriter<&'a mut dyn Write>>;

/// Copies `picture`, which inferno wrote, to `out` with our additions at the end of its root element.
pub fn write(
    picture: &[u8],
    legend: &[LegendItem],
    thin: &ThinFrames,
    out: &mut dyn Write,
) -> Result<()> {
    let (mut reader, mut writer) = (Reader::from_reader(picture), Writer::new(BufWriter::new(out)));
    loop {
        match reader.read_event()? {
            Event::Start(root) => {
                let height = pixels(&root, "height")?;
                writer.write_event(Event::Start(with_height(&root, height + LEGEND_HEIGHT)?))?;
                let content = reader.read_to_end(root.name())?;
                writer
                    .get_mut()
                    .write_all(&picture[content.start as usize..content.end as usize])?;
                write_legend(&mut writer, legend, height)?;
                write_script(&mut writer, thin)?;
                writer.write_event(Event::End(root.to_end()))?;
                return finish(writer);
            }
            Event::Eof => anyhow::bail!("inferno's picture has no root element"),
            prolog => writer.write_event(prolog)?,
        }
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

fn pixels(element: &BytesStart, attribute: &str) -> Result<usize> {
    let found = element.try_get_attribute(attribute)?;
    let found = found.with_context(|| format!("inferno's picture has no {attribute}"))?;
    Ok(str::from_utf8(&found.value)?.parse()?)
}

/// Returns a copy of the root element with another height.
fn with_height(root: &BytesStart, height: usize) -> Result<BytesStart<'static>> {
    let view_box = format!("0 0 {} {height}", pixels(root, "width")?);
    let mut resized = BytesStart::new("svg");
    for attribute in root.attributes() {
        let attribute = attribute?;
        match attribute.key.as_ref() {
            b"height" => resized.push_attribute(("height", &*height.to_string())),
            b"viewBox" => resized.push_attribute(("viewBox", &*view_box)),
            _ => resized.push_attribute(attribute),
        }
    }
    Ok(resized)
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
