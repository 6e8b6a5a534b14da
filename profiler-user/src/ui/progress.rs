//! The progress bar of a recording.

use std::time::{Duration, Instant};

use bpfprof_profile::text::count;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

pub struct Progress {
    bar: ProgressBar,
    start: Instant,
    duration: Option<Duration>,
}

impl Progress {
    /// Shows nothing unless it is `wanted` and standard error is a terminal.
    pub fn new(duration: Option<Duration>, wanted: bool) -> Self {
        let shown = wanted && super::can_draw_on(std::io::stderr());
        let target = if shown {
            ProgressDrawTarget::stderr_with_hz(10)
        } else {
            ProgressDrawTarget::hidden()
        };
        let bar =
            ProgressBar::with_draw_target(duration.map(|length| length.as_millis() as u64), target);
        let template = if duration.is_some() { "[{bar:30}] {wide_msg}" } else { "{wide_msg}" };
        if let Ok(style) = ProgressStyle::with_template(template) {
            bar.set_style(style.progress_chars("=> "));
        }
        Self { bar, start: Instant::now(), duration }
    }

    pub fn is_shown(&self) -> bool {
        !self.bar.is_hidden()
    }

    pub fn update(&self, samples: u64) {
        if !self.is_shown() {
            return;
        }
        let (elapsed, samples) = (self.start.elapsed(), count(samples));
        let of =
            self.duration.map_or(String::new(), |length| format!(" of {}", length.as_secs_f64()));
        self.bar.set_position(elapsed.as_millis() as u64);
        self.bar.set_message(format!(
            "{:.1}{of} s, {samples} samples (Ctrl-C stops)",
            elapsed.as_secs_f64()
        ));
    }

    pub fn finishing(&self) {
        self.bar.set_message("naming frames");
        self.bar.force_draw();
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
