//! Where the runtimes keep their state: in the usual folders, and wherever their settings or their
//! daemons' options have moved it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::root::{Root, Top, Tree, Trust};
use super::state::Layout;
use crate::target::procfs;
use crate::target::user::home_of;

const SYSTEM_ROOTS: [&str; 9] = [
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

const SYSTEM_SETTINGS: [&str; 6] = [
    "/etc/docker/daemon.json",
    "/var/snap/docker/current/config/daemon.json",
    "/etc/containers/storage.conf",
    "/usr/share/containers/storage.conf",
    "/etc/containerd/config.toml",
    "/etc/crio/crio.conf",
];
const CRIO_SETTINGS_FOLDER: &str = "/etc/crio/crio.conf.d";

/// The settings that name a root: Docker's, those of containers/storage, containerd's and CRI-O's.
const ROOT_KEYS: [&str; 7] = [
    "/data-root",
    "/graph",
    "/storage/graphroot",
    "/storage/runroot",
    "/state",
    "/crio/root",
    "/crio/runroot",
];
/// In the system's `storage.conf`, for every user.
const ROOTLESS_KEY: &str = "/storage/rootless_storage_path";

/// Podman has no daemon, but each container's conmon has Podman's options among its own.
const DAEMONS: [&str; 4] = ["dockerd", "containerd", "crio", "conmon"];
const ROOT_OPTIONS: [&str; 5] = ["--data-root", "--graph", "--root", "--runroot", "--state"];
const SETTINGS_OPTIONS: [&str; 2] = ["--config-file", "--config"];

fn identity(path: impl AsRef<Path>) -> Option<(u64, u64)> {
    std::fs::metadata(path).ok().map(|it| (it.dev(), it.ino()))
}

/// Whether the top has anything that our own root does not.
pub fn is_worth_reading(top: Top) -> bool {
    top == Top::Own || identity(top.path()).is_some_and(|host| Some(host) != identity("/"))
}

/// The values of these keys in a JSON or TOML file.
fn settings(tree: &Tree, file: &Path, keys: &[&str]) -> Vec<String> {
    let text = tree.file(file).and_then(|(located, _)| tree.read(&located)).unwrap_or_default();
    let all: Value = match file.extension().is_some_and(|extension| extension == "json") {
        true => serde_json::from_str(&text).unwrap_or_default(),
        false if text.is_empty() => Value::Null,
        false => toml::from_str(&text).unwrap_or_default(),
    };
    keys.iter().filter_map(|key| Some(all.pointer(key)?.as_str()?.to_owned())).collect()
}

fn roots(trust: Trust, top: Top, folders: impl Iterator<Item = PathBuf>) -> Vec<Root> {
    folders
        .filter(|folder| folder.is_absolute())
        .map(|folder| Root { trust, top, folder })
        .collect()
}

pub fn usual_roots(top: Top) -> Vec<Root> {
    roots(Trust::System, top, SYSTEM_ROOTS.into_iter().map(PathBuf::from))
}

pub fn roots_in_settings(tree: &Tree, top: Top) -> Vec<Root> {
    let files = SYSTEM_SETTINGS
        .map(PathBuf::from)
        .into_iter()
        .chain(tree.children(CRIO_SETTINGS_FOLDER.as_ref()));
    roots(
        Trust::System,
        top,
        files.flat_map(|file| settings(tree, &file, &ROOT_KEYS)).map(PathBuf::from),
    )
}

/// The users who are logged in, and so may have containers running.
pub fn users(tree: &Tree) -> Vec<u32> {
    let sessions = tree.children("/run/user".as_ref());
    sessions.iter().filter_map(|session| session.file_name()?.to_str()?.parse().ok()).collect()
}

fn trust_in(uid: u32) -> Trust {
    if uid == 0 { Trust::System } else { Trust::User(uid) }
}

pub fn roots_of_user(system: &Tree, top: Top, uid: u32) -> Vec<Root> {
    let (trust, session) = (trust_in(uid), PathBuf::from(format!("/run/user/{uid}")));
    let mut folders = vec![session.join("containers"), session.join("runc")];
    if let Some((home, tree)) = home_of(uid).zip(Tree::open(top, trust)) {
        folders.extend(
            [".local/share/containers/storage", ".local/share/docker"].map(|it| home.join(it)),
        );
        let own = [".config/containers/storage.conf", ".config/docker/daemon.json"];
        let own = own.iter().flat_map(|file| settings(&tree, &home.join(file), &ROOT_KEYS));
        let for_all = SYSTEM_SETTINGS
            .iter()
            .flat_map(|file| settings(system, file.as_ref(), &[ROOTLESS_KEY]));
        let name =
            uzers::get_user_by_uid(uid).map(|user| user.name().to_owned()).unwrap_or_default();
        let values = [
            ("HOME", home.to_string_lossy()),
            ("USER", name.to_string_lossy()),
            ("UID", uid.to_string().into()),
        ];
        let expand = |path: String| {
            values.iter().fold(path, |path, (name, value)| {
                path.replace(&format!("${{{name}}}"), value).replace(&format!("${name}"), value)
            })
        };
        folders.extend(
            own.chain(for_all).filter(|path| path.len() <= 4096).map(expand).map(PathBuf::from),
        );
    }
    roots(trust, top, folders.into_iter())
}

/// Any process can take a daemon's name. One counts if it is root's and sees the top as its own root,
/// which nothing in a container does.
pub fn roots_of_daemons(tree: &Tree, top: Top) -> Vec<Root> {
    let is_daemon = |pid: &u32| {
        procfs::read(&format!("/proc/{pid}/comm"))
            .is_some_and(|name| DAEMONS.contains(&name.trim_end()))
            && procfs::status(pid, "Uid")
                .is_some_and(|ids| ids.split_whitespace().all(|id| id == "0"))
            && identity(format!("/proc/{pid}/root/")) == identity(top.path())
    };
    let daemons = procfs::pids().into_iter().filter(is_daemon);
    let lines = daemons.filter_map(|pid| procfs::read(&format!("/proc/{pid}/cmdline")));
    let folders = lines.flat_map(|line| {
        let in_files = option_values(&line, &SETTINGS_OPTIONS).into_iter();
        let in_files = in_files.flat_map(|file| settings(tree, file.as_ref(), &ROOT_KEYS));
        option_values(&line, &ROOT_OPTIONS).into_iter().chain(in_files)
    });
    roots(Trust::System, top, folders.map(PathBuf::from))
}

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

/// Where state files would be under `root`, whichever runtime it belongs to.
pub fn state_files<'a>(
    tree: &'a Tree,
    root: &Path,
) -> impl Iterator<Item = (PathBuf, Layout)> + 'a {
    let under = |child: PathBuf| -> Box<dyn Iterator<Item = (PathBuf, Layout)>> {
        let name = child.file_name().unwrap_or_default().to_string_lossy();
        if name.ends_with("-containers") {
            let lists = ["containers.json", "volatile-containers.json"];
            Box::new(lists.map(|list| (child.join(list), Layout::Storage)).into_iter())
        } else if name == "containers" {
            Box::new(
                tree.children(&child)
                    .into_iter()
                    .map(|it| (it.join("config.v2.json"), Layout::Docker)),
            )
        } else if name == "io.containerd.runtime.v2.task" {
            let bundles =
                tree.children(&child).into_iter().flat_map(|namespace| tree.children(&namespace));
            Box::new(bundles.map(|bundle| (bundle.join("config.json"), Layout::Containerd)))
        } else {
            Box::new(std::iter::empty())
        }
    };
    let all = tree.children(root).into_iter().flat_map(move |child| {
        [(child.join("state.json"), Layout::Runc)].into_iter().chain(under(child))
    });
    all.take(tree.trust.limits().entries)
}

#[test]
fn an_options_value_follows_it_or_an_equals_sign() {
    let line = "dockerd\0--data-root=/a=b\0-D\0--exit-command-arg\0--root\0--exit-command-arg\0/c\0--graph";
    assert_eq!(option_values(line, &ROOT_OPTIONS), ["/a=b", "/c"]);
}
