use bpfprof_profile::example::{self, seeded};
use bpfprof_profile::{Id, Pod};
use opentelemetry_proto::tonic::common::v1::{AnyValue, any_value};
use proptest::prelude::*;

use super::*;

fn shown(value: &Option<AnyValue>) -> String {
    match value.clone().unwrap().value.unwrap() {
        any_value::Value::StringValue(text) => text,
        other => format!("{other:?}"),
    }
}

/// Returns a line for each sample, with all that it refers to.
fn lines(request: &[u8]) -> Vec<String> {
    let Request { resource_profiles, dictionary } = Request::decode(request).unwrap();
    let tables = dictionary.unwrap();
    let string = |index: i32| tables.string_table[index as usize].as_str();
    let function = |line: &proto::Line| {
        string(tables.function_table[line.function_index as usize].name_strindex)
    };
    let mut lines = Vec::new();
    for proto::ResourceProfiles { resource, scope_profiles, .. } in resource_profiles {
        let resource = Vec::from_iter(
            resource
                .unwrap()
                .attributes
                .iter()
                .map(|pair| format!("{}={}", pair.key, shown(&pair.value))),
        );
        for profile in &scope_profiles[0].profiles {
            for sample in &profile.samples {
                let locations =
                    tables.stack_table[sample.stack_index as usize].location_indices.iter();
                let frames = locations
                    .flat_map(|index| &tables.location_table[*index as usize].lines)
                    .map(function);
                let attributes = sample
                    .attribute_indices
                    .iter()
                    .map(|index| &tables.attribute_table[*index as usize]);
                lines.push(format!(
                    "{} | {} | {} | {} {:?} {}",
                    resource.join(" "),
                    Vec::from_iter(attributes.map(|pair| format!(
                        "{}={}",
                        string(pair.key_strindex),
                        shown(&pair.value)
                    )))
                    .join(" "),
                    hex::encode(&tables.link_table[sample.link_index as usize].span_id),
                    Vec::from_iter(frames.rev()).join(";"),
                    sample.values,
                    string(profile.sample_type.unwrap().type_strindex),
                ));
            }
        }
    }
    lines
}

fn pairs(pairs: &[(&str, &str)]) -> Vec<(String, String)> {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

#[test]
fn a_sample_has_its_pod_its_labels_and_its_span() {
    let mut profile = example::profile(&[("web;main;parse", 3)]);
    let task = &mut profile.tasks[Id::at(0)];
    task.container.as_mut().unwrap().pod =
        Some(Pod { namespace: "prod".into(), name: "cart-0".into() });
    let (trace, span) = ("ab".repeat(16), "cd".repeat(8));
    task.labels =
        pairs(&[("route", "/pay"), ("trace_id", &trace), ("span_id", &span), ("thread.id", "x")])
            .into_iter()
            .collect();
    let [line] = &lines(&request(&profile, &pairs(&[("host.name", "own")])).unwrap())[..] else {
        panic!()
    };
    let expected = format!(
        "host.name=own k8s.container.name=shop k8s.namespace.name=prod k8s.pod.name=cart-0 process.pid=IntValue(7) \
        service.name=cart service.namespace=prod | thread.id=IntValue(8) route=/pay thread.name=worker | {span} | main;parse [3] samples"
    );
    assert!(line.starts_with("container.id=3f2a ") && line.ends_with(&expected), "{line}");
}

#[test]
fn the_users_service_name_is_for_the_processes_without_one() {
    let mut profile = example::mixed();
    profile.tasks[Id::at(0)].service_name = "declared".into();
    let lines = lines(&request(&profile, &pairs(&[(SERVICE_NAME, "given")])).unwrap());
    let name = |line: &String| {
        line.split("service.name=").nth(1).unwrap().split(' ').next().unwrap().to_owned()
    };
    let names = std::collections::BTreeSet::from_iter(lines.iter().map(name));
    assert_eq!(Vec::from_iter(names), ["declared", "given", "interrupts", "kernel"]);
    assert!(
        lines
            .iter()
            .any(|line| line.ends_with("|  |  | [softirq];NET_RX;net_rx_action [15] samples")),
        "{lines:#?}"
    );
}

#[test]
fn a_large_request_is_divided_to_fit() {
    let stacks = Vec::from_iter((0..3000).map(|index| format!("p;main;f{index:03000}")));
    let profile = example::profile(&Vec::from_iter(stacks.iter().map(String::as_str).zip(1..)));
    let whole = request(&profile, &[]).unwrap();
    let parts = divide(&whole);
    assert!(parts.len() == 4 && parts.iter().all(|part| part.len() <= 4 << 20));
    assert!(Vec::from_iter(parts.iter().flat_map(|part| lines(part))) == lines(&whole));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_halves_add_up_to_the_whole(stacks in prop::collection::vec(("(web|db)(;[a-c]){1,4}", 1..9u64), 1..20)) {
        let profile = example::profile(&Vec::from_iter(stacks.iter().map(|(stack, count)| (stack.as_str(), *count))));
        let whole = request(&profile, &[]).unwrap();
        match halve(&whole) {
            Some(halves) => prop_assert_eq!(halves.map(|half| lines(&half)).concat(), lines(&whole)),
            None => prop_assert_eq!(lines(&whole).len(), 1),
        }
    }
}
