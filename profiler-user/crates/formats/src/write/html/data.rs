//! The profile as the page's script reads it. `viewer/types.d.ts` describes it.

use std::collections::BTreeSet;

use bpfprof_profile::text::{frame, printable};
use bpfprof_profile::view::{self, Frame, FrameKind, Group, Mode, StackPart};
use bpfprof_profile::waits::blocking_call;
use bpfprof_profile::waits::report::{ListedWait, WaitReport};
use bpfprof_profile::{Id, Interner, Labels, Location, Profile, Slice, Stack, Value as ShownValue};
use serde_json::{Value, json};

use crate::summary::Summary;
use crate::write::{Difference, Drawing, waits};

/// Beside those of `--group-by`, the page can group by this many of the processes' own labels.
const MAX_LABEL_GROUPS: usize = 8;
/// The table of waits has at most this many of each place, and this many in all.
const WAITS_A_PLACE: usize = 20;
const MAX_WAITS: usize = 500;

/// Returns an option's value as the command line spells it.
fn word(choice: &impl serde::Serialize) -> String {
    json!(choice).as_str().unwrap_or_default().to_owned()
}

pub fn of(drawing: &Drawing, difference: Option<&Difference>) -> Value {
    let (profile, options) = (&*drawing.profile, &drawing.options);
    let recording = &profile.recording;
    let mut names = Interner::default();
    let mut name = |text: &str| names.intern(frame(text)).index();
    let every_frame = view::ViewOptions { inlined: true, ..options.clone() };
    let locations = profile.locations.iter().map(|location| {
        Vec::from_iter(
            view::names(profile, location, &every_frame).iter().map(|location| name(location)),
        )
    });
    let mut locations = Vec::from_iter(locations);
    let lines = Value::from_iter(
        profile.locations.iter().map(|location| lines(profile, location, &mut name)),
    );
    // An evaluator gets a further location, which has its function alone.
    let mut evaluators = Interner::default();
    let stacks = Value::from_iter(
        profile.stacks.iter().map(|each| stack(profile, each, options, &mut evaluators)),
    );
    for id in evaluators.into_list() {
        locations.push(vec![name(&view::function_name(profile, &profile.locations[id]))]);
    }
    let groups = groups(profile, options);
    let tasks = Vec::from_iter(profile.tasks.iter().map(|task| {
        Vec::from_iter(groups.iter().map(|group| group.name(task, None).map(|text| name(&text))))
    }));
    let mut wakers = Interner::default();
    let waker_of_rows = Vec::from_iter(
        profile
            .rows
            .iter()
            .map(|row| profile.waker_of(row).map(|waker| wakers.intern(waker).index())),
    );
    let wakers = Value::from_iter(
        wakers
            .into_list()
            .iter()
            .map(|waker| json!([name(&waker.marker(profile)), waker.stack.index()])),
    );
    let summary = difference.is_none().then(|| Summary::new(profile, drawing.runtime_hints));
    let warnings = summary
        .iter()
        .flat_map(|summary| &summary.warnings)
        .map(|warning| printable(&warning.message));
    let about = format!("{} · {}", recording.host, recording.describe_sampling());
    let values = Vec::from_iter(ShownValue::all().filter(|value| recording.can_show(*value)));
    let mut page = json!({
        "title": difference.map_or_else(|| drawing.title(), |difference| printable(&difference.title())),
        "about": printable(difference.map_or(about.trim_start_matches(" · "), |difference| &difference.about)),
        "values": Vec::from_iter(values.iter().map(|value| describe_value(profile, *value))),
        "duration": recording.duration_nanoseconds.div_ceil(1_000_000),
        "notes": difference.map_or_else(|| warnings.collect(), |difference| difference.notes.clone()),
        "recording": (difference.is_none() && !recording.foreign).then(|| json!({"lost": recording.lost_samples, "seesHardirqs": recording.sees_hardirqs})),
        "unnamed": Vec::from_iter(profile.locations.with_ids().filter(|(_, location)| location.lines.is_empty()).map(|(id, _)| id.index())),
        "groups": Vec::from_iter(groups.iter().map(Group::word)),
        "waits": longest_waits(profile, options),
        "managed": Vec::from_iter(profile.locations.with_ids().filter(|location| profile.is_managed(location.1)).map(|location| location.0.index())),
        "changes": difference.map(|difference| &difference.comparison.functions),
        "comparedCost": difference.map_or("self cost", |difference| difference.comparison.method.cost()),
        "start": {
            "value": options.value.name(),
            "split": options.split,
            "interrupts": word(&options.interrupts),
            "inlined": options.inlined,
            "frames": word(&options.frames),
            "hide": Vec::from_iter(options.hidden.iter().map(|pattern| pattern.as_str())).join("|"),
            "half": options.only.map_or("", |half| ["user", "kernel"][half as usize]),
            "group": Vec::from_iter(options.group_by.iter().map(Group::word)).join(","),
            "reverse": options.reverse,
        },
    });
    // The rest is large, and `json!` would copy it.
    let row = |(row, waker): (&bpfprof_profile::Row, Option<usize>)| {
        let [start, length] = in_milliseconds(row.slice);
        let fields = [
            json!(row.stack.index()),
            json!(row.task.index()),
            json!(row.cpu),
            json!(start),
            json!(length),
        ];
        let weights = values.iter().map(|value| json!(profile.weight_as(*value, row)));
        let wait = profile
            .waits_of(row)
            .map(|waits| [json!(u8::from(waits.single.is_some())), json!(waker)]);
        Value::from_iter(fields.into_iter().chain(weights).chain(wait.into_iter().flatten()))
    };
    page["rows"] = profile.rows.iter().zip(waker_of_rows).map(row).collect();
    (page["stacks"], page["wakers"], page["lines"]) = (stacks, wakers, lines);
    let names = names.into_list();
    page["hidden"] = hidden(names.iter(), options).collect();
    (page["names"], page["locations"], page["tasks"]) =
        (names.into_iter().collect(), json!(locations), json!(tasks));
    page
}

