//! Finds the folders in which container engines keep their state: the default ones, and those that
//! configuration files or the daemons' command lines name.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::errors::StateError;
use super::state_dir::{FsRoot, StateDir, StateReader, Trust};
use super::state_file::StateFormat;
use crate::os::user::home_of;
use crate::procfs;

const DEFAULT_STATE_DIRS: [&str; 9] = [
    "/var/lib/docker",
    "/var/snap/docker/common/var-lib-docker",
    "/var/lib/containers/storage",
    "/run/containers/storage",
    "/run/containerd",
    "/run/k3s/containerd",
    "/run/k0s/containerd",
    "/var/snap/microk8s/common/run/containerd",
    "/run/runc",
];

const SYSTEM_CONFIG_FILES: [&str; 6] = [
    "/etc/docker/daemon.json",
    "/var/snap/docker/current/config/daemon.json",
    "/etc/containers/storage.conf",
    "/usr/share/containers/storage.conf",
    "/etc/containerd/config.toml",
    "/etc/crio/crio.conf",
];
const CRIO_DROP_IN_DIR: &str = "/etc/crio/crio.conf.d";

/// The configuration keys that name a state folder in Docker, containers/storage, containerd and
/// CRI-O, as JSON pointers.
const STATE_DIR_KEYS: [&str; 7] = [
    "/data-root",
    "/graph",
    "/storage/graphroot",
    "/storage/runroot",
    "/state",
    "/crio/root",
    "/crio/runroot",
];
/// The key in the system's `storage.conf` that moves the state folder of every rootless user.
const ROOTLESS_KEY: &str = "/storage/rootless_storage_path";

/// The processes whose command lines may name a state folder. Podman has no daemon, but the conmon
/// process of each container has Podman's options among its own.
const DAEMON_NAMES: [&str; 4] = ["dockerd", "containerd", "crio", "conmon"];
const STATE_DIR_OPTIONS: [&str; 5] = ["--data-root", "--graph", "--root", "--runroot", "--state"];
const CONFIG_FILE_OPTIONS: [&str; 2] = ["--config-file", "--config"];

/// Whether a state folder may exist under this root. The host's root needs a scan of its own only if
/// it is reachable and is not the same directory as ours.
pub fn needs_scan(fs_root: FsRoot) -> bool {
    fs_root == FsRoot::Own || fs_root.path().exists() && !is_same_dir(fs_root.path(), "/")
}

fn is_same_dir(first: impl AsRef<Path>, second: impl AsRef<Path>) -> bool {
    match (std::fs::metadata(first), std::fs::metadata(second)) {
        (Ok(first), Ok(second)) => (first.dev(), first.ino()) == (second.dev(), second.ino()),
        _ => false,
    }
}

/// Returns the strings at these JSON pointers in a JSON or TOML configuration file.
fn config_values(reader: &StateReader, file: &Path, keys: &[&str]) -> Vec<String> {
    let text = reader.find_file(file).and_then(|(path_fd, _)| reader.read_text(&path_fd));
    let Some(text) = text.filter(|text| !text.is_empty()) else { return Vec::new() };
    let parsed = match file.extension().is_some_and(|extension| extension == "json") {
        true => serde_json::from_str(&text).or(Err(StateError::Malformed)),
        false => toml::from_str(&text).or(Err(StateError::Malformed)),
    };
    let config: Value = parsed.inspect_err(|error| reader.errors.count(*error)).unwrap_or_default();
    keys.iter().filter_map(|key| Some(config.pointer(key)?.as_str()?.to_owned())).collect()
}

fn state_dirs(
    trust: Trust,
    fs_root: FsRoot,
    paths: impl Iterator<Item = PathBuf>,
) -> Vec<StateDir> {
    paths.filter(|path| path.is_absolute()).map(|path| StateDir { trust, fs_root, path }).collect()
}

pub fn default_dirs(fs_root: FsRoot) -> Vec<StateDir> {
    state_dirs(Trust::System, fs_root, DEFAULT_STATE_DIRS.into_iter().map(PathBuf::from))
}

/// Returns the state folders that the system's configuration files name.
pub fn configured_dirs(reader: &StateReader, fs_root: FsRoot) -> Vec<StateDir> {
    let drop_ins = reader.list_dir(CRIO_DROP_IN_DIR.as_ref());
    let files = SYSTEM_CONFIG_FILES.map(PathBuf::from).into_iter().chain(drop_ins);
    let paths = files.flat_map(|file| config_values(reader, &file, &STATE_DIR_KEYS));
    state_dirs(Trust::System, fs_root, paths.map(PathBuf::from))
}

/// Returns the uids of the users who are logged in, and so may be running rootless containers.
pub fn logged_in_users(reader: &StateReader) -> Vec<u32> {
    let entries = reader.list_dir("/run/user".as_ref());
    // An entry whose name is not a number belongs to no user.
    entries.iter().filter_map(|entry| entry.file_name()?.to_str()?.parse().ok()).collect()
}

