//! Opens DWARF one compilation unit at a time. Opening all of libc's two thousand costs more than
//! the rest of a recording.

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use addr2line::Context;
use gimli::{AbbreviationsCacheStrategy, DebugInfo, Reader};
use rustc_hash::FxHashMap;

use super::dwarf::DamagedDwarf;
use super::info::DebugInfoSection;
use crate::image::{Section, empty_section};

/// A unit of up to this size opens in a fraction of a millisecond, so only the latest of those stay open.
const MAX_SMALL_BYTES: usize = 64 << 10;
const MAX_SMALL_UNITS: usize = 8;

pub type SharedContext = Rc<Context<Section>>;

pub struct Units {
    /// Every section but `.debug_info`.
    dwarf: gimli::Dwarf<Section>,
    info: DebugInfoSection,
    /// The address ranges from `.debug_aranges` in order, each with the offset of its unit.
    ranges: Vec<(Range<u64>, usize)>,
    /// Whether `ranges` lists every unit that has code.
    are_all_listed: OnceCell<bool>,
    is_any_damaged: OnceCell<bool>,
    /// The units that were opened alone, by their offsets. One that cannot be has `None`.
    single: RefCell<FxHashMap<usize, Option<SharedContext>>>,
    /// The ones that have not been used since the last eviction. They move back to `single` when they are.
    cold: RefCell<FxHashMap<usize, Option<SharedContext>>>,
    /// The offsets of the small ones among them, oldest first.
    small: RefCell<VecDeque<usize>>,
    /// All units together, which are opened only when a single one will not do.
    all: OnceCell<Result<SharedContext, DamagedDwarf>>,
}

impl Units {
    pub fn new(dwarf: gimli::Dwarf<Section>, info: DebugInfoSection) -> Self {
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
        let (are_all_listed, is_any_damaged, single, cold, small, all) = Default::default();
        Self { dwarf, info, ranges, are_all_listed, is_any_damaged, single, cold, small, all }
    }

    /// Returns a context with the unit that covers `address`, or `None` if no unit does.
    pub fn holding(&self, address: u64) -> Result<Option<SharedContext>, DamagedDwarf> {
        let single = match self.listed_unit(address) {
            Some(unit) => self.single(unit),
            None if *self.are_all_listed.get_or_init(|| self.lists_all_code()) => return Ok(None),
            None => None,
        };
        match single {
            Some(context) => Ok(Some(context)),
            None => self.all.get_or_init(|| self.open_all()).clone().map(Some),
        }
    }

    fn single(&self, offset: usize) -> Option<SharedContext> {
        let (mut open, mut small) = (self.single.borrow_mut(), self.small.borrow_mut());
        if small.len() > MAX_SMALL_UNITS {
            small.pop_front().map(|oldest| open.remove(&oldest));
        }
        let open_unit = || {
            // With a dwz supplement, each context would read all of the supplement's units.
            let unit = self.dwarf.sup.is_none().then(|| self.info.unit(offset))??;
            let (is_small, context) = (unit.len() <= MAX_SMALL_BYTES, self.open(unit)?);
            small.extend(is_small.then_some(offset));
            Some(context)
        };
        let find = || self.cold.borrow_mut().remove(&offset).unwrap_or_else(open_unit);
        open.entry(offset).or_insert_with(find).clone()
    }

    /// Closes the units that have not been used since the last call.
    pub fn evict_cold(&mut self) {
        self.cold = self.single.take().into();
        self.small.take();
    }

    /// Whether a lookup that found nothing may have been in a unit that does not parse. addr2line
    /// leaves such units out without saying so.
    pub fn is_damaged_at(&self, address: u64) -> bool {
        match self.listed_unit(address) {
            Some(offset) => self.info.unit(offset).is_none_or(|unit| self.parse(unit).is_err()),
            None => {
                *self.is_any_damaged.get_or_init(|| self.parse(self.info.whole().clone()).is_err())
            }
        }
    }

