//! The tables of `--view waits`: the places that block, the longest waits, and the threads that never ran.

use bpfprof_profile::text::{count, percent, percent_of, ratio, time};
use bpfprof_profile::waits::report::{ListedWait, Place, WaitReport};
use bpfprof_profile::{Profile, RuntimeHint, Task};
use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::Drawing;
use super::text_table::TextTable;

/// Without `--limit`, each place that has this share of the time is listed, and so are its longest waits.
const MIN_SHARE: f64 = 0.001;
const WAITS_A_PLACE: usize = 10;
/// A place with less than this share, or a timed one, has only its longest wait listed.
const MIN_SHARE_FOR_MORE_WAITS: f64 = 0.02;
const WAKERS_A_PLACE: usize = 3;
const THREADS_A_ROW: usize = 2;
const MAX_FRAMES: usize = 16;
/// Parts of the names of libc's and Rust's calls that take a lock.
const LOCK_CALLS: [&str; 3] = ["mutex_lock", "rwlock_", "lock_contended"];

pub fn tables(drawing: &Drawing) -> Vec<TextTable> {
    let (profile, recording) = (&*drawing.profile, &drawing.profile.recording);
    let report = WaitReport::of(profile, &drawing.options);
    let about = format!(
        "{} off the CPU: {}, for {:.1} s",
        time(report.total),
        recording.target,
        recording.seconds()
    );
    let share = |place: &Place| ratio(place.total, report.total - report.throughout).unwrap_or(0.0);
    let limit = drawing.limit.unwrap_or(usize::MAX);
    let is_shown = |place: &Place| drawing.limit.is_some() || share(place) >= MIN_SHARE;
    let places = Vec::from_iter(report.places.iter().filter(|place| is_shown(place)).take(limit));
    let mut notes = Vec::from_iter(drawing.title.map(str::to_owned).into_iter().chain([about]));
    notes.push("Each stack starts at the call that blocked, and goes on to its callers.".into());
    notes.extend(
        (!recording.has_wakers).then(|| "Record with --wakers to see who ended each wait.".into()),
    );
    notes.extend((report.throughout > 0).then(|| {
        format!(
            "Shares leave out the {} of threads that were blocked throughout.",
            time(report.throughout)
        )
    }));

    let room_of = |place: &Place| match is_shown(place) {
        true if place.is_timed() || share(place) < MIN_SHARE_FOR_MORE_WAITS => 1,
        true => WAITS_A_PLACE,
        false => 0,
    };
    let mut room = Vec::from_iter(report.places.iter().map(room_of));
    let mut has_room = |place: usize| {
        drawing.limit.is_some()
            || room
                .get_mut(place)
                .is_some_and(|room| std::mem::replace(room, room.saturating_sub(1)) > 0)
    };
    let longest =
        report.waits.iter().filter(|wait| wait.place.is_some_and(&mut has_room)).take(limit);
    let which = match drawing.limit {
        Some(_) => String::new(),
        None => format!(", at most {WAITS_A_PLACE} of each place; -n lists more"),
    };
    let throughout = Vec::from_iter(report.waits.iter().filter(|wait| wait.place.is_none()));
    let tables = [
        TextTable {
            notes: vec![format!(
                "The places that block, {} of {}{}",
                count(places.len() as u64),
                count(report.places.len() as u64),
                if report.places.iter().any(Place::is_timed) {
                    ", with those that wait for their own timers last"
                } else {
                    ""
                }
            )],
            header: ["time", "share", "count", "median", "p99", "longest", "state", "place"]
                .map(str::to_owned)
                .into(),
            rows: places.iter().flat_map(|place| place_rows(place, share(place))).collect(),
            numbers: 6,
        },
        TextTable {
            notes: vec![format!("The longest waits{which}")],
            header: ["began", "length", "thread", "state", "stack"].map(str::to_owned).into(),
            rows: longest.flat_map(|wait| wait_rows(profile, wait)).collect(),
            numbers: 2,
        },
        TextTable {
            notes: vec![format!(
                "Blocked throughout, so idle or deadlocked: {} of the threads",
                count(throughout.len() as u64)
            )],
            header: ["thread", "state", "stack"].map(str::to_owned).into(),
            rows: throughout_rows(&throughout, drawing.runtime_hints).take(limit).collect(),
            numbers: 0,
        },
    ];
    let heading = TextTable { notes, ..TextTable::default() };
    [heading].into_iter().chain(tables.into_iter().filter(|table| !table.rows.is_empty())).collect()
}

