//! Functions, inlined calls and lines from DWARF, through addr2line. blazesym would follow a
//! binary's links to other files by itself, outside the process's root.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use addr2line::{LookupContinuation, LookupResult, SplitDwarfLoad};
use gimli::{DwarfPackage, SectionId};
use object::Object;

use super::Source;
use super::info::Info;
use super::search::Search;
use super::units::Units;
use crate::image::{Image, Section, empty_section, hex};

/// The most that one file's DWARF may unpack to.
pub const MAX_BYTES: u64 = 768 << 20;
const MAX_INLINED_DEPTH: usize = 256;

/// Location lists and type units say nothing about which function an address is in.
const NEEDED: [SectionId; 12] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugCuIndex,
    SectionId::DebugTuIndex,
];

pub fn unpacked_size(image: &Image) -> u64 {
    NEEDED.iter().fold(0, |sum, id| sum.saturating_add(image.unpacked_size(id.name())))
}

fn loader(image: &Image, split: bool) -> impl Fn(SectionId) -> gimli::Result<Section> {
    move |id| {
        let name = if split { id.dwo_name() } else { Some(id.name()) };
        // A package's index refers to every section, and fails if one is missing.
        let name = name.filter(|name| {
            (split || NEEDED.contains(&id)) && image.unpacked_size(name) <= MAX_BYTES
        });
        Ok(name.and_then(|name| image.section(name)).unwrap_or_else(empty_section))
    }
}

pub struct Dwarf {
    units: Units,
    package: Option<DwarfPackage<Section>>,
}

impl Dwarf {
    /// The build id of a supplement that is not found is added to `wanted`.
    pub fn open(image: &Image, search: &Search, wanted: &mut Vec<String>) -> Option<Self> {
        let load = loader(image, false);
        let without_info =
            |id| if id == SectionId::DebugInfo { Ok(empty_section()) } else { load(id) };
        let mut dwarf = gimli::Dwarf::load(without_info).ok()?;
        if let Ok(Some((path, id))) = image.elf()?.gnu_debugaltlink() {
            let (path, id) = (Path::new(OsStr::from_bytes(path)), hex(id));
            match search
                .near(path)
                .find(|it| it.build_id == id)
                .or_else(|| search.by_build_id(&id, |_| true))
            {
                Some(supplement) => dwarf.load_sup(loader(&supplement, false)).ok()?,
                None => wanted.push(id),
            }
        }
        let package = search
            .dwarf_packages()
            .find_map(|it| DwarfPackage::load(loader(&it, true), empty_section()).ok());
        Some(Self { units: Units::new(dwarf, Info::of(image)), package })
    }

    /// Innermost first. A function's name is empty where DWARF has only the line.
    pub fn find(&self, address: u64, search: &Search) -> Option<Vec<Source>> {
        let context = self.units.holding(address)?;
        let mut lookup = context.find_frames(address);
        let mut frames = loop {
            match lookup {
                LookupResult::Output(frames) => break frames.ok()?,
                LookupResult::Load { load, continuation } => {
                    lookup = continuation.resume(self.split_unit(&load, search).map(Arc::new))
                }
            }
        };
        let mut found = Vec::new();
        while let Some(frame) = frames.next().ok()? {
            let function = frame.function.as_ref().and_then(|function| function.raw_name().ok());
            found.push(Source {
                function: function.unwrap_or_default().into_owned(),
                file: frame.location.as_ref().and_then(|it| it.file).unwrap_or_default().to_owned(),
                line: frame.location.and_then(|it| it.line).unwrap_or(0),
            });
        }
        (found.len() <= MAX_INLINED_DEPTH).then_some(found)
    }

    /// The part of a unit that `-gsplit-dwarf` left in a package or a file of its own.
    fn split_unit(
        &self,
        load: &SplitDwarfLoad<Section>,
        search: &Search,
    ) -> Option<gimli::Dwarf<Section>> {
        let packaged =
            self.package.as_ref().and_then(|it| it.find_cu(load.dwo_id, &load.parent).ok()?);
        packaged.or_else(|| {
            let part = |section: &Section| Path::new(OsStr::from_bytes(section.bytes())).to_owned();
            let path = load
                .comp_dir
                .as_ref()
                .map(part)
                .unwrap_or_default()
                .join(part(load.path.as_ref()?));
            search.near(&path).find_map(|image| {
                let mut dwarf = gimli::Dwarf::load(loader(&image, true)).ok()?;
                dwarf.make_dwo(&load.parent);
                (dwarf.unit(dwarf.units().next().ok()??).ok()?.dwo_id == Some(load.dwo_id))
                    .then_some(dwarf)
            })
        })
    }
}
