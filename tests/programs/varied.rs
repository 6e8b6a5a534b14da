//! Runs through much of the standard library for two seconds.

use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::hint::black_box;

fn main() {
    for round in 1..8000u64 {
        let number = |at: u64| (round * at * 7919 % 1013) as f64 / 7.0;
        let mut words: Vec<String> =
            (0..150).map(|at| format!("{:e} É{at:>4x} {:?}", number(at), (at, "a"))).collect();
        let mut ordered = BTreeMap::new();
        let mut hashed = HashMap::new();
        for word in &words {
            ordered.insert(word.to_lowercase(), word.split(' ').next().map(str::parse::<f64>));
            *hashed.entry(word.replace("a", "bc")).or_insert(0) += 1;
        }
        ordered.retain(|word, _| word.len() % 2 == 0);
        words.sort();
        words.sort_unstable_by_key(|word| word.chars().rev().nth(7));
        black_box((ordered, hashed, BinaryHeap::from(words).into_sorted_vec()));
    }
}