fn chain(frames: &[String]) -> String {
    let more = (frames.len() > MAX_FRAMES).then_some("…");
    let shown = Vec::from_iter(frames.iter().take(MAX_FRAMES).map(String::as_str).chain(more));
    if shown.is_empty() { "[unknown]".into() } else { shown.join(" < ") }
}

fn thread(task: &Task) -> String {
    format!("{} {}", task.thread, task.tid)
}

/// Returns a row that has only the last of its cells.
fn continuation(cells: usize, text: String) -> Vec<String> {
    std::iter::repeat_n(String::new(), cells - 1).chain([text]).collect()
}

fn place_rows(place: &Place, share: f64) -> Vec<Vec<String>> {
    let [total, median, percentile_99, longest] =
        [place.total, place.median, place.percentile_99, place.longest].map(time);
    let name = format!("{}: {}", place.group, chain(&place.stack));
    let first = vec![
        total,
        percent(share),
        count(place.count),
        median,
        percentile_99,
        longest,
        place.state.name().into(),
        name.trim_start_matches(": ").into(),
    ];
    let wakers = place.wakers.iter().take(WAKERS_A_PLACE).map(|((name, stack), time)| {
        continuation(
            first.len(),
            format!("  {} woken by {name}: {}", percent_of(*time, place.total), chain(stack)),
        )
    });
    [first.clone()].into_iter().chain(wakers).collect()
}

/// The threads of a pool share a row. Those that wait for a lock come first, and then those that are alone in their stacks.
fn throughout_rows(
    waits: &[&ListedWait],
    hints: &[RuntimeHint],
) -> impl Iterator<Item = Vec<String>> {
    let mut pools = IndexMap::<_, Vec<_>, FxBuildHasher>::default();
    waits.iter().for_each(|wait| {
        pools.entry((wait.task.pid, wait.state, &wait.stack)).or_default().push(wait.task)
    });
    let takes_lock = |name: &String| {
        LOCK_CALLS.iter().any(|part| name.contains(part))
            || hints.iter().any(|hint| hint.is_lock_function(name))
    };
    pools.sort_by_cached_key(|(.., stack), threads| (!stack.iter().any(takes_lock), threads.len()));
    pools.into_iter().map(|((_, state, stack), threads)| {
        let mut names =
            Vec::from_iter(threads.iter().take(THREADS_A_ROW).map(|task| thread(task))).join(", ");
        if let more @ 1.. = threads.len().saturating_sub(THREADS_A_ROW) {
            names += &format!(" and {} more", count(more as u64));
        }
        vec![names, state.name().into(), chain(stack)]
    })
}

/// Returns when a wait began, its length, its thread, its state and its stack.
pub(super) fn cells(wait: &ListedWait) -> [String; 5] {
    let began = if wait.extent.began_earlier {
        "earlier".into()
    } else {
        format!("{:.3}s", wait.began as f64 / 1e9)
    };
    let at_least = if wait.extent.began_earlier || wait.extent.is_unfinished { ">" } else { "" };
    [
        began,
        format!("{at_least}{}", time(wait.length)),
        thread(wait.task),
        wait.state.name().into(),
        chain(&wait.stack),
    ]
}

pub(super) fn woken_by(profile: &Profile, wait: &ListedWait) -> Option<String> {
    let (waker, stack) = wait.waker.as_ref()?;
    let name =
        waker.task.map_or_else(|| waker.name(profile).into(), |id| thread(&profile.tasks[id]));
    Some(format!("woken by {name}: {}", chain(stack)))
}

fn wait_rows(profile: &Profile, wait: &ListedWait) -> Vec<Vec<String>> {
    let first = Vec::from(cells(wait));
    let waker = woken_by(profile, wait).map(|text| continuation(first.len(), format!("  {text}")));
    [first].into_iter().chain(waker).collect()
}
