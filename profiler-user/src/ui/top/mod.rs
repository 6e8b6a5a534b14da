//! The terminal view of a profile: what is on screen, and what each key does to it.

mod draw;
mod flame;
mod lists;
mod model;
pub mod terminal;

use bpfprof_profile::{Profile, Value};
use lists::ListItem;
pub use lists::plain_tables;
use model::ProfileIndex;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

#[derive(Clone, Copy, PartialEq)]
enum Tab {
    Functions,
    Containers,
    Processes,
    Flame,
    Threads,
}

const TABS: [(Tab, &str); 5] = [
    (Tab::Functions, "Functions"),
    (Tab::Containers, "Containers"),
    (Tab::Processes, "Processes"),
    (Tab::Flame, "Flame graph"),
    (Tab::Threads, "Threads"),
];

/// What a key asks of the caller.
pub enum ScreenAction {
    Quit,
    Save,
    Suspend,
}

pub struct Screen {
    /// The newest profile, which waits here while the screen is paused.
    newer: Option<Profile>,
    model: ProfileIndex,
    entered: Option<(Tab, String)>,
    /// The functions that were drilled into. The last is the one on screen.
    trail: Vec<String>,
    tab: Tab,
    /// The tab's rows, and those of them that match the search.
    all_items: Vec<ListItem>,
    items: Vec<ListItem>,
    /// The index in `items` of the selected row, and that of the first row on screen.
    cursor: usize,
    first_visible: usize,
    flame: flame::Selection,
    search: String,
    is_typing: bool,
    is_paused: bool,
    by_total: bool,
    shows_help: bool,
    pub message: String,
}

impl Screen {
    pub fn new(profile: Profile, value: Value) -> Self {
        let mut screen = Self {
            newer: None,
            model: ProfileIndex::new(profile, value),
            entered: None,
            trail: Vec::new(),
            tab: Tab::Functions,
            all_items: Vec::new(),
            items: Vec::new(),
            cursor: 0,
            first_visible: 0,
            flame: flame::Selection::default(),
            search: String::new(),
            is_typing: false,
            is_paused: false,
            by_total: false,
            shows_help: false,
            message: String::new(),
        };
        screen.list();
        screen
    }

    /// Shows a new profile. Unless the first row is selected, the selection follows its name as the
    /// rows move.
    pub fn show(&mut self, profile: Profile) {
        if self.is_paused {
            return self.newer = Some(profile);
        }
        self.show_by(profile, self.model.value);
    }

    fn switch_value(&mut self) {
        let value = if self.model.value == Value::CPU { Value::OFF_CPU } else { Value::CPU };
        if self.model.profile.recording.can_show(value) {
            let profile = std::mem::take(&mut self.model.profile);
            self.show_by(profile, value);
        } else {
            self.message = "waiting is not recorded; that needs --off-cpu".into();
        }
    }

    fn show_by(&mut self, profile: Profile, value: Value) {
        let selected = self.selected().filter(|_| self.cursor > 0);
        self.model = ProfileIndex::new(profile, value);
        self.model.show_only(self.entered.as_ref());
        self.list();
        let selected = selected.and_then(|(role, name)| Some((role, self.model.find(&name)?)));
        let moved_to = self.items.iter().position(|item| Some((item.role, item.name)) == selected);
        self.cursor = moved_to.unwrap_or(self.cursor).min(self.items.len().saturating_sub(1));
    }

    /// Returns the profile, filtered to the container or process that the user has entered.
    pub fn shown(&self) -> Profile {
        self.model.shown()
    }

    /// The selected row's role and name.
    fn selected(&self) -> Option<(&'static str, String)> {
        self.items
            .get(self.cursor)
            .map(|item| (item.role, self.model.names[item.name].text.clone()))
    }

    fn list(&mut self) {
        self.all_items = match (self.tab, self.trail.last()) {
            (Tab::Flame, _) => Vec::new(),
            (Tab::Functions, None) => lists::functions(&self.model, self.by_total),
            (Tab::Functions, Some(function)) => lists::neighbours(&self.model, function),
            (tab, _) => lists::owners(&self.model, tab),
        };
        self.apply_search();
    }

