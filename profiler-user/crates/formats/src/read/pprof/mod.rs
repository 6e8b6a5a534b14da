//! Turns a pprof message, ours or another tool's, into a `Profile`.

mod labels;
mod message;
mod metadata;

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use bpfprof_profile::demangle::{demangle, is_mangled};
use bpfprof_profile::{
    FOLDED_EVENT, Function, Id, Interner, Line, Location, Module, Profile, Row, SampleType, Slice,
    Stack, Task, Values, Waits, Waker,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::pprof::{GAP_NAME, ModuleMetadata, label, proto};
use crate::read::MAX_DEPTH;
use crate::read::budget::{MemoryBudget, RECORD_BYTES, frame_bytes};
use labels::SampleLabels;
use message::Message;
use metadata::ValueColumns;

const DAMAGED: &str = "it is damaged: a part refers to one that is missing";

/// Returns `None` if the bytes are not a pprof message.
pub fn read(
    bytes: &[u8],
    weight: Option<&str>,
    budget: &mut MemoryBudget,
) -> Result<Option<Profile>> {
    let Some(message) = Message::decode(bytes, budget)? else { return Ok(None) };
    let head = &message.head;
    let strings: Vec<_> = head.strings.iter().map(|bytes| String::from_utf8_lossy(bytes)).collect();
    let read_bpfprof = metadata::read_bpfprof(head, &strings, budget)?;
    let is_ours = read_bpfprof.is_some();
    let (metadata, columns) =
        read_bpfprof.map_or_else(|| metadata::foreign(head, &strings, weight), Ok)?;
    let profile = Profile { recording: metadata.recording, ..Profile::default() };
    let mut reader = PprofReader { profile, strings: &strings, is_ours, budget };
    let modules = reader.add_modules(head, &metadata.modules)?;
    let locations = reader.add_code(head, &modules)?;
    reader.add_rows(&message, &columns, &locations)?;

    let mut profile = reader.profile;
    // A count of samples can serve as a weight only if all samples have the same period. Our own metadata says whether
    // they do, but another tool's samples may have any. Beside time off the CPU, the periods have been scaled.
    profile.recording.mixed_rates |= profile.recording.foreign
        && profile.recording.weighs_samples()
        && profile.recording.event != FOLDED_EVENT
        && !profile.recording.has_sample_type(SampleType::OffCpu)
        && !have_one_period(&profile.rows);
    Ok(Some(profile))
}

fn have_one_period(rows: &[Row]) -> bool {
    let mut counts = rows
        .iter()
        .map(|row| [row.samples, row.events()].map(u128::from))
        .filter(|counts| *counts != [0; 2]);
    let Some([samples, events]) = counts.next() else { return true };
    samples > 0 && counts.all(|other| other[0] * events == other[1] * samples)
}

struct PprofReader<'a> {
    profile: Profile,
    strings: &'a [Cow<'a, str>],
    /// Whether bpfprof wrote the message.
    is_ours: bool,
    budget: &'a mut MemoryBudget,
}

