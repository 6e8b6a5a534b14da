//! `--open`.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use crate::target::User;

/// Never as root under sudo: a browser is not for that.
pub fn in_browser(file: &str) {
    let program =
        std::env::var_os("BROWSER").filter(|it| !it.is_empty()).unwrap_or("xdg-open".into());
    let mut command = Command::new(&program);
    command.arg(std::path::absolute(file).unwrap_or(file.into())).process_group(0);
    if let Some(user) = User::behind_sudo() {
        command.uid(user.uid).gid(user.gid).envs(user.home().map(|home| ("HOME", home)));
    }
    if let Err(error) =
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
    {
        log::info!("cannot start {} to open {file}: {error}; set BROWSER", program.display());
    }
}
