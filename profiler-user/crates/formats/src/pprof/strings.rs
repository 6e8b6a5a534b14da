//! The string table of a pprof profile that is being written.

use bpfprof_profile::Interner;

use super::proto;

pub struct Strings(Interner<String>);

impl Strings {
    pub fn new() -> Self {
        Self(Interner::starting_with(String::new()))
    }

    pub fn into_table(self) -> Vec<Vec<u8>> {
        self.0.into_list().into_iter().map(String::into_bytes).collect()
    }

    pub fn index(&mut self, text: &str) -> u64 {
        self.0.intern_borrowed(text).index() as u64
    }

    pub fn value_type(&mut self, name: &str, unit: &str) -> proto::ValueType {
        proto::ValueType { name: self.index(name), unit: self.index(unit) }
    }

    /// Returns a label for each text that is not empty, since pprof cannot tell an empty text from
    /// a missing label.
    pub fn texts(&mut self, labels: &[(&str, &str)]) -> Vec<proto::Label> {
        let label = |(key, text): &(&str, &str)| proto::Label {
            key: self.index(key),
            text: self.index(text),
            ..Default::default()
        };
        labels.iter().filter(|(_, text)| !text.is_empty()).map(label).collect()
    }

    /// Returns a numeric label. Giving it a unit also keeps pprof from dropping a zero.
    pub fn number(&mut self, key: &str, number: u64, unit: &str) -> proto::Label {
        proto::Label { key: self.index(key), text: 0, number, unit: self.index(unit) }
    }
}
