//! Chooses the one binary that a compiler's profile is about, and reads its sampled instructions.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use bpfprof_binary::Image;
use bpfprof_formats::BinaryNeed;
use bpfprof_linux::symbols::open_code;
use bpfprof_profile::feedback::{Instruction, Instructions};
use bpfprof_profile::text::{count, percent, printable};
use bpfprof_profile::{Id, Module, Profile};

use super::UsageError;

const MAX_NAMED_FILES: usize = 5;

#[derive(clap::Args)]
pub struct BinaryOption {
    /// For llvm-profile and bolt, the program or library: its name, or a copy of the build [default: the busiest executable]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
}

impl BinaryOption {
    pub fn check(&self, needs: &[BinaryNeed]) -> Result<()> {
        ensure!(
            self.binary.is_none() || !needs.is_empty(),
            UsageError("--binary changes only a compiler's profile\n  add --format llvm-profile or --format bolt".into())
        );
        Ok(())
    }

    /// An agent's folder may have several builds of a file. Of those that can still be found, this takes the busiest.
    pub fn instructions(
        &self,
        profile: &Profile,
        needs: &[BinaryNeed],
        debug_dirs: &[PathBuf],
    ) -> Result<Instructions> {
        let copy = self.binary.as_ref().filter(|path| path.is_file());
        let mut outcomes = self.builds(profile, copy)?.into_iter().map(|id| {
            let sampled = &profile.modules[id];
            let path = copy.map(std::fs::canonicalize).transpose()?;
            let module = Module {
                path: path.map_or(sampled.path.clone(), |path| path.to_string_lossy().into()),
                ..sampled.clone()
            };
            let mut code = open_code(&module, debug_dirs)?;
            if sampled.build_id.is_empty() {
                code.check_against(profile, sampled)?;
            }
            anyhow::Ok((sampled, code))
        });
        let first = outcomes.next().expect("there is a build");
        let (module, code) = first.or_else(|error| outcomes.find_map(Result::ok).ok_or(error))?;

        let is_same = |id: Id<Module>| {
            let other = &profile.modules[id];
            other == module || !module.build_id.is_empty() && other.build_id == module.build_id
        };
        let own = Vec::from_iter(
            profile
                .locations
                .with_ids()
                .filter(|(_, location)| location.module.is_some_and(is_same)),
        );
        let found = code.instructions(own.iter().map(|(_, location)| location.offset));
        let instructions = own.iter().map(|(id, _)| *id).zip(found).collect();
        needs.iter().try_for_each(|need| check_coverage(profile, module, &instructions, *need))?;
        Ok(instructions)
    }

    /// Returns the sampled files that the option may mean, the busiest first.
    fn builds(&self, profile: &Profile, copy: Option<&PathBuf>) -> Result<Vec<Id<Module>>> {
        let (files, main) = (
            profile.sampled_files(),
            profile.main_binary().map(|id| Path::new(&profile.modules[id].path)),
        );
        let wanted = self
            .binary
            .as_deref()
            .or(main)
            .or(files.first().map(|id| Path::new(&profile.modules[*id].path)));
        // A file that is not ELF is taken by its name.
        let image =
            copy.map(std::fs::File::open).transpose()?.and_then(|file| Image::map(file).ok());
        let is_meant = |id: &Id<Module>| match (&profile.modules[*id], &image) {
            (module, Some(image)) if !image.build_id.is_empty() => {
                module.build_id == image.build_id
            }
            (module, _) => {
                wanted.and_then(Path::file_name).is_some_and(|name| name == module.file_name())
            }
        };
        let builds = Vec::from_iter(files.iter().copied().filter(is_meant));
        let Some(wanted) = wanted.filter(|_| !profile.recording.foreign) else {
            bail!(
                "this profile has no samples in a binary's instructions\n  give one that bpfprof or perf has recorded"
            )
        };
        let names = Vec::from_iter(
            files.iter().take(MAX_NAMED_FILES).map(|id| profile.modules[*id].path.as_str()),
        );
        ensure!(
            !builds.is_empty(),
            "no sample is in {}{}\n  give --binary one of the builds that ran: {}",
            if image.is_some() { "this build of " } else { "" },
            printable(&wanted.to_string_lossy()),
            printable(&names.join(", "))
        );
        Ok(builds)
    }
}

/// Says how many of the binary's samples a format can use, and fails if it can use none.
fn check_coverage(
    profile: &Profile,
    module: &Module,
    instructions: &Instructions,
    need: BinaryNeed,
) -> Result<()> {
    let (is_usable, what, fix): (fn(&Instruction) -> bool, _, _) = match need {
        BinaryNeed::Symbols => (
            |instruction| instruction.symbol.is_some(),
            "a symbol",
            "give --binary that build as it was before it was stripped",
        ),
        BinaryNeed::Lines => (
            |instruction| !instruction.sources.is_empty(),
            "a source position",
            "build it with -gline-tables-only -fdebug-info-for-profiling, or give --debug-dir its debug file",
        ),
    };
    let (mut all, mut usable) = (0, 0);
    for row in &profile.rows {
        if let Some(instruction) =
            profile.stacks[row.stack].user_instruction().and_then(|id| instructions.get(&id))
        {
            all += row.samples;
            usable += if is_usable(instruction) { row.samples } else { 0 };
        }
    }
    let path = printable(&module.path);
    ensure!(usable > 0, "no sampled instruction of {path} has {what}\n  {fix}");
    log::info!(
        "{} of the {} samples in {path} have {what}, and are used",
        percent(usable as f64 / all as f64),
        count(all)
    );
    Ok(())
}
