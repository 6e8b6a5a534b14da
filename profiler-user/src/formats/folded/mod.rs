//! Folded stacks: one line a stack, outermost frame first, then its weight.

mod read;

use std::collections::BTreeMap;
use std::fmt::Write;

pub use read::read;

use crate::profile::view::View;

/// Sorted, so that equal views give equal bytes.
pub fn write(view: &View) -> String {
    let mut lines = BTreeMap::<String, u64>::new();
    for (frames, weight) in view.as_drawn() {
        let mut line = String::new();
        for frame in frames.iter().map(|id| &view.frames[*id]) {
            line.extend([&frame.name, frame.suffix(), ";"]);
        }
        line.pop();
        *lines.entry(line).or_default() += weight;
    }
    lines.into_iter().fold(String::new(), |mut text, (line, weight)| {
        let _ = writeln!(text, "{line} {weight}");
        text
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::view::{Group, Half, Interrupts, Options};
    use crate::profile::{Rate, example};

    fn lines(options: Options) -> Vec<String> {
        write(&View::of(&example::mixed(), &options)).lines().map(str::to_owned).collect()
    }

    #[test]
    fn interrupts_stand_apart_by_default() {
        assert_eq!(
            lines(Options::default()),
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
            lines(Options { split: true, ..Options::default() }),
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
        let inline = lines(Options { interrupts: Interrupts::Inline, ..Options::default() });
        let whole = "db;main;send;sys_send_[k];handle_softirqs_[k];net_rx_action_[k] 15";
        assert!(inline.iter().any(|line| line == whole), "{inline:?}");
        let hidden = lines(Options { interrupts: Interrupts::Hide, ..Options::default() });
        assert_eq!(hidden.len(), 4);
        assert!(!hidden.concat().contains("irq"));
    }

    #[test]
    fn one_half_drops_samples_that_have_none() {
        let half =
            |half| lines(Options { half: Some(half), group_by: vec![], ..Options::default() });
        assert_eq!(
            half(Half::User),
            ["[broken stack];[libfoo.so] 6", "main;parse 50", "main;send 20"]
        );
        assert_eq!(half(Half::Kernel)[2..], ["kthread_[k] 4", "sys_send_[k] 20"]);
    }

    #[test]
    fn groups_come_in_the_order_given_and_an_interrupt_belongs_only_to_its_cpu() {
        let group_by = vec![Group::Cpu, Group::Pid, Group::Thread];
        assert_eq!(
            lines(Options { group_by, ..Options::default() })[1..3],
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
        assert_eq!(write(&View::of(&profile, &Options::default())), "p;f 30000000\n");
        profile.recording.rate = Rate::Period(10_000_000);
        assert_eq!(write(&View::of(&profile, &Options::default())), "p;f 3\n");
    }
}
