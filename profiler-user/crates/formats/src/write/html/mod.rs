//! The interactive page: one file that holds the viewer and the whole profile. `viewer/types.d.ts`
//! describes the data.

use anyhow::Result;
use bpfprof_profile::text::{frame, printable};
use bpfprof_profile::view::{self, Group, Mode};
use bpfprof_profile::{Interner, Stack, Value as ShownValue};
use serde_json::{Value, json};

use super::{Difference, Drawing};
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

pub fn write(drawing: &Drawing, difference: Option<&Difference>) -> Result<String> {
    // With `<` escaped, no name can end the script element or open a comment in it.
    let data = serde_json::to_string(&data(drawing, difference))?.replace('<', "\\u003c");
    let page = PAGE.replace("/* style */", STYLE).replace("/* script */", SCRIPT);
    Ok(page.replacen("\"data\"></script>", &format!("\"data\">{data}</script>"), 1))
}

/// A choice as the command line spells it.
fn word(choice: &impl serde::Serialize) -> String {
    json!(choice).as_str().unwrap_or_default().to_owned()
}

fn data(drawing: &Drawing, difference: Option<&Difference>) -> Value {
    let (profile, options) = (&*drawing.profile, &drawing.options);
    let recording = &profile.recording;
    let mut names = Interner::default();
    let mut name = |text: &str| names.intern(frame(text)).index();
    let every_frame = view::Options { inlined: true, ..options.clone() };
    let locations = profile
        .locations
        .iter()
        .map(|it| Vec::from_iter(view::names(profile, it, &every_frame).iter().map(|it| name(it))));
    let locations = Vec::from_iter(locations);
    let tasks = Vec::from_iter(
        profile
            .tasks
            .iter()
            .map(|task| GROUPS.map(|group| group.name(task, None).map(|it| name(&it)))),
    );
    let summary = difference.is_none().then(|| Summary::new(profile, drawing.runtime_hints));
    let warnings = summary.iter().flat_map(|it| &it.warnings).map(|it| printable(&it.message));
    let about = format!("{} · {}", recording.host, recording.describe_sampling());
    let values = Vec::from_iter(ShownValue::all().filter(|value| recording.can_show(*value)));
    let mut page = json!({
        "title": difference.map_or_else(|| drawing.title(), |it| printable(&it.title())),
        "about": printable(difference.map_or(about.trim_start_matches(" · "), |it| &it.about)),
        "values": Vec::from_iter(values.iter().map(|value| value.name())),
        "units": Vec::from_iter(values.iter().map(|value| printable(recording.unit_of(*value)))),
        "notes": difference.map_or_else(|| warnings.collect(), |it| it.notes.clone()),
        // Another tool says nothing of losses, or of where the CPU was.
        "summary": summary.as_ref().filter(|_| !recording.foreign),
        "managed": Vec::from_iter(profile.locations.with_ids().filter(|it| profile.is_managed(it.1)).map(|it| it.0.index())),
        "changes": difference.map(|it| &it.comparison.functions),
        "start": {
            "value": options.value.name(),
            "split": options.split,
            "interrupts": word(&options.interrupts),
            "inlined": options.inlined,
            "half": options.half.map_or("", |half| ["user", "kernel"][half as usize]),
            "group": Vec::from_iter(options.group_by.iter().map(word)).join(","),
            "reverse": options.reverse,
        },
    });
    // These are large, and `json!` would copy them.
    let row = |row: &bpfprof_profile::Row| {
        let [start, length] = [row.slice.start, row.slice.length].map(|it| it.div_ceil(1_000_000));
        let fields = [
            json!(row.stack.index()),
            json!(row.task.index()),
            json!(row.cpu),
            json!(start),
            json!(length),
        ];
        let weights = values.iter().map(|value| json!(profile.weight_as(*value, row)));
        Value::from_iter(fields.into_iter().chain(weights))
    };
    page["rows"] = profile.rows.iter().map(row).collect();
    page["stacks"] = profile.stacks.iter().map(stack).collect();
    (page["names"], page["locations"], page["tasks"]) =
        (names.into_list().into_iter().collect(), json!(locations), json!(tasks));
    page
}

fn stack(stack: &Stack) -> Value {
    let vector = stack.interrupt.and_then(|interrupt| interrupt.context.label());
    let frames = Vec::from_iter(stack.frames.iter().map(|id| id.index()));
    let handler = stack.interrupt.map_or(0, |it| it.frames);
    json!([
        frames,
        stack.kernel_frames,
        handler,
        Mode::of(stack) as u8,
        vector,
        stack.end.marker(),
        stack.kernel_truncated,
        stack.blocked.map(|why| why.marker())
    ])
}