impl PprofReader<'_> {
    /// Copies a string. Any number of records may refer to one string, so each copy is charged to
    /// the budget.
    fn text(&mut self, index: u64) -> Result<String> {
        let text = self.strings.get(index as usize).context(DAMAGED)?;
        self.budget.spend(text.len())?;
        Ok(text.to_string())
    }

    fn add_modules(
        &mut self,
        head: &proto::Profile,
        metadata: &[ModuleMetadata],
    ) -> Result<FxHashMap<u64, Id<Module>>> {
        let described = FxHashMap::from_iter(
            metadata.iter().map(|module| ((&module.path, &module.build_id), module)),
        );
        let mut modules = FxHashMap::default();
        let mut mappings = Vec::from_iter(&head.mappings);
        mappings.sort_by_key(|mapping| mapping.id);
        for mapping in mappings {
            let (path, build_id) = (self.text(mapping.file_name)?, self.text(mapping.build_id)?);
            let metadata = described.get(&(&path, &build_id));
            self.budget
                .spend(2 * RECORD_BYTES + metadata.map_or(0, |metadata| metadata.bytes()))?;
            let module = metadata.map(|metadata| metadata.module());
            let module = module.unwrap_or(Module { path, build_id, ..Module::default() });
            modules.insert(mapping.id, self.profile.modules.push(module));
        }
        Ok(modules)
    }

    /// Returns `None` for the pseudo-function that marks missing frames.
    fn function(&mut self, function: &proto::Function) -> Result<Option<Function>> {
        let (mut name, mut full_name) =
            (self.text(function.name)?, self.text(function.system_name)?);
        if full_name == GAP_NAME {
            return Ok(None);
        } else if !self.is_ours && (name.is_empty() || name == full_name && is_mangled(&name)) {
            (name, full_name) = demangle(&full_name);
            self.budget.spend(name.len() + full_name.len())?;
        }
        let start_line = function.start_line.try_into().unwrap_or(0);
        Ok(Some(Function { name, full_name, file: self.text(function.file)?, start_line }))
    }

    fn add_code(
        &mut self,
        head: &proto::Profile,
        modules: &FxHashMap<u64, Id<Module>>,
    ) -> Result<FxHashMap<u64, Id<Location>>> {
        let (mut functions, mut locations) = (FxHashMap::default(), FxHashMap::default());
        for function in &head.functions {
            functions.insert(
                function.id,
                self.function(function)?.map(|function| self.profile.functions.push(function)),
            );
        }
        for location in &head.locations {
            if location
                .lines
                .first()
                .is_some_and(|line| functions.get(&line.function) == Some(&None))
            {
                continue;
            }
            let line = |line: &proto::Line| {
                let number = line.number.try_into().unwrap_or(0);
                Some(Line { function: (*functions.get(&line.function)?)?, number })
            };
            let lines = location.lines.iter().map(line).collect::<Option<_>>().context(DAMAGED)?;
            let module = modules.get(&location.mapping).copied();
            let function_start = if self.is_ours { location.function_start } else { 0 };
            let id = self.profile.locations.push(Location {
                module,
                offset: location.address,
                lines,
                function_start,
            });
            locations.insert(location.id, id);
        }
        Ok(locations)
    }

    /// Returns, for each location, its number of frames including inlined ones, and the memory that
    /// they take.
    fn sizes(&mut self) -> Result<Vec<(usize, usize)>> {
        let Profile { modules, functions, locations, .. } = &self.profile;
        let size = |location: &Location| {
            let names = location.lines.iter().map(|line| &functions[line.function]);
            let texts = names
                .clone()
                .map(|function| function.full_name.len() + function.file.len())
                .sum::<usize>();
            let path = location.module.map_or(0, |id| modules[id].path.len());
            let shown = names
                .map(|function| frame_bytes(function.name.len()))
                .reduce(usize::saturating_add);
            let shown = shown.unwrap_or(frame_bytes(path));
            // Merging and drawing read each location's texts, so those are charged too.
            self.budget.spend(shown + (texts + path) / 16)?;
            Ok((location.lines.len().max(1), shown))
        };
        locations.iter().map(size).collect()
    }

    fn add_rows(
        &mut self,
        message: &Message,
        columns: &ValueColumns,
        locations: &FxHashMap<u64, Id<Location>>,
    ) -> Result<()> {
        let (sizes, strings) = (self.sizes()?, self.strings);
        let Profile { recording, modules, locations: all, rows, waits, .. } = &mut self.profile;
        let mut exact = FxHashMap::default();
        if strings.iter().any(|text| text == label::EXACT_ADDRESS) {
            let path = |location: &Location| location.module.map_or("", |id| &modules[id].path);
            exact.extend(
                all.with_ids().map(|(id, location)| ((path(location), location.offset), id)),
            );
        }
        let mut interned = Interned { sizes, ..Interned::default() };
        let (mut groups, mut totals) = (FxHashSet::default(), [0i64; 2]);
        for sample in message.samples() {
            let sample = sample.context(DAMAGED)?;
            let (samples, values) = values(&sample, columns, &mut totals)?;
            let labels = SampleLabels { labels: &sample.labels, strings, is_ours: self.is_ours };
            // Every sample that bpfprof writes has this label. Without it, another tool's profile
            // has been merged in.
            recording.foreign |= labels.text(label::CONTEXT).is_empty();

            let exact_file = labels.text(label::EXACT_FILE);
            let exact = labels
                .number(label::EXACT_ADDRESS)
                .and_then(|at| exact.get(&(exact_file, at)).copied());
            let stack =
                Stack { exact, ..labels.stack(&sample.locations, locations).context(DAMAGED)? };
            let is_wait = stack.blocked.is_some();
            let (stack, mut sizes) = interned.stack(stack)?;
            let (task, cpu) = (
                interned.task(&labels, self.budget)?,
                labels.number(label::CPU).map(|cpu| cpu as u32),
            );
            let (own_waits, mut waker) = (is_wait.then(|| labels.waits()).flatten(), None);
            if let Some(stored) = sample.waker.as_ref().filter(|_| own_waits.is_some()) {
                let labels = SampleLabels { labels: &stored.labels, ..labels };
                let (stack, more) =
                    interned.stack(labels.stack(&stored.locations, locations).context(DAMAGED)?)?;
                let task = labels
                    .number(label::TID)
                    .map(|_| interned.task(&labels, self.budget))
                    .transpose()?;
                (waker, sizes) = (
                    Some(Waker { stack, task }),
                    [0, 1].map(|index| sizes[index].saturating_add(more[index])),
                );
            }
            // A view can have a copy of a stack for each thread, CPU and waker.
            let drawn =
                if groups.insert((stack, task, cpu, waker)) { sizes[0].max(sizes[1]) } else { 0 };
            self.budget.spend(drawn.saturating_add(
                exact_file.len() / 16 + size_of::<Waits>() * usize::from(is_wait),
            ))?;

            let slice = Slice {
                start: labels.time(label::SLICE_START),
                length: labels.time(label::SLICE_LENGTH),
            };
            let waits = own_waits.map(|own| waits.push(Waits { waker, ..own }));
            rows.push(Row { stack, task, cpu, slice, samples, values, waits });
        }
        (self.profile.stacks, self.profile.tasks) =
            (interned.stacks.into_list(), interned.tasks.into_list());
        Ok(())
    }
}

