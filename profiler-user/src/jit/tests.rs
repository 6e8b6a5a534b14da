use bpfprof_profile::Unnamed;
use proptest::prelude::*;

use super::entry::Entry;
use super::process::Process;
use super::reading::Batch;
use super::table::Table;
use super::{dump, environment, names, perf_map};
use crate::process::Runtime;

#[test]
fn a_bad_line_of_a_map_costs_that_line() {
    let text = b"\xef\xbb\xbf10 8 a b\r\n0x20\t0X8  c\nnonsense\n30 0 empty\n40 8\n\n-1 8 d\nffffffffffffffff 8 wraps\n0 ffffffffff huge\n\0\x0050 8 e\xff";
    let entries = Vec::from_iter(perf_map::parse(text).into_iter().map(|it| (it.start, it.name)));
    assert_eq!(entries, [(0x10, "a b".into()), (0x20, "c".into()), (0x50, "e\u{fffd}".into())]);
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

fn header() -> dump::Header {
    dump::Header::parse(bytemuck::cast_slice(&[0x4a69_5444u32, 1, 40, 62, 0, 7, 0, 0, 0, 0]))
        .unwrap()
}

#[test]
fn a_dump_reads_the_same_wherever_it_is_cut() {
    let load = |time, start, rest| record(0, time, &[0, start, start, 2, 0], rest);
    let bytes = [
        load(5, 0x100, b"a\0xy"),
        record(2, 6, &[1, 2], b""),
        record(1, 7, &[0, 0, 0x100, 0x200, 2, 0], b""),
        load(8, 0x100, b"b\0zz"),
    ]
    .concat();
    let (whole, end) = header().entries(&bytes, 0);
    for cut in 0..bytes.len() {
        let (first, next) = header().entries(&bytes[..cut], 0);
        let (second, last) = header().entries(&bytes[next as usize..], next);
        assert_eq!(([first, second].concat(), last), (whole.clone(), end), "{cut}");
    }
    let mut table = Table::default();
    whole.into_iter().for_each(|entry| table.add(entry));
    let name =
        |address, time| table.find(address, time).map(|index| table.get(index).name.as_str());
    assert_eq!(
        [name(0x101, 7), name(0x101, 8), name(0x200, 9), name(0x102, 9)],
        [Some("a"), Some("b"), Some("a"), None]
    );
    assert_eq!(&bytes[table.get(0).source as usize..][..2], b"xy");
}

fn entry(start: u64, name: &str, since: u64) -> Entry {
    Entry { start, size: 8, name: name.into(), since, source: 0 }
}

fn name_at(table: &Table, address: u64, time: u64) -> Option<&str> {
    table.find(address, time).map(|index| table.get(index).name.as_str())
}

#[test]
fn an_entry_that_is_left_out_costs_only_its_own_addresses_from_its_own_time() {
    let mut table = Table::default();
    [entry(0, "a", 0), entry(16, "b", 0)].into_iter().for_each(|it| table.add(it));
    [entry(0, "a", 5), entry(16, "c", 5), entry(32, "d", 5)].iter().for_each(|it| table.lose(it));
    let found = [(0, 9), (16, 4), (16, 5), (32, 9)].map(|(at, time)| name_at(&table, at, time));
    assert_eq!(found, [Some("a"), Some("b"), None, None]);
}

#[test]
fn after_a_failed_reading_a_reused_address_is_unknown_until_the_next_good_one() {
    let read =
        |entries| Ok(Box::new([Err(Unnamed::FileGone), Ok(Batch { entries, ..Batch::default() })]));
    let mut process = Process::default();
    process.take_in(read(vec![entry(0, "old", 0), entry(16, "same", 0)]), [10, 11], true);
    process.take_in(Err(Unnamed::FileUnreadable), [20, 25], true);
    assert_eq!(process.read_until, 10);
    process.take_in(read(vec![entry(0, "new", 0), entry(32, "added", 0)]), [90, 91], true);
    let found = [(0, 9), (0, 50), (0, 90), (16, 50), (32, 50)];
    assert_eq!(
        found.map(|(at, time)| name_at(&process.tables[1], at, time)),
        [Some("old"), None, Some("new"), Some("same"), Some("added")]
    );
    assert!(process.read_until == 90 && process.failure.is_none());
}

#[test]
fn names_are_short_and_the_same_in_every_tier() {
    for (runtime, full, short) in [
        (Runtime::Jvm, "long[] app.Busy$1.hot(long, java.lang.String)", "app.Busy$1.hot"),
        (Runtime::Jvm, "StubRoutines (2)", "StubRoutines (2)"),
        (
            Runtime::DotNet,
            "instance int64 [App] A.List`1[System.__Canon, B]::Add(!0)[Tier1]",
            "A.List`1::Add",
        ),
        (Runtime::DotNet, "stub CreateHelper<DynamicHelper>", "stub CreateHelper<DynamicHelper>"),
        (Runtime::Node, "JS:*'get size /my app/a.js:4:13", "get size"),
        (Runtime::Node, "LazyCompile:~emit node:events:466:44", "emit"),
        (Runtime::Node, "JS:^ /app/a.js:14:57", "(anonymous) a.js:14"),
        (Runtime::Erlang, "$'Elixir.Shop':add/2-CodeInfoPrologue", "'Elixir.Shop':add/2"),
        (Runtime::Python, "py::Cart.add:/app/cart.py", "Cart.add"),
        (Runtime::Python, "py::<module>:/app/cart.py", "<module> cart.py"),
    ] {
        assert_eq!(names::function(full, Some(runtime)).name, short);
    }
}

#[test]
fn the_users_own_variables_win() {
    let set = environment(
        |name| ["NODE_OPTIONS", "PYTHONPERFSUPPORT"].contains(&name).then(|| "0".into()),
        |_| true,
    );
    assert!(environment(|_| None, |folder| folder != ".").iter().all(|it| it.0 != "NODE_OPTIONS"));
    let value = |name| set.iter().find(|it| it.0 == name).map(|it| it.1.to_str().unwrap());
    assert!(value("NODE_OPTIONS").is_some_and(|it| it.starts_with("--perf") && it.ends_with(" 0")));
    assert_eq!([value("PYTHONPERFSUPPORT"), value("DOTNET_PerfMapEnabled")], [None, Some("1")]);
}

proptest! {
    #![proptest_config(bpfprof_profile::example::seeded())]

    #[test]
    fn an_address_has_the_last_name_that_had_begun(extents in prop::collection::vec((0..3000u64, 1..2000u64), 0..30), address in 0..5000u64, time in 0..30u64) {
        let entry = |(index, (start, size)): (usize, &(u64, u64))| Entry { start: *start, size: *size, name: index.to_string(), since: index as u64, source: 0 };
        let (entries, mut table) = (Vec::from_iter(extents.iter().enumerate().map(entry)), Table::default());
        entries.iter().for_each(|entry| table.add(entry.clone()));
        let mut covering = entries.iter().filter(|it| (it.start..it.start + it.size).contains(&address));
        let expected = covering.clone().rfind(|it| it.since <= time).or(covering.next());
        prop_assert_eq!(table.find(address, time).map(|index| table.get(index)), expected);
    }

    #[test]
    fn any_bytes_give_only_sound_entries(bytes in prop::collection::vec(prop_oneof![0..3u8, 48..66u8, Just(32), any::<u8>()], 0..300)) {
        let mut entries = header().entries(&record(0, 0, &[], &bytes), 0).0;
        entries.extend(header().entries(&bytes, 0).0.into_iter().chain(perf_map::parse(&bytes)));
        prop_assert!(entries.iter().all(|it| it.size > 0 && it.start.checked_add(it.size).is_some()));
        let name = String::from_utf8_lossy(&bytes);
        prop_assert!(!names::function(&["JS:", &name].concat(), Some(Runtime::Jvm)).name.is_empty());
    }
}
