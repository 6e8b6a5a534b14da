//! Picks the containers that `--container` and `--pod` mean.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use bpfprof_profile::text::printable;
use bpfprof_profile::{Container, Pod};

use super::Request;

const MAX_LISTED: usize = 20;

#[derive(Default)]
pub struct Choice {
    containers: Vec<Selector>,
    pods: Vec<Pod>,
}

impl Choice {
    /// `among` says what the candidates are.
    pub fn pick(
        request: &Request,
        mut candidates: BTreeSet<Container>,
        among: &str,
    ) -> Result<Self> {
        let pods = request.pods.iter().map(|text| pick_pod(text, &candidates, among));
        let mut choice = Self { pods: pods.collect::<Result<_>>()?, containers: Vec::new() };
        candidates.retain(|it| choice.allows(std::slice::from_ref(it)));
        let containers = request.containers.iter().map(|it| Selector::pick(it, &candidates, among));
        choice.containers = containers.collect::<Result<_>>()?;
        Ok(choice)
    }

    pub fn allows_all(&self) -> bool {
        self.containers.is_empty() && self.pods.is_empty()
    }

    /// Of a task that is in each of these.
    pub fn allows(&self, nested: &[Container]) -> bool {
        let is_selected = |it| self.containers.iter().any(|selector| selector.matches(it));
        let is_in_pod = |it: &Container| it.pod.as_ref().is_some_and(|pod| self.pods.contains(pod));
        (self.containers.is_empty() || nested.iter().any(is_selected))
            && (self.pods.is_empty() || nested.iter().any(is_in_pod))
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Selector {
    Id(String),
    /// Also matches a container that is started later under the same name.
    Name(String, Option<Pod>),
}

impl Selector {
    fn matches(&self, container: &Container) -> bool {
        match self {
            Self::Id(id) => container.id == *id,
            Self::Name(name, pod) => container.name == *name && container.pod == *pod,
        }
    }

    /// A name wins over an id, and a whole id over a prefix.
    fn pick(text: &str, running: &BTreeSet<Container>, among: &str) -> Result<Self> {
        let all = |test: &dyn Fn(&Container) -> bool| {
            Vec::from_iter(running.iter().filter(|it| test(it)))
        };
        let mut named = all(&|it| it.name == text || it.pod.is_some() && it.label() == text);
        // The old and the new container of a restart may overlap.
        if named.iter().all(|it| it.pod.is_some() && it.label() == named[0].label()) {
            named.truncate(1);
        }
        let matches = [named, all(&|it| it.id == text), all(&|it| it.id.starts_with(text))];
        let text = printable(text);
        match matches.iter().enumerate().find(|(_, found)| !found.is_empty()) {
            Some((0, found)) if found.len() == 1 => {
                Ok(Self::Name(found[0].name.clone(), found[0].pod.clone()))
            }
            Some((_, found)) if found.len() == 1 => Ok(Self::Id(found[0].id.clone())),
            Some((_, found)) => bail!(
                "\"{text}\" matches more than one container; give one of their ids\n  candidates: {}",
                list(found.iter().map(|it| describe(it)))
            ),
            None => bail!(
                "no {among} container matches \"{text}\"\n  {among}: {}\n  if names are missing there, record with --runtime-root DIR",
                list(running.iter().map(describe))
            ),
        }
    }
}

fn is_pod(text: &str, pod: &Pod) -> bool {
    match text.split_once('/') {
        Some((namespace, name)) => pod.namespace == namespace && pod.name == name,
        None => pod.name == text,
    }
}

fn pick_pod(text: &str, running: &BTreeSet<Container>, among: &str) -> Result<Pod> {
    let pods: BTreeSet<&Pod> = running.iter().filter_map(|it| it.pod.as_ref()).collect();
    let show = |pod: &&Pod| format!("{}/{}", pod.namespace, pod.name);
    let found: Vec<&Pod> = pods.iter().copied().filter(|pod| is_pod(text, pod)).collect();
    let text = printable(text);
    match found[..] {
        [pod] => Ok(pod.clone()),
        [] => {
            bail!("no {among} pod matches \"{text}\"\n  {among}: {}", list(pods.iter().map(show)))
        }
        _ => bail!(
            "\"{text}\" is a pod in more than one namespace; give one of them\n  candidates: {}",
            list(found.iter().map(show))
        ),
    }
}

fn describe(container: &Container) -> String {
    match container.label() {
        label if label == container.short_id() => label,
        label => format!("{label} ({})", container.short_id()),
    }
}

fn list(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().saturating_sub(MAX_LISTED);
    let listed = printable(&items.take(MAX_LISTED).collect::<Vec<_>>().join(", "));
    match (listed.is_empty(), more) {
        (true, _) => "none".to_owned(),
        (_, 0) => listed,
        _ => format!("{listed} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn running() -> BTreeSet<Container> {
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
    fn a_name_wins_over_a_prefix() {
        let pick = |text| Selector::pick(text, &running(), "running").unwrap();
        assert_eq!(pick("db"), Selector::Name("db".into(), None));
        assert_eq!(pick("db0"), Selector::Id(format!("{:0<64}", "db01")));
        assert!(
            matches!(pick("prod/shop/app"), Selector::Name(_, Some(pod)) if pod.namespace == "prod")
        );
    }

    #[test]
    fn an_unknown_or_ambiguous_name_lists_the_candidates() {
        let error = |text| Selector::pick(text, &running(), "running").unwrap_err().to_string();
        assert!(error("wbe").contains("running: web (3f2a00000000), db (3f9900000000)"));
        assert!(error("3f").ends_with("candidates: web (3f2a00000000), db (3f9900000000)"));
        assert!(error("app").contains("prod/shop/app (aa0000000000), test/shop/app"));
        let error = pick_pod("shop", &running(), "running").unwrap_err().to_string();
        assert!(error.ends_with("candidates: prod/shop, test/shop"), "{error}");
        assert_eq!(pick_pod("test/shop", &running(), "running").unwrap().namespace, "test");
    }
}
