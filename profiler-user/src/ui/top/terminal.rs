//! Takes over the terminal, and restores it however the process ends.

use std::io::{self, Write};

use bpfprof_linux::os::limits::Limit;
use bpfprof_linux::os::threads;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use ratatui::crossterm::{cursor, execute, terminal};
use tokio::sync::mpsc;

use super::Screen;

pub struct Terminal(std::mem::ManuallyDrop<DefaultTerminal>);

/// Restores the terminal. Errors are ignored, since after a hang-up there is nothing to restore and
/// nowhere to report it.
fn restore() {
    let _ = terminal::disable_raw_mode();
    let _ = execute!(io::stdout(), terminal::LeaveAlternateScreen, cursor::Show);
}

impl Terminal {
    pub fn take() -> io::Result<Self> {
        // The hook restores the terminal first, because a panic's message would vanish with the
        // alternate screen.
        static HOOK: std::sync::Once = std::sync::Once::new();
        HOOK.call_once(|| {
            let usual = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                restore();
                usual(panic);
            }));
        });
        let taken = Self(std::mem::ManuallyDrop::new(ratatui::Terminal::new(
            ratatui::backend::CrosstermBackend::new(io::stdout()),
        )?));
        terminal::enable_raw_mode()?;
        execute!(
            io::stdout(),
            terminal::EnterAlternateScreen,
            terminal::Clear(terminal::ClearType::All)
        )?;
        Ok(taken)
    }

    pub fn draw(&mut self, screen: &mut Screen) -> io::Result<()> {
        self.0.draw(|frame| screen.draw(frame))?;
        io::stdout().flush()
    }
}

/// This replaces ratatui's own `Drop`, which would panic if it could not print.
impl Drop for Terminal {
    fn drop(&mut self) {
        restore();
    }
}

/// Returns a channel of key presses and changes of size. It closes when the terminal does.
pub fn events() -> Result<mpsc::Receiver<Event>, Limit> {
    let (sender, events) = mpsc::channel(64);
    let thread = threads::spawn("keys", move || {
        while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {}
    });
    thread.map(|_| events).or(Err(Limit::Processes))
}
