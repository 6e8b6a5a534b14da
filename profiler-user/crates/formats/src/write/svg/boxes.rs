//! The boxes of a flame graph, in the markup that inferno's script works on. inferno would first
//! sort and parse every stack as text, which costs more than recording them did.

use std::borrow::Cow;
use std::io::{self, Write};

use bpfprof_profile::flame::Placed;
use bpfprof_profile::text::count;
use rustc_hash::FxHashMap;

use crate::write::pieces::{Piece, Pieces};

/// Of the whole width, until the script has measured the window.
const LETTERS: u64 = 161;

pub fn escaped(text: &str) -> Cow<'_, str> {
    if !text.bytes().any(|byte| matches!(byte, b'&' | b'<' | b'>')) {
        return text.into();
    }
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").into()
}

/// How one frame is drawn, wherever it is.
pub struct Look {
    name: String,
    title: Piece,
    fill: Piece,
}

impl Look {
    pub fn new(name: String, [red, green, blue]: [u8; 3]) -> Self {
        let [mut r, mut g, mut b] = [itoa::Buffer::new(); 3];
        let fill =
            Piece::of(&["rgb(", r.format(red), ",", g.format(green), ",", b.format(blue), ")"]);
        Self { title: Piece::of(&["<g><title>", &escaped(&name)]), name, fill }
    }

    fn label(&self, letters: usize) -> String {
        match letters {
            room if self.name.chars().nth(room - 1).is_none() => escaped(&self.name).into(),
            room => {
                escaped(&String::from_iter(self.name.chars().take(room - 2))).into_owned() + ".."
            }
        }
    }
}

fn millionths(part: u64, total: u64) -> u64 {
    (part as f64 / total as f64 * 1e6).round() as u64
}

/// Millionths, as a percentage. `format!` would take most of the time.
fn percent(millionths: u64, text: &mut String) -> &str {
    text.clear();
    text.push_str(itoa::Buffer::new().format(millionths / 10_000));
    text.push('.');
    text.extend([1000, 100, 10, 1].map(|place| char::from(b'0' + (millionths / place % 10) as u8)));
    text.push('%');
    text
}

/// The markup that depends only on a box's weight.
struct Width {
    letters: usize,
    after_title: Piece,
    before_fill: Piece,
}

impl Width {
    fn new(weight: u64, total: u64, unit: &str) -> Self {
        let (width, text) = (millionths(weight, total), &mut String::new());
        let share = (width + 50) / 100;
        let about = format!(" ({} {unit}, {}.{:02}%)", count(weight), share / 100, share % 100);
        Self {
            letters: (width * LETTERS / 1_000_000) as usize,
            after_title: Piece::of(&[&about, r#"</title><rect x=""#]),
            before_fill: Piece::of(&[
                r#"" width=""#,
                percent(width, text),
                r#"" height="15" fill=""#,
            ]),
        }
    }
}

/// The markup that depends on where a box starts and ends, which a tower's boxes share.
#[derive(Default)]
struct Span {
    start_and_weight: Option<(u64, u64)>,
    x: Piece,
    after_fill: Piece,
    scratch: String,
}

impl Span {
    fn move_to(&mut self, &Placed { start, weight, .. }: &Placed, total: u64) {
        if self.start_and_weight.replace((start, weight)) == Some((start, weight)) {
            return;
        }
        let (x, [mut first, mut second]) = (millionths(start, total), [itoa::Buffer::new(); 2]);
        self.x.set(&[percent(x, &mut self.scratch)]);
        self.after_fill.set(&[
            r#"" fg:x=""#,
            first.format(start),
            r#"" fg:w=""#,
            second.format(weight),
            r#""/><text x=""#,
            percent(x + 2500, &mut self.scratch),
        ]);
    }
}

pub struct Pen<'a> {
    out: Pieces<'a>,
    total: u64,
    unit: String,
    /// For each depth, the heights of a box and of its label.
    rows: Vec<[Piece; 2]>,
    widths: FxHashMap<u64, Width>,
    span: Span,
    label: Piece,
    end: Piece,
}

impl<'a> Pen<'a> {
    /// `tops` are those of the rows, from the root's on. `unit` is escaped already.
    pub fn new(
        out: &'a mut dyn Write,
        total: u64,
        unit: String,
        tops: impl Iterator<Item = u32>,
    ) -> Self {
        let row = |y| [format!(r#"" y="{y}"#), format!(r#"" y="{}.5">"#, y + 10)];
        Self {
            out: Pieces::new(out),
            total,
            unit,
            rows: tops.map(|y| row(y).map(|text| Piece::of(&[&text]))).collect(),
            widths: FxHashMap::default(),
            span: Span::default(),
            label: Piece::default(),
            end: Piece::of(&["</text></g>"]),
        }
    }

    pub fn draw(&mut self, placed: &Placed, look: &Look) -> io::Result<()> {
        self.span.move_to(placed, self.total);
        let new = || Width::new(placed.weight, self.total, &self.unit);
        let width = self.widths.entry(placed.weight).or_insert_with(new);
        let [top, baseline] = &self.rows[placed.depth as usize];
        self.out.put([&look.title, &width.after_title, &self.span.x, top, &width.before_fill])?;
        self.out.put([&look.fill, &self.span.after_fill, baseline])?;
        if width.letters >= 3 {
            self.label.set(&[&look.label(width.letters)]);
            self.out.put([&self.label])?;
        }
        self.out.put([&self.end])
    }

    pub fn finish(self) -> io::Result<()> {
        self.out.finish()
    }
}
