//! Finds the code that sampled locations are in.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bpfprof_binary::symbols::SymbolFrame;
use bpfprof_linux::jit::open_jitdump;
use bpfprof_linux::symbols::open_code;
use bpfprof_profile::text::count;
use bpfprof_profile::{Function, Id, Listing, Location, Module, ModuleKind, Profile, RuntimeHint};
use object::Architecture;

use super::disassemble::{self, BranchTarget, Flow, Instruction, InstructionSet};
use super::tally::LocationWeights;
use super::{CodePart, InstructionRow};

const MAX_FUNCTION_BYTES: usize = 1 << 20;

type SampledPart<'a> = Vec<(&'a Location, LocationWeights)>;

/// Disassembles each part of the function that has samples. Fails only if its code is found in none
/// of its modules.
pub fn parts(
    profile: &Profile,
    tallies: Vec<(Id<Location>, LocationWeights)>,
    debug_dirs: &[PathBuf],
    hints: &[RuntimeHint],
    notes: &mut Vec<String>,
) -> Result<Vec<CodePart>> {
    let mut by_module = BTreeMap::<_, SampledPart>::new();
    for (id, tally) in tallies {
        let location = &profile.locations[id];
        by_module.entry(location.module.map(Id::index)).or_default().push((location, tally));
    }
    let (mut parts, mut errors) = (Vec::new(), Vec::new());
    for (index, sampled) in by_module {
        let module = index
            .map(|index| &profile.modules[Id::at(index)])
            .filter(|_| !profile.recording.foreign);
        let found = match module.map(|module| (module, module.kind)) {
            Some((module, ModuleKind::File)) => {
                in_file(profile, module, sampled, debug_dirs, notes)
            }
            Some((module, ModuleKind::Jit)) => {
                generated(profile, module, sampled, debug_dirs, hints)
            }
            Some((_, ModuleKind::Kernel)) => Err(anyhow!(
                "it is a kernel function, whose code a profile does not hold\n  annotate a function of a program"
            )),
            Some((_, ModuleKind::Interpreted)) => Err(anyhow!(
                "it ran interpreted for a part of the time\n  that part has no machine code"
            )),
            None => Err(anyhow!(
                "this profile does not say where its code is\n  annotate one that bpfprof recorded"
            )),
        };
        match found {
            Ok(found) => parts.extend(found),
            Err(error) => errors.push(error),
        }
    }
    if parts.is_empty() {
        return Err(errors.pop().unwrap_or(anyhow!(
            "its extent is not known\n  give --debug-dir a build that is not stripped"
        )));
    }
    notes.extend(errors.iter().map(|error| {
        format!("Some of it is not shown: {}", error.to_string().replace("\n ", ";"))
    }));
    Ok(parts)
}

fn rows(
    isa: InstructionSet,
    code: &[u8],
    start: u64,
    mut row: impl FnMut(InstructionRow, Option<BranchTarget>) -> InstructionRow,
) -> Result<Vec<InstructionRow>> {
    ensure!(
        code.len() <= MAX_FUNCTION_BYTES,
        "it has {} bytes of code, and the limit is 1 MiB",
        count(code.len() as u64)
    );
    // Go counts the padding after a function as part of the function.
    let padding = if isa == InstructionSet::Arm64 {
        0
    } else {
        code.iter().rev().take_while(|byte| **byte == 0xcc).count().saturating_sub(1)
    };
    let code = &code[..code.len() - padding];
    let bare = |instruction: Instruction| {
        let is_inside =
            instruction.target().is_some_and(|to| to.wrapping_sub(start) < code.len() as u64);
        let target = match instruction.flow {
            Flow::Call(target) => Some(target),
            _ if is_inside => None,
            Flow::Jump(target) => Some(target),
            _ => instruction.target().map(BranchTarget::Direct),
        };
        row(
            InstructionRow {
                instruction,
                frames: Vec::new(),
                target: None,
                tally: LocationWeights::default(),
                only_follows: false,
            },
            target,
        )
    };
    Some(Vec::from_iter(disassemble::all(isa, code, start).into_iter().map(bare)))
        .filter(|rows| !rows.is_empty())
        .context("it has no code")
}

fn full_name<'a>(profile: &'a Profile, location: &Location) -> &'a str {
    location.lines.last().map_or("", |line| &profile.functions[line.function].full_name)
}

