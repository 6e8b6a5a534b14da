//! The terminal view of a profile: what is on screen, and what each key does to it.

mod draw;
mod flame;
mod lists;
pub mod terminal;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::widgets::TableState;

pub use lists::plain_tables;

use crate::profile::view::{self, View};
use crate::profile::{Profile, merge};
use lists::Item;

#[derive(Clone, Copy, PartialEq)]
enum Tab {
    Functions,
    Containers,
    Processes,
    Flame,
}

const TABS: [(Tab, &str); 4] = [
    (Tab::Functions, "Functions"),
    (Tab::Containers, "Containers"),
    (Tab::Processes, "Processes"),
    (Tab::Flame, "Flame graph"),
];

/// What a key asks of the caller.
pub enum Wish {
    Quit,
    Save,
    Suspend,
}

pub struct Screen {
    /// The newest profile, which waits here while the screen is paused.
    newer: Option<Profile>,
    whole: Profile,
    /// What is left of it for the container or process that was entered, and its view.
    pub shown: Profile,
    view: View,
    entered: Option<(Tab, String)>,
    /// The functions that were drilled into, the last being the one on screen.
    trail: Vec<String>,
    tab: Tab,
    items: Vec<Item>,
    table: TableState,
    flame: flame::Place,
    search: String,
    is_typing: bool,
    is_paused: bool,
    by_total: bool,
    shows_help: bool,
    pub message: String,
}

impl Screen {
    pub fn new(profile: Profile) -> Self {
        let mut screen = Self {
            newer: None,
            view: View::of(&Profile::default(), &view::Options::default()),
            whole: profile,
            shown: Profile::default(),
            entered: None,
            trail: Vec::new(),
            tab: Tab::Functions,
            items: Vec::new(),
            table: TableState::default().with_selected(0),
            flame: flame::Place::default(),
            search: String::new(),
            is_typing: false,
            is_paused: false,
            by_total: false,
            shows_help: false,
            message: String::new(),
        };
        screen.narrow();
        screen
    }

    /// Below the first row, the selection stays with its name as rows move.
    pub fn show(&mut self, profile: Profile) {
        if self.is_paused {
            return self.newer = Some(profile);
        }
        let selected = self.selected().filter(|_| self.table.selected() != Some(0)).cloned();
        self.whole = profile;
        self.narrow();
        let is_same = |it: &Item| {
            selected.as_ref().is_some_and(|old| (old.role, &old.name) == (it.role, &it.name))
        };
        self.table.select(self.items.iter().position(is_same).or(self.table.selected()));
    }

    fn selected(&self) -> Option<&Item> {
        self.items.get(self.table.selected()?)
    }

    fn narrow(&mut self) {
        let is_in = |row: &_| {
            self.entered
                .as_ref()
                .is_none_or(|(tab, name)| lists::owner(&self.whole, row, *tab) == *name)
        };
        self.shown = merge::keep(&self.whole, is_in);
        self.view = View::of(&self.shown, &view::Options::default());
        self.list();
    }

    fn list(&mut self) {
        self.items = match (self.tab, self.trail.last()) {
            (Tab::Flame, _) => Vec::new(),
            (Tab::Functions, None) => lists::functions(&self.view, self.by_total),
            (Tab::Functions, Some(function)) => lists::neighbours(&self.view, function),
            (tab, _) => lists::owners(&self.shown, tab),
        };
        let search = self.search.to_lowercase();
        self.items.retain(|item| item.name.to_lowercase().contains(&search));
    }

    fn open(&mut self, tab: Tab) {
        (self.tab, self.table) = (tab, TableState::default().with_selected(0));
        self.list();
    }

    fn enter(&mut self) {
        let Some(name) = self.selected().map(|item| item.name.clone()) else { return };
        self.search.clear();
        if self.tab == Tab::Functions {
            self.trail.push(name);
        } else {
            (self.entered, self.trail, self.flame) =
                (Some((self.tab, name)), Vec::new(), flame::Place::default());
            self.narrow();
        }
        self.open(Tab::Functions);
    }

    /// Undoes the last of: a search, a zoom, a function, a container or process.
    fn back(&mut self) {
        let went = !std::mem::take(&mut self.search).is_empty()
            || self.tab == Tab::Flame && self.flame.zoom_out()
            || self.tab == Tab::Functions && self.trail.pop().is_some();
        if !went && self.entered.take().is_some() {
            self.narrow();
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
        self.open(self.tab);
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<Wish> {
        self.message.clear();
        let (at, last) = (self.table.selected().unwrap_or(0), self.items.len().saturating_sub(1));
        let mut go = |to: usize| self.table.select(Some(to.min(last)));
        match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => {
                return Some(Wish::Quit);
            }
            KeyCode::Char('z') if key.modifiers == KeyModifiers::CONTROL => {
                return Some(Wish::Suspend);
            }
            code if self.is_typing => self.type_into_search(code),
            KeyCode::Char('q') => return Some(Wish::Quit),
            _ if std::mem::take(&mut self.shows_help) => {}
            KeyCode::Char('?') => self.shows_help = true,
            KeyCode::Char('s') => return Some(Wish::Save),
            KeyCode::Char('/') => self.is_typing = true,
            KeyCode::Char('p' | ' ') => {
                self.is_paused ^= true;
                self.newer.take().into_iter().for_each(|newer| self.show(newer));
            }
            KeyCode::Char('o') => {
                self.by_total ^= true;
                self.open(self.tab);
            }
            KeyCode::Char(digit @ '1'..='4') => self.open(TABS[digit as usize - '1' as usize].0),
            KeyCode::Tab => self.open(TABS[(self.tab as usize + 1) % TABS.len()].0),
            KeyCode::BackTab => {
                self.open(TABS[(self.tab as usize + TABS.len() - 1) % TABS.len()].0)
            }
            KeyCode::Esc | KeyCode::Backspace => self.back(),
            code if self.tab == Tab::Flame => self.flame.press(code, &self.view),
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
