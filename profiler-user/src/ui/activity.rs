//! The line that shows how busy a recording was over time.

use bpfprof_profile::activity::Activity;
use bpfprof_profile::{Profile, Value};

const MAX_STEPS: usize = 60;
/// The room for the times at both ends of the line.
const MARGINS: usize = 20;

/// Returns the line and its legend, if the profile has times. `width` is that of the terminal.
pub fn text(profile: &Profile, value: Value, width: Option<usize>) -> Option<String> {
    let steps = width.map_or(MAX_STEPS, |width| width.saturating_sub(MARGINS).clamp(10, MAX_STEPS));
    let activity = Activity::of(profile, value, steps as u64)?;
    let peak = activity.peak();
    let bar = |rate: &f64| {
        [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][((rate / peak * 8.0).ceil() as usize).min(8)]
    };
    let seconds = |nanoseconds: u64| format!("{}s", nanoseconds.div_ceil(1_000_000) as f64 / 1e3);
    let what = match profile.cpus_used().zip(profile.recording.events_per_nanosecond()) {
        _ if value != Value::CPU => format!("{} over time", value.name()),
        Some((mean, speed)) => {
            format!("{mean:.2} CPUs used on average, and {:.2} at most", peak / speed)
        }
        None => format!("{} over time", bpfprof_profile::text::printable(&profile.recording.event)),
    };
    let busiest = activity.busiest().map_or("no spike".into(), |range| {
        format!("busiest: --from {} --to {}", seconds(range.start), seconds(range.end))
    });
    let bars = String::from_iter(activity.rates.iter().map(bar));
    Some(format!(
        "{} |{bars}| {}\n{what}; {busiest}",
        seconds(activity.start),
        seconds(activity.end)
    ))
}
