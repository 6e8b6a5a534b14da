//! The tables that all profiles of a request share.

use bpfprof_profile::Interner;
use opentelemetry_proto::tonic::common::v1::{AnyValue, any_value};
use prost::Message;
use rustc_hash::FxHashMap;

use super::proto;

/// Holds each entry once. Entry 0 is the empty one, as the protocol demands.
pub struct Table<T> {
    entries: Vec<T>,
    indexes: FxHashMap<Vec<u8>, i32>,
}

impl<T: Default> Default for Table<T> {
    fn default() -> Self {
        Self { entries: vec![T::default()], indexes: FxHashMap::from_iter([(Vec::new(), 0)]) }
    }
}

impl<T: Message> Table<T> {
    pub fn index(&mut self, entry: T) -> i32 {
        *self.indexes.entry(entry.encode_to_vec()).or_insert_with(|| {
            self.entries.push(entry);
            self.entries.len() as i32 - 1
        })
    }
}

pub struct Dictionary {
    pub mappings: Table<proto::Mapping>,
    pub locations: Table<proto::Location>,
    pub functions: Table<proto::Function>,
    pub links: Table<proto::Link>,
    pub stacks: Table<proto::Stack>,
    pub attributes: Table<proto::KeyValueAndUnit>,
    strings: Interner<String>,
}

pub fn text(text: &str) -> AnyValue {
    AnyValue { value: Some(any_value::Value::StringValue(text.into())) }
}

pub fn number(number: u32) -> AnyValue {
    AnyValue { value: Some(any_value::Value::IntValue(number.into())) }
}

impl Default for Dictionary {
    fn default() -> Self {
        let (mappings, locations, functions, links, stacks, attributes) = Default::default();
        let strings = Interner::starting_with(String::new());
        Self { mappings, locations, functions, links, stacks, attributes, strings }
    }
}

impl Dictionary {
    pub fn string(&mut self, text: &str) -> i32 {
        self.strings.intern_borrowed(text).index() as i32
    }

    pub fn attribute(&mut self, key: &str, value: AnyValue) -> i32 {
        let key_strindex = self.string(key);
        self.attributes.index(proto::KeyValueAndUnit {
            key_strindex,
            value: Some(value),
            unit_strindex: 0,
        })
    }

    pub fn value_type(&mut self, (name, unit): (&str, &str)) -> proto::ValueType {
        proto::ValueType { type_strindex: self.string(name), unit_strindex: self.string(unit) }
    }

    pub fn finish(self) -> proto::ProfilesDictionary {
        proto::ProfilesDictionary {
            mapping_table: self.mappings.entries,
            location_table: self.locations.entries,
            function_table: self.functions.entries,
            link_table: self.links.entries,
            string_table: self.strings.into_list().into_iter().collect(),
            attribute_table: self.attributes.entries,
            stack_table: self.stacks.entries,
        }
    }
}
