//! The boxes of a flame graph, in the markup that inferno's script works on. inferno would first
//! sort and parse every stack as text, which costs more than recording them did.

use std::fmt::Write;

use crate::profile::Id;
use crate::profile::text::count;
use crate::profile::view::{Frame, View};

/// Narrower frames are left out, as a share of the whole.
const MIN_WIDTH: f64 = 0.0001;
/// Of the whole width, until the script has measured the window.
const LETTERS: u64 = 161;

#[derive(Debug, PartialEq)]
pub struct Placed {
    /// `None` for the root.
    pub frame: Option<Id<Frame>>,
    pub depth: u32,
    pub start: u64,
    pub weight: u64,
}

/// Neighbours are in the order of their names. Own time comes before callees.
pub fn place(view: &View) -> Vec<Placed> {
    let mut by_name = Vec::from_iter(view.frames.with_ids());
    by_name.sort_by_key(|(_, frame)| (&frame.name, frame.kind as u8));
    let mut ranks = vec![0; by_name.len()];
    by_name.iter().enumerate().for_each(|(rank, (id, _))| ranks[id.index()] = rank as u32);

    let least = (view.total() as f64 * MIN_WIDTH) as u64;
    let mut placed = vec![Placed { frame: None, depth: 0, start: 0, weight: view.total() }];
    // Each stack with the rank of its frame at the depth that is being sorted.
    let mut stacks = Vec::from_iter(view.stacks.iter().map(|stack| (None, stack)));
    let mut groups = vec![(0, 0, &mut stacks[..])];
    while let Some((depth, mut start, group)) = groups.pop() {
        for (rank, (frames, _)) in group.iter_mut() {
            let frame =
                if view.reverse { frames.iter().nth_back(depth) } else { frames.get(depth) };
            *rank = frame.map(|id| ranks[id.index()]);
        }
        group.sort_unstable_by_key(|(rank, _)| *rank);
        for part in group.chunk_by_mut(|a, b| a.0 == b.0) {
            let weight = part.iter().map(|(_, (_, weight))| weight).sum();
            if let Some(rank) = part[0].0.filter(|_| weight >= least) {
                let frame = Some(by_name[rank as usize].0);
                placed.push(Placed { frame, depth: depth as u32 + 1, start, weight });
                groups.push((depth + 1, start, part));
            }
            start += weight;
        }
    }
    placed
}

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

#[test]
fn each_box_stands_on_its_caller_and_narrow_ones_are_left_out() {
    let stacks = [("p;b;c", 30_000), ("p;b", 10_000), ("p;a", 20_000), ("p;a;thin", 1)];
    let view = View::of(&crate::profile::example::profile(&stacks), &Default::default());
    let said = |it: Placed| {
        let name = it.frame.map_or("all", |id| &view.frames[id].name);
        (name, it.depth, it.start, it.weight)
    };
    assert_eq!(
        Vec::from_iter(place(&view).into_iter().map(said)),
        [
            ("all", 0, 0, 60_001),
            ("p", 1, 0, 60_001),
            ("a", 2, 0, 20_001),
            ("b", 2, 20_001, 40_000),
            ("c", 3, 30_001, 30_000)
        ]
    );
}
