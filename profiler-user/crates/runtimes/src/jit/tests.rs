use proptest::prelude::*;

use super::jitdump::JitdumpHeader;
use super::{JitSymbol, JitSymbolTable, names, perf_map};
use crate::RuntimeId;

#[test]
fn a_bad_line_of_a_perf_map_costs_that_line() {
    let text = b"\xef\xbb\xbf10 8 a b\r\n0x20\t0X8  c\nnonsense\n30 0 empty\n40 8\n\n-1 8 d\nffffffffffffffff 8 wraps\n0 ffffffffff huge\n\0\x0050 8 e\xff";
    let symbols =
        Vec::from_iter(perf_map::parse(text).into_iter().map(|symbol| (symbol.start, symbol.name)));
    assert_eq!(symbols, [(0x10, "a b".into()), (0x20, "c".into()), (0x50, "e\u{fffd}".into())]);
}

fn record(kind: u32, time: u64, words: &[u64], rest: &[u8]) -> Vec<u8> {
    let size = (16 + 8 * words.len() + rest.len()) as u32;
    [
        &kind.to_le_bytes(),
        &size.to_le_bytes(),
        &time.to_le_bytes()[..],
        bytemuck::cast_slice(words),
        rest,
    ]
    .concat()
}

fn header() -> JitdumpHeader {
    JitdumpHeader::parse(bytemuck::cast_slice(&[0x4a69_5444u32, 1, 40, 62, 0, 7, 0, 0, 0, 0]))
        .unwrap()
}

#[test]
fn a_jitdump_file_reads_the_same_wherever_it_is_cut() {
    let load = |time, start, rest| record(0, time, &[0, start, start, 2, 0], rest);
    let bytes = [
        load(5, 0x100, b"a\0xy"),
        record(2, 6, &[1, 2], b""),
        record(1, 7, &[0, 0, 0x100, 0x200, 2, 0], b""),
        load(8, 0x100, b"b\0zz"),
    ]
    .concat();
    let (whole, end) = header().symbols(&bytes, 0);
    for cut in 0..bytes.len() {
        let (first, next) = header().symbols(&bytes[..cut], 0);
        let (second, last) = header().symbols(&bytes[next as usize..], next);
        assert_eq!(([first, second].concat(), last), (whole.clone(), end), "{cut}");
    }
    let mut table = JitSymbolTable::default();
    whole.into_iter().for_each(|symbol| table.add(symbol));
    let name =
        |address, time| table.find(address, time).map(|index| table.get(index).name.as_str());
    assert_eq!(
        [name(0x101, 7), name(0x101, 8), name(0x200, 9), name(0x102, 9)],
        [Some("a"), Some("b"), Some("a"), None]
    );
    assert_eq!(&bytes[table.get(0).source as usize..][..2], b"xy");
}

fn symbol(start: u64, name: &str, since: u64) -> JitSymbol {
    JitSymbol { start, size: 8, name: name.into(), since, source: 0 }
}

fn name_at(table: &JitSymbolTable, address: u64, time: u64) -> Option<&str> {
    table.find(address, time).map(|index| table.get(index).name.as_str())
}

#[test]
fn a_dropped_symbol_costs_only_its_own_addresses_from_its_own_time() {
    let mut table = JitSymbolTable::default();
    [symbol(0, "a", 0), symbol(16, "b", 0)].into_iter().for_each(|symbol| table.add(symbol));
    [symbol(0, "a", 5), symbol(16, "c", 5), symbol(32, "d", 5)]
        .iter()
        .for_each(|symbol| table.drop_symbol(symbol));
    let found = [(0, 9), (16, 4), (16, 5), (32, 9)].map(|(at, time)| name_at(&table, at, time));
    assert_eq!(found, [Some("a"), Some("b"), None, None]);
}

#[test]
fn a_tagged_name_is_shortened_in_any_process_and_another_only_in_its_own() {
    let (jvm, method) = (RuntimeId::named("JVM"), "long Busy.hot(long)");
    assert_eq!(names::function("py::Cart.add:/app/cart.py", jvm).name, "Cart.add");
    assert_eq!(names::function(method, jvm).name, "Busy.hot");
    assert_eq!(names::function(method, None).name, method);
}

proptest! {
    #![proptest_config(bpfprof_profile::example::seeded())]

    #[test]
    fn an_address_has_the_last_name_that_had_begun(extents in prop::collection::vec((0..3000u64, 1..2000u64), 0..30), address in 0..5000u64, time in 0..30u64) {
        let symbol = |(index, (start, size)): (usize, &(u64, u64))| JitSymbol { start: *start, size: *size, name: index.to_string(), since: index as u64, source: 0 };
        let (symbols, mut table) = (Vec::from_iter(extents.iter().enumerate().map(symbol)), JitSymbolTable::default());
        symbols.iter().for_each(|symbol| table.add(symbol.clone()));
        let mut covering = symbols.iter().filter(|symbol| (symbol.start..symbol.start + symbol.size).contains(&address));
        let expected = covering.clone().rfind(|symbol| symbol.since <= time).or(covering.next());
        prop_assert_eq!(table.find(address, time).map(|index| table.get(index)), expected);
    }

    #[test]
    fn any_bytes_give_only_sound_symbols(bytes in prop::collection::vec(prop_oneof![0..3u8, 48..66u8, Just(32), any::<u8>()], 0..300)) {
        let mut symbols = header().symbols(&record(0, 0, &[], &bytes), 0).0;
        symbols.extend(header().symbols(&bytes, 0).0.into_iter().chain(perf_map::parse(&bytes)));
        prop_assert!(symbols.iter().all(|symbol| symbol.size > 0 && symbol.start.checked_add(symbol.size).is_some()));
        let name = String::from_utf8_lossy(&bytes);
        prop_assert!(!names::function(&["JS:", &name].concat(), RuntimeId::named("JVM")).name.is_empty());
    }
}
