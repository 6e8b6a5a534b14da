//! The boxes of a flame graph, in the markup that inferno's script works on. inferno would first
//! sort and parse every stack as text, which costs more than recording them did.

use std::fmt::Write;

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

/// `y` is the top of the box's row, and `unit` is escaped already.
pub fn write(svg: &mut String, placed: &Placed, look: &Look, y: u32, total: u64, unit: &str) {
    let &Placed { start, weight, .. } = placed;
    let millionths = |part: u64| (part as f64 / total as f64 * 1e6).round() as u64;
    let (x, width) = (millionths(start), millionths(weight));
    let label = match (width * LETTERS / 1_000_000) as usize {
        ..3 => String::new(),
        room if look.name.len() < room => look.title.clone(),
        room => escaped(&String::from_iter(look.name.chars().take(room - 2))) + "..",
    };
    let (Look { title, fill, .. }, share) = (look, (width + 50) / 100);
    let _ = write!(
        svg,
        r#"<g><title>{title} ({} {unit}, {}.{:02}%)</title><rect x="{}" y="{y}" width="{}" height="15" fill="{fill}" fg:x="{start}" fg:w="{weight}"/><text x="{}" y="{}.5">{label}</text></g>"#,
        count(weight),
        share / 100,
        share % 100,
        Percent(x),
        Percent(width),
        Percent(x + 2500),
        y + 10,
    );
}
