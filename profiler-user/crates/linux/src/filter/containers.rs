//! Resolves the values of `--container` and `--pod` to containers, and matches tasks against them.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use bpfprof_profile::text::printable;
use bpfprof_profile::{Container, Pod};

use super::TargetRequest;

/// An error message lists at most this many containers or pods.
const MAX_LISTED: usize = 20;

/// The containers and pods that the user selected. An empty list places no restriction.
#[derive(Default)]
pub struct ContainerFilter {
    containers: Vec<ContainerSelector>,
    pods: Vec<Pod>,
}

impl ContainerFilter {
    /// Fails unless each requested container and pod matches exactly one of `candidates`. Error
    /// messages describe the candidates with `adjective`, which is "running" or "stored".
    pub fn new(
        request: &TargetRequest,
        mut candidates: BTreeSet<Container>,
        adjective: &str,
    ) -> Result<Self> {
        let pods = request.pods.iter().map(|text| resolve_pod(text, &candidates, adjective));
        let mut filter = Self { pods: pods.collect::<Result<_>>()?, containers: Vec::new() };
        candidates.retain(|container| filter.allows(std::slice::from_ref(container)));
        let resolve = |text: &String| ContainerSelector::resolve(text, &candidates, adjective);
        filter.containers = request.containers.iter().map(resolve).collect::<Result<_>>()?;
        Ok(filter)
    }

    pub fn allows_all(&self) -> bool {
        self.containers.is_empty() && self.pods.is_empty()
    }

    /// Whether a task passes the filter. `enclosing` lists every container that the task is in,
    /// since containers can nest.
    pub fn allows(&self, enclosing: &[Container]) -> bool {
        let is_selected =
            |container| self.containers.iter().any(|selector| selector.matches(container));
        let is_in_selected_pod = |container: &Container| {
            container.pod.as_ref().is_some_and(|pod| self.pods.contains(pod))
        };
        (self.containers.is_empty() || enclosing.iter().any(is_selected))
            && (self.pods.is_empty() || enclosing.iter().any(is_in_selected_pod))
    }
}

#[derive(Clone, Debug, PartialEq)]
enum ContainerSelector {
    Id(String),
    /// A name also matches a container that is started later under that name, as after a restart.
    Name(String, Option<Pod>),
}

impl ContainerSelector {
    fn matches(&self, container: &Container) -> bool {
        match self {
            Self::Id(id) => container.id == *id,
            Self::Name(name, pod) => container.name == *name && container.pod == *pod,
        }
    }

    /// Tries `text` as a container's name, then as a full id, and then as the prefix of an id.
    fn resolve(text: &str, candidates: &BTreeSet<Container>, adjective: &str) -> Result<Self> {
        let find_all = |predicate: &dyn Fn(&Container) -> bool| {
            Vec::from_iter(candidates.iter().filter(|container| predicate(container)))
        };
        let mut by_name = find_all(&|container| {
            container.name == text || container.pod.is_some() && container.label() == text
        });
        // While Kubernetes restarts a container, the old and the new one may both exist. They count
        // as one match.
        if by_name.iter().all(|other| other.pod.is_some() && other.label() == by_name[0].label()) {
            by_name.truncate(1);
        }
        let by_id = find_all(&|container| container.id == text);
        let by_id_prefix = find_all(&|container| container.id.starts_with(text));
        let text = printable(text);
        match (&by_name[..], &by_id[..], &by_id_prefix[..]) {
            ([only], ..) => Ok(Self::Name(only.name.clone(), only.pod.clone())),
            ([], [only], _) | ([], [], [only]) => Ok(Self::Id(only.id.clone())),
            ([], [], []) => bail!(
                "no {adjective} container matches \"{text}\"\n  {adjective}: {}\n  if names are missing there, record with --runtime-root DIR",
                format_list(candidates.iter().map(label_with_id))
            ),
            ([], [], several) | ([], several, _) | (several, ..) => bail!(
                "\"{text}\" matches more than one container; give one of their ids\n  candidates: {}",
                format_list(several.iter().copied().map(label_with_id))
            ),
        }
    }
}

