//! `--open`: shows an output in a browser.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use bpfprof_linux::os::user::User;

/// Starts the browser. Under sudo, it runs as the user who ran sudo and never as root.
pub fn in_browser(file: &str) {
    let program = std::env::var_os("BROWSER")
        .filter(|browser| !browser.is_empty())
        .unwrap_or("xdg-open".into());
    let mut command = Command::new(&program);
    command.arg(std::path::absolute(file).unwrap_or(file.into())).process_group(0);
    if let Some(user) = User::from_sudo() {
        command.uid(user.uid).gid(user.gid).envs(user.home().map(|home| ("HOME", home)));
    }
    if let Err(error) =
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
    {
        log::info!("cannot start {} to open {file}: {error}; set BROWSER", program.display());
    }
}
