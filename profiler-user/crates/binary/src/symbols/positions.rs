//! The source positions of an instruction as a sample profile for LLVM has them. addr2line gives neither the line on
//! which a function starts nor discriminators, so those are read here.

use std::collections::hash_map::Entry;

use bpfprof_profile::feedback::SourcePosition;
use gimli::{AttributeValue, UnitOffset, UnitRef};
use rustc_hash::FxHashMap;

use super::dwarf::{DamagedDwarf, Dwarf};
use super::search::DebugFileSearch;
use crate::image::Section;

/// A function's entry may refer to an abstract one, and that to a declaration.
const MAX_REFERENCES: usize = 8;

/// For each unit by the address of its first code, the addresses at which the discriminator changes, in order.
#[derive(Default)]
pub struct Discriminators(FxHashMap<u64, Vec<(u64, u64)>>);

impl Dwarf {
    /// Returns the positions at an address, outermost first, or none if any function lacks a name or a line.
    pub fn positions(
        &self,
        address: u64,
        search: &DebugFileSearch,
        discriminators: &mut Discriminators,
    ) -> Result<Vec<SourcePosition>, DamagedDwarf> {
        let Some(context) = self.context(address)? else { return Ok(Vec::new()) };
        let Some(unit) = self.finish(context.find_dwarf_and_unit(address), search) else {
            return Ok(Vec::new());
        };
        let mut frames = self.finish(context.find_frames(address), search)?;
        let (mut positions, mut discriminator) = (Vec::new(), discriminators.at(address, unit)?);
        while let Some(frame) = frames.next()? {
            let line = frame.location.and_then(|location| location.line);
            let (Some(function), Some(entry), Some(line)) =
                (frame.function, frame.dw_die_offset, line)
            else {
                return Ok(Vec::new());
            };
            let Some(start) = declared_line(unit, entry, MAX_REFERENCES)? else {
                return Ok(Vec::new());
            };
            let line_offset = i64::from(line).wrapping_sub(start as i64);
            positions.push(SourcePosition {
                function: function.raw_name()?.into_owned(),
                line_offset,
                discriminator,
            });
            // An inlined call has the discriminator of the place that it is at.
            let of_call = unit.entry(entry)?.attr_value(gimli::DW_AT_GNU_discriminator);
            discriminator = of_call.and_then(|value| value.udata_value()).unwrap_or(0);
        }
        positions.reverse();
        Ok(positions)
    }
}

fn declared_line(
    unit: UnitRef<Section>,
    offset: UnitOffset,
    references: usize,
) -> gimli::Result<Option<u64>> {
    let entry = unit.entry(offset)?;
    if let Some(line) = entry.attr_value(gimli::DW_AT_decl_line) {
        return Ok(line.udata_value());
    }
    let origin = entry
        .attr_value(gimli::DW_AT_abstract_origin)
        .or_else(|| entry.attr_value(gimli::DW_AT_specification));
    match origin.filter(|_| references > 0) {
        Some(AttributeValue::UnitRef(origin)) => declared_line(unit, origin, references - 1),
        // Link-time optimization inlines functions of other units.
        Some(AttributeValue::DebugInfoRef(origin)) => {
            let mut headers = unit.dwarf.units();
            while let Some(header) = headers.next()? {
                if let Some(origin) = origin.to_unit_offset(&header) {
                    return declared_line(
                        unit.dwarf.unit(header)?.unit_ref(unit.dwarf),
                        origin,
                        references - 1,
                    );
                }
            }
            Ok(None)
        }
        _ => Ok(None),
    }
}

impl Discriminators {
    fn at(&mut self, address: u64, unit: UnitRef<Section>) -> gimli::Result<u64> {
        let mut ranges = unit.unit_ranges()?;
        let key = std::iter::from_fn(|| ranges.next().transpose())
            .flatten()
            .map(|range| range.begin)
            .find(|start| *start != 0);
        let changes = match self.0.entry(key.unwrap_or(address)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(changes(unit)?),
        };
        Ok(changes[..changes.partition_point(|(start, _)| *start <= address)]
            .last()
            .map_or(0, |(_, value)| *value))
    }
}

fn changes(unit: UnitRef<Section>) -> gimli::Result<Vec<(u64, u64)>> {
    let Some(program) = unit.line_program.clone() else { return Ok(Vec::new()) };
    let (mut rows, mut changes) = (program.rows(), Vec::new());
    while let Some((_, row)) = rows.next_row()? {
        changes.extend((!row.end_sequence()).then(|| (row.address(), row.discriminator())));
    }
    changes.sort_by_key(|(address, _)| *address);
    changes.dedup_by_key(|(_, discriminator)| *discriminator);
    Ok(changes)
}
