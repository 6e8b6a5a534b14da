//! An index of a profile, built once so that no key press has to compare its names again.

use std::cell::OnceCell;

use bpfprof_formats::summary::Shares;
use bpfprof_profile::flame::{self, FlameBox};
use bpfprof_profile::text::{count, printable, ratio};
use bpfprof_profile::view::{FoldedStacks, Mode, ViewOptions, WaitFrames};
use bpfprof_profile::{Blocked, Id, Interner, List, Profile, Row, Task, Value, merge};
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::Tab;

/// The name of a function, a container or a process.
pub struct Name {
    pub text: String,
    pub lowercase: String,
    /// The name's position in alphabetical order.
    pub rank: u32,
}

/// What the screen needs of one of the profile's rows.
pub struct IndexedRow {
    /// An index into the folded stacks.
    stack: Option<u32>,
    /// The names of the row's container, process and thread.
    owners: [Id<Name>; 3],
    /// An index into [`ProfileIndex::shares`].
    mode: usize,
    /// Whether the row counts in the first column of its owners, which [`ProfileIndex::owners_column`] names.
    pub is_in_first_column: bool,
    pub weight: u64,
    pub is_shown: bool,
}

pub struct ProfileIndex {
    pub profile: Profile,
    pub names: List<Name>,
    /// For each frame, the name of its function. It is `None` for a frame that is not code.
    pub functions: Vec<Option<Id<Name>>>,
    pub rows: Vec<IndexedRow>,
    /// The stacks, with the weights of only the rows that are shown. A weight may so be zero.
    pub view: FoldedStacks,
    pub total: u64,
    pub heading: String,
    pub value: Value,
    /// The share of each mode of the CPU, or of each state of a wait.
    pub shares: [(&'static str, Option<f64>); 4],
    frame_ranks: Vec<u32>,
    boxes: OnceCell<Vec<FlameBox>>,
}

impl IndexedRow {
    pub fn owner(&self, tab: Tab) -> Id<Name> {
        let [container, process, thread] = self.owners;
        match tab {
            Tab::Containers => container,
            Tab::Threads => thread,
            _ => process,
        }
    }
}

/// Returns the names of a task's container, process and thread. `None` stands for an interrupt, whose work
/// is not that of the task that it landed on.
fn owners(task: Option<&Task>) -> [String; 3] {
    let Some(task) = task else { return ["[interrupts]"; 3].map(String::from) };
    let container = task.container.as_ref().map(|container| container.label());
    let within = container.as_ref().map_or(String::new(), |label| format!(" in {label}"));
    let process = format!("{} ({}){within}", task.process, task.pid);
    let thread = format!("{} ({}) of {process}", task.thread, task.tid);
    [container.unwrap_or("[host]".into()), process, thread].map(|name| printable(&name))
}

impl ProfileIndex {
    pub fn new(profile: Profile, value: Value) -> Self {
        let options = ViewOptions { value, waits: WaitFrames::UpToCall, ..ViewOptions::default() };
        let (frames, shown) = FoldedStacks::by_row(&profile, &options);
        let mut texts = Interner::default();
        let mut name = |text: String| Id::<Name>::at(texts.intern(text).index());
        let functions =
            frames.iter().map(|frame| frame.is_code().then(|| name(frame.folded()))).collect();
        let (mut stacks, mut by_task) =
            (IndexSet::<_, FxBuildHasher>::default(), FxHashMap::default());
        let index = |(row, frames): (&Row, Option<_>)| {
            let stack = &profile.stacks[row.stack];
            let task = Some(row.task).filter(|_| stack.interrupt.is_none());
            IndexedRow {
                stack: frames.map(|frames| stacks.insert_full(frames).0 as u32),
                owners: *by_task
                    .entry(task)
                    .or_insert_with(|| owners(task.map(|id| &profile.tasks[id])).map(&mut name)),
                mode: stack.blocked.map_or(Mode::of(stack) as usize, |state| state as usize),
                is_in_first_column: stack
                    .blocked
                    .map_or(Mode::of(stack) != Mode::User, |state| !state.is_asleep()),
                weight: profile.weight_as(value, row),
                is_shown: true,
            }
        };
        let rows = profile.rows.iter().zip(shown).map(index).collect();
        let view = FoldedStacks {
            frames,
            stacks: stacks.iter().map(|frames| (frames.to_vec(), 0)).collect(),
            reverse: false,
        };
        let texts = texts.into_list();
        let ranks = texts.ranks(String::as_str);
        let name =
            |(text, rank): (String, u32)| Name { lowercase: text.to_lowercase(), text, rank };
        let mut model = Self {
            names: texts.into_iter().zip(ranks).map(name).collect(),
            functions,
            rows,
            frame_ranks: view.frame_ranks(),
            view,
            total: 0,
            heading: String::new(),
            value,
            shares: Default::default(),
            boxes: OnceCell::new(),
            profile,
        };
        model.show_only(None);
        model
    }

    pub fn find(&self, text: &str) -> Option<Id<Name>> {
        self.names.with_ids().find(|(_, name)| name.text == text).map(|(id, _)| id)
    }

    /// Shows only the rows of one container or process, or with `None`, all rows.
    pub fn show_only(&mut self, owner: Option<&(Tab, String)>) {
        let owner = owner.map(|(tab, text)| (*tab, self.find(text)));
        let (mut modes, mut samples) = ([0; 4], 0);
        self.view.stacks.iter_mut().for_each(|(_, weight)| *weight = 0);
        for (row, stored) in self.rows.iter_mut().zip(&self.profile.rows) {
            row.is_shown = owner.is_none_or(|(tab, name)| Some(row.owner(tab)) == name);
            if row.is_shown {
                modes[row.mode] += row.weight;
                samples += stored.samples;
                row.stack
                    .iter()
                    .for_each(|stack| self.view.stacks[*stack as usize].1 += row.weight);
            }
        }
        let recording = &self.profile.recording;
        let lost = Some(recording.lost_samples).filter(|lost| *lost > 0);
        let lost = lost.map_or(String::new(), |lost| format!(", {} lost", count(lost)));
        let (sampling, samples) = (recording.describe_sampling(), count(samples));
        (self.total, self.boxes) = (self.view.total(), OnceCell::new());
        let mut heading = format!("{sampling}, {samples} samples");
        let shown = self.profile.rows.iter().zip(&self.rows).filter(|(_, row)| row.is_shown);
        let cpus = self.profile.cpus_used_by(shown.map(|(stored, _)| stored));
        heading.extend(cpus.map(|cpus| format!(", {cpus:.2} CPUs")));
        self.shares = Shares::of(recording, modes).named();
        if self.value.has_waits() {
            heading = format!(
                "{} off the CPU in {:.1} s",
                recording.format_weight(self.value, self.total),
                recording.seconds()
            );
            self.shares = Blocked::ALL.map(|state| {
                (state.name(), ratio(modes[state as usize], self.total).or(Some(0.0)))
            });
        }
        let throttled = recording.throttled_seconds.filter(|seconds| *seconds > 0.0);
        heading.extend(throttled.map(|seconds| format!(", throttled for {seconds:.2} s")));
        if recording.has_warning(bpfprof_profile::Warning::CHILDREN_LEFT_OUT) {
            heading += ", busy children left out (add --children)";
        }
        self.heading = printable(&format!("{heading}{lost}: {}", recording.target));
    }

    pub fn owners_column(&self) -> &'static str {
        if self.value.has_waits() { "runq" } else { "kernel" }
    }

    /// Returns the boxes of the flame graph, with the root first.
    pub fn boxes(&self) -> &[FlameBox] {
        self.boxes.get_or_init(|| flame::boxes(&self.view, &self.frame_ranks))
    }

    pub fn shown(&self) -> Profile {
        let mut rows = self.rows.iter();
        merge::keep(&self.profile, |_| rows.next().is_some_and(|row| row.is_shown))
    }
}
