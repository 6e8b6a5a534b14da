//! The flame graph tab, drawn downwards.

use bpfprof_profile::flame::FlameBox;
use bpfprof_profile::text::percent_of;
use bpfprof_profile::view::{FoldedStacks, Frame, FrameKind};
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style};

use super::model::ProfileIndex;

/// The selected box. It is identified by the frames from the root to it, so that it survives a
/// refresh.
#[derive(Default)]
pub struct Selection {
    path: Vec<Frame>,
    /// The depth of the box that fills the width.
    zoom: usize,
}

fn children<'a>(all: &'a [FlameBox], parent: &FlameBox) -> impl Iterator<Item = &'a FlameBox> {
    let (depth, within) = (parent.depth + 1, parent.start..parent.start + parent.weight);
    all.iter().filter(move |placed| placed.depth == depth && within.contains(&placed.start))
}

impl Selection {
    /// Returns the boxes along the selected path, from the root, as far as they still exist.
    fn follow<'a>(&self, all: &'a [FlameBox], view: &FoldedStacks) -> Vec<&'a FlameBox> {
        let mut boxes = vec![&all[0]];
        for frame in &self.path {
            let is_next =
                |placed: &&FlameBox| placed.frame.is_some_and(|id| view.frames[id] == *frame);
            let Some(next) = children(all, boxes[boxes.len() - 1]).find(is_next) else { break };
            boxes.push(next);
        }
        boxes
    }

    pub fn zoom_out(&mut self) -> bool {
        std::mem::take(&mut self.zoom) > 0
    }

    pub fn press(&mut self, key: KeyCode, model: &ProfileIndex) {
        let (all, view) = (model.boxes(), &model.view);
        let mut boxes = self.follow(all, view);
        let (depth, here) = (boxes.len() - 1, boxes[boxes.len() - 1]);
        let siblings = || children(all, boxes[depth.saturating_sub(1)]).filter(|_| depth > 0);
        let (kept, next) = match key {
            KeyCode::Up | KeyCode::Char('k') => (depth.max(1), None),
            KeyCode::Down | KeyCode::Char('j') => {
                (depth + 1, children(all, here).max_by_key(|child| child.weight))
            }
            KeyCode::Left | KeyCode::Char('h') => (
                depth,
                siblings().filter(|sibling| sibling.start < here.start).last().or(Some(here)),
            ),
            KeyCode::Right | KeyCode::Char('l') => {
                (depth, siblings().find(|sibling| sibling.start > here.start).or(Some(here)))
            }
            KeyCode::Enter => return self.zoom = depth,
            _ => return,
        };
        boxes.truncate(kept);
        boxes.extend(next);
        self.path =
            boxes.iter().filter_map(|placed| Some(view.frames[placed.frame?].clone())).collect();
        self.zoom = self.zoom.min(self.path.len());
    }

    /// Draws the graph, and returns a status line about the selected box.
    pub fn draw(
        &self,
        model: &ProfileIndex,
        search: &str,
        area: Rect,
        buffer: &mut Buffer,
    ) -> String {
        let (all, view, search) = (model.boxes(), &model.view, search.to_lowercase());
        let boxes = self.follow(all, view);
        let (zoomed, selected) = (boxes[self.zoom.min(boxes.len() - 1)], boxes[boxes.len() - 1]);
        let name =
            |placed: &FlameBox| placed.frame.map_or("all".into(), |id| view.frames[id].folded());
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
            .filter(|(_, placed)| (top..top + u32::from(area.height)).contains(&placed.depth))
        {
            let (x, width) =
                (column(it.start), usize::from(column(it.start + it.weight) - column(it.start)));
            if width == 0 {
                continue;
            }
            // Two shades of each hue keep neighboring boxes apart.
            let shades = match it.frame.map_or(FrameKind::Group, |id| view.frames[id].kind) {
                _ if !search.is_empty() && name(it).to_lowercase().contains(&search) => [141, 147],
                FrameKind::User => [215, 222],
                FrameKind::Inlined => [228, 229],
                FrameKind::Managed => [79, 115],
                FrameKind::Kernel => [75, 117],
                FrameKind::Interrupt => [175, 218],
                FrameKind::Group => [250, 253],
                FrameKind::Gap => [209, 210],
                FrameKind::Waiting => [146, 189],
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
        format!("{} {}", percent_of(selected.weight, model.total), name(selected))
    }
}