/// The distinct stacks and tasks of the samples.
#[derive(Default)]
struct Interned {
    /// The result of [`PprofReader::sizes`].
    sizes: Vec<(usize, usize)>,
    stacks: Interner<Stack>,
    tasks: Interner<Task>,
    task_ids: FxHashMap<labels::TaskKey, Id<Task>>,
}

impl Interned {
    /// Also returns the bytes of a copy of the stack, and if it is new, those that drawing it takes.
    fn stack(&mut self, stack: Stack) -> Result<(Id<Stack>, [usize; 2])> {
        let each = stack.frames.iter().map(|id| self.sizes[id.index()]);
        let (frames, bytes) =
            each.fold((0, 0usize), |sum, one| (sum.0 + one.0, sum.1.saturating_add(one.1)));
        ensure!(frames <= MAX_DEPTH, "a stack has more than the limit of {MAX_DEPTH} frames");
        let (next_index, id) = (self.stacks.len(), self.stacks.intern(stack));
        Ok((
            id,
            [frames * size_of::<Id<Location>>(), if id.index() == next_index { bytes } else { 0 }],
        ))
    }

    fn task(&mut self, labels: &SampleLabels, budget: &mut MemoryBudget) -> Result<Id<Task>> {
        let key = labels.task_key();
        if !self.task_ids.contains_key(&key) {
            budget.spend(labels.task_bytes())?;
        }
        Ok(*self.task_ids.entry(key).or_insert_with(|| self.tasks.intern(labels.task())))
    }
}

/// Reads a sample's count and values. `totals` holds the running sum of the counts and that of all
/// the values, and is checked here so that no later sum can overflow.
fn values(
    sample: &proto::Sample,
    columns: &ValueColumns,
    totals: &mut [i64; 2],
) -> Result<(u64, Values)> {
    let [sample_total, value_total] = totals;
    let column = |index: usize| sample.values.get(index).copied().context(DAMAGED);
    let checked = |value: i64, total: &mut i64| {
        ensure!(
            value >= 0,
            "it has negative values, so it is a difference of profiles, such as `pprof -base` and `-diff_base` write\n  give the two profiles themselves to `bpfprof diff`"
        );
        *total = total.checked_add(value).context("its values add up to more than 2^63")?;
        Ok(value as u64)
    };
    let samples = checked(columns.samples.map_or(Ok(1), column)?, sample_total)?;
    let mut values = Values::default();
    for &(sample_type, index) in &columns.values {
        values[sample_type] = checked(column(index)?, value_total)?;
    }
    Ok((samples, values))
}
