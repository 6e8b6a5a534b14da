use bpfprof_profile::{Recording, SampleType};
use profiler_ebpf::abi::WaitRecord;
use proptest::prelude::*;

use super::*;

const MICROSECOND: u64 = 1000;
/// In place of a waker's tid.
const TIMER: u32 = 0;

/// A tid, when it slept in microseconds, its futex, and the tid of its waker. Each thread is its own task and stack.
type Sleep = (u32, Range<u64>, u64, u32);

/// Returns each row's tid, its microseconds and its waker's tid, by the ends of their slices.
fn rows(max_rows: usize, sleeps: &[Sleep]) -> (Profile, Vec<(usize, u64, usize)>) {
    let (mut waits, mut asleep) = (WaitAggregator::new(max_rows), FxHashMap::<u32, u64>::default());
    for (tid, span, futex, waker_tid) in sleeps.iter().cloned() {
        let [switched_out, woken] = [span.start, span.end].map(|time| time * MICROSECOND);
        let asleep = asleep.entry(tid).or_default();
        let time_on_cpu = switched_out - std::mem::replace(asleep, *asleep + woken - switched_out);
        let choices = [wait_choice::EXACT, wait_choice::SKIPPED];
        let record = WaitRecord {
            tid,
            switched_out,
            woken,
            switched_in: woken + MICROSECOND,
            futex,
            time_on_cpu,
            choices,
            ..Default::default()
        };
        let wait =
            SampledWait { record, range: switched_out..record.switched_in, ..Default::default() };
        let task = (waker_tid != TIMER).then(|| Id::at(waker_tid as usize));
        waits.add(&wait, (Id::at(tid as usize), 1), |_| Id::at(tid as usize));
        waits.add_waker(&wait, Waker { stack: Id::at(waker_tid as usize), task }, waker_tid);
        waits.compact(woken, 0, |task| task);
    }
    let recording = Recording { duration_nanoseconds: u64::MAX, ..Recording::default() };
    let (mut profile, stack) = (Profile { recording, ..Profile::default() }, Stack::default());
    waits.finish(0, &mut profile, |_| &stack);
    profile.rows.sort_by_key(|row| row.slice.end());
    let describe = |row: &bpfprof_profile::Row| {
        (
            row.task.index(),
            row.values[SampleType::OffCpu] / MICROSECOND,
            profile.waker_of(row).unwrap().stack.index(),
        )
    };
    let rows = profile.rows.iter().map(describe).collect();
    (profile, rows)
}

#[test]
fn a_lock_that_is_handed_on_is_charged_to_its_holder_and_another_lock_is_not() {
    let sleeps = [
        (2, 100..50_000, 8, 1),
        (3, 200..50_050, 8, 2),
        (4, 300..50_100, 8, 3),
        (5, 400..50_150, 16, 4),
    ];
    assert_eq!(
        rows(100, &sleeps).1,
        [(2, 49_900, 1), (3, 49_850, 1), (4, 49_800, 1), (5, 49_750, 4)]
    );
    let held_longer = [(2, 100..10_000, 8, 1), (3, 200..50_000, 8, 2)];
    assert_eq!(rows(100, &held_longer).1, [(2, 9_900, 1), (3, 49_800, 2)]);
}

#[test]
fn sleeps_that_time_out_are_one_wait_only_if_a_thread_ends_them_and_nothing_ran_between() {
    let retried =
        [(2, 0..5_000, 8, TIMER), (2, 5_010..10_010, 12, TIMER), (2, 10_020..10_500, 8, 1)];
    assert_eq!(rows(100, &retried).1, [(2, 10_480, 1)]);
    assert_eq!(rows(100, &retried[..2]).1, [(2, 5_000, 0), (2, 5_000, 0)]);
    let worked = [(2, 0..5_000, 8, TIMER), (2, 6_000..8_000, 8, 1)];
    assert_eq!(rows(100, &worked).1, [(2, 5_000, 0), (2, 2_000, 1)]);
}

#[test]
fn a_deadlocked_thread_may_spin_for_a_small_part_of_its_sleeps() {
    let joined = |second: Range<u64>| {
        let mut waits = Vec::from([0..60_000, second].map(|span| {
            let waker = Waker { stack: Id::at(0), task: None };
            Wait {
                stack: Id::at(0),
                task: Id::at(0),
                ids: [1, 1],
                cpu: 0,
                span: span.start * MICROSECOND..span.end * MICROSECOND,
                counted_from: span.start * MICROSECOND,
                value: (span.end - span.start) * MICROSECOND,
                is_sampled: false,
                extent: SingleWait { before_slice: 0, began_earlier: false, is_unfinished: false },
                futex_word: 8,
                time_on_cpu: span.start.saturating_sub(60_000) * MICROSECOND,
                woken_by: Some(WakerThread { waker, tid: TIMER }),
                cause: None,
            }
        }));
        let stack = Stack { blocked: Some(Blocked::Sleeping), ..Stack::default() };
        timeouts::join_in_lock_functions(&mut waits, |_| &stack, |_| true);
        waits.len() == 1
    };
    assert!(joined(60_100..65_000) && joined(61_000..1_061_000));
    assert!(!joined(61_000..121_000) && !joined(70_000..1_070_000));
}

proptest! {
    #![proptest_config(bpfprof_profile::example::seeded())]

    #[test]
    fn a_small_budget_keeps_the_total_the_count_and_the_longest(
        lengths in prop::collection::vec((1..4u32, 1..90_000u64), 1..200),
    ) {
        let starts = (0..).step_by(100_000);
        let sleeps = Vec::from_iter(starts.zip(&lengths).map(|(start, (tid, length))| (*tid, start..start + length, 0, TIMER)));
        let (profile, rows) = rows(16, &sleeps);
        prop_assert_eq!(rows.iter().map(|row| row.1).sum::<u64>(), lengths.iter().map(|wait| wait.1).sum::<u64>());
        prop_assert_eq!(profile.waits.iter().map(|waits| waits.count).sum::<u64>(), lengths.len() as u64);
        let longest = profile.waits.iter().filter(|waits| waits.single.is_some()).map(|waits| waits.longest / MICROSECOND).max();
        prop_assert_eq!(longest, lengths.iter().map(|wait| wait.1).max());
    }
}
