//! Names PLT stubs after the functions that they lead to. A stub whose relocation cannot be read is
//! counted as unsymbolized.

use std::ops::Range;

use object::{
    Architecture, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget,
};

use super::plt;
use crate::image::Image;

pub enum Callee {
    Named(String),
    /// An IFUNC of this file, whose variant is chosen at load time. This is its resolver's address.
    Resolver(u64),
}

fn table_at<'a, 'b>(elf: &'b object::File<'a>, address: u64) -> Option<object::Section<'a, 'b>> {
    let mut tables = [".plt", ".plt.sec", ".plt.got", ".iplt"]
        .iter()
        .filter_map(|name| elf.section_by_name(name));
    tables.find(|section| address.wrapping_sub(section.address()) < section.size())
}

pub fn is_in_table(image: &Image, address: u64) -> bool {
    image.elf().is_some_and(|elf| table_at(&elf, address).is_some())
}

pub fn find(image: &Image, address: u64) -> Option<Callee> {
    let elf = image.elf()?;
    let section = table_at(&elf, address)?;
    let code = section.data().ok()?;
    let stubs = match elf.architecture() {
        Architecture::X86_64 => {
            let is_short = section.name() == Ok(".plt.got") && code.first() == Some(&0xff);
            plt::x86_64(code, section.address(), if is_short { 8 } else { 16 })
        }
        Architecture::Aarch64 => plt::arm64(code, section.address()),
        _ => return None,
    };
    let (_, slot): (Range<u64>, u64) =
        stubs.into_iter().find(|(stub, _)| stub.contains(&address))?;
    in_slot(&elf, slot)
}

/// Returns what the dynamic linker puts into a slot of the global offset table.
pub fn in_slot(elf: &object::File, slot: u64) -> Option<Callee> {
    let (_, relocation) = elf.dynamic_relocations()?.find(|(at, _)| *at == slot)?;
    Some(match relocation.target() {
        RelocationTarget::Symbol(index) => Callee::Named(
            elf.dynamic_symbol_table()?.symbol_by_index(index).ok()?.name().ok()?.into(),
        ),
        _ => Callee::Resolver(relocation.addend() as u64),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_stub_leads_to_its_slot() {
        let lazy = [0xff, 0x25, 0xca, 0x2f, 0, 0, 0x68, 0, 0, 0, 0, 0xe9, 0xe0, 0xff, 0xff, 0xff];
        assert_eq!(plt::x86_64(&lazy, 0x1030, 16), [(0x1030..0x1040, 0x4000)]);
        let guarded =
            [0xf3, 0x0f, 0x1e, 0xfa, 0xf2, 0xff, 0x25, 0x75, 0x2f, 0, 0, 0x0f, 0x1f, 0x44, 0, 0];
        assert_eq!(plt::x86_64(&guarded, 0x1050, 16), [(0x1050..0x1060, 0x3fd0)]);
        let arm =
            [0x9000_0110u32, 0xf940_0611, 0x9100_2210, 0xd61f_0220].map(u32::to_le_bytes).concat();
        assert_eq!(plt::arm64(&arm, 0x600), [(0x600..0x610, 0x20008)]);
    }

    proptest! {
        #![proptest_config(bpfprof_profile::example::seeded())]

        #[test]
        fn no_stub_starts_outside_its_section(
            code in prop::collection::vec(prop::sample::select(&[0xffu8, 0x25, 0xf2, 0][..]), 0..200),
            address in prop_oneof![Just(0), any::<u64>(), Just(u64::MAX - 20)],
        ) {
            for (stub, _) in [plt::x86_64(&code, address, 8), plt::arm64(&code, address)].concat() {
                prop_assert!(stub.start - address < code.len() as u64);
            }
        }
    }
}
