//! The interactive page: one file that holds the viewer and the whole profile. `viewer/types.d.ts`
//! describes the data.

use std::io::Write;

use anyhow::Result;
use bpfprof_profile::text::{frame, printable};
use bpfprof_profile::view::{self, Frame, FrameKind, Group, Mode, StackPart};
use bpfprof_profile::waits::blocking_call;
use bpfprof_profile::{Id, Interner, Location, Profile, Stack, Value as ShownValue};
use serde_json::{Value, json};

use super::{Difference, Drawing, FormatWriter};
use crate::summary::Summary;

const PAGE: &str = include_str!("viewer/page.html");
const STYLE: &str = include_str!("viewer/style.css");
const SCRIPT: &str = concat!(
    include_str!("viewer/stacks.js"),
    include_str!("viewer/graph.js"),
    include_str!("viewer/table.js"),
    include_str!("viewer/timeline.js"),
    include_str!("viewer/app.js"),
);

const GROUPS: [Group; 5] =
    [Group::Pod, Group::Container, Group::Process, Group::Pid, Group::Thread];

pub const WRITER: FormatWriter = FormatWriter {
    write_diff: Some(|diff, out| write(&diff.drawing, Some(diff), out)),
    is_picture: true,
    keeps_debug_info: true,
    ..FormatWriter::new("html", ".html", |drawing, out| write(drawing, None, out))
};

fn write(drawing: &Drawing, difference: Option<&Difference>, out: &mut dyn Write) -> Result<()> {
    // With `<` escaped, no name can end the script element or open a comment in it.
    let data = serde_json::to_string(&data(drawing, difference))?.replace('<', "\\u003c");
    let page = PAGE.replace("/* style */", STYLE).replace("/* script */", SCRIPT);
    let page = page.replacen("\"data\"></script>", &format!("\"data\">{data}</script>"), 1);
    Ok(out.write_all(page.as_bytes())?)
}

/// Returns an option's value as the command line spells it.
fn word(choice: &impl serde::Serialize) -> String {
    json!(choice).as_str().unwrap_or_default().to_owned()
}

fn data(drawing: &Drawing, difference: Option<&Difference>) -> Value {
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
    // An evaluator gets a further location, which has its function alone.
    let mut evaluators = Interner::default();
    let stacks = Value::from_iter(
        profile.stacks.iter().map(|each| stack(profile, each, options, &mut evaluators)),
    );
    for id in evaluators.into_list() {
        locations.push(vec![name(&view::function_name(profile, &profile.locations[id]))]);
    }
    let tasks = Vec::from_iter(
        profile
            .tasks
            .iter()
            .map(|task| GROUPS.map(|group| group.name(task, None).map(|text| name(&text)))),
    );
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
        "values": Vec::from_iter(values.iter().map(|value| value.name())),
        "units": Vec::from_iter(values.iter().map(|value| printable(recording.unit_of(*value)))),
        "microseconds": Vec::from_iter(values.iter().map(|value| value.is_time())),
        "notes": difference.map_or_else(|| warnings.collect(), |difference| difference.notes.clone()),
        // Another tool's profile says nothing of lost samples or of the CPU's mode, so it has no
        // summary.
        "summary": summary.as_ref().filter(|_| !recording.foreign),
        "managed": Vec::from_iter(profile.locations.with_ids().filter(|location| profile.is_managed(location.1)).map(|location| location.0.index())),
        "changes": difference.map(|difference| &difference.comparison.functions),
        "start": {
            "value": options.value.name(),
            "split": options.split,
            "interrupts": word(&options.interrupts),
            "inlined": options.inlined,
            "frames": word(&options.frames),
            "hide": Vec::from_iter(options.hidden.iter().map(|pattern| pattern.as_str())).join("|"),
            "half": options.only.map_or("", |half| ["user", "kernel"][half as usize]),
            "group": Vec::from_iter(options.group_by.iter().map(word)).join(","),
            "reverse": options.reverse,
        },
    });
    // The rows and the stacks are large, and `json!` would copy them, so they are serialized from a
    // struct.
    let row = |(row, waker): (&bpfprof_profile::Row, Option<usize>)| {
        let [start, length] =
            [row.slice.start, row.slice.length].map(|time| time.div_ceil(1_000_000));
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
    (page["stacks"], page["wakers"]) = (stacks, wakers);
    let names = names.into_list();
    page["hidden"] = hidden(names.iter(), options).collect();
    (page["names"], page["locations"], page["tasks"]) =
        (names.into_iter().collect(), json!(locations), json!(tasks));
    page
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
    json!([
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
    ])
}
