//! The event that drives sampling: how `-e` spells it, and how it is opened.

pub(super) mod counter;
mod names;
mod pmu;
pub(super) mod tracepoint;

use std::fmt;
use std::str::FromStr;

pub use counter::Counter;

#[derive(Clone, Debug, PartialEq)]
pub enum SamplingEvent {
    /// A perf event that each CPU counts, and that runs the BPF program when it overflows.
    Counter(Counter),
    /// These two run it at every hit. A tracepoint is spelled `GROUP:NAME`.
    Tracepoint(String),
    Uprobe(NamedFunction),
}

#[derive(Clone, Debug, PartialEq)]
pub struct NamedFunction {
    pub file: String,
    pub symbol: String,
}

impl SamplingEvent {
    pub const CLOCK: Self = Self::Counter(Counter::CLOCK);

    pub fn counter(&self) -> Option<&Counter> {
        if let Self::Counter(counter) = self { Some(counter) } else { None }
    }

    /// Whether a sample can land in a hard interrupt handler.
    pub fn sees_hardirqs(&self) -> bool {
        self.counter().is_none_or(Counter::sees_hardirqs)
    }
}

impl FromStr for SamplingEvent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(function) = text.strip_prefix("uprobe:") {
            let parts = function
                .split_once(':')
                .filter(|(file, symbol)| !file.is_empty() && !symbol.is_empty());
            let (file, symbol) =
                parts.ok_or("write uprobe:FILE:SYMBOL, as in uprobe:libc:fsync")?;
            return Ok(Self::Uprobe(NamedFunction { file: file.into(), symbol: symbol.into() }));
        }
        let is_word = |word: &str| {
            !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
        };
        match text.split_once(':') {
            Some((group, name))
                if is_word(group)
                    && is_word(name)
                    && names::find(group).is_none()
                    && !counter::are_modifiers(name) =>
            {
                Ok(Self::Tracepoint(text.into()))
            }
            Some((group, name))
                if is_word(group)
                    && names::find(group).is_none()
                    && !counter::are_modifiers(name) =>
            {
                Err("write one tracepoint as GROUP:NAME, with no wildcard and no modifier".into())
            }
            _ => text.parse().map(Self::Counter),
        }
    }
}

impl fmt::Display for SamplingEvent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Counter(counter) => counter.fmt(f),
            Self::Tracepoint(name) => f.write_str(name),
            Self::Uprobe(NamedFunction { file, symbol }) => write!(f, "uprobe:{file}:{symbol}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_kind_of_event_is_told_by_its_spelling() {
        let parse = |text: &str| text.parse::<SamplingEvent>();
        assert_eq!(
            parse("sched:sched_switch"),
            Ok(SamplingEvent::Tracepoint("sched:sched_switch".into()))
        );
        let method = NamedFunction { file: "./app".into(), symbol: "shop::Cart::add(int)".into() };
        assert_eq!(parse("uprobe:./app:shop::Cart::add(int)"), Ok(SamplingEvent::Uprobe(method)));
        assert_eq!(parse("faults:u").unwrap().to_string(), "page-faults:u");
        assert!(parse("LLC-load-mises:u").unwrap_err().contains("LLC-load-misses"));
        assert!(parse("uprobe:libc").unwrap_err().contains("FILE:SYMBOL"));
    }

    proptest! {
        #![proptest_config(bpfprof_profile::example::seeded())]

        #[test]
        fn an_event_is_shown_as_it_may_be_written(
            parts in prop::collection::vec(prop::sample::select(&["cs", "r1f", "uprobe", "software", "config=", "0x3", ":", "/", ",", "u", "é"][..]), 0..7),
        ) {
            if let Ok(event) = parts.concat().parse::<SamplingEvent>() {
                prop_assert_eq!(event.to_string().parse(), Ok(event));
            }
        }
    }
}