/// Returns a slice's start and length. Its end is rounded as the recording's is, so that it does not lengthen the time axis.
fn in_milliseconds(Slice { start, length }: Slice) -> [u64; 2] {
    let [start, end] = [start, start.saturating_add(length)].map(|time| time.div_ceil(1_000_000));
    [start, end - start]
}

/// Returns the groups that the page has each task's names for.
fn groups(profile: &Profile, options: &view::ViewOptions) -> Vec<Group> {
    let keys = profile.tasks.iter().flat_map(|task| task.labels.iter()).map(|(key, _)| key);
    let is_offered = |key: &&str| {
        ![Labels::TRACE_ID, Labels::SPAN_ID].contains(key)
            && !key.contains(',')
            && printable(key) == *key
    };
    let offered = BTreeSet::from_iter(keys.filter(is_offered)).into_iter().take(MAX_LABEL_GROUPS);
    let mut groups = vec![Group::Pod, Group::Container, Group::Process, Group::Pid, Group::Thread];
    for group in offered.map(|key| Group::Label(key.into())).chain(options.group_by.clone()) {
        if matches!(group, Group::Label(_)) && !groups.contains(&group) {
            groups.push(group);
        }
    }
    groups
}

fn describe_value(profile: &Profile, value: ShownValue) -> Value {
    let recording = &profile.recording;
    let weight: u64 = profile.rows.iter().map(|row| profile.weight_as(value, row)).sum();
    let samples: u64 = profile.rows.iter().map(|row| profile.equivalent_samples(value, row)).sum();
    json!({
        "name": value.name(),
        "unit": printable(recording.unit_of(value)),
        "period": weight.max(1) as f64 / samples.max(1) as f64,
        "isOfHeap": value.is_of_heap(),
    })
}

