//! Where the runtimes keep their state.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::state::Layout;
use crate::target::user::home_of;

const SYSTEM_ROOTS: [&str; 9] = [
    "var/lib/docker",
    "var/snap/docker/common/var-lib-docker",
    "var/lib/containers/storage",
    "run/containers/storage",
    "run/containerd",
    "run/k3s/containerd",
    "run/k0s/containerd",
    "var/snap/microk8s/common/run/containerd",
    "run/runc",
];

/// Under one root, past which a folder is not a runtime's.
const MAX_ENTRIES: usize = 10_000;

pub struct Root {
    pub folder: PathBuf,
    /// The user whose to write it is. Its state then counts only for their own cgroups.
    pub user: Option<u32>,
}

impl Root {
    pub fn trusted(folder: PathBuf) -> Self {
        Self { folder, user: None }
    }

    pub fn may_name(&self, cgroup: &str) -> bool {
        self.user.is_none_or(|uid| cgroup.starts_with(&format!("/user.slice/user-{uid}.slice/")))
    }
}

/// The most trusted first. From a container in the host's pid namespace, the host's own too.
pub fn usual_roots() -> Vec<Root> {
    let identity = |path: &str| std::fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let host = identity("/proc/1/root/").filter(|host| Some(*host) != identity("/"));
    let tops = ["/"].into_iter().chain(host.map(|_| "/proc/1/root")).map(Path::new);
    let (mut system, mut rootless) = (Vec::new(), Vec::new());
    for top in tops {
        let within = |path: &Path| top.join(path.strip_prefix("/").unwrap_or(path));
        system.extend(docker_data_root(top).map(|root| within(&root)));
        system.extend(SYSTEM_ROOTS.map(|root| top.join(root)));
        for session in children(&top.join("run/user")) {
            let uid = session.file_name().and_then(|name| name.to_str()?.parse().ok());
            let Some(uid) = uid else { continue };
            let share = home_of(uid).map(|home| within(&home).join(".local/share"));
            let kept =
                share.iter().flat_map(|it| [it.join("containers/storage"), it.join("docker")]);
            let folders = kept.chain([session.join("containers"), session.join("runc")]);
            rootless.extend(folders.map(|folder| Root { folder, user: (uid != 0).then_some(uid) }));
        }
    }
    system.into_iter().map(Root::trusted).chain(rootless).collect()
}

fn docker_data_root(top: &Path) -> Option<PathBuf> {
    let settings: serde_json::Value =
        serde_json::from_slice(&super::read(&top.join("etc/docker/daemon.json"))?).ok()?;
    Some(settings["data-root"].as_str()?.into())
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().take(MAX_ENTRIES).map(|entry| entry.path())
}

/// Where state files would be under `root`, whichever runtime it belongs to.
pub fn state_files(root: &Path) -> Vec<(PathBuf, Layout)> {
    let mut files = Vec::new();
    for child in children(root) {
        let name = child.file_name().unwrap_or_default().to_string_lossy();
        if name.ends_with("-containers") {
            let lists = ["containers.json", "volatile-containers.json"];
            files.extend(lists.map(|list| (child.join(list), Layout::Storage)));
        } else if name == "containers" {
            files.extend(children(&child).map(|it| (it.join("config.v2.json"), Layout::Docker)));
        } else if name == "io.containerd.runtime.v2.task" {
            let bundles = children(&child).flat_map(|namespace| children(&namespace));
            files.extend(bundles.map(|bundle| (bundle.join("config.json"), Layout::Containerd)));
        }
        files.push((child.join("state.json"), Layout::Runc));
    }
    files
}
