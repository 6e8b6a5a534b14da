//! Functions, inlined calls and lines from DWARF, through addr2line. ARCHITECTURE.md says why blazesym
//! does not do this.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use addr2line::{LookupContinuation, LookupResult, SplitDwarfLoad};
use gimli::{DwarfPackage, SectionId};
use object::Object;

use super::RawFrame;
use super::info::DebugInfoSection;
use super::search::DebugFileSearch;
use super::units::{SharedContext, Units};
use crate::image::{Image, Section, empty_section, hex};

const MAX_INLINED_DEPTH: usize = 256;

/// The sections that are loaded. Location lists and type units say nothing about which function an
/// address is in.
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

pub fn decompressed_size(image: &Image) -> u64 {
    NEEDED.iter().fold(0, |sum, id| sum.saturating_add(image.decompressed_size(id.name())))
}

fn loader(image: &Image, split: bool) -> impl Fn(SectionId) -> gimli::Result<Section> {
    move |id| {
        let name = if split { id.dwo_name() } else { Some(id.name()) };
        // A package's index refers to every section, and fails if one is missing.
        let name = name.filter(|_| split || NEEDED.contains(&id));
        Ok(name.and_then(|name| image.section(name)).unwrap_or_else(empty_section))
    }
}

/// The error for DWARF that cannot be parsed.
#[derive(Clone, Copy)]
pub struct DamagedDwarf;

impl From<gimli::Error> for DamagedDwarf {
    fn from(_: gimli::Error) -> Self {
        Self
    }
}

pub struct Dwarf {
    units: Units,
    package: Option<DwarfPackage<Section>>,
}

impl Dwarf {
    /// If the file refers to a dwz supplement that is not found, its build id is added to `wanted`.
    pub fn open(
        image: &Image,
        search: &DebugFileSearch,
        wanted: &mut Vec<String>,
    ) -> Result<Self, DamagedDwarf> {
        let load = loader(image, false);
        let without_info =
            |id| if id == SectionId::DebugInfo { Ok(empty_section()) } else { load(id) };
        let mut dwarf = gimli::Dwarf::load(without_info)?;
        if let Ok(Some((path, id))) = image.elf().ok_or(DamagedDwarf)?.gnu_debugaltlink() {
            let (path, id) = (Path::new(OsStr::from_bytes(path)), hex(id));
            match search
                .near(path)
                .find(|candidate| candidate.build_id == id)
                .or_else(|| search.by_build_id(&id, |_| true))
            {
                Some(supplement) => dwarf.load_sup(loader(&supplement, false))?,
                None => wanted.push(id),
            }
        }
        // A package that does not load is passed over, and its units are looked for in `.dwo` files.
        let package = search
            .dwarf_packages()
            .find_map(|package| DwarfPackage::load(loader(&package, true), empty_section()).ok());
        Ok(Self { units: Units::new(dwarf, DebugInfoSection::of(image)), package })
    }

    /// Returns the frames at an address, innermost first, or none if no unit covers it. A function's
    /// name is empty where DWARF has only the line.
    pub fn find(
        &self,
        address: u64,
        search: &DebugFileSearch,
    ) -> Result<Vec<RawFrame>, DamagedDwarf> {
        let Some(context) = self.context(address)? else { return Ok(Vec::new()) };
        let mut frames = self.finish(context.find_frames(address), search)?;
        let mut found = Vec::new();
        while let Some(frame) = frames.next()? {
            let function =
                frame.function.as_ref().map(|function| function.raw_name()).transpose()?;
            found.push(RawFrame {
                function: function.unwrap_or_default().into_owned(),
                file: frame
                    .location
                    .as_ref()
                    .and_then(|location| location.file)
                    .unwrap_or_default()
                    .to_owned(),
                line: frame.location.and_then(|location| location.line).unwrap_or(0),
                start_line: 0,
            });
        }
        if found.len() > MAX_INLINED_DEPTH || found.is_empty() && self.units.is_damaged_at(address)
        {
            Err(DamagedDwarf)
        } else {
            Ok(found)
        }
    }

    pub fn evict_cold(&mut self) {
        self.units.evict_cold();
    }

    pub fn context(&self, address: u64) -> Result<Option<SharedContext>, DamagedDwarf> {
        self.units.holding(address)
    }

    /// Gives a lookup the split units that it asks for.
    pub fn finish<Lookup: LookupContinuation<Buf = Section>>(
        &self,
        mut lookup: LookupResult<Lookup>,
        search: &DebugFileSearch,
    ) -> Lookup::Output {
        loop {
            match lookup {
                LookupResult::Output(output) => return output,
                LookupResult::Load { load, continuation } => {
                    lookup = continuation.resume(self.split_unit(&load, search).map(Arc::new))
                }
            }
        }
    }

    /// Finds the part of a unit that `-gsplit-dwarf` left in a package or in a `.dwo` file. A candidate
    /// that does not parse is passed over like one of another build, and the unit keeps its lines.
    fn split_unit(
        &self,
        load: &SplitDwarfLoad<Section>,
        search: &DebugFileSearch,
    ) -> Option<gimli::Dwarf<Section>> {
        let packaged = self
            .package
            .as_ref()
            .and_then(|package| package.find_cu(load.dwo_id, &load.parent).ok()?);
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