/// Returns the source file and the line of each of a location's frames, outermost first.
fn lines(profile: &Profile, location: &Location, mut name: impl FnMut(&str) -> usize) -> Value {
    let is_known = location.lines.iter().any(|line| line.number > 0);
    let each = location.lines.iter().rev().filter(|_| is_known).flat_map(|line| {
        let file = profile.functions[line.function].file.rsplit('/').next().unwrap_or_default();
        [name(file), line.number as usize]
    });
    each.collect()
}

/// Returns the longest waits. Those of the places that wait for their own timers, and of the threads that never ran, come last.
fn longest_waits(profile: &Profile, options: &view::ViewOptions) -> Vec<Value> {
    let report = WaitReport::of(profile, options);
    let mut counts = vec![0; report.places.len()];
    let mut has_room = |wait: &&ListedWait| {
        wait.place.is_none_or(|place| {
            counts[place] += 1;
            counts[place] <= WAITS_A_PLACE
        })
    };
    let mut listed = Vec::from_iter(report.waits.iter().filter(&mut has_room));
    listed.sort_by_key(|wait| {
        wait.place.map_or(2, |place| u8::from(report.places[place].is_timed()))
    });
    let describe = |wait: &ListedWait| {
        let [began, length, thread, state, stack] = waits::cells(wait).map(|cell| printable(&cell));
        let [start, end] =
            [wait.began, wait.began.saturating_add_unsigned(wait.length).saturating_add(999_999)]
                .map(|time| time.max(0) / 1_000_000);
        let waker = printable(&waits::woken_by(profile, wait).unwrap_or_default());
        json!({"start": start, "end": end, "began": began, "length": length, "thread": thread, "state": state, "stack": stack, "waker": waker})
    };
    listed.into_iter().take(MAX_WAITS).map(describe).collect()
}

/// Returns the folded names that `--hide` matches. A browser reads some patterns differently.
fn hidden<'a>(
    names: impl Iterator<Item = &'a String>,
    options: &view::ViewOptions,
) -> impl Iterator<Item = String> {
    let kinds = [FrameKind::User, FrameKind::Inlined, FrameKind::Kernel, FrameKind::Managed];
    let names = names.filter(|_| !options.hidden.is_empty());
    let frames = names.flat_map(move |name| kinds.map(|kind| Frame { name: name.clone(), kind }));
    frames.filter(|frame| frame.matches(&options.hidden)).map(|frame| frame.folded())
}

fn stack(
    profile: &Profile,
    stack: &Stack,
    options: &view::ViewOptions,
    evaluators: &mut Interner<Id<Location>>,
) -> Value {
    let vector = stack.interrupt.and_then(|interrupt| interrupt.context.label());
    let user = &stack.frames[stack.kernel_frames..];
    let own = view::evaluators(profile, user);
    let frames = Vec::from_iter(stack.frames.iter().map(|id| match own.contains(id) {
        true => profile.locations.len() + evaluators.intern(*id).index(),
        false => id.index(),
    }));
    let handler = stack.interrupt.map_or(0, |interrupt| interrupt.frames);
    let in_kernel = options.only == Some(StackPart::Kernel);
    let call = stack.blocked.map_or(0, |_| blocking_call(profile, stack, in_kernel));
    let mut members = json!([
        frames,
        stack.kernel_frames,
        handler,
        Mode::of(stack) as u8,
        vector,
        stack.end.marker(),
        stack.kernel_truncated,
        stack.blocked.map(|state| (
            state.markers(),
            call,
            stack.frames.get(call).is_some_and(|id| profile.is_in_libc(*id))
        )),
        view::dispatch_frames(profile, user)
    ]);
    // Most stacks have none of the later members, and a large page opens sooner without them.
    let is_empty =
        |member: &mut Value| [json!(null), json!(0), json!(false), json!([])].contains(member);
    while let Some(members) = members.as_array_mut().filter(|members| members.len() > 2)
        && members.pop_if(is_empty).is_some()
    {}
    members
}

#[test]
fn a_wait_that_ends_with_the_recording_ends_with_the_time_axis() {
    assert_eq!(in_milliseconds(Slice { start: 1_100_000, length: 1_100_000 }), [2, 1]);
}
