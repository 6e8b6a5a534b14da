//! Opens DWARF one compilation unit at a time. Opening all of libc's two thousand costs more than
//! the rest of a recording.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use addr2line::Context;
use gimli::{AbbreviationsCacheStrategy, DebugInfo};
use rustc_hash::FxHashMap;

use super::info::Info;
use crate::image::{Section, empty_section};

pub type Opened = Option<Rc<Context<Section>>>;

pub struct Units {
    /// All but `.debug_info`.
    dwarf: gimli::Dwarf<Section>,
    info: Info,
    /// From `.debug_aranges`, in order: addresses, and the offset of their unit.
    ranges: Vec<(Range<u64>, usize)>,
    /// Whether every unit that has code is among those.
    are_all_listed: OnceCell<bool>,
    single: RefCell<FxHashMap<usize, Opened>>,
    all: OnceCell<Opened>,
}

impl Units {
    pub fn new(dwarf: gimli::Dwarf<Section>, info: Info) -> Self {
        let (mut ranges, mut headers) = (Vec::new(), dwarf.debug_aranges.headers());
        while let Ok(Some(header)) = headers.next() {
            let mut entries = header.entries();
            while let Ok(Some(entry)) = entries.next() {
                ranges.push((entry.range().begin..entry.range().end, header.debug_info_offset().0));
            }
        }
        // The linker leaves code that it dropped at address 0.
        ranges.retain(|(range, _)| range.start != 0 && !range.is_empty());
        ranges.sort_by_key(|(range, _)| range.start);
        let (are_all_listed, single, all) = Default::default();
        Self { dwarf, info, ranges, are_all_listed, single, all }
    }

    pub fn holding(&self, address: u64) -> Opened {
        let begun = &self.ranges[..self.ranges.partition_point(|it| it.0.start <= address)];
        let single = match begun.last().filter(|(range, _)| range.contains(&address)) {
            Some(&(_, unit)) => {
                self.single.borrow_mut().entry(unit).or_insert_with(|| self.open(unit)).clone()
            }
            None if *self.are_all_listed.get_or_init(|| self.lists_all_code()) => return None,
            None => None,
        };
        single.or_else(|| self.all.get_or_init(|| self.open_all()).clone())
    }

    /// clang lists no units by default, and its objects may be linked with gcc's.
    fn lists_all_code(&self) -> bool {
        let listed = rustc_hash::FxHashSet::from_iter(self.ranges.iter().map(|(_, unit)| *unit));
        let has_code = |header: &gimli::UnitHeader<Section>| {
            let abbreviations = self.dwarf.abbreviations(header).ok()?;
            let root =
                header.entries_raw(&abbreviations, None).ok()?.read_abbreviation().ok()??;
            let says_where = [gimli::DW_AT_high_pc, gimli::DW_AT_ranges];
            Some(root.attributes().iter().any(|it| says_where.contains(&it.name())))
        };
        let mut headers = DebugInfo::from(self.info.whole().clone()).units();
        std::iter::from_fn(|| headers.next().ok()?)
            .all(|it| listed.contains(&it.offset().0) || has_code(&it) == Some(false))
    }

    /// `None` for a unit that refers to others.
    fn open(&self, offset: usize) -> Opened {
        // Each context would read all of a supplement's units.
        self.dwarf.sup.is_none().then_some(())?;
        let mut alone = self.with_info(self.info.unit(offset)?);
        let header = alone.units().next().ok()??;
        let abbreviations = self.dwarf.abbreviations(&header).ok()?;
        let mut entries = header.entries_raw(&abbreviations, None).ok()?;
        while !entries.is_empty() {
            let Some(entry) = entries.read_abbreviation().ok()? else { continue };
            let outward = [gimli::DW_FORM_ref_addr, gimli::DW_FORM_indirect];
            entry.attributes().iter().all(|it| !outward.contains(&it.form())).then_some(())?;
            entries.skip_attributes(entry.attributes()).ok()?;
        }
        alone.debug_aranges = empty_section().into();
        Context::from_dwarf(alone).ok().map(Rc::new)
    }

    fn open_all(&self) -> Opened {
        let mut dwarf = self.with_info(self.info.whole().clone());
        dwarf.populate_abbreviations_cache(AbbreviationsCacheStrategy::Duplicates);
        Context::from_dwarf(dwarf).ok().map(Rc::new)
    }

    fn with_info(&self, info: Section) -> gimli::Dwarf<Section> {
        let (locations, ranges) = (self.dwarf.locations.clone(), self.dwarf.ranges.clone());
        gimli::Dwarf {
            debug_abbrev: self.dwarf.debug_abbrev.clone(),
            debug_addr: self.dwarf.debug_addr.clone(),
            debug_aranges: self.dwarf.debug_aranges.clone(),
            debug_info: info.into(),
            debug_line: self.dwarf.debug_line.clone(),
            debug_line_str: self.dwarf.debug_line_str.clone(),
            debug_str: self.dwarf.debug_str.clone(),
            debug_str_offsets: self.dwarf.debug_str_offsets.clone(),
            locations,
            ranges,
            sup: self.dwarf.sup.clone(),
            ..gimli::Dwarf::load(|_| Ok::<_, ()>(empty_section())).expect("nothing is read")
        }
    }
}
