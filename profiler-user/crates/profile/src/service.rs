//! Decides which service a sample belongs to, for the servers that keep profiles by service.

use crate::{Profile, Row, Task, text};

/// Kubernetes makes the random parts of names from these, so that they spell no word.
const RANDOM_LETTERS: &str = "bcdfghjklmnpqrstvwxz2456789";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Service<'a> {
    /// Their work is not that of the task that they landed on.
    Interrupts,
    /// Kernel threads have many different names, and are one service.
    Kernel,
    Process(&'a Task),
}

impl<'a> Service<'a> {
    pub fn of(profile: &'a Profile, row: &Row) -> Self {
        let (task, stack) = (&profile.tasks[row.task], &profile.stacks[row.stack]);
        let is_kernel_thread = task.container.is_none()
            && task.executable.is_empty()
            && stack.frames.len() == stack.kernel_frames;
        match stack.interrupt {
            Some(_) => Self::Interrupts,
            None if is_kernel_thread => Self::Kernel,
            None => Self::Process(task),
        }
    }

    pub fn task(self) -> Option<&'a Task> {
        if let Self::Process(task) = self { Some(task) } else { None }
    }

    /// Returns the service's namespace, if its name is that of a pod's workload, and its name.
    pub fn name(self) -> (Option<&'a str>, String) {
        let task = match self {
            Self::Interrupts => return (None, "interrupts".into()),
            Self::Kernel => return (None, "kernel".into()),
            Self::Process(task) if !task.service_name.is_empty() => {
                return (None, task.service_name.clone());
            }
            Self::Process(task) => task,
        };
        match &task.container {
            Some(container) => match &container.pod {
                Some(pod) => (Some(&pod.namespace), workload(&pod.name).into()),
                None => (None, container.name_or_id().into()),
            },
            None => (None, text::frame(systemd_service(&task.cgroup).unwrap_or(&task.process))),
        }
    }
}

/// Removes from a pod's name what its controllers have added. Only the API server could say for sure.
fn workload(pod: &str) -> &str {
    let is_random = |part: &str| part.chars().all(|letter| RANDOM_LETTERS.contains(letter));
    let is_number = |part: &str| part.parse::<u32>().is_ok();
    match pod.rsplit_once('-') {
        Some((owner, last)) if last.len() == 5 && is_random(last) => match owner.rsplit_once('-') {
            // A Deployment adds the hash of its template, and a CronJob the minute of the run.
            Some((name, part))
                if (8..=10).contains(&part.len()) && (is_random(part) || is_number(part)) =>
            {
                name
            }
            _ => owner,
        },
        Some((stateful_set, ordinal)) if is_number(ordinal) => stateful_set,
        _ => pod,
    }
}

/// Returns the name of a cgroup's innermost unit, without an instance, if that is a service. A scope is a login
/// session or a terminal, and `user@` holds all of a user's programs.
fn systemd_service(cgroup: &str) -> Option<&str> {
    let mut parts = cgroup.rsplit('/');
    let unit = parts.find(|part| part.ends_with(".service") || part.ends_with(".scope"))?;
    let name = unit.strip_suffix(".service")?.split('@').next()?;
    (!name.is_empty() && !unit.starts_with("user@")).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Container, Pod};

    #[test]
    fn a_pod_is_named_by_its_workload() {
        for (pod, expected) in [
            ("shop-api-7d4b9c8f6d-x2x9z", "shop-api"),
            ("node-agent-q7w5k", "node-agent"),
            ("backup-29384756-bq2zx", "backup"),
            ("postgres-0", "postgres"),
            ("web-front", "web-front"),
            ("shop-inventory-q7w5k", "shop-inventory"),
            ("alone", "alone"),
        ] {
            assert_eq!(workload(pod), expected);
        }
    }

    #[test]
    fn each_source_of_a_name_wins_over_the_later_ones() {
        let mut task = Task { process: "java".into(), ..Task::default() };
        let mut name_after = |change: &dyn Fn(&mut Task)| {
            change(&mut task);
            let (namespace, name) = Service::Process(&task).name();
            format!("{}/{name}", namespace.unwrap_or_default())
        };
        let user = "/user.slice/user-1000.slice/user@1000.service";
        for (cgroup, expected) in [
            ("/user.slice/user-0.slice/session-3.scope".to_owned(), "/java"),
            (format!("{user}/app.slice/terminal.scope"), "/java"),
            (user.to_owned(), "/java"),
            (format!("{user}/app.slice/sync.service"), "/sync"),
            ("/system.slice/system-shop.slice/shop@8080.service/workers".to_owned(), "/shop"),
        ] {
            assert_eq!(name_after(&|task| task.cgroup = cgroup.clone()), expected);
        }
        let container = |pod| Some(Container { id: "3f2a".into(), name: "web".into(), pod });
        assert_eq!(name_after(&|task| task.container = container(None)), "/web");
        let pod = || Pod { namespace: "prod".into(), name: "cart-0".into() };
        assert_eq!(name_after(&|task| task.container = container(Some(pod()))), "prod/cart");
        assert_eq!(name_after(&|task| task.service_name = "own".into()), "/own");
    }
}
