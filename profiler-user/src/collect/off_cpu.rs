//! Joins the stacks of threads that left the CPU to how long they stayed off it.

use profiler_ebpf::wire::{self, place};
use rustc_hash::FxHashMap;

use crate::profile::rows::{Key, Rows};
use crate::profile::{Id, Row, Slice, Stack, Task};

/// Where a thread's other places share one total, their estimates are stretched by at most this much
/// to reach it. A larger gap is some long switch that was not walked, and may belong to none of them.
const MAX_STRETCH: f64 = 1.25;

/// A thread, a place, and 0 for sleeping or 1 for waiting.
type Origin = (u32, usize, usize);

enum Half {
    /// For sleeping, and for waiting.
    Stack([Key; 2]),
    Times(wire::Blocked),
}

pub struct OffCpu {
    /// By thread and the time that it left. Either half may come first.
    unmatched: FxHashMap<(u32, u64), Half>,
    /// By thread and serial.
    totals: FxHashMap<(u32, u64), [[u64; 2]; place::COUNT]>,
    origins: FxHashMap<(Id<Stack>, Id<Task>), Origin>,
    /// Each thread's keys for time that no stack accounts for.
    unknown: FxHashMap<u32, [Key; 2]>,
    pub rows: Rows,
}

impl OffCpu {
    pub fn new(max_rows: usize) -> Self {
        let (unmatched, totals, origins, unknown) = Default::default();
        Self { unmatched, totals, origins, unknown, rows: Rows::new(max_rows) }
    }

    /// `start` is the recording's.
    pub fn add_stack(
        &mut self,
        tid: u32,
        time: u64,
        keys: [Key; 2],
        unknown: [Key; 2],
        start: u64,
    ) {
        self.unknown.insert(tid, unknown);
        match self.unmatched.remove(&(tid, time)) {
            Some(Half::Times(blocked)) => self.add(keys, &blocked, start),
            _ => drop(self.unmatched.insert((tid, time), Half::Stack(keys))),
        }
    }

    pub fn add_times(&mut self, blocked: wire::Blocked, start: u64) {
        let totals = self.totals.entry((blocked.tid, blocked.serial)).or_default();
        *totals = blocked.totals.max(*totals);
        let key = (blocked.tid, blocked.times[0]);
        match self.unmatched.remove(&key) {
            Some(Half::Stack(keys)) => self.add(keys, &blocked, start),
            _ if blocked.weight == 0 => {}
            _ => drop(self.unmatched.insert(key, Half::Times(blocked))),
        }
    }

    fn add(&mut self, [sleeping, waiting]: [Key; 2], blocked: &wire::Blocked, start: u64) {
        let [left, woken, back] = blocked.times.map(|time| time.saturating_sub(start));
        for (why, key) in [sleeping, waiting].iter().enumerate() {
            self.origins.insert((key.stack, key.task), (blocked.tid, blocked.place as usize, why));
        }
        self.rows.add_stretch(sleeping, left..woken, blocked.weight.into());
        self.rows.add_stretch(waiting, woken..back, blocked.weight.into());
        self.rows.shed(|task| task);
    }

    pub fn finish(self, duration: u64) -> Vec<Row> {
        let origin = |row: &Row| self.origins[&(row.stack, row.task)];
        let mut rows = self.rows.finish(duration);
        // For each origin: the estimate, the exact total, and what its rows come to.
        let mut sums = FxHashMap::<_, [u64; 3]>::default();
        rows.iter().for_each(|row| sums.entry(origin(row)).or_default()[0] += row.events);
        for ((tid, _), totals) in self.totals {
            for (index, total) in totals.as_flattened().iter().enumerate().filter(|it| *it.1 > 0) {
                sums.entry((tid, index / 2, index % 2)).or_default()[1] += total;
            }
        }
        for row in &mut rows {
            let [estimate, exact, given] = sums.entry(origin(row)).or_default();
            let most = if origin(row).1 == place::OTHERS { MAX_STRETCH } else { f64::MAX };
            let off_cpu = (row.events as f64 * (*exact as f64 / *estimate as f64).min(most)) as u64;
            (*given, *row) = (*given + off_cpu, Row { samples: 0, events: 0, off_cpu, ..*row });
        }
        for ((tid, _, why), [_, exact, given]) in sums {
            // Less than this is rounding.
            if let (Some(keys), off_cpu @ 1000..) =
                (self.unknown.get(&tid), exact.saturating_sub(given))
            {
                let (Key { stack, task, cpu }, slice) =
                    (keys[why], Slice { start: 0, length: duration });
                rows.push(Row { stack, task, cpu, slice, samples: 0, events: 0, off_cpu });
            }
        }
        rows.retain(|row| row.off_cpu > 0);
        rows
    }
}

#[test]
fn a_places_total_is_exact_and_what_no_stack_explains_is_unknown() {
    let keys = |first: usize| {
        [0, 1].map(|why| Key { stack: Id::at(first + why), task: Id::at(0), cpu: None })
    };
    let by_stack = |place: usize, exact: u64| {
        let (mut off_cpu, mut totals) = (OffCpu::new(100), [[0; 2]; place::COUNT]);
        totals[place][0] = exact;
        let blocked = |left, weight| wire::Blocked {
            times: [left, left + 1000, left + 1000],
            weight,
            place: place as u32,
            totals,
            ..Default::default()
        };
        off_cpu.add_stack(0, 5, keys(0), keys(4), 0);
        off_cpu.add_times(blocked(5, 30), 0);
        off_cpu.add_times(blocked(9000, 10), 0);
        off_cpu.add_stack(0, 9000, keys(2), keys(4), 0);
        Vec::from_iter(off_cpu.finish(1 << 20).iter().map(|row| (row.stack.index(), row.off_cpu)))
    };
    assert_eq!(by_stack(1, 20_000), [(0, 15_000), (2, 5000)]);
    assert_eq!(by_stack(1, 80_000), [(0, 60_000), (2, 20_000)]);
    assert_eq!(by_stack(place::OTHERS, 90_000), [(0, 37_500), (2, 12_500), (4, 40_000)]);
}
