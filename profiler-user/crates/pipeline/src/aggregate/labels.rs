//! Keeps the labels of an interval within a memory budget. A label with a new value in every sample, such as the id
//! of a trace, would otherwise make memory grow with time.

use bpfprof_profile::Labels;
use rustc_hash::{FxHashMap, FxHashSet};

/// The memory of a task and a row that only their labels tell from others, both here and when they are written.
const TASK_BYTES: usize = 600;
const LABEL_BYTES: usize = 160;
/// A key with more values than this is taken for an id.
const MAX_VALUES: usize = 256;

#[derive(Default)]
pub struct LabelBudget {
    budget_bytes: usize,
    bytes: usize,
    values: FxHashMap<String, FxHashSet<String>>,
    /// Whether any sample has lost a label.
    pub has_dropped_any: bool,
}

impl LabelBudget {
    pub fn new(budget_bytes: usize) -> Self {
        Self { budget_bytes, ..Self::default() }
    }

    /// Removes from a new task's labels the ids once half of the budget is used, and all once all of it is.
    pub fn trim(&mut self, labels: &mut Labels) {
        let is_id = |key: &str| self.values.get(key).is_some_and(|all| all.len() > MAX_VALUES);
        labels.retain(|key| {
            let is_kept =
                self.bytes <= if is_id(key) { self.budget_bytes / 2 } else { self.budget_bytes };
            self.has_dropped_any |= !is_kept;
            is_kept
        });
    }

    pub fn spend(&mut self, labels: &Labels) {
        self.bytes += if labels.is_empty() { 0 } else { TASK_BYTES };
        for (key, value) in labels.iter() {
            self.bytes += LABEL_BYTES + 2 * (key.len() + value.len());
            let values = self.values.entry(key.into()).or_default();
            if values.len() <= MAX_VALUES {
                values.insert(value.into());
            }
        }
    }
}

#[test]
fn ids_are_dropped_first_and_a_label_with_few_values_stays() {
    let (mut budget, mut known) = (LabelBudget::new(1 << 20), FxHashSet::default());
    let mut add = |pairs: &[(String, String)]| {
        let mut labels = Labels::from_iter(pairs.to_vec());
        budget.trim(&mut labels);
        if known.insert(labels.clone()) {
            budget.spend(&labels);
        }
        (labels, known.len())
    };
    for request in 0..10_000 {
        let (labels, _) = add(&[
            ("handler".into(), (request % 3).to_string()),
            ("id".into(), request.to_string()),
        ]);
        assert!(labels.get("handler").is_some());
        assert!(request > 500 || labels.get("id").is_some());
    }
    let (labels, sets) =
        (0..10_000).map(|key| add(&[(key.to_string(), "x".into())])).last().unwrap();
    assert!(labels.is_empty() && sets < 1500, "{sets}");
}
