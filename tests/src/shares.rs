//! Compares a profile with that of another profiler, which watched the same seconds.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use crate::Folded;

/// A profile, and the way to tell from one of its frames which function that is, if it is one that counts.
pub type Keyed<'a, Key> = (&'a Folded, &'a dyn Fn(&str) -> Option<Key>);

/// Returns each function's share of the samples that have it, and its own share.
fn shares<Key: Clone + Ord>((folded, key_of): Keyed<Key>) -> (BTreeMap<Key, [f64; 2]>, f64) {
    let (mut weights, mut total) = (BTreeMap::<Key, [f64; 2]>::new(), 0.0);
    for (frames, weight) in folded.stacks() {
        let keys = Vec::from_iter(frames.into_iter().filter_map(key_of));
        let Some(leaf) = keys.last() else { continue };
        total += weight as f64;
        weights.entry(leaf.clone()).or_default()[1] += weight as f64;
        for key in BTreeSet::from_iter(keys) {
            weights.entry(key).or_default()[0] += weight as f64;
        }
    }
    assert!(total > 500.0, "{folded}");
    (weights.into_iter().map(|(key, sums)| (key, sums.map(|sum| sum / total))).collect(), total)
}

/// Asserts that the total share of each of our ten hottest functions is theirs, within sampling error.
#[track_caller]
pub fn assert_hottest_agree<Key: Clone + Ord + Debug>(ours: Keyed<Key>, theirs: Keyed<Key>) {
    let ((ours, our_total), (theirs, their_total)) = (shares(ours), shares(theirs));
    let mut hottest = Vec::from_iter(&ours);
    hottest.sort_by(|(_, [_, one]), (_, [_, other])| other.total_cmp(one));
    let mut misses = Vec::new();
    for (key, &[share, _]) in hottest.into_iter().take(10) {
        let other = theirs.get(key).map_or(0.0, |[total, _]| *total);
        let mean = (share + other) / 2.0;
        let error = (mean * (1.0 - mean) * (1.0 / our_total + 1.0 / their_total)).sqrt();
        println!("{key:?}: {share:.3} and {other:.3}, ± {error:.3}");
        misses.extend(((share - other).abs() > 4.0 * error + 0.005).then_some(key));
    }
    assert!(misses.is_empty(), "{misses:?} are not as in {theirs:?}");
}
