//! The person behind sudo.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use uzers::os::unix::UserExt;

#[derive(Clone, Debug)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub name: Option<OsString>,
}

impl User {
    /// `None` unless we are root and someone else ran sudo.
    pub fn behind_sudo() -> Option<Self> {
        let number =
            |variable| std::env::var(variable).ok()?.parse().ok().filter(|id| *id != u32::MAX);
        let (uid, gid) = (number("SUDO_UID")?, number("SUDO_GID")?);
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

/// Whether `user`, or else we, can make files in a folder, going by its mode.
pub fn can_write(user: Option<&User>, folder: &str) -> bool {
    let allows = |user: &User| {
        let status = std::fs::metadata(folder).ok()?;
        let shift = match () {
            () if status.uid() == user.uid => 6,
            () if user.groups().contains(&status.gid()) => 3,
            () => 0,
        };
        Some(status.mode() >> shift & 3 == 3)
    };
    rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).is_ok()
        && user.is_none_or(|user| allows(user) == Some(true))
}