/// Returns the default and the configured state folders of one user's rootless engines.
pub fn user_dirs(system_reader: &StateReader, fs_root: FsRoot, uid: u32) -> Vec<StateDir> {
    let trust = if uid == 0 { Trust::System } else { Trust::User(uid) };
    let run_dir = PathBuf::from(format!("/run/user/{uid}"));
    let mut paths = vec![run_dir.join("containers"), run_dir.join("runc")];
    let user_reader = StateReader::open(fs_root, trust, system_reader.errors);
    if let Some((home, user_reader)) = home_of(uid).zip(user_reader) {
        let defaults = [".local/share/containers/storage", ".local/share/docker"];
        paths.extend(defaults.map(|relative| home.join(relative)));
        let user_config_files = [".config/containers/storage.conf", ".config/docker/daemon.json"];
        let from_user_config = (user_config_files.iter())
            .flat_map(|file| config_values(&user_reader, &home.join(file), &STATE_DIR_KEYS));
        let from_system_config = (SYSTEM_CONFIG_FILES.iter())
            .flat_map(|file| config_values(system_reader, file.as_ref(), &[ROOTLESS_KEY]));
        let name =
            uzers::get_user_by_uid(uid).map(|user| user.name().to_owned()).unwrap_or_default();
        let variables = [
            ("HOME", home.to_string_lossy()),
            ("USER", name.to_string_lossy()),
            ("UID", uid.to_string().into()),
        ];
        let expand_variables = |path: String| {
            variables.iter().fold(path, |path, (name, value)| {
                path.replace(&format!("${{{name}}}"), value).replace(&format!("${name}"), value)
            })
        };
        let configured =
            from_user_config.chain(from_system_config).filter(|path| path.len() <= 4096);
        paths.extend(configured.map(expand_variables).map(PathBuf::from));
    }
    state_dirs(trust, fs_root, paths.into_iter())
}

/// Returns the state folders that the running daemons name on their command lines, directly or
/// through a configuration file.
///
/// Any process can take a daemon's name. So a process is believed only if it runs as root and has
/// `fs_root` as its own root directory, which no process in a container does.
pub fn daemon_dirs(reader: &StateReader, fs_root: FsRoot) -> Vec<StateDir> {
    let is_daemon = |pid: &u32| {
        procfs::read(&format!("/proc/{pid}/comm"))
            .is_some_and(|name| DAEMON_NAMES.contains(&name.trim_end()))
            && procfs::status(pid, "Uid")
                .is_some_and(|ids| ids.split_whitespace().all(|id| id == "0"))
            && is_same_dir(format!("/proc/{pid}/root/"), fs_root.path())
    };
    let daemons = procfs::pids().into_iter().filter(is_daemon);
    let command_lines = daemons.filter_map(|pid| procfs::read(&format!("/proc/{pid}/cmdline")));
    let paths = command_lines.flat_map(|command_line| {
        let config_files = option_values(&command_line, &CONFIG_FILE_OPTIONS).into_iter();
        let configured =
            config_files.flat_map(|file| config_values(reader, file.as_ref(), &STATE_DIR_KEYS));
        option_values(&command_line, &STATE_DIR_OPTIONS).into_iter().chain(configured)
    });
    state_dirs(Trust::System, fs_root, paths.map(PathBuf::from))
}

/// Returns the values of `options` in the contents of a `/proc/PID/cmdline`. conmon has each of
/// Podman's words after an `--exit-command-arg`, so those markers are skipped.
fn option_values(command_line: &str, options: &[&str]) -> Vec<String> {
    let words = command_line.split('\0').filter(|word| *word != "--exit-command-arg");
    let words = Vec::from_iter(
        words.flat_map(|word| word.splitn(if word.starts_with('-') { 2 } else { 1 }, '=')),
    );
    words
        .windows(2)
        .filter(|pair| options.contains(&pair[0]))
        .map(|pair| pair[1].to_owned())
        .collect()
}

/// Lists the paths under `dir` at which any engine would keep a state file, each with the format of
/// that file. The files need not exist.
pub fn candidate_files<'a>(
    reader: &'a StateReader,
    dir: &Path,
) -> impl Iterator<Item = (PathBuf, StateFormat)> + 'a {
    let files_under = |child: PathBuf| -> Box<dyn Iterator<Item = (PathBuf, StateFormat)>> {
        let name = child.file_name().unwrap_or_default().to_string_lossy();
        if name.ends_with("-containers") {
            let lists = ["containers.json", "volatile-containers.json"];
            Box::new(
                lists.map(|list| (child.join(list), StateFormat::ContainersStorage)).into_iter(),
            )
        } else if name == "containers" {
            let containers = reader.list_dir(&child).into_iter();
            Box::new(containers.map(|folder| (folder.join("config.v2.json"), StateFormat::Docker)))
        } else if name == "io.containerd.runtime.v2.task" {
            let namespaces = reader.list_dir(&child).into_iter();
            let bundles = namespaces.flat_map(|namespace| reader.list_dir(&namespace));
            Box::new(bundles.map(|bundle| (bundle.join("config.json"), StateFormat::Containerd)))
        } else {
            Box::new(std::iter::empty())
        }
    };
    let candidates = reader.list_dir(dir).into_iter().flat_map(move |child| {
        [(child.join("state.json"), StateFormat::Runc)].into_iter().chain(files_under(child))
    });
    candidates.take(reader.trust.limits().dir_entries)
}

#[test]
fn an_options_value_follows_it_or_an_equals_sign() {
    let line = "dockerd\0--data-root=/a=b\0-D\0--exit-command-arg\0--root\0--exit-command-arg\0/c\0--graph";
    assert_eq!(option_values(line, &STATE_DIR_OPTIONS), ["/a=b", "/c"]);
}
