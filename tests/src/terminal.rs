//! A program in a real pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

pub struct Terminal {
    pub child: Child,
    master: File,
    emulator: Arc<Mutex<vt100::Parser>>,
}

impl Terminal {
    pub fn start(command: &mut Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        tcsetwinsize(&master, Winsize { ws_row: 24, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 })
            .unwrap();
        let side = || ioctl_tiocgptpeer(&master, flags).unwrap();
        // SAFETY: the closure only makes system calls.
        unsafe {
            command.pre_exec(|| {
                rustix::process::setsid()?;
                Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
            });
        }
        let child = command
            .env("TERM", "xterm")
            .stdin(side())
            .stdout(side())
            .stderr(side())
            .spawn()
            .unwrap();
        let emulator = Arc::new(Mutex::new(vt100::Parser::new(24, 100, 0)));
        let (mut output, shared, mut bytes) =
            (master.try_clone().unwrap(), emulator.clone(), [0; 4096]);
        std::thread::spawn(move || {
            while let Ok(length @ 1..) = output.read(&mut bytes) {
                shared.lock().unwrap().process(&bytes[..length]);
            }
        });
        Self { child, master, emulator }
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        self.emulator.lock().unwrap().screen_mut().set_size(rows, columns);
        tcsetwinsize(
            &self.master,
            Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
        )
        .unwrap();
    }

    pub fn text(&self) -> String {
        self.emulator.lock().unwrap().screen().contents()
    }

    /// Waits until these texts are on the screen in this order, and returns the whole screen.
    #[track_caller]
    pub fn expect(&self, texts: &[&str]) -> String {
        let deadline = Instant::now() + Duration::from_secs(20);
        loop {
            let screen = self.text();
            if texts
                .iter()
                .try_fold(&screen[..], |rest, text| Some(rest.split_once(text)?.1))
                .is_some()
            {
                return screen;
            }
            assert!(Instant::now() < deadline, "{texts:?} is not on\n{screen}");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn is_restored(&self) -> bool {
        let emulator = self.emulator.lock().unwrap();
        tcgetattr(&self.master).unwrap().local_modes.contains(LocalModes::ICANON | LocalModes::ECHO)
            && !emulator.screen().alternate_screen()
            && !emulator.screen().hide_cursor()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