fn in_file(
    profile: &Profile,
    module: &Module,
    sampled: SampledPart,
    debug_dirs: &[PathBuf],
    notes: &mut Vec<String>,
) -> Result<Vec<CodePart>> {
    let mut code = open_code(module, debug_dirs)?;
    let isa = match code.architecture() {
        Some(Architecture::X86_64) => InstructionSet::X86 { bits: 64 },
        Some(Architecture::I386) => InstructionSet::X86 { bits: 32 },
        Some(Architecture::Aarch64) => InstructionSet::Arm64,
        _ => bail!("{} is not x86 or arm64 code", module.path),
    };
    if module.build_id.is_empty() {
        code.check_against(profile, module)?;
        notes.push(format!(
            "{} has no build id. Its names and lines agree with all that were sampled.",
            module.path
        ));
    }
    let mut parts = BTreeMap::new();
    for (location, tally) in sampled {
        let Some(address) = code.address_of(location.offset) else { continue };
        let Some((start, bytes)) = code.body(address) else { continue };
        if let std::collections::btree_map::Entry::Vacant(part) = parts.entry(start) {
            let rows = rows(isa, &Vec::from(bytes), start, |row, target| {
                let target = match target {
                    Some(BranchTarget::Direct(to)) => code.frames(to).pop().map(|frame| frame.name),
                    Some(BranchTarget::Slot(slot)) => code.name_in_slot(slot),
                    _ => None,
                };
                InstructionRow { frames: code.frames(row.instruction.address), target, ..row }
            })?;
            part.insert(CodePart { title: module.path.clone(), rows });
        }
        parts.entry(start).and_modify(|part| part.add(address, tally));
    }
    Ok(parts.into_values().collect())
}

fn generated(
    profile: &Profile,
    module: &Module,
    sampled: SampledPart,
    debug_dirs: &[PathBuf],
    hints: &[RuntimeHint],
) -> Result<Vec<CodePart>> {
    let is_trampoline = |name: &str| {
        hints.iter().any(|hint| matches!(hint, RuntimeHint::InterpreterTrampolines { prefix } if name.starts_with(prefix)))
    };
    ensure!(
        !sampled.iter().all(|(location, _)| is_trampoline(full_name(profile, location))),
        "it is interpreted, so it has no machine code\n  annotate the interpreter's own functions"
    );
    let isa = if profile.recording.architecture == "aarch64" {
        InstructionSet::Arm64
    } else {
        InstructionSet::X86 { bits: 64 }
    };
    let dump = open_jitdump(module, debug_dirs);
    let name_at = |address: u64| {
        let kept = || {
            module
                .listings
                .iter()
                .find(|listing| address.wrapping_sub(listing.address) < listing.code.len() as u64)
        };
        let function = || {
            profile
                .functions
                .iter()
                .find(|listing| kept().is_some_and(|kept| kept.full_name == listing.full_name))
        };
        dump.as_ref()
            .and_then(|dump| dump.name_at(address))
            .or_else(|| Some(kept().and(function())?.name.clone()))
    };
    let mut parts = BTreeMap::new();
    for (location, tally) in sampled {
        let name = full_name(profile, location);
        // Two compilations of a method may have had one address, and differ in the lines that they have there.
        let agrees = |listing: &&Listing| {
            let at = listing.inlined.at(location.offset.wrapping_sub(listing.address));
            let lines = Vec::from_iter(at);
            let own =
                location.lines.iter().map(|line| (&profile.functions[line.function], line.number));
            if lines.is_empty() { listing.full_name == name } else { own.eq(lines) }
        };
        let kept = module.listings.iter().filter(agrees).cloned();
        let mut listings = kept.chain(dump.iter().flat_map(|dump| dump.listings(name)));
        let Some(listing) = listings.find(|listing| {
            location.offset.wrapping_sub(listing.address) < listing.code.len() as u64
        }) else {
            continue;
        };
        if let std::collections::btree_map::Entry::Vacant(part) =
            parts.entry((listing.address, name))
        {
            let rows = rows(isa, &listing.code, listing.address, |row, target| {
                let frame = |(function, line): (&Function, u32)| {
                    let Function { name, full_name, file, start_line } = function.clone();
                    SymbolFrame { name, full_name, file, line, start_line }
                };
                let offset = row.instruction.address.wrapping_sub(listing.address);
                let target = match target {
                    Some(BranchTarget::Direct(to)) => name_at(to),
                    _ => None,
                };
                InstructionRow {
                    frames: listing.inlined.at(offset).map(frame).collect(),
                    target,
                    ..row
                }
            })?;
            part.insert(CodePart { title: name.into(), rows });
        }
        parts.entry((listing.address, name)).and_modify(|part| part.add(location.offset, tally));
    }
    let or_dump = if module.path.starts_with('[') {
        String::new()
    } else {
        format!(
            ", or give --debug-dir a folder with {} as it was then; attaching to its runtime again may rewrite it",
            module.file_name()
        )
    };
    ensure!(
        !parts.is_empty(),
        "it is JIT code whose bytes were not kept\n  record with --keep-code while the process runs on for a second{or_dump}"
    );
    Ok(parts.into_values().collect())
}
