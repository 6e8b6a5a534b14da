//! The flame graph: inferno's page and script, with our boxes and a legend.

mod boxes;

use std::fmt::Write as _;
use std::hash::BuildHasher;
use std::io::Write;

use anyhow::{Context, Result};
use bpfprof_profile::flame::Layout;
use bpfprof_profile::text::{count, printable};
use bpfprof_profile::view::{Frame, Kind};
use inferno::flamegraph::color::{BackgroundColor, Color};
use inferno::flamegraph::{Options, from_lines};
use rustc_hash::FxBuildHasher;

use super::{Difference, Drawing};
use boxes::{Look, Pen, escaped};

/// Hues that stay apart under the common kinds of colour blindness.
const LEGEND: [(Kind, &str, [u8; 3]); 7] = [
    (Kind::User, "user", [245, 176, 65]),
    (Kind::Inlined, "inlined", [240, 222, 110]),
    (Kind::Managed, "JIT or interpreted", [92, 196, 160]),
    (Kind::Kernel, "kernel", [110, 180, 235]),
    (Kind::Interrupt, "interrupt", [214, 130, 180]),
    (Kind::Group, "process or group", [205, 208, 212]),
    (Kind::Gap, "missing frames", [235, 110, 85]),
];
const LEGEND_HEIGHT: u32 = 24;

const ROW_HEIGHT: u32 = 16;
const SLOWER: [u8; 3] = [238, 119, 92];
const FASTER: [u8; 3] = [102, 170, 230];

