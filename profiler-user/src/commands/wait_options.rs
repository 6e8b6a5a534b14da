//! The options that keep only some waits.

use std::time::Duration;

use anyhow::{Result, ensure};
use bpfprof_profile::{Blocked, Profile, Row};

use super::choices::{self, one_of};
use super::{UsageError, duration};

#[derive(Clone, Default, clap::Args)]
pub struct WaitOptions {
    /// Keep only the waits of at least T, such as 10ms or 500us
    #[arg(long, value_name = "T", value_parser = duration::offset)]
    min_wait: Option<Duration>,
    /// Keep only the waits of at most T, which leaves out idle threads
    #[arg(long, value_name = "T", value_parser = duration::positive)]
    max_wait: Option<Duration>,
    /// Keep only the waits in these states
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = one_of(choices::STATES))]
    state: Vec<Blocked>,
}

impl WaitOptions {
    /// Returns the name of one of the options that were given.
    pub fn given(&self) -> Option<&'static str> {
        let options = [
            ("--min-wait", self.min_wait.is_some()),
            ("--max-wait", self.max_wait.is_some()),
            ("--state", !self.state.is_empty()),
        ];
        options.into_iter().find(|(_, is_given)| *is_given).map(|(name, _)| name)
    }

    pub fn check(&self) -> Result<()> {
        let is_empty = self.min_wait.zip(self.max_wait).is_some_and(|(least, most)| least > most);
        ensure!(!is_empty, UsageError("--min-wait is more than --max-wait\n  swap them".into()));
        Ok(())
    }

    /// Refuses a profile that lacks the lengths of its waits, if these options need them or the caller does.
    pub fn check_profile(&self, profile: &Profile, needs_lengths: bool) -> Result<()> {
        let has_lengths = || {
            profile
                .rows
                .iter()
                .all(|row| row.waits.is_some() || profile.stacks[row.stack].blocked.is_none())
        };
        ensure!(
            !needs_lengths && self.min_wait.or(self.max_wait).is_none() || has_lengths(),
            "this profile has its time off the CPU, but not the length of each wait\n  record it again, or show it with --value off-cpu alone"
        );
        Ok(())
    }

    /// A row that is not a wait is kept.
    pub fn allows(&self, profile: &Profile, row: &Row) -> bool {
        let Some(state) = profile.stacks[row.stack].blocked else { return true };
        let length = Duration::from_nanos(profile.waits_of(row).map_or(0, |waits| waits.longest));
        let is_wanted = |wanted: &Blocked| {
            *wanted == state || *wanted == Blocked::Runnable && state == Blocked::Throttled
        };
        (self.min_wait.unwrap_or_default()..=self.max_wait.unwrap_or(Duration::MAX))
            .contains(&length)
            && (self.state.is_empty() || self.state.iter().any(is_wanted))
    }
}
