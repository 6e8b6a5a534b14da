use std::ops::Range;
use std::path::Path;

use proptest::prelude::*;

use super::space::MAX_REGIONS;
use super::*;

type TestFile = (FileId, Arc<Path>);
type Change = ProcessChange<TestFile>;

fn region(addresses: Range<u64>, id: u64, path: &str) -> Region<TestFile> {
    let file = Some((FileId(id), Path::new(path).into()));
    Region { start: addresses.start, end: addresses.end, file_offset: 0, file, sequence: 0 }
}

fn mmap(pid: u32, file: u64) -> Change {
    Change::Mmap { pid, region: region(0x1000..0x2000, file, ""), file_name: "x".into() }
}

fn after(changes: impl IntoIterator<Item = Change>) -> Processes<TestFile> {
    let mut processes = Processes::default();
    changes.into_iter().for_each(|change| processes.apply(change));
    processes
}

fn file_address(space: &AddressSpace<TestFile>, address: u64) -> Option<FileAddress> {
    space.region_at(address)?.file_address(address)
}

/// Returns the file that pids 1 and 2 each have in the range that [`mmap`] maps.
fn files_after(changes: impl IntoIterator<Item = Change>) -> [Option<u64>; 2] {
    let processes = after(changes);
    [1, 2].map(|pid| Some(file_address(processes.space(pid)?, 0x1800)?.file.0))
}

#[test]
fn a_rescan_drops_what_is_gone_and_keeps_what_came_meanwhile() {
    let files_with = |meanwhile: Change| {
        let regions = vec![region(0x1000..0x3000, 6, "")];
        let processes = after([
            Change::Mmap { pid: 1, region: region(0x5000..0x6000, 5, ""), file_name: "".into() },
            Change::RescanBegan { pid: 1 },
            meanwhile,
            Change::RescanEnded { pid: 1, executable: None, regions },
        ]);
        [0x1000, 0x2000, 0x5000]
            .map(|address| Some(file_address(processes.space(1)?, address)?.file.0))
    };
    assert_eq!(files_with(mmap(1, 7)), [Some(7), Some(6), None]);
    assert_eq!(files_with(Change::Exec { pid: 1 }), [None; 3]);
}

#[test]
fn only_the_first_mapping_after_an_exec_is_the_executable() {
    let processes = after([mmap(1, 0), Change::Exec { pid: 2 }, mmap(2, 0)]);
    let executables = [1, 2].map(|pid| processes.space(pid).unwrap().executable.as_deref());
    assert_eq!(executables, [None, Some("x")]);
}

#[test]
fn a_child_starts_with_its_parents_mappings_and_does_not_share_later_changes() {
    let fork = || Change::Fork { pid: 2, parent: 1 };
    assert_eq!(files_after([mmap(1, 7), fork()]), [Some(7), Some(7)]);
    assert_eq!(files_after([mmap(1, 7), fork(), mmap(1, 8)]), [Some(8), Some(7)]);
    assert_eq!(files_after([mmap(1, 7), fork(), Change::Exec { pid: 2 }]), [Some(7), None]);
}

#[test]
fn a_reused_pid_keeps_nothing() {
    assert_eq!(files_after([mmap(2, 7), Change::Fork { pid: 2, parent: 9 }]), [None, None]);
}

#[test]
fn no_mapping_is_trusted_while_records_are_being_lost() {
    let changes = [mmap(1, 7), Change::RecordsLost, mmap(1, 8), Change::RecordsResumed, mmap(2, 9)];
    assert_eq!(files_after(changes), [None, Some(9)]);
}

#[test]
fn a_runtime_counts_until_its_code_is_replaced() {
    let mut space = AddressSpace::default();
    let mut map = |addresses, path| {
        space.map(region(addresses, 0, path));
        space.runtime().map(|(runtime, region)| (runtime.name(), region.start))
    };
    assert_eq!(map(10..20, "/bin/python3"), Some(("Python", 10)));
    assert_eq!(map(30..40, "/lib/libjvm.so"), Some(("JVM", 30)));
    assert_eq!(map(25..45, "/lib/other.so"), Some(("Python", 10)));
}

#[test]
fn past_the_limit_old_anonymous_regions_go_and_files_stay() {
    let mut space = AddressSpace::default();
    space.map(region(0..1, 7, "/app"));
    for start in 1..=MAX_REGIONS as u64 {
        space.map(Region { start, end: start + 1, file_offset: 0, file: None, sequence: start });
    }
    let kept = [0, 1, MAX_REGIONS as u64].map(|address| space.region_at(address).is_some());
    assert!(kept == [true, false, true] && space.region_count() <= MAX_REGIONS);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..bpfprof_profile::example::seeded() })]

    #[test]
    fn an_address_means_what_was_last_mapped_there_and_a_copy_does_not_change(
        regions in prop::collection::vec((0..800u64, prop_oneof![9 => 1..3u64, 1 => 1..40u64], 0..100u64), 0..700),
    ) {
        let (mut space, mut expected) = (AddressSpace::default(), vec![None; 840]);
        let mut copies = Vec::new();
        for (index, (start, length, file_offset)) in (0..).zip(regions) {
            space.map(Region { file_offset, ..region(start..start + length, index, "") });
            for step in 0..length {
                let address = FileAddress { file: FileId(index), offset: file_offset + step };
                expected[(start + step) as usize] = Some(address);
            }
            copies.extend((index % 100 == 0).then(|| (space.clone(), expected.clone())));
        }
        for (space, expected) in copies.into_iter().chain([(space, expected)]) {
            prop_assert_eq!(Vec::from_iter((0..840).map(|address| file_address(&space, address))), expected);
            prop_assert_eq!(space.regions().count(), space.region_count());
        }
    }
}