    fn apply_search(&mut self) {
        let search = self.search.to_lowercase();
        let matches = |item: &&ListItem| {
            search.is_empty() || self.model.names[item.name].lowercase.contains(&search)
        };
        self.items = self.all_items.iter().filter(matches).copied().collect();
    }

    fn open(&mut self, tab: Tab) {
        (self.tab, self.cursor) = (tab, 0);
        self.list();
    }

    fn enter(&mut self) {
        let Some((_, name)) = self.selected() else { return };
        self.search.clear();
        if self.tab == Tab::Functions {
            self.trail.push(name);
        } else {
            (self.entered, self.trail, self.flame) =
                (Some((self.tab, name)), Vec::new(), flame::Selection::default());
            self.model.show_only(self.entered.as_ref());
        }
        self.open(Tab::Functions);
    }

    /// Undoes one step: the search if there is one, or else the zoom, the function, or the
    /// container or process.
    fn back(&mut self) {
        let went = !std::mem::take(&mut self.search).is_empty()
            || self.tab == Tab::Flame && self.flame.zoom_out()
            || self.tab == Tab::Functions && self.trail.pop().is_some();
        if !went && self.entered.take().is_some() {
            self.model.show_only(None);
        }
        self.open(self.tab);
    }

    fn type_into_search(&mut self, key: KeyCode) {
        match key {
            KeyCode::Char(letter) if self.search.len() < 200 => self.search.push(letter),
            KeyCode::Backspace => drop(self.search.pop()),
            KeyCode::Esc => (self.is_typing, self.search) = (false, String::new()),
            KeyCode::Enter => self.is_typing = false,
            _ => {}
        }
        self.cursor = 0;
        self.apply_search();
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<ScreenAction> {
        self.message.clear();
        let (at, last) = (self.cursor, self.items.len().saturating_sub(1));
        let mut go = |to: usize| self.cursor = to.min(last);
        match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => {
                return Some(ScreenAction::Quit);
            }
            KeyCode::Char('z') if key.modifiers == KeyModifiers::CONTROL => {
                return Some(ScreenAction::Suspend);
            }
            code if self.is_typing => self.type_into_search(code),
            KeyCode::Char('q') => return Some(ScreenAction::Quit),
            _ if std::mem::take(&mut self.shows_help) => {}
            KeyCode::Char('?') => self.shows_help = true,
            KeyCode::Char('s') => return Some(ScreenAction::Save),
            KeyCode::Char('/') => self.is_typing = true,
            KeyCode::Char('p' | ' ') => {
                self.is_paused ^= true;
                self.newer.take().into_iter().for_each(|newer| self.show(newer));
            }
            KeyCode::Char('w') => self.switch_value(),
            KeyCode::Char('o') => {
                self.by_total ^= true;
                self.open(self.tab);
            }
            KeyCode::Char(digit @ '1'..='5') => self.open(TABS[digit as usize - '1' as usize].0),
            KeyCode::Tab => self.open(TABS[(self.tab as usize + 1) % TABS.len()].0),
            KeyCode::BackTab => {
                self.open(TABS[(self.tab as usize + TABS.len() - 1) % TABS.len()].0)
            }
            KeyCode::Esc | KeyCode::Backspace => self.back(),
            code if self.tab == Tab::Flame => self.flame.press(code, &self.model),
            KeyCode::Up | KeyCode::Char('k') => go(at.saturating_sub(1)),
            KeyCode::Down | KeyCode::Char('j') => go(at + 1),
            KeyCode::PageUp => go(at.saturating_sub(20)),
            KeyCode::PageDown => go(at + 20),
            KeyCode::Home => go(0),
            KeyCode::End => go(last),
            KeyCode::Enter | KeyCode::Right => self.enter(),
            KeyCode::Left => self.back(),
            _ => {}
        }
        None
    }
}
