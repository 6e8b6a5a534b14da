//! Reads the text of `perf script`, by having inferno fold it.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use bpfprof_profile::text::printable;
use bpfprof_profile::{Profile, SampleType, Values};
use inferno::collapse::{Collapse, perf};
use regex::Regex;

use super::budget::MemoryBudget;
use super::folded;

/// A sample starts with its process and its pid, and then some of the CPU, the time, the period and the event.
static SAMPLE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(concat!(
        r"^(?<process>[^;]{1,64}?) +-?[0-9]+(/-?[0-9]+)? +(\[[0-9]+\] +)?",
        r"(([0-9]+\.[0-9]+: +)?(?<period>[0-9]+ +)?(?<event>[a-zA-Z][!-~]*):|[0-9]+\.[0-9]+:)( |$)"
    ))
    .expect("the expression is valid")
});

/// `perf script -F` can leave a sample's first line with too little to be known by.
static FRAME_WITH_ADDRESS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^\t[ 0-9a-f]{16} [^;]*[^0-9]$").expect("the expression is valid")
});

/// Returns the lines that are neither blank nor comments.
fn lines(text: &str) -> impl Iterator<Item = &str> {
    let all = text.split(['\n', '\r']).map(str::trim_end);
    all.filter(|line| !line.is_empty() && !line.starts_with('#'))
}

pub fn recognizes(text: &str) -> bool {
    let is_folded = |line: &str| line.contains(';') && line.ends_with(|c: char| c.is_ascii_digit());
    lines(text).next().is_some_and(|line| !is_folded(line) && SAMPLE.is_match(line))
        || lines(text).take(2).any(|line| FRAME_WITH_ADDRESS.is_match(line))
}

/// Keeps the samples of the first event, each weighted by its period if that is given.
pub fn read(text: &str, budget: &mut MemoryBudget) -> Result<Profile> {
    budget.spend(text.len())?;
    ensure!(
        lines(text).next().is_some_and(|line| SAMPLE.is_match(line)),
        "it is the text of `perf script`, and does not say where a sample starts\n  run `perf script` without -F"
    );
    let (mut options, mut folded) = (perf::Options::default(), Vec::new());
    (options.annotate_kernel, options.annotate_jit, options.nthreads) = (true, true, 1);
    perf::Folder::from(options)
        .collapse(in_usual_form(text).as_bytes(), &mut folded)
        .context("as the text of `perf script`, it is damaged or cut short")?;
    let mut profile = folded::read(&folded, budget)?;
    ensure!(
        !profile.rows.is_empty(),
        "it is the text of `perf script`, and has no stacks\n  record with `perf record -g`, and run `perf script` without -F"
    );
    profile.recording.target = "the text of perf script".into();
    count_samples(text, &mut profile);
    Ok(profile)
}

/// Where the weights are periods, a comparison must not take them for samples. Each stack gets its part of the samples.
fn count_samples(text: &str, profile: &mut Profile) {
    let headers = lines(text).filter(|line| !line.starts_with('\t'));
    let mut events = headers.filter_map(|line| {
        let parts = SAMPLE.captures(line)?;
        parts.name("period").and(parts.name("event")).map(|event| event.as_str())
    });
    let Some(event) = events.next() else { return };
    let samples = 1 + events.filter(|other| *other == event).count();
    let period = profile.rows.iter().map(|row| row.samples as f64).sum::<f64>() / samples as f64;
    for row in &mut profile.rows {
        row.values = Values::of(SampleType::Cpu, row.samples);
        row.samples = ((row.samples as f64 / period).round() as u64).max(1);
    }
    (profile.recording.event, profile.recording.mixed_rates) = (without_precision(event), true);
}

/// `cycles:uppp` is the same event as `cycles:u`.
fn without_precision(event: &str) -> String {
    let is_modifier = |letter| "ukhpPGH".contains(letter);
    printable(&match event.rsplit_once(':').filter(|(_, letters)| letters.chars().all(is_modifier))
    {
        Some((name, letters)) => match (letters.contains('u'), letters.contains('k')) {
            (true, false) => format!("{name}:u"),
            (false, true) => format!("{name}:k"),
            _ => name.into(),
        },
        None => event.into(),
    })
}

/// inferno needs an address and a file in each frame, and a blank line after each stack. `perf script -F` can leave
/// the first two out, and an editor the last. It ends an event's name at a colon, and takes a tracepoint's fields
/// for the sample's only frame.
fn in_usual_form(text: &str) -> String {
    // Beside frames that start with a tab, other lines are source lines.
    let has_tabs = lines(text).any(|line| line.starts_with('\t'));
    let is_frame = |line: &&str| match has_tabs {
        true => line.starts_with('\t'),
        false => !SAMPLE.is_match(line),
    };
    let has_addresses = lines(text).filter(is_frame).all(|line| {
        line.split_whitespace().next().is_some_and(|word| u64::from_str_radix(word, 16).is_ok())
    });
    let mut usual = String::with_capacity(text.len() + 1);
    let mut remaining = lines(text).peekable();
    while let Some(line) = remaining.next() {
        if is_frame(&line) {
            let has_file = line.ends_with(')') && line.contains(" (");
            let (address, file) =
                (if has_addresses { "" } else { "0 " }, if has_file { "" } else { " ([unknown])" });
            usual.extend(["\t", address, line.trim_start(), file, "\n"]);
        } else if let Some(parts) = SAMPLE.captures(line) {
            let part = |name| parts.name(name).map_or("", |part| part.as_str());
            let (process, event) =
                (part("process").trim().replace(' ', "_"), part("event").replace(':', "_"));
            let has_frames = remaining.peek().is_some_and(is_frame);
            let only_frame = if has_frames { "" } else { &line[parts.get_match().end()..] };
            usual += &format!("\n{process} 0 0.0: {}{event}: {only_frame}\n", part("period"));
        }
    }
    usual.trim_start_matches('\n').to_owned() + "\n"
}

