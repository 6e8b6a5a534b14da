//! The options of `record` that collect further sample types, such as `--off-cpu`. There is one for
//! each descriptor, so a new sample type needs no change here.

use bpfprof_profile::{SampleType, SampleTypes};
use clap::{Arg, ArgAction, ArgMatches, Command};

pub struct SampleTypeOptions(pub SampleTypes);

fn long_name(sample_type: SampleType) -> &'static str {
    sample_type.descriptor().record_option.trim_start_matches('-')
}

impl clap::Args for SampleTypeOptions {
    fn augment_args(command: Command) -> Command {
        command.args(SampleType::optional().map(|sample_type| {
            let (name, help) = (long_name(sample_type), sample_type.descriptor().record_help);
            Arg::new(name).long(name).help(help).action(ArgAction::SetTrue)
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for SampleTypeOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(
            SampleType::optional()
                .filter(|sample_type| matches.get_flag(long_name(*sample_type)))
                .collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|options| *self = options)
    }
}
