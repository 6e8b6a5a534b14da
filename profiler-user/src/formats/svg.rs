//! The flame graph, drawn by inferno, with our colours and a legend.

use std::fmt::Write;
use std::hash::BuildHasher;

use anyhow::{Context, Result};
use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{Options, from_lines};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{Difference, Drawing, folded};
use crate::profile::text::{count, printable};
use crate::profile::view::{Frame, Kind, View};
use crate::profile::{Id, List};

/// Hues that stay apart under the common kinds of colour blindness.
const LEGEND: [(Kind, &str, [u8; 3]); 6] = [
    (Kind::User, "user", [245, 176, 65]),
    (Kind::Inlined, "inlined", [240, 222, 110]),
    (Kind::Kernel, "kernel", [110, 180, 235]),
    (Kind::Interrupt, "interrupt", [214, 130, 180]),
    (Kind::Group, "process or group", [205, 208, 212]),
    (Kind::Gap, "missing frames", [235, 110, 85]),
];
const LEGEND_HEIGHT: u32 = 24;

/// Narrower frames are left out, as a share of the whole.
const MIN_WIDTH: f64 = 0.0001;
const SLOWER: [u8; 3] = [238, 119, 92];
const FASTER: [u8; 3] = [102, 170, 230];

type Legend<'a> = &'a [(&'a str, [u8; 3])];

pub fn write(drawing: &Drawing) -> Result<String> {
    let (recording, view) = (&drawing.profile.recording, drawing.view());
    let total = format!("{} {}", count(view.total()), recording.unit());
    let parts = [
        recording.host.clone(),
        if recording.foreign { String::new() } else { recording.describe_sampling() },
        total,
    ];
    let subtitle = Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(" · ");
    let look = |frame: &Frame| (frame.name.clone(), colour(frame));
    draw(
        drawing,
        [&drawing.title(), &subtitle, recording.unit()],
        &LEGEND.map(|(_, label, hue)| (label, hue)),
        look,
    )
}

pub fn write_difference(difference: &Difference) -> Result<String> {
    let look = |frame: &Frame| match difference.significant(frame) {
        Some(change) => (
            format!("{} {}", frame.name, change.in_words()),
            Color::from(if change.is_rise() { SLOWER } else { FASTER }),
        ),
        None => (frame.name.clone(), Color::from(hue(Kind::Group))),
    };
    let subtitle = format!(
        "total {:+.1}% · widths are the mean of before and after",
        difference.comparison.total_change * 100.0
    );
    let legend = [
        ("own cost rose, or new", SLOWER),
        ("fell, or gone", FASTER),
        ("within noise", hue(Kind::Group)),
    ];
    draw(&difference.drawing, [&difference.title(), &subtitle, "parts"], &legend, look)
}

/// `look` gives a frame's text and colour.
fn draw(
    drawing: &Drawing,
    [title, subtitle, unit]: [&str; 3],
    legend: Legend,
    look: impl Fn(&Frame) -> (String, Color),
) -> Result<String> {
    let (view, mut palette) = (drawing.view(), PaletteMap::default());
    let (mut frames, mut ids, mut stacks) =
        (List::default(), FxHashMap::default(), wide_enough(view));
    for id in stacks.iter_mut().flat_map(|(frames, _)| frames) {
        *id = *ids.entry(*id).or_insert_with(|| {
            let (frame, (name, colour)) = (&view.frames[*id], look(&view.frames[*id]));
            palette.insert(name.clone() + class(frame), colour);
            frames.push(Frame { name, kind: frame.kind })
        });
    }
    palette.insert("", Color::from(hue(Kind::Group)));

    let mut options = Options::default();
    (options.title, options.subtitle, options.count_name) =
        (printable(title), Some(printable(subtitle)), printable(unit));
    if drawing.inverted {
        options.direction = inferno::flamegraph::Direction::Inverted;
    }
    options.font_width = 0.61;
    options.min_width = MIN_WIDTH * 100.0;
    options.bgcolors = Some(BackgroundColor::Flat(Color::new(252, 252, 250)));
    options.text_truncate_direction = inferno::flamegraph::TextTruncateDirection::Right;
    options.palette_map = Some(&mut palette);
    if stacks.is_empty() {
        return Ok(without_samples(&options));
    }
    let mut svg = Vec::new();
    from_lines(
        &mut options,
        folded::with_suffixes(&View { frames, stacks, reverse: false }, class).lines(),
        &mut svg,
    )?;
    add_legend(String::from_utf8(svg)?, legend).context("inferno's picture has no height")
}

/// The stacks, cut where they get too narrow to draw. inferno would sort and parse all of them first.
fn wide_enough(view: &View) -> Vec<(Vec<Id<Frame>>, u64)> {
    let least = (view.total() as f64 * MIN_WIDTH) as u64;
    let mut stacks = Vec::from_iter(view.as_drawn());
    let mut groups = vec![(0, &mut stacks[..])];
    while let Some((depth, group)) = groups.pop() {
        group.sort_unstable_by_key(|(frames, _)| frames.get(depth).map(|id| id.index()));
        for part in group
            .chunk_by_mut(|a, b| a.0.get(depth) == b.0.get(depth))
            .filter(|it| it[0].0.len() > depth)
        {
            if part.iter().map(|(_, weight)| weight).sum::<u64>() < least {
                // inferno reads no empty stack, and leaves a narrow root out by itself.
                part.iter_mut().for_each(|(frames, _)| frames.truncate(depth.max(1)));
            } else if part.len() > 1 {
                groups.push((depth + 1, part));
            }
        }
    }
    stacks.dedup_by(|next, kept| {
        kept.1 += if next.0 == kept.0 { next.1 } else { 0 };
        next.0 == kept.0
    });
    stacks
}

/// inferno hides these four endings and colours by the whole name. Giving every frame one also
/// keeps it from reading a name that ends in a number as a second count.
fn class(frame: &Frame) -> &'static str {
    match frame.kind {
        Kind::User => "_[j]",
        Kind::Kernel => "_[k]",
        Kind::Interrupt => "_[w]",
        Kind::Inlined | Kind::Group | Kind::Gap => "_[i]",
    }
}

fn hue(kind: Kind) -> [u8; 3] {
    LEGEND.iter().find(|(listed, ..)| *listed == kind).map_or([0; 3], |(.., hue)| *hue)
}

/// The kind's hue, lightened by an amount that the name fixes, so that neighbours differ.
fn colour(frame: &Frame) -> Color {
    let percent = (FxBuildHasher.hash_one(&frame.name) % 36) as u16;
    Color::from(hue(frame.kind).map(|level| level + (u16::from(255 - level) * percent / 100) as u8))
}

/// Makes the picture taller, and draws the legend in the new strip.
fn add_legend(mut svg: String, legend: Legend) -> Option<String> {
    let height: u32 = svg.split_once(" height=\"")?.1.split_once('"')?.0.parse().ok()?;
    let (old, new) = (format!("{height}\""), format!("{}\"", height + LEGEND_HEIGHT));
    // The root's height and viewBox come before any text of ours.
    svg = svg.replacen(&old, &new, 2);
    svg.truncate(svg.rfind("</svg>")?);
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
    Some(svg + "</g></svg>\n")
}

fn without_samples(options: &Options) -> String {
    let lines = [&options.title, options.subtitle.as_deref().unwrap_or_default(), "No samples"];
    let mut svg = r#"<svg xmlns="http://www.w3.org/2000/svg" width="1200" height="120" font-family="monospace" text-anchor="middle">"#.to_owned();
    for (index, line) in lines.iter().enumerate() {
        let line = line.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let _ = write!(svg, r#"<text x="50%" y="{}">{line}</text>"#, 30 + 30 * index);
    }
    svg + "</svg>\n"
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::{Profile, example, view};

    fn draw(profile: &Profile) -> String {
        write(&Drawing::new(
            std::borrow::Cow::Borrowed(profile),
            view::Options::default(),
            Some("<b> & co"),
        ))
        .unwrap()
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
