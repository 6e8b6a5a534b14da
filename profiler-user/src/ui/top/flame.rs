//! The flame graph tab, drawn downwards.

use bpfprof_profile::flame::Placed;
use bpfprof_profile::text::percent;
use bpfprof_profile::text::ratio;
use bpfprof_profile::view::{Frame, Kind, View};
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style};

use super::model::Model;

/// The selected box, by the frames from the root to it, which outlast a refresh.
#[derive(Default)]
pub struct Place {
    path: Vec<Frame>,
    /// The depth of the box that fills the width.
    zoom: usize,
}

fn children<'a>(all: &'a [Placed], parent: &Placed) -> impl Iterator<Item = &'a Placed> {
    let (depth, within) = (parent.depth + 1, parent.start..parent.start + parent.weight);
    all.iter().filter(move |it| it.depth == depth && within.contains(&it.start))
}

impl Place {
    /// The boxes along the path, from the root, as far as they are still there.
    fn follow<'a>(&self, all: &'a [Placed], view: &View) -> Vec<&'a Placed> {
        let mut boxes = vec![&all[0]];
        for frame in &self.path {
            let is_next = |it: &&Placed| it.frame.is_some_and(|id| view.frames[id] == *frame);
            let Some(next) = children(all, boxes[boxes.len() - 1]).find(is_next) else { break };
            boxes.push(next);
        }
        boxes
    }

    pub fn zoom_out(&mut self) -> bool {
        std::mem::take(&mut self.zoom) > 0
    }

    pub fn press(&mut self, key: KeyCode, model: &Model) {
        let (all, view) = (model.boxes(), &model.view);
        let mut boxes = self.follow(all, view);
        let (depth, here) = (boxes.len() - 1, boxes[boxes.len() - 1]);
        let siblings = || children(all, boxes[depth.saturating_sub(1)]).filter(|_| depth > 0);
        let (kept, next) = match key {
            KeyCode::Up | KeyCode::Char('k') => (depth.max(1), None),
            KeyCode::Down | KeyCode::Char('j') => {
                (depth + 1, children(all, here).max_by_key(|it| it.weight))
            }
            KeyCode::Left | KeyCode::Char('h') => {
                (depth, siblings().filter(|it| it.start < here.start).last().or(Some(here)))
            }
            KeyCode::Right | KeyCode::Char('l') => {
                (depth, siblings().find(|it| it.start > here.start).or(Some(here)))
            }
            KeyCode::Enter => return self.zoom = depth,
            _ => return,
        };
        boxes.truncate(kept);
        boxes.extend(next);
        self.path = boxes.iter().filter_map(|it| Some(view.frames[it.frame?].clone())).collect();
        self.zoom = self.zoom.min(self.path.len());
    }

    /// Returns a line about the selected box.
    pub fn draw(&self, model: &Model, search: &str, area: Rect, buffer: &mut Buffer) -> String {
        let (all, view, search) = (model.boxes(), &model.view, search.to_lowercase());
        let boxes = self.follow(all, view);
        let (zoomed, selected) = (boxes[self.zoom.min(boxes.len() - 1)], boxes[boxes.len() - 1]);
        let name = |it: &Placed| it.frame.map_or("all".into(), |id| view.frames[id].folded());
        let top = (selected.depth + 1).saturating_sub(area.height.into()).max(zoomed.depth);
        let column = |at: u64| {
            (at.saturating_sub(zoomed.start).min(zoomed.weight) as f64
                / zoomed.weight.max(1) as f64
                * f64::from(area.width))
            .round() as u16
        };
        for (index, it) in all
            .iter()
            .enumerate()
            .filter(|(_, it)| (top..top + u32::from(area.height)).contains(&it.depth))
        {
            let (x, width) =
                (column(it.start), usize::from(column(it.start + it.weight) - column(it.start)));
            if width == 0 {
                continue;
            }
            // Two shades of each hue keep neighbours apart.
            let shades = match it.frame.map_or(Kind::Group, |id| view.frames[id].kind) {
                _ if !search.is_empty() && name(it).to_lowercase().contains(&search) => [141, 147],
                Kind::User => [215, 222],
                Kind::Inlined => [228, 229],
                Kind::Managed => [79, 115],
                Kind::Kernel => [75, 117],
                Kind::Interrupt => [175, 218],
                Kind::Group => [250, 253],
                Kind::Gap => [209, 210],
            };
            let style = Style::new().fg(Color::Indexed(16)).bg(Color::Indexed(shades[index % 2]));
            let style = if it == selected { Style::new().reversed().bold() } else { style };
            buffer.set_stringn(
                area.x + x,
                area.y + (it.depth - top) as u16,
                format!("|{:width$}", name(it)),
                width,
                style,
            );
        }
        format!(
            "{} {}",
            percent(ratio(selected.weight, model.total).unwrap_or(0.0)),
            name(selected)
        )
    }
}
