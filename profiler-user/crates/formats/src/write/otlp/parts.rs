//! Divides a request into smaller ones, each with a dictionary of only what it uses.

use std::ops::Range;

use prost::Message;
use rustc_hash::FxHashMap;

use super::dictionary::Dictionary;
use super::{Request, proto};

/// By default a gRPC server refuses a larger message.
const MAX_BYTES: usize = 4 << 20;

pub fn divide(request: &[u8]) -> Vec<Vec<u8>> {
    if request.len() <= MAX_BYTES {
        return vec![request.into()];
    }
    let Some([first, second]) = halve(request) else { return vec![request.into()] };
    [divide(&first), divide(&second)].concat()
}

/// Each half has half of the samples.
pub fn halve(request: &[u8]) -> Option<[Vec<u8>; 2]> {
    let whole = Request::decode(request).ok()?;
    let scopes = whole.resource_profiles.iter().flat_map(|resource| &resource.scope_profiles);
    let count: usize =
        scopes.flat_map(|scope| &scope.profiles).map(|profile| profile.samples.len()).sum();
    let half = |samples| Some(with_only(&whole, samples)?.encode_to_vec());
    (count >= 2).then(|| Some([half(0..count / 2)?, half(count / 2..count)?]))?
}

/// `wanted` counts the samples of all profiles, one after another.
fn with_only(whole: &Request, wanted: Range<usize>) -> Option<Request> {
    let (to, locations) = Default::default();
    let mut copier = Copier { from: whole.dictionary.as_ref()?, to, locations };
    let (mut resource_profiles, mut numbers) = (whole.resource_profiles.clone(), 0..);
    for resource in &mut resource_profiles {
        for scope in &mut resource.scope_profiles {
            for profile in &mut scope.profiles {
                profile
                    .samples
                    .retain(|_| numbers.next().is_some_and(|number| wanted.contains(&number)));
            }
            scope.profiles.retain(|profile| !profile.samples.is_empty());
            scope.profiles.iter_mut().try_for_each(|profile| copier.renumber(profile))?;
        }
        resource.scope_profiles.retain(|scope| !scope.profiles.is_empty());
    }
    resource_profiles.retain(|resource| !resource.scope_profiles.is_empty());
    Some(Request { resource_profiles, dictionary: Some(copier.to.finish()) })
}

/// Each method copies the entry that an index refers to, and changes the index to that of the copy.
struct Copier<'a> {
    from: &'a proto::ProfilesDictionary,
    to: Dictionary,
    locations: FxHashMap<i32, i32>,
}

fn entry<T: Clone>(table: &[T], index: i32) -> Option<T> {
    table.get(index as usize).cloned()
}

impl Copier<'_> {
    fn renumber(&mut self, profile: &mut proto::Profile) -> Option<()> {
        for value_type in [&mut profile.sample_type, &mut profile.period_type].into_iter().flatten()
        {
            self.strings([&mut value_type.type_strindex, &mut value_type.unit_strindex])?;
        }
        for sample in &mut profile.samples {
            let mut stack = entry(&self.from.stack_table, sample.stack_index)?;
            stack.location_indices.iter_mut().try_for_each(|index| self.location(index))?;
            sample.stack_index = self.to.stacks.index(stack);
            sample.link_index =
                self.to.links.index(entry(&self.from.link_table, sample.link_index)?);
            self.attributes(&mut sample.attribute_indices)?;
        }
        Some(())
    }

    fn strings<const COUNT: usize>(&mut self, indexes: [&mut i32; COUNT]) -> Option<()> {
        for index in indexes {
            *index = self.to.string(self.from.string_table.get(*index as usize)?);
        }
        Some(())
    }

    fn attributes(&mut self, indexes: &mut [i32]) -> Option<()> {
        for index in indexes {
            let mut attribute = entry(&self.from.attribute_table, *index)?;
            self.strings([&mut attribute.key_strindex])?;
            *index = self.to.attributes.index(attribute);
        }
        Some(())
    }

    fn location(&mut self, index: &mut i32) -> Option<()> {
        if !self.locations.contains_key(index) {
            let mut location = entry(&self.from.location_table, *index)?;
            let mut mapping = entry(&self.from.mapping_table, location.mapping_index)?;
            self.strings([&mut mapping.filename_strindex])?;
            self.attributes(&mut mapping.attribute_indices)?;
            location.mapping_index = self.to.mappings.index(mapping);
            self.attributes(&mut location.attribute_indices)?;
            for line in &mut location.lines {
                let mut function = entry(&self.from.function_table, line.function_index)?;
                self.strings([
                    &mut function.name_strindex,
                    &mut function.system_name_strindex,
                    &mut function.filename_strindex,
                ])?;
                line.function_index = self.to.functions.index(function);
            }
            self.locations.insert(*index, self.to.locations.index(location));
        }
        *index = self.locations[index];
        Some(())
    }
}
