//! The files that a worker keeps parsed between questions.

use indexmap::IndexMap;

const MAX_FILES: usize = 64;

/// By the key of their questions, the least recently used first.
pub struct Parsed<T>(IndexMap<u64, T>);

impl<T> Default for Parsed<T> {
    fn default() -> Self {
        Self(IndexMap::new())
    }
}

impl<T> Parsed<T> {
    /// It is forgotten unless it is put back.
    pub fn take(&mut self, key: u64) -> Option<T> {
        self.0.shift_remove(&key)
    }

    pub fn put(&mut self, key: u64, file: T) {
        if self.0.len() >= MAX_FILES {
            self.0.shift_remove_index(0);
        }
        self.0.insert(key, file);
    }
}

#[test]
fn the_file_that_was_used_longest_ago_makes_room() {
    let mut parsed = Parsed::default();
    (0..MAX_FILES as u64).for_each(|key| parsed.put(key, key));
    let first = parsed.take(0).unwrap();
    parsed.put(0, first);
    parsed.put(MAX_FILES as u64, 0);
    assert_eq!([0, 1, 2].map(|key| parsed.take(key)), [Some(0), None, Some(2)]);
}
