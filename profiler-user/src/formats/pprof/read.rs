use std::borrow::Cow;

use anyhow::{Context as _, Result, bail, ensure};
use prost::Message;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use rustc_hash::FxHashMap;

use super::{BLOCKED, FACTS_COMMENT, Facts, GAP_NAME, VERSION, VERSION_COMMENT, label, proto};
use crate::formats::MAX_DEPTH;
use crate::profile::interrupts::{Context, Interrupt, Vector};
use crate::profile::{
    Blocked, Container, Function, Id, Interner, Line, Location, Module, Pod, Profile, Rate,
    Recording, Row, Slice, Stack, StackEnd, Task,
};

/// The most samples, locations, functions and strings together. Each takes far more memory than bytes.
const MAX_RECORDS: usize = 16_000_000;

/// `None` if the bytes are not a pprof message.
pub fn decode(bytes: &[u8]) -> Result<Option<proto::Profile>> {
    let (mut rest, mut records) = (bytes, 0);
    while !rest.is_empty() {
        let Ok((tag, kind)) = decode_key(&mut rest) else { return Ok(None) };
        if skip_field(kind, tag, &mut rest, DecodeContext::default()).is_err() {
            return Ok(None);
        }
        records += 1;
        ensure!(records <= MAX_RECORDS, "it has more than the limit of 16 million records");
    }
    let is_profile = |it: &proto::Profile| {
        !it.sample_types.is_empty() && it.strings.first().is_some_and(Vec::is_empty)
    };
    Ok(proto::Profile::decode(bytes).ok().filter(is_profile))
}

pub fn read(message: &proto::Profile) -> Result<Profile> {
    let strings: Vec<_> = message.strings.iter().map(|it| String::from_utf8_lossy(it)).collect();
    // An inlined function is a frame too.
    let sizes = FxHashMap::from_iter(message.locations.iter().map(|it| (it.id, it.lines.len())));
    let frames = |id| sizes.get(id).map_or(1, |lines| (*lines).max(1));
    ensure!(
        message
            .samples
            .iter()
            .all(|it| it.locations.iter().map(frames).sum::<usize>() <= MAX_DEPTH),
        "a stack has more than the limit of {MAX_DEPTH} frames"
    );
    let (ours, foreign) = (facts(message, &strings)?, || foreign_facts(message, &strings));
    let has_our_labels = ours.is_some();
    let (facts, columns) = ours.map_or_else(foreign, |facts| (facts, (Some(0), 1)));
    convert(message, &strings, facts, columns, has_our_labels)
        .context("it is damaged: a part refers to one that is missing, or a count is negative")
}

/// Which of a sample's values counts samples, if one does, and which is its weight.
type Columns = (Option<usize>, usize);

/// What can be said of another tool's profile.
fn foreign_facts(message: &proto::Profile, strings: &[Cow<str>]) -> (Facts, Columns) {
    let text = |index: u64| strings.get(index as usize).map_or("", |text| text);
    let column = |name: &str| message.sample_types.iter().position(|it| text(it.name) == name);
    let weights =
        column(text(message.default_sample_type)).unwrap_or(message.sample_types.len() - 1);
    let (name, samples) = (text(message.sample_types[weights].name), column("samples"));
    let is_clock = name == "cpu" && text(message.sample_types[weights].unit) == "nanoseconds";
    let recording = Recording {
        foreign: true,
        event: if is_clock { "cpu-clock" } else { name }.into(),
        rate: if is_clock { Rate::Period(message.period as u64) } else { Rate::Frequency(0) },
        mixed_rates: samples.is_none(),
        target: "a pprof profile".into(),
        start_unix_nanoseconds: message.time_nanos,
        duration_nanoseconds: message.duration_nanos.max(0) as u64,
        ..Recording::default()
    };
    (Facts { recording, modules: Vec::new() }, (samples, weights))
}

/// `None` if bpfprof did not write it.
fn facts(message: &proto::Profile, strings: &[Cow<str>]) -> Result<Option<Facts>> {
    let comment = |prefix: &str| {
        let mut comments = message.comments.iter().filter_map(|index| strings.get(*index as usize));
        comments.find_map(|comment| comment.trim_start_matches('#').strip_prefix(prefix))
    };
    match comment(VERSION_COMMENT).map(str::parse::<u32>) {
        Some(Ok(VERSION)) => {}
        Some(Ok(version)) => bail!("it is in format {version}, which needs a newer bpfprof"),
        _ => return Ok(None),
    }
    let facts = comment(FACTS_COMMENT).and_then(|json| serde_json::from_str(json).ok());
    facts.context("its description of the recording is damaged").map(Some)
}