#[cfg(test)]
mod tests {
    use bpfprof_profile::view::FoldedStacks;
    use proptest::prelude::*;

    const SAMPLES: &str = "# ========\n# hostname : box\nweb server 7/8 [001] 12.000100:  500 cycles: \n\tffffffff81000010 vfs_read+0x10 ([kernel.kallsyms])\n\t4010 read+0x4 (/lib/libc.so.6)\n\t1010 main (/app)\n\nweb server 7/8 [001] 12.000200:  900 instructions: \n\t1010 main (/app)\n\nweb server 7/8 [001] 12.000300:  250 cycles: \n\t2020 [unknown] (/lib/libz.so.1)\n\t1010 main (/app)\n\n";

    fn folded(text: &str) -> anyhow::Result<String> {
        let (profile, mut bytes) = (crate::read::profile(text.as_bytes(), u64::MAX)?, Vec::new());
        crate::write::folded::write(&FoldedStacks::of(&profile, &Default::default()), &mut bytes)?;
        Ok(String::from_utf8(bytes)?)
    }

    #[test]
    fn the_first_event_is_read_however_the_text_was_saved() {
        let expected = "web_server;main;[libz.so.1] 250\nweb_server;main;read;vfs_read_[k] 500\n";
        let without_addresses =
            regex::Regex::new("\t[0-9a-f]+ ").unwrap().replace_all(SAMPLES, "\t");
        for text in [
            SAMPLES,
            SAMPLES.trim_end(),
            &SAMPLES.replace('\n', "\r\n"),
            &SAMPLES.replace("\n\n", "\n").replace('\t', "    "),
            &format!("\u{feff}\n{SAMPLES}"),
            &SAMPLES.replace('\n', "\r"),
            &without_addresses,
            &SAMPLES.replace("(/app)\n", "(/app)\n  main.c:12\n"),
        ] {
            assert_eq!(folded(text).unwrap(), expected, "{text}");
        }
        let profile = crate::read::profile(SAMPLES.as_bytes(), u64::MAX).unwrap();
        let samples: u64 = profile.rows.iter().map(|row| row.samples).sum();
        assert_eq!((samples, profile.recording.unit()), (2, "cycles"));
    }

    #[test]
    fn a_tracepoint_is_told_from_another_of_its_group_and_its_fields_are_no_frame() {
        let text = "sleep 7 [000] 1.5: sched:sched_switch: prev_comm=sleep ==> next_pid=0\n\t10 doze (/app)\n\n\
            sleep 7 [000] 1.6: sched:sched_wakeup: comm=sleep pid=7\n\t20 ring (/app)\n";
        assert_eq!(folded(text).unwrap(), "sleep;doze 1\n");
    }

    #[test]
    fn a_sample_without_a_call_graph_has_its_one_frame() {
        let text = "   app 7 1.5:  250 cpu-clock:ppp:  1010 main+0x4 (/app)\n";
        assert_eq!(folded(text).unwrap(), "app;main 250\n");
        assert_eq!(
            crate::read::profile(text.as_bytes(), u64::MAX).unwrap().recording.event,
            "cpu-clock"
        );
        let events =
            ["cycles:uppp", "cycles:kP", "sched:sched_switch"].map(super::without_precision);
        assert_eq!(events, ["cycles:u", "cycles:k", "sched:sched_switch"]);
    }

    #[test]
    fn frames_without_their_samples_get_the_command_that_has_both() {
        for start in ["", "app \n"] {
            let error = folded(&format!("{start}\t            1010 main\n")).unwrap_err();
            assert!(error.to_string().ends_with("run `perf script` without -F"), "{error}");
        }
    }

    #[test]
    fn a_folded_stack_that_starts_like_a_sample_stays_one() {
        assert_eq!(folded("worker 3 idle: x;main 5").unwrap(), "worker 3 idle: x;main 5\n");
    }

    proptest! {
        #![proptest_config(bpfprof_profile::example::seeded())]

        #[test]
        fn damaged_text_is_read_or_refused(at in 0..SAMPLES.len(), cut in 0..40usize, put in "[ \t\n():;#é\\[\\]+/-]{0,4}") {
            let damaged = [&SAMPLES[..at], &put, &SAMPLES[(at + cut).min(SAMPLES.len())..]].concat();
            let lines = folded(&damaged).unwrap_or_default();
            prop_assert!(lines.lines().count() <= damaged.lines().count());
        }
    }
}
