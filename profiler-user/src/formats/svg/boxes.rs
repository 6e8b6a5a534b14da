//! The boxes of a flame graph, in the markup that inferno's script works on. inferno would first
//! sort and parse every stack as text, which costs more than recording them did.

use crate::profile::flame::Placed;
use crate::profile::text::count;

/// Of the whole width, until the script has measured the window.
const LETTERS: u64 = 161;

pub fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// How one frame is drawn, wherever it is.
pub struct Look {
    name: String,
    title: String,
    fill: String,
}

impl Look {
    pub fn new(name: String, [red, green, blue]: [u8; 3]) -> Self {
        Self { title: escaped(&name), name, fill: format!("rgb({red},{green},{blue})") }
    }
}

/// Millionths, as a percentage. Formatting floats would take most of the time.
struct Percent(u64);

impl std::fmt::Display for Percent {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}.{:04}%", self.0 / 10_000, self.0 % 10_000)
    }
}

/// The markup that depends only on where a box starts and ends, which a tower's boxes share.
struct Span {
    start: u64,
    weight: u64,
    letters: usize,
    after_title: String,
    after_y: String,
    after_fill: String,
}

impl Span {
    fn new(start: u64, weight: u64, total: u64, unit: &str) -> Self {
        let millionths = |part: u64| (part as f64 / total as f64 * 1e6).round() as u64;
        let (x, width) = (millionths(start), millionths(weight));
        let share = (width + 50) / 100;
        Self {
            start,
            weight,
            letters: (width * LETTERS / 1_000_000) as usize,
            after_title: format!(
                r#" ({} {unit}, {}.{:02}%)</title><rect x="{}" y=""#,
                count(weight),
                share / 100,
                share % 100,
                Percent(x)
            ),
            after_y: format!(r#"" width="{}" height="15" fill=""#, Percent(width)),
            after_fill: format!(
                r#"" fg:x="{start}" fg:w="{weight}"/><text x="{}" y=""#,
                Percent(x + 2500)
            ),
        }
    }
}

pub struct Pen {
    total: u64,
    unit: String,
    span: Span,
}

impl Pen {
    /// `unit` is escaped already.
    pub fn new(total: u64, unit: String) -> Self {
        Self { span: Span::new(0, total, total, &unit), total, unit }
    }

    /// `y` is the top of the box's row.
    pub fn draw(&mut self, svg: &mut String, placed: &Placed, look: &Look, y: u32) {
        if (placed.start, placed.weight) != (self.span.start, self.span.weight) {
            self.span = Span::new(placed.start, placed.weight, self.total, &self.unit);
        }
        let Span { letters, after_title, after_y, after_fill, .. } = &self.span;
        let label = match *letters {
            ..3 => String::new(),
            room if look.name.len() < room => look.title.clone(),
            room => escaped(&String::from_iter(look.name.chars().take(room - 2))) + "..",
        };
        let [mut top, mut baseline] = [itoa::Buffer::new(); 2];
        svg.extend(["<g><title>", &look.title, after_title, top.format(y), after_y, &look.fill]);
        svg.extend([after_fill, baseline.format(y + 10), r#".5">"#, &label, "</text></g>"]);
    }
}