fn convert(
    message: &proto::Profile,
    strings: &[Cow<str>],
    facts: Facts,
    columns: Columns,
    has_our_labels: bool,
) -> Option<Profile> {
    let text = |index: u64| Some(strings.get(index as usize)?.to_string());
    let mut profile = Profile { recording: facts.recording, ..Profile::default() };

    let described: FxHashMap<_, _> =
        facts.modules.iter().map(|it| ((&it.path, &it.build_id), it)).collect();
    let mut modules = FxHashMap::default();
    for mapping in &message.mappings {
        let (path, build_id) = (text(mapping.file_name)?, text(mapping.build_id)?);
        let module = described.get(&(&path, &build_id)).map(|facts| facts.module());
        let module = module.unwrap_or(Module { path, build_id, ..Module::default() });
        modules.insert(mapping.id, profile.modules.push(module));
    }
    let (mut functions, mut gaps) = (FxHashMap::default(), Vec::new());
    for function in &message.functions {
        let (name, full_name) = (text(function.name)?, text(function.system_name)?);
        if full_name == GAP_NAME {
            gaps.push(function.id);
            continue;
        }
        let file = text(function.file)?;
        functions.insert(function.id, profile.functions.push(Function { name, full_name, file }));
    }
    let (mut locations, mut exact) = (FxHashMap::default(), FxHashMap::default());
    for location in &message.locations {
        if location.lines.first().is_some_and(|line| gaps.contains(&line.function)) {
            continue;
        }
        let line = |line: &proto::Line| {
            let number = line.number.try_into().unwrap_or(0);
            Some(Line { function: *functions.get(&line.function)?, number })
        };
        let lines = location.lines.iter().map(line).collect::<Option<_>>()?;
        let module = modules.get(&location.mapping).copied();
        let id = profile.locations.push(Location { module, offset: location.address, lines });
        locations.insert(location.id, id);
    }
    if strings.iter().any(|text| text == label::EXACT_ADDRESS) {
        let path = |location: &Location| location.module.map_or("", |id| &profile.modules[id].path);
        exact.extend(profile.locations.with_ids().map(|(id, it)| ((path(it), it.offset), id)));
    }

    let (mut stacks, mut tasks) = (Interner::default(), Interner::default());
    let (mut all_samples, mut all_events) = (0i64, 0i64);
    for sample in &message.samples {
        // Another tool's labels may have our keys and other meanings.
        let labels = Labels { labels: if has_our_labels { &sample.labels } else { &[] }, strings };
        let (samples, events) = (
            *columns.0.map_or(Some(&1), |it| sample.values.get(it))?,
            *sample.values.get(columns.1)?,
        );
        let off_cpu = if profile.recording.off_cpu { *sample.values.get(2)? } else { 0 };
        // Sums over the rows then cannot overflow.
        (all_samples, all_events) = (
            all_samples.checked_add(samples)?,
            all_events.checked_add(events)?.checked_add(off_cpu)?,
        );
        let time = |key| labels.number(key).unwrap_or(0).min(i64::MAX as u64);
        let exact = labels
            .number(label::EXACT_ADDRESS)
            .and_then(|at| exact.get(&(labels.text(label::EXACT_FILE), at)).copied());
        profile.rows.push(Row {
            stack: stacks.intern(Stack { exact, ..labels.stack(&sample.locations, &locations)? }),
            task: tasks.intern(labels.task()),
            cpu: labels.number(label::CPU).map(|cpu| cpu as u32),
            slice: Slice { start: time(label::SLICE_START), length: time(label::SLICE_LENGTH) },
            samples: samples.try_into().ok()?,
            events: events.try_into().ok()?,
            off_cpu: off_cpu.try_into().ok()?,
        });
    }
    Some(Profile { stacks: stacks.into_list(), tasks: tasks.into_list(), ..profile })
}

/// One sample's labels.
struct Labels<'a> {
    labels: &'a [proto::Label],
    strings: &'a [Cow<'a, str>],
}

impl Labels<'_> {
    fn string(&self, index: u64) -> &str {
        self.strings.get(index as usize).map_or("", |text| text)
    }

    fn find(&self, key: &str) -> Option<&proto::Label> {
        self.labels.iter().find(|label| self.string(label.key) == key)
    }

    fn text(&self, key: &str) -> &str {
        self.find(key).map_or("", |label| self.string(label.text))
    }

    fn number(&self, key: &str) -> Option<u64> {
        self.find(key).map(|label| label.number)
    }

    fn task(&self) -> Task {
        let text = |key| self.text(key).to_owned();
        let pod = Pod { namespace: text(label::NAMESPACE), name: text(label::POD) };
        let pod = Some(pod).filter(|pod| !pod.name.is_empty());
        let container =
            Container { id: text(label::CONTAINER_ID), name: text(label::CONTAINER), pod };
        Task {
            pid: self.number(label::PID).unwrap_or(0) as u32,
            tid: self.number(label::TID).unwrap_or(0) as u32,
            process: text(label::PROCESS),
            thread: text(label::THREAD),
            executable: text(label::EXECUTABLE),
            cgroup: text(label::CGROUP),
            container: Some(container).filter(|container| !container.id.is_empty()),
        }
    }

    fn stack(&self, ids: &[u64], locations: &FxHashMap<u64, Id<Location>>) -> Option<Stack> {
        let (end, ids) = match self.text(label::STACK_END) {
            "" => (StackEnd::Root, ids),
            "truncated" => (StackEnd::Truncated, ids.split_last()?.1),
            _ => (StackEnd::Broken, ids.split_last()?.1),
        };
        let count = |key| self.number(key).unwrap_or(0) as usize;
        let (kernel_frames, frames) = (count(label::KERNEL_FRAMES), count(label::INTERRUPT_FRAMES));
        if kernel_frames > ids.len() || frames > kernel_frames {
            return None;
        }
        let context = match self.text(label::CONTEXT) {
            "softirq" => Some(Context::Softirq(Vector::from_name(self.text(label::VECTOR)))),
            "hardirq" => Some(Context::Hardirq),
            "nmi" => Some(Context::Nmi),
            _ => None,
        };
        Some(Stack {
            frames: ids.iter().map(|id| locations.get(id).copied()).collect::<Option<_>>()?,
            kernel_frames,
            kernel_truncated: !self.text(label::KERNEL_END).is_empty(),
            end,
            interrupt: context.map(|context| Interrupt { context, frames }),
            exact: None,
            blocked: Blocked::ALL
                .into_iter()
                .find(|why| BLOCKED[*why as usize] == self.text(label::BLOCKED)),
        })
    }
}
