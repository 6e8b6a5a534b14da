use super::*;

fn keys(first: usize) -> [Key; 2] {
    [0, 1].map(|why| Key { stack: Id::at(first + why), task: Id::at(0), cpu: None })
}

/// Two walked switches of a thread, which slept for `exact` nanoseconds in all at that place.
fn two_switches(place: usize, exact: u64) -> (OffCpu, wire::Blocked) {
    let (mut off_cpu, mut totals) = (OffCpu::new(100), [[0; 2]; place::COUNT]);
    totals[place][0] = exact;
    let blocked = |left, weight| wire::Blocked {
        times: [left, left + 1000, left + 1000],
        serial: 1,
        weight,
        place: place as u32,
        totals,
        ..Default::default()
    };
    off_cpu.add_stack(0, 5, keys(0), keys(4), 0);
    off_cpu.add_times(&blocked(5, 30), 0, || 0);
    off_cpu.add_times(&blocked(9000, 10), 0, || 0);
    off_cpu.add_stack(0, 9000, keys(2), keys(4), 0);
    (off_cpu, wire::Blocked { kind: kind::THREAD_EXIT.into(), ..blocked(9000, 0) })
}

fn by_stack(off_cpu: OffCpu) -> Vec<(usize, u64)> {
    off_cpu
        .finish(1 << 20)
        .iter()
        .map(|row| (row.stack.index(), row.values[SampleType::OffCpu]))
        .collect()
}

#[test]
fn a_places_total_is_exact_and_what_no_stack_explains_is_unknown() {
    for (place, exact, expected) in [
        (1, 20_000, &[(0, 15_000), (2, 5000)][..]),
        (1, 80_000, &[(0, 60_000), (2, 20_000)]),
        (place::OTHERS, 90_000, &[(0, 37_500), (2, 12_500), (4, 40_000)]),
    ] {
        assert_eq!(by_stack(two_switches(place, exact).0), expected);

        let (mut ended, exit) = two_switches(place, exact);
        ended.add_times(&exit, 0, || 20_000);
        ended.settle(20_000, 0);
        assert_eq!(ended.threads.len(), 1, "a stack may still be on its way");
        ended.settle(20_001, 0);
        assert!(ended.threads.is_empty() && ended.origins.is_empty());
        assert_eq!(by_stack(ended), expected);
    }
}

#[test]
fn a_thread_is_kept_while_a_new_one_has_its_id() {
    let (mut off_cpu, exit) = two_switches(1, 20_000);
    off_cpu.add_times(&exit, 0, || 20_000);
    off_cpu.add_stack(0, 15_000, keys(6), keys(4), 0);
    off_cpu.settle(30_000, 0);
    assert!(off_cpu.threads[&0].unmatched.contains_key(&15_000));
}

#[test]
fn threads_whose_last_record_was_lost_are_settled_too() {
    let (mut off_cpu, _) = two_switches(1, 20_000);
    (1..1000).for_each(|tid| off_cpu.add_stack(tid, 7, keys(6), keys(4), 0));
    off_cpu.notice_exits(20_000, |tid| tid == 1);
    off_cpu.settle(30_000, 0);
    assert_eq!(Vec::from_iter(off_cpu.threads.keys()), [&1]);
    assert_eq!(by_stack(off_cpu), [(0, 15_000), (2, 5000)]);
}