    /// Parses the header, the abbreviations and the line table's header of each unit in `info`.
    fn parse(&self, info: Section) -> gimli::Result<()> {
        let dwarf = self.dwarf_with_debug_info(info);
        let mut headers = dwarf.units();
        while let Some(header) = headers.next()? {
            dwarf.unit(header)?;
        }
        Ok(())
    }

    /// Returns the offset of the unit that `.debug_aranges` gives for an address.
    fn listed_unit(&self, address: u64) -> Option<usize> {
        let begun =
            &self.ranges[..self.ranges.partition_point(|(range, _)| range.start <= address)];
        begun.last().filter(|(range, _)| range.contains(&address)).map(|(_, unit)| *unit)
    }

    /// clang writes no `.debug_aranges` by default, and its objects may be linked with gcc's, so the
    /// section may list only some units. A unit that does not parse is assumed to have code.
    fn lists_all_code(&self) -> bool {
        let listed = rustc_hash::FxHashSet::from_iter(self.ranges.iter().map(|(_, unit)| *unit));
        let has_code = |header: &gimli::UnitHeader<Section>| {
            let abbreviations = self.dwarf.abbreviations(header).ok()?;
            let root =
                header.entries_raw(&abbreviations, None).ok()?.read_abbreviation().ok()??;
            let address_attributes = [gimli::DW_AT_high_pc, gimli::DW_AT_ranges];
            Some(
                root.attributes()
                    .iter()
                    .any(|attribute| address_attributes.contains(&attribute.name())),
            )
        };
        let mut headers = DebugInfo::from(self.info.whole().clone()).units();
        std::iter::from_fn(|| headers.next().ok()?)
            .all(|header| listed.contains(&header.offset().0) || has_code(&header) == Some(false))
    }

    /// Returns `None` for a unit that refers to others or does not parse. The caller then opens all
    /// units, which reports any damage.
    fn open(&self, unit: Section) -> Option<SharedContext> {
        let mut alone = self.dwarf_with_debug_info(unit);
        let header = alone.units().next().ok()??;
        let abbreviations = self.dwarf.abbreviations(&header).ok()?;
        let mut entries = header.entries_raw(&abbreviations, None).ok()?;
        while !entries.is_empty() {
            let Some(entry) = entries.read_abbreviation().ok()? else { continue };
            let outward = [gimli::DW_FORM_ref_addr, gimli::DW_FORM_indirect];
            if entry.attributes().iter().any(|attribute| outward.contains(&attribute.form())) {
                return None;
            }
            entries.skip_attributes(entry.attributes()).ok()?;
        }
        alone.debug_aranges = empty_section().into();
        Context::from_dwarf(alone).ok().map(Rc::new)
    }

    fn open_all(&self) -> Result<SharedContext, DamagedDwarf> {
        if self.info.whole().bytes().is_empty() {
            return Err(DamagedDwarf);
        }
        let mut dwarf = self.dwarf_with_debug_info(self.info.whole().clone());
        dwarf.populate_abbreviations_cache(AbbreviationsCacheStrategy::Duplicates);
        Ok(Rc::new(Context::from_dwarf(dwarf)?))
    }

    fn dwarf_with_debug_info(&self, info: Section) -> gimli::Dwarf<Section> {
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

#[test]
fn a_unit_is_closed_only_after_a_whole_period_without_use() {
    let image = crate::image::Image::map(std::fs::File::open("/proc/self/exe").unwrap()).unwrap();
    let load =
        |id: gimli::SectionId| Ok::<_, ()>(image.section(id.name()).unwrap_or_else(empty_section));
    let mut units = Units::new(gimli::Dwarf::load(load).unwrap(), DebugInfoSection::of(&image));
    let (offset, first) = (units.ranges.iter())
        .find_map(|(_, offset)| Some((*offset, Rc::downgrade(&units.single(*offset)?))))
        .expect("this test is built with debug info");
    for _ in 0..2 {
        units.evict_cold();
        assert!(Rc::ptr_eq(&units.single(offset).unwrap(), &first.upgrade().unwrap()));
    }
    units.evict_cold();
    units.evict_cold();
    assert!(first.upgrade().is_none() && units.single(offset).is_some());
}
