//! Identifies the user who ran sudo, who owns the output files and runs the launched command.

use std::ffi::OsString;
use std::path::PathBuf;

use uzers::os::unix::UserExt;

#[derive(Clone, Debug)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub name: Option<OsString>,
}

impl User {
    /// Returns the user who ran sudo. Returns `None` unless this process is root and `SUDO_UID` and
    /// `SUDO_GID` hold the valid ids of another user.
    pub fn from_sudo() -> Option<Self> {
        let read_id =
            |variable| std::env::var(variable).ok()?.parse().ok().filter(|id| *id != u32::MAX);
        let (uid, gid) = (read_id("SUDO_UID")?, read_id("SUDO_GID")?);
        (uid != 0 && rustix::process::geteuid().is_root()).then(|| Self {
            uid,
            gid,
            name: std::env::var_os("SUDO_USER"),
        })
    }

    pub fn home(&self) -> Option<PathBuf> {
        home_of(self.uid).or_else(|| std::env::var_os("SUDO_HOME").map(PathBuf::from))
    }

    pub fn groups(&self) -> Vec<u32> {
        let groups = self.name.as_ref().and_then(|name| uzers::get_user_groups(name, self.gid));
        groups.map_or(vec![self.gid], |groups| groups.iter().map(uzers::Group::gid).collect())
    }
}

pub fn home_of(uid: u32) -> Option<PathBuf> {
    Some(uzers::get_user_by_uid(uid)?.home_dir().to_owned())
}
