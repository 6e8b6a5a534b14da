//! Threads, their containers and their labels.

use std::borrow::Cow;

/// The keys under which a task is described, in a stored profile and in `--where`.
pub mod task_key {
    pub const PID: &str = "pid";
    pub const TID: &str = "tid";
    pub const PROCESS: &str = "process";
    pub const THREAD: &str = "thread";
    pub const EXECUTABLE: &str = "executable";
    pub const CGROUP: &str = "cgroup";
    pub const CONTAINER_ID: &str = "container_id";
    pub const CONTAINER: &str = "container";
    pub const POD: &str = "pod";
    pub const NAMESPACE: &str = "namespace";
    pub const SERVICE_NAME: &str = "service_name";
}

/// A thread, as it was when it was sampled.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Task {
    pub pid: u32,
    /// This is 0 once the threads of a process have been merged.
    pub tid: u32,
    pub process: String,
    pub thread: String,
    /// The file name of the process's executable.
    pub executable: String,
    pub cgroup: String,
    pub container: Option<Container>,
    /// The process's own `OTEL_SERVICE_NAME`, if it has one and that was read.
    pub service_name: String,
    pub labels: Labels,
}

impl Task {
    /// Whether the task is one of another tool's profile, of which only the labels are read.
    pub fn is_anonymous(&self) -> bool {
        (self.pid, self.tid) == (0, 0) && self.process.is_empty() && self.thread.is_empty()
    }

    /// Returns the texts that describe the task, by the keys that they are stored under. Some may be empty.
    pub fn texts(&self) -> [(&'static str, &str); 9] {
        let container = self.container.as_ref();
        let pod = container.and_then(|container| container.pod.as_ref());
        [
            (task_key::PROCESS, &self.process),
            (task_key::THREAD, &self.thread),
            (task_key::EXECUTABLE, &self.executable),
            (task_key::CGROUP, &self.cgroup),
            (task_key::CONTAINER_ID, container.map_or("", |container| &container.id)),
            (task_key::CONTAINER, container.map_or("", |container| &container.name)),
            (task_key::POD, pod.map_or("", |pod| &pod.name)),
            (task_key::NAMESPACE, pod.map_or("", |pod| &pod.namespace)),
            (task_key::SERVICE_NAME, &self.service_name),
        ]
    }

    /// Returns the value of one of the process's own labels, or else of one that describes the task.
    pub fn label(&self, key: &str) -> Option<Cow<'_, str>> {
        let text = || self.texts().into_iter().find(|(own, text)| *own == key && !text.is_empty());
        match (self.labels.get(key).or_else(|| Some(text()?.1)), key) {
            (Some(value), _) => Some(value.into()),
            _ if self.is_anonymous() => None,
            (_, task_key::PID) => Some(self.pid.to_string().into()),
            (_, task_key::TID) => Some(self.tid.to_string().into()),
            _ => None,
        }
    }
}

/// What a process itself says about the work that a thread is doing, such as Go's pprof labels. They are sorted by key,
/// and no key or value is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Labels(Vec<(String, String)>);

impl Labels {
    /// The keys of a trace context. Their values are hexadecimal.
    pub const TRACE_ID: &str = "trace_id";
    pub const SPAN_ID: &str = "span_id";

    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find(|(own, _)| *own == key).map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn retain(&mut self, mut is_kept: impl FnMut(&str) -> bool) {
        self.0.retain(|(key, _)| is_kept(key));
    }
}

/// Of two labels with one key, the first is kept.
impl FromIterator<(String, String)> for Labels {
    fn from_iter<T: IntoIterator<Item = (String, String)>>(labels: T) -> Self {
        let mut labels = Vec::from_iter(labels);
        labels.retain(|(key, value)| !key.is_empty() && !value.is_empty());
        labels.sort_by(|one, other| one.0.cmp(&other.0));
        labels.dedup_by(|later, first| later.0 == first.0);
        Self(labels)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Container {
    pub id: String,
    /// The container's name. It is empty if the container runtime's state gave none.
    pub name: String,
    pub pod: Option<Pod>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
}

impl Container {
    /// The id as the runtimes' own tools abbreviate it.
    pub fn short_id(&self) -> &str {
        let is_hash = self.id.len() == 64 && self.id.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_hash { &self.id[..12] } else { &self.id }
    }

    pub fn name_or_id(&self) -> &str {
        if self.name.is_empty() { self.short_id() } else { &self.name }
    }

    /// Returns the name by which outputs show the container.
    pub fn label(&self) -> String {
        let name = self.name_or_id();
        match &self.pod {
            Some(pod) => format!("{}/{}/{name}", pod.namespace, pod.name),
            None => name.to_owned(),
        }
    }
}
