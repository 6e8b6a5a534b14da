//! Lays the screen out, at any size.

use bpfprof_profile::text::{percent, printable, ratio};
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Paragraph, Row, Table, TableState, Tabs};

use super::{Screen, TABS, Tab, lists};

const HELP: &str = "\
1 to 5, Tab    the tabs
arrows, j k    move; PgUp, PgDn, Home and End too
Enter          a function's callers and callees; only this container, process or thread; zoom
Esc            back
/              search
o              order by self or by total time
w              time on the CPU, or waiting (with --off-cpu)
p, space       pause
s              save what is shown as a profile
?              these keys
q, Ctrl-C      quit";
/// A window with fewer lines than this shows no bars, and gives all its lines to the table.
const LINES_FOR_BARS: u16 = 14;

fn bar(share: f64, width: u16) -> String {
    let eighths = (share * f64::from(width) * 8.0).round() as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

impl Screen {
    pub fn draw(&mut self, frame: &mut Frame) {
        let height = frame.area().height;
        let lines = [
            u16::from(height > 5),
            if height < LINES_FOR_BARS { 0 } else { 4 },
            u16::from(height > 3),
        ];
        let [top, bars, tabs, body, bottom] = Layout::vertical([
            Length(lines[0]),
            Length(lines[1]),
            Length(lines[2]),
            Fill(1),
            Length(lines[2]),
        ])
        .areas(frame.area());
        let is_waiting = self.model.profile.recording.event.is_empty();
        let heading = if is_waiting { "sampling..." } else { &self.model.heading };
        let paused = Span::from(if self.is_paused { " paused " } else { "" }).reversed();
        frame.render_widget(Line::from(vec!["bpfprof ".bold(), paused, heading.into()]), top);

        let names = self.model.shares.iter().map(|(name, _)| name.len() + 1).max().unwrap_or(0);
        let colours =
            if self.model.value.has_waits() { [146, 140, 104, 168] } else { [215, 75, 175, 168] };
        let mode = |((name, share), colour): ((&str, Option<f64>), u8)| {
            let figure = format!("{name:<names$}{:>6} ", share.map_or("unseen".into(), percent));
            Line::from(vec![
                figure.into(),
                bar(share.unwrap_or(0.0), bars.width.saturating_sub(names as u16 + 7))
                    .fg(Color::Indexed(colour)),
            ])
        };
        frame.render_widget(
            Paragraph::new(Vec::from_iter(self.model.shares.into_iter().zip(colours).map(mode))),
            bars,
        );
        let titles = TABS.iter().map(|(tab, title)| format!("{} {title}", *tab as u8 + 1));
        frame.render_widget(
            Tabs::new(titles).select(self.tab as usize).highlight_style(Style::new().reversed()),
            tabs,
        );

        let mut status =
            Vec::from_iter(self.entered.iter().map(|(_, name)| format!("only {name}")));
        match self.tab {
            _ if self.shows_help => frame.render_widget(Paragraph::new(HELP), body),
            Tab::Flame => {
                status.push(self.flame.draw(&self.model, &self.search, body, frame.buffer_mut()))
            }
            _ => self.draw_table(frame, body),
        }
        status.extend(
            (self.is_typing || !self.search.is_empty()).then(|| format!("/{}", self.search)),
        );
        status.push(if self.message.is_empty() {
            "? for keys".into()
        } else {
            self.message.clone()
        });
        frame.render_widget(Paragraph::new(printable(&status.join("  |  "))), bottom);
    }

    fn draw_table(&mut self, frame: &mut Frame, area: Rect) {
        let (total, bar_width) = (self.model.total, if area.width < 70 { 0 } else { 10 });
        let (first, name, barred) = match (self.tab, self.trail.last()) {
            (Tab::Functions, None) => ("self", "function".into(), usize::from(self.by_total)),
            (Tab::Functions, Some(function)) => ("self", format!("around {function}"), 1),
            (Tab::Containers, _) => (self.model.owners_column(), "container".into(), 1),
            (Tab::Threads, _) => (self.model.owners_column(), "thread".into(), 1),
            _ => (self.model.owners_column(), "process".into(), 1),
        };
        let row = |item: &lists::ListItem| {
            let shares = item.weights.map(|weight| ratio(weight, total).unwrap_or(0.0));
            let [first, all] = shares.map(|share| Line::from(percent(share)).right_aligned());
            let name =
                [item.role, &self.model.names[item.name].text].join(" ").trim_start().to_owned();
            Row::new([
                first,
                all,
                bar(shares[barred], bar_width).fg(Color::Indexed(244)).into(),
                name.into(),
            ])
        };
        let header = Row::new([
            Line::from(first).right_aligned(),
            Line::from("total").right_aligned(),
            Line::default(),
            Line::from(name),
        ]);
        // Only the rows that fit on the screen are formatted.
        let lines = usize::from(area.height.saturating_sub(1)).max(1);
        let first_visible =
            self.first_visible.clamp((self.cursor + 1).saturating_sub(lines), self.cursor);
        self.first_visible = first_visible;
        let table = Table::new(
            self.items.iter().skip(first_visible).take(lines).map(row),
            [Length(6), Length(6), Length(bar_width), Fill(1)],
        );
        frame.render_stateful_widget(
            table.header(header.bold()).row_highlight_style(Style::new().reversed()),
            area,
            &mut TableState::default().with_selected(self.cursor - first_visible),
        );
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 48, ..bpfprof_profile::example::seeded() })]

    #[test]
    fn any_keys_at_any_size_leave_a_screen_that_shows_only_the_profiles_text(width in 0..90u16, height in 0..20u16, keys in "[12345jkhl/opw?aEX]{0,30}") {
        use ratatui::crossterm::event::KeyCode;
        let mut terminal = ratatui::Terminal::new(ratatui::backend::TestBackend::new(width, height)).unwrap();
        let mut screen = Screen::new(bpfprof_profile::example::mixed(), bpfprof_profile::Value::CPU);
        for (index, key) in keys.chars().enumerate() {
            screen.press(match key { 'E' => KeyCode::Enter, 'X' => KeyCode::Esc, letter => KeyCode::Char(letter) }.into());
            if index % 7 == 6 {
                screen.show(bpfprof_profile::example::profile(&[("p\x1b;a\x1b[2J;名前", 1)][..index % 2]));
            }
            let drawn = terminal.draw(|frame| screen.draw(frame)).unwrap();
            proptest::prop_assert!(drawn.buffer.content.iter().all(|cell| !cell.symbol().contains('\x1b')));
        }
    }
}
