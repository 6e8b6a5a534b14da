//! Divides a request into ones that the server can take.

use anyhow::Result;
use indexmap::IndexSet;
use prost::Message;
use rustc_hash::FxBuildHasher;

use super::{PushRequest, RawProfileSeries};
use crate::pprof::proto;

/// By default the server refuses a profile with more stacks.
const MAX_STACKS: usize = 16_000;
/// This is half of what its rate limit lets through at once.
const MAX_BYTES: usize = 1 << 20;
const MILLISECOND: i64 = 1_000_000;

/// Returns a request for each series, and several for a large one. The server takes or refuses each series of a
/// request by itself, and does not say which it took.
pub fn divide(request: &[u8]) -> Result<Vec<Vec<u8>>> {
    let (mut pending, mut requests) = (PushRequest::decode(request)?.series, Vec::new());
    pending.reverse();
    while let Some(series) = pending.pop() {
        match is_large(&series).then(|| halves(&series)).flatten() {
            Some([first, second]) => pending.extend([second, first]),
            None => requests.push(alone(series)),
        }
    }
    Ok(requests)
}

/// Halves a request that has one series.
pub fn halve(request: &[u8]) -> Option<[Vec<u8>; 2]> {
    let [series] = <[_; 1]>::try_from(PushRequest::decode(request).ok()?.series).ok()?;
    Some(halves(&series)?.map(alone))
}

fn alone(series: RawProfileSeries) -> Vec<u8> {
    PushRequest { series: vec![series] }.encode_to_vec()
}

fn profile_of(series: &RawProfileSeries) -> Option<proto::Profile> {
    proto::Profile::decode(&*series.profiles.first()?.pprof).ok()
}

fn is_large(series: &RawProfileSeries) -> bool {
    match series.encoded_len() {
        bytes if bytes <= MAX_STACKS => false,
        bytes if bytes > MAX_BYTES => true,
        _ => profile_of(series).is_some_and(|profile| profile.samples.len() > MAX_STACKS),
    }
}

/// Each half gets half of the time, because the server keeps only one of the profiles that a series has for a
/// millisecond.
fn halves(series: &RawProfileSeries) -> Option<[RawProfileSeries; 2]> {
    let whole = profile_of(series)?;
    let (first, second) = whole.samples.split_at(whole.samples.len() / 2);
    let duration_nanos = whole.duration_nanos / 2;
    if first.is_empty() || duration_nanos < MILLISECOND {
        return None;
    }
    let half = |samples, delay| {
        let time_nanos = whole.time_nanos.checked_add(delay)?;
        let profile = proto::Profile { time_nanos, duration_nanos, ..with_only(&whole, samples)? };
        Some(RawProfileSeries::new(series.labels.clone(), &profile))
    };
    Some([half(first, 0)?, half(second, duration_nanos)?])
}

/// Keeps only the names that `samples` use. In our requests, each location has the function of the same id.
fn with_only(whole: &proto::Profile, samples: &[proto::Sample]) -> Option<proto::Profile> {
    let [mut strings, mut ids] = [(); 2].map(|()| IndexSet::<u64, FxBuildHasher>::from_iter([0]));
    let mut string = |old| strings.insert_full(old).0 as u64;
    let mut value_type = |old: &proto::ValueType| proto::ValueType {
        name: string(old.name),
        unit: string(old.unit),
    };
    let sample_types = whole.sample_types.iter().map(&mut value_type).collect();
    let period_type = whole.period_type.as_ref().map(value_type);
    let mut samples = samples.to_vec();
    for id in samples.iter_mut().flat_map(|sample| &mut sample.locations) {
        *id = ids.insert_full(*id).0 as u64;
    }
    for label in samples.iter_mut().flat_map(|sample| &mut sample.labels) {
        (label.key, label.text) = (string(label.key), string(label.text));
    }
    let (mut locations, mut functions) = (Vec::new(), Vec::new());
    for (id, old) in (0..).zip(ids).skip(1) {
        let index = old as usize - 1;
        let lines = vec![proto::Line { function: id, number: 0 }];
        locations.push(proto::Location { id, lines, ..*whole.locations.get(index)? });
        let name = string(whole.functions.get(index)?.name);
        functions.push(proto::Function { id, name, ..Default::default() });
    }
    let text = |old| whole.strings.get(old as usize).cloned();
    Some(proto::Profile {
        sample_types,
        samples,
        mappings: whole.mappings.clone(),
        locations,
        functions,
        strings: strings.into_iter().map(text).collect::<Option<_>>()?,
        period_type,
        period: whole.period,
        ..Default::default()
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use bpfprof_profile::example;

    use super::*;

    fn request_of(stacks: usize, name_bytes: usize) -> Vec<u8> {
        let stacks =
            Vec::from_iter((0..stacks).map(|index| format!("p;main;f{index:0name_bytes$}")));
        let weighted = Vec::from_iter(stacks.iter().map(String::as_str).zip(1..));
        super::super::request(&example::profile(&weighted), &[]).unwrap()
    }

    fn profiles(requests: &[Vec<u8>]) -> Vec<proto::Profile> {
        let series =
            requests.iter().flat_map(|bytes| PushRequest::decode(&**bytes).unwrap().series);
        series.map(|series| profile_of(&series).unwrap()).collect()
    }

    fn stacks(profiles: &[proto::Profile]) -> Vec<(Vec<&[u8]>, i64)> {
        let mut stacks = Vec::new();
        for profile in profiles {
            let name = |id: &u64| {
                let function = profile.locations[*id as usize - 1].lines[0].function;
                &*profile.strings[profile.functions[function as usize - 1].name as usize]
            };
            let named = |sample: &proto::Sample| {
                (sample.locations.iter().map(name).collect(), sample.values[0])
            };
            stacks.extend(profile.samples.iter().map(named));
        }
        stacks
    }

    #[test]
    fn the_parts_fit_have_times_of_their_own_and_add_up_to_the_whole() {
        for (count, name_bytes, expected) in [(16_000, 1, 1), (16_001, 1, 2), (3_000, 1000, 4)] {
            let whole = request_of(count, name_bytes);
            let parts = divide(&whole).unwrap();
            assert!(parts.len() == expected && parts.iter().all(|part| part.len() <= MAX_BYTES));
            let (whole, parts) = (profiles(&[whole]), profiles(&parts));
            assert!(stacks(&parts) == stacks(&whole));
            let times = BTreeSet::from_iter(parts.iter().map(|part| part.time_nanos / MILLISECOND));
            assert_eq!(times.len(), expected);
            assert!(parts.iter().all(|part| {
                part.mappings[0].has_functions && part.locations.iter().all(|at| at.mapping == 1)
            }));
        }
    }

    #[test]
    fn one_stack_has_no_halves() {
        let [first, _] = halve(&request_of(2, 1)).unwrap();
        assert!(halve(&first).is_none() && halve(b"\xff").is_none());
    }
}
