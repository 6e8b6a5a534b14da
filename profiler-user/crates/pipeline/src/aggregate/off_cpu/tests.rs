use super::*;

fn keys(first_stack: usize) -> StateKeys {
    [0, 1].map(|state| RowKey { stack: Id::at(first_stack + state), task: Id::at(0), cpu: None })
}

/// Adds two walked switches of a thread that slept for `exact` nanoseconds in all at one blocking
/// site. Also returns the thread's exit record.
fn two_switches(site: usize, exact: u64) -> (OffCpuJoiner, OffCpuRecord) {
    let (mut joiner, mut totals) = (OffCpuJoiner::new(100), [[0; 2]; blocking_site::COUNT]);
    totals[site][0] = exact;
    let record = |switched_out, weight| OffCpuRecord {
        switched_out,
        woken: switched_out + 1000,
        switched_in: switched_out + 1000,
        tracked_since: 1,
        weight,
        site: site as u32,
        totals,
        ..Default::default()
    };
    joiner.add_stack(0, 5, keys(0), keys(4), 0);
    joiner.add_times(&record(5, 30), 0, 0);
    joiner.add_times(&record(9000, 10), 0, 0);
    joiner.add_stack(0, 9000, keys(2), keys(4), 0);
    (joiner, OffCpuRecord { kind: record_kind::THREAD_EXIT.into(), ..record(9000, 0) })
}

fn by_stack(rows: Vec<Row>) -> Vec<(usize, u64)> {
    rows.iter().map(|row| (row.stack.index(), row.values[SampleType::OffCpu])).collect()
}

fn settle(joiner: &mut OffCpuJoiner, complete_until: u64) -> Vec<(usize, u64)> {
    let mut settled = Rows::of(SampleType::OffCpu, 100);
    joiner.settle_exited(complete_until, 0, &mut settled);
    by_stack(settled.finish(1 << 20))
}

#[test]
fn a_blocking_sites_total_is_exact_and_what_no_stack_explains_is_unknown() {
    for (site, exact, expected) in [
        (1, 20_000, &[(0, 15_000), (2, 5000)][..]),
        (1, 80_000, &[(0, 60_000), (2, 20_000)]),
        (blocking_site::OVERFLOW, 90_000, &[(0, 37_500), (2, 12_500), (4, 40_000)]),
    ] {
        assert_eq!(by_stack(two_switches(site, exact).0.finish(1 << 20)), expected);

        let (mut joiner, exit) = two_switches(site, exact);
        joiner.add_times(&exit, 0, 20_000);
        assert_eq!(settle(&mut joiner, 20_000), [], "a stack may still be on its way");
        assert_eq!(settle(&mut joiner, 20_001), expected);
        assert!(joiner.tids.is_empty() && joiner.total_keys.is_empty());
    }
}

#[test]
fn a_preemption_with_the_stack_of_a_sleep_leaves_that_sleep_its_time() {
    let (mut joiner, exit) = two_switches(1, 20_000);
    let site = blocking_site::PREEMPTED as u32;
    let times = OffCpuRecord { switched_out: 12_000, woken: 12_000, switched_in: 12_000, ..exit };
    joiner.add_stack(0, 12_000, keys(0), keys(4), 0);
    joiner.add_times(&OffCpuRecord { weight: 1, site, ..times }, 0, 0);
    assert_eq!(by_stack(joiner.finish(1 << 20)), [(0, 15_000), (2, 5000)]);
}

#[test]
fn a_thread_is_kept_while_a_new_one_has_its_tid() {
    let (mut joiner, exit) = two_switches(1, 20_000);
    joiner.add_times(&exit, 0, 20_000);
    joiner.add_stack(0, 15_000, keys(6), keys(4), 0);
    assert_eq!(settle(&mut joiner, 30_000), []);
    assert!(joiner.tids[&0].unmatched.contains_key(&15_000));
}

#[test]
fn threads_whose_exit_record_was_lost_are_settled_too() {
    let (mut joiner, _) = two_switches(1, 20_000);
    (1..1000).for_each(|tid| joiner.add_stack(tid, 7, keys(6), keys(4), 0));
    joiner.find_exited(20_000, |tid| tid == 1);
    assert_eq!(settle(&mut joiner, 30_000), [(0, 15_000), (2, 5000)]);
    assert_eq!(Vec::from_iter(joiner.tids.keys()), [&1]);
}