type Legend<'a> = &'a [(&'a str, [u8; 3])];

pub fn write(drawing: &Drawing, out: &mut dyn Write) -> Result<()> {
    let (recording, view) = (&drawing.profile.recording, drawing.view());
    let total = format!("{} {}", count(view.total()), drawing.unit());
    let parts = [
        recording.host.clone(),
        if recording.foreign { String::new() } else { recording.describe_sampling() },
        total,
    ];
    let subtitle = Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(" · ");
    let look = |frame: &Frame| Look::new(frame.name.clone(), colour(frame, frame.kind));
    draw(
        drawing,
        [&drawing.title(), &subtitle, drawing.unit()],
        &LEGEND.map(|(_, label, hue)| (label, hue)),
        look,
        out,
    )
}

pub fn write_difference(difference: &Difference, out: &mut dyn Write) -> Result<()> {
    let look = |frame: &Frame| match difference.significant(frame) {
        Some(change) => Look::new(
            format!("{} {}", frame.name, change.in_words()),
            if change.is_rise() { SLOWER } else { FASTER },
        ),
        None => Look::new(frame.name.clone(), colour(frame, Kind::Group)),
    };
    let subtitle =
        format!("{} · total {:+.1}%", difference.about, difference.comparison.total_change * 100.0);
    let legend = [
        ("own cost rose, or new", SLOWER),
        ("fell, or gone", FASTER),
        ("within noise", hue(Kind::Group)),
    ];
    draw(&difference.drawing, [&difference.title(), &subtitle, "parts"], &legend, look, out)
}

fn draw(
    drawing: &Drawing,
    [title, subtitle, unit]: [&str; 3],
    legend: Legend,
    look: impl Fn(&Frame) -> Look,
    out: &mut dyn Write,
) -> Result<()> {
    let (view, unit) = (drawing.view(), escaped(&printable(unit)).into_owned());
    let mut options = Options::default();
    (options.title, options.subtitle) = (printable(title), Some(printable(subtitle)));
    if drawing.inverted {
        options.direction = inferno::flamegraph::Direction::Inverted;
    }
    options.font_width = 0.61;
    options.bgcolors = Some(BackgroundColor::Flat(Color::new(252, 252, 250)));
    options.text_truncate_direction = inferno::flamegraph::TextTruncateDirection::Right;
    let total = view.total();
    if total == 0 {
        return Ok(out.write_all(without_samples(&options).as_bytes())?);
    }
    let layout = Layout::of(view);
    let depth = layout.depth().max(1);
    let mut page = Vec::new();
    from_lines(
        &mut options,
        [&*format!("{}f {total}", "f;".repeat(depth as usize - 1))],
        &mut page,
    )?;
    let page = String::from_utf8(page)?;
    let (before, root_y, after) = around_boxes(&page).context("inferno's picture has no boxes")?;

    out.write_all(make_taller(before).context("inferno's picture has no height")?.as_bytes())?;
    let mut looks = Vec::from_iter(std::iter::repeat_with(|| None).take(view.frames.len()));
    let root = Look::new("all".into(), hue(Kind::Group));
    let top = |depth| match drawing.inverted {
        true => root_y + depth * ROW_HEIGHT,
        false => root_y - depth * ROW_HEIGHT,
    };
    let mut pen = Pen::new(out, total, unit, (0..=depth).map(top));
    for it in layout.boxes() {
        let look = it
            .frame
            .map_or(&root, |id| looks[id.index()].get_or_insert_with(|| look(&view.frames[id])));
        pen.draw(&it, look)?;
    }
    pen.finish()?;
    let mut rest = after.to_owned();
    add_legend(&mut rest, height(before).unwrap_or(0), legend);
    Ok(out.write_all((rest + "</svg>\n").as_bytes())?)
}

/// What comes before the boxes, the top of the root's, and what follows them within the picture.
fn around_boxes(page: &str) -> Option<(&str, u32, &str)> {
    let (start, end) = (page.find("<g><title>")?, page.rfind("</g>")? + "</g>".len());
    let root = page[start..].split_once("<title>all (")?.1.split_once(" y=\"")?.1;
    Some((
        &page[..start],
        root.split('"').next()?.parse().ok()?,
        page[end..].rsplit_once("</svg>")?.0,
    ))
}

fn hue(kind: Kind) -> [u8; 3] {
    LEGEND.iter().find(|(listed, ..)| *listed == kind).map_or([0; 3], |(.., hue)| *hue)
}

/// The kind's hue, lightened by an amount that the name fixes, so that neighbours differ.
fn colour(frame: &Frame, kind: Kind) -> [u8; 3] {
    let percent = (FxBuildHasher.hash_one(&frame.name) % 36) as u16;
    hue(kind).map(|level| level + (u16::from(255 - level) * percent / 100) as u8)
}

fn height(svg: &str) -> Option<u32> {
    svg.split_once(" height=\"")?.1.split_once('"')?.0.parse().ok()
}

/// By a strip for the legend. The root's height and viewBox come before any text of ours.
fn make_taller(svg: &str) -> Option<String> {
    let height = height(svg)?;
    Some(svg.replacen(&format!("{height}\""), &format!("{}\"", height + LEGEND_HEIGHT), 2))
}

fn add_legend(svg: &mut String, height: u32, legend: Legend) {
    let _ = write!(
        svg,
        r#"<g id="legend"><rect y="{height}" width="100%" height="{LEGEND_HEIGHT}" fill="rgb(252,252,250)"/>"#
    );
    let mut x = 10;
    for (label, [red, green, blue]) in legend {
        let _ = write!(
            svg,
            r#"<rect x="{x}" y="{}" width="12" height="12" fill="rgb({red},{green},{blue})"/><text x="{}" y="{}">{label}</text>"#,
            height + 2,
            x + 17,
            height + 12,
        );
        x += 40 + label.len() * 7;
    }
    svg.push_str("</g>");
}

fn without_samples(options: &Options) -> String {
    let lines = [&options.title, options.subtitle.as_deref().unwrap_or_default(), "No samples"];
    let mut svg = r#"<svg xmlns="http://www.w3.org/2000/svg" width="1200" height="120" font-family="monospace" text-anchor="middle">"#.to_owned();
    for (index, line) in lines.iter().enumerate() {
        let line = escaped(line);
        let _ = write!(svg, r#"<text x="50%" y="{}">{line}</text>"#, 30 + 30 * index);
    }
    svg + "</svg>\n"
}

#[cfg(test)]
mod tests {
    use bpfprof_profile::{Profile, example, view};

    use super::*;

    fn draw(profile: &Profile) -> String {
        let (profile, mut svg) = (std::borrow::Cow::Borrowed(profile), Vec::new());
        write(&Drawing::new(profile, view::Options::default(), Some("<b> & co")), &mut svg)
            .unwrap();
        String::from_utf8(svg).unwrap()
    }

    /// Each frame's tooltip and fill, as an XML parser reads them.
    fn frames(svg: &str) -> Vec<(String, String)> {
        let options = roxmltree::ParsingOptions { allow_dtd: true, ..Default::default() };
        let document = roxmltree::Document::parse_with_options(svg, options).unwrap();
        let titles = document.descendants().filter(|node| node.has_tag_name("title"));
        let fill =
            |title: roxmltree::Node| Some(title.next_sibling()?.attribute("fill")?.to_owned());
        titles.map(|title| (title.text().unwrap().to_owned(), fill(title).unwrap())).collect()
    }

    #[test]
    fn one_function_has_another_colour_in_an_interrupt() {
        let stacks = [("p;f;kfree_[k]", 1), ("p;f;handle_softirqs_[k];rcu_core_[k];kfree_[k]", 1)];
        let frames = frames(&draw(&example::profile(&stacks)));
        let fills: Vec<_> =
            frames.iter().filter(|(title, _)| title.starts_with("kfree (")).collect();
        assert_eq!(fills.len(), 2);
        assert_ne!(fills[0].1, fills[1].1);
    }

    #[test]
    fn odd_names_stay_text_and_keep_their_weight() {
        let stacks =
            [("# p;</script><x y=\"", 1), ("p;\x01&amp", 1), ("p;lambda 12", 2), ("p;é_[é", 1)];
        let titles: Vec<_> =
            frames(&draw(&example::profile(&stacks))).into_iter().map(|it| it.0).collect();
        for expected in [
            "</script><x y=\" (1 samples, 20.00%)",
            "?&amp (1 samples, 20.00%)",
            "lambda 12 (2 samples, 40.00%)",
        ] {
            assert!(titles.iter().any(|title| title == expected), "{titles:?}");
        }
    }

    #[test]
    fn an_empty_profile_is_still_a_picture() {
        let svg = draw(&example::profile(&[]));
        assert!(frames(&svg).is_empty() && svg.contains("No samples"));
    }
}
