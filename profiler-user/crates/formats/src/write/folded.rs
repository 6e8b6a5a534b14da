//! Folded stacks: one line a stack, outermost frame first, then its weight.

use std::io::{self, Write};

use bpfprof_profile::Interner;
use bpfprof_profile::view::FoldedStacks;

use super::FormatWriter;

pub const WRITER: FormatWriter = FormatWriter {
    ignores: &["--inverted", "--title"],
    ..FormatWriter::new("folded", ".folded", |drawing, out| Ok(write(drawing.view(), out)?))
};

/// Writes the lines in the order of their bytes, so that equal stacks give equal files.
pub fn write(view: &FoldedStacks, out: &mut dyn Write) -> io::Result<()> {
    let (mut words, mut known) = (Interner::default(), vec![[None; 2]; view.frames.len()]);
    let mut text = Vec::with_capacity(view.stacks.iter().map(|(frames, _)| frames.len()).sum());
    for (frames, _) in &view.stacks {
        for (level, id) in view.as_drawn(frames).enumerate() {
            // A frame has two spellings: with a separator after it, and as the last frame of a
            // line.
            let (frame, is_last) = (&view.frames[id], usize::from(level + 1 == frames.len()));
            let new = || words.intern([&frame.name, frame.suffix(), [";", ""][is_last]].concat());
            text.push(known[id.index()][is_last].get_or_insert_with(new).index() as u32);
        }
    }
    let words = words.into_list();
    let ranks = words.ranks(String::as_str);
    text.iter_mut().for_each(|word| *word = ranks[*word as usize]);
    let mut rest = &text[..];
    let line = |(frames, weight): &(Vec<_>, u64)| Some((rest.split_off(..frames.len())?, *weight));
    let mut lines = Vec::from_iter(view.stacks.iter().filter_map(line));
    lines.sort_unstable();

    let mut by_rank = vec![""; words.len()];
    words.iter().zip(ranks).for_each(|(word, rank)| by_rank[rank as usize] = word);
    let mut out = io::BufWriter::with_capacity(256 << 10, out);
    for equal in lines.chunk_by(|a, b| a.0 == b.0) {
        let weight: u64 = equal.iter().map(|(_, weight)| weight).sum();
        equal[0].0.iter().try_for_each(|rank| out.write_all(by_rank[*rank as usize].as_bytes()))?;
        writeln!(out, " {weight}")?;
    }
    out.flush()
}

#[cfg(test)]
mod tests {
    use bpfprof_profile::view::{Group, Interrupts, StackPart, ViewOptions};
    use bpfprof_profile::{Profile, Rate, example};

    use super::*;

    fn text(profile: &Profile, options: ViewOptions) -> String {
        let mut bytes = Vec::new();
        write(&FoldedStacks::of(profile, &options), &mut bytes).unwrap();
        String::from_utf8(bytes).unwrap()
    }

    fn lines(options: ViewOptions) -> Vec<String> {
        text(&example::mixed(), options).lines().map(str::to_owned).collect()
    }

    #[test]
    fn stacks_are_in_the_order_of_their_bytes() {
        let sorted = ["p;a", "p;a b", "p;a.b;c", "p;a;b", "p;a;b;c", "p;a<b>", "p;ab"];
        let profile =
            example::profile(&Vec::from_iter(sorted.iter().rev().map(|stack| (*stack, 1))));
        assert_eq!(text(&profile, ViewOptions::default()), sorted.join(" 1\n") + " 1\n");
    }

    #[test]
    fn interrupts_stand_apart_by_default() {
        assert_eq!(
            lines(ViewOptions::default()),
            [
                "[container shop];web;main;parse 50",
                "[hardirq];asm_common_interrupt_[k];nvme_irq_[k] 5",
                "[softirq];NET_RX;net_rx_action_[k] 15",
                "db;[broken stack];[libfoo.so] 6",
                "db;main;send;sys_send_[k] 20",
                "kworker;kthread_[k] 4",
            ]
        );
    }

    #[test]
    fn the_split_has_one_tower_for_each_place_the_cpu_was() {
        assert_eq!(
            lines(ViewOptions { split: true, ..ViewOptions::default() }),
            [
                "[hardirq];asm_common_interrupt_[k];nvme_irq_[k] 5",
                "[kernel];db;main;send;sys_send_[k] 20",
                "[kernel];kworker;kthread_[k] 4",
                "[softirq];NET_RX;net_rx_action_[k] 15",
                "[user];[container shop];web;main;parse 50",
                "[user];db;[broken stack];[libfoo.so] 6",
            ]
        );
    }

    #[test]
    fn inline_and_hide_are_views_of_the_same_stacks() {
        let inline =
            lines(ViewOptions { interrupts: Interrupts::Inline, ..ViewOptions::default() });
        let whole = "db;main;send;sys_send_[k];handle_softirqs_[k];net_rx_action_[k] 15";
        assert!(inline.iter().any(|line| line == whole), "{inline:?}");
        let hidden = lines(ViewOptions { interrupts: Interrupts::Hide, ..ViewOptions::default() });
        assert_eq!(hidden.len(), 4);
        assert!(!hidden.concat().contains("irq"));
    }

    #[test]
    fn showing_only_user_or_kernel_frames_drops_samples_that_have_none() {
        let only = |only| {
            lines(ViewOptions { only: Some(only), group_by: vec![], ..ViewOptions::default() })
        };
        assert_eq!(
            only(StackPart::User),
            ["[broken stack];[libfoo.so] 6", "main;parse 50", "main;send 20"]
        );
        assert_eq!(only(StackPart::Kernel)[2..], ["kthread_[k] 4", "sys_send_[k] 20"]);
    }

    #[test]
    fn groups_come_in_the_order_given_and_an_interrupt_belongs_only_to_its_cpu() {
        let group_by = vec![Group::Cpu, Group::Pid, Group::Thread];
        assert_eq!(
            lines(ViewOptions { group_by, ..ViewOptions::default() })[1..3],
            [
                "[cpu 0];[pid 7];[thread worker 8];main;parse 50",
                "[cpu 0];[softirq];NET_RX;net_rx_action_[k] 15",
            ]
        );
    }

    #[test]
    fn a_counter_sampled_by_frequency_is_weighted_by_its_periods() {
        let mut profile = example::profile(&[("p;f", 3)]);
        profile.recording.event = "cycles".into();
        assert_eq!(text(&profile, ViewOptions::default()), "p;f 30000000\n");
        profile.recording.rate = Rate::Period(10_000_000);
        assert_eq!(text(&profile, ViewOptions::default()), "p;f 3\n");
    }
}