/// Whether `text`, written as `NAME` or `NAMESPACE/NAME`, refers to `pod`.
fn matches_pod(text: &str, pod: &Pod) -> bool {
    match text.split_once('/') {
        Some((namespace, name)) => pod.namespace == namespace && pod.name == name,
        None => pod.name == text,
    }
}

fn resolve_pod(text: &str, candidates: &BTreeSet<Container>, adjective: &str) -> Result<Pod> {
    let pods =
        BTreeSet::from_iter(candidates.iter().filter_map(|container| container.pod.as_ref()));
    let full_name = |pod: &&Pod| format!("{}/{}", pod.namespace, pod.name);
    let found: Vec<&Pod> = pods.iter().copied().filter(|pod| matches_pod(text, pod)).collect();
    let text = printable(text);
    match found[..] {
        [pod] => Ok(pod.clone()),
        [] => bail!(
            "no {adjective} pod matches \"{text}\"\n  {adjective}: {}",
            format_list(pods.iter().map(full_name))
        ),
        _ => bail!(
            "\"{text}\" is a pod in more than one namespace; give one of them\n  candidates: {}",
            format_list(found.iter().map(full_name))
        ),
    }
}

fn label_with_id(container: &Container) -> String {
    match container.label() {
        label if label == container.short_id() => label,
        label => format!("{label} ({})", container.short_id()),
    }
}

fn format_list(items: impl ExactSizeIterator<Item = String>) -> String {
    let omitted = items.len().saturating_sub(MAX_LISTED);
    let listed = printable(&items.take(MAX_LISTED).collect::<Vec<_>>().join(", "));
    match (listed.is_empty(), omitted) {
        (true, _) => "none".to_owned(),
        (_, 0) => listed,
        _ => format!("{listed} and {omitted} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn running_containers() -> BTreeSet<Container> {
        let container = |id: &str, name: &str, namespace: Option<&str>| Container {
            id: format!("{id:0<64}"),
            name: name.into(),
            pod: namespace
                .map(|namespace| Pod { namespace: namespace.into(), name: "shop".into() }),
        };
        BTreeSet::from([
            container("3f2a", "web", None),
            container("3f99", "db", None),
            container("db01", "", None),
            container("aa", "app", Some("prod")),
            container("bb", "app", Some("test")),
        ])
    }

    #[test]
    fn a_container_name_wins_over_an_id_prefix() {
        let resolve =
            |text| ContainerSelector::resolve(text, &running_containers(), "running").unwrap();
        assert_eq!(resolve("db"), ContainerSelector::Name("db".into(), None));
        assert_eq!(resolve("db0"), ContainerSelector::Id(format!("{:0<64}", "db01")));
        assert!(
            matches!(resolve("prod/shop/app"), ContainerSelector::Name(_, Some(pod)) if pod.namespace == "prod")
        );
    }

    #[test]
    fn an_unknown_or_ambiguous_name_lists_the_candidates() {
        let error = |text| {
            ContainerSelector::resolve(text, &running_containers(), "running")
                .unwrap_err()
                .to_string()
        };
        assert!(error("wbe").contains("running: web (3f2a00000000), db (3f9900000000)"));
        assert!(error("3f").ends_with("candidates: web (3f2a00000000), db (3f9900000000)"));
        assert!(error("app").contains("prod/shop/app (aa0000000000), test/shop/app"));
        let error = resolve_pod("shop", &running_containers(), "running").unwrap_err().to_string();
        assert!(error.ends_with("candidates: prod/shop, test/shop"), "{error}");
        assert_eq!(
            resolve_pod("test/shop", &running_containers(), "running").unwrap().namespace,
            "test"
        );
    }
}
