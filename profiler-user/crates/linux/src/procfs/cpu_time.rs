//! How long the CPUs have been busy.

/// Returns the nanoseconds for which the `wanted` CPUs have run tasks and interrupts, or 0 if that cannot be read.
pub fn busy_nanoseconds(wanted: impl Fn(u32) -> bool) -> u64 {
    let ticks = busy_ticks(&super::read("/proc/stat").unwrap_or_default(), wanted);
    ticks * (1_000_000_000 / rustix::param::clock_ticks_per_second())
}

fn busy_ticks(stat: &str, wanted: impl Fn(u32) -> bool) -> u64 {
    let of_cpu = |line: &str| {
        let mut numbers = line.strip_prefix("cpu")?.split(' ').map(|word| word.parse::<u64>().ok());
        let (cpu, times) = (numbers.next()??, Vec::from_iter(numbers.flatten()));
        let &[user, nice, system, _idle, _iowait, hardirq, softirq, ..] = &times[..] else {
            return None;
        };
        wanted(cpu as u32).then_some(user + nice + system + hardirq + softirq)
    };
    stat.lines().filter_map(of_cpu).sum()
}

#[test]
fn only_the_work_of_the_wanted_cpus_counts() {
    let stat = "cpu  9 9 9 9 9 9 9 9 0 0\ncpu0 1 2 4 800 900 8 16 700 1 0\ncpu1 32 0 0 0 0 0 0 0 0 0\nintr 5 5\n";
    assert_eq!([busy_ticks(stat, |_| true), busy_ticks(stat, |cpu| cpu == 0)], [63, 31]);
}
