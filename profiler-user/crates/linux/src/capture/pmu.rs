//! Which PMU counts on a CPU, where a machine has more than one kind of core.

use std::path::Path;

use crate::filter::cpus::CpuList;

pub const DEVICES: &str = "/sys/bus/event_source/devices";

/// The type of `cpu`'s own PMU, or `None` if all cores share one.
pub fn of_cpu(devices: &Path, cpu: u32) -> Option<u32> {
    // Core PMUs list `cpus`. Those outside the cores have a `cpumask` instead.
    // A PMU that lacks these files is not a core's, and is skipped.
    let core_pmu = |entry: std::fs::DirEntry| {
        let read = |name| std::fs::read_to_string(entry.path().join(name)).ok();
        let cpus: CpuList = read("cpus")?.parse().unwrap_or_default();
        Some((read("type")?.trim().parse().ok()?, cpus))
    };
    let pmus: Vec<(u32, CpuList)> =
        devices.read_dir().ok()?.flatten().filter_map(core_pmu).collect();
    pmus.iter().find(|(_, cpus)| pmus.len() > 1 && cpus.contains(cpu)).map(|(kind, _)| *kind)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The choice for CPUs 0 to 3, given each PMU's name, type, list file and list.
    fn choices(pmus: &[(&str, u32, &str, &str)]) -> Vec<Option<u32>> {
        let devices = tempfile::tempdir().unwrap();
        for (name, kind, file, cpus) in pmus {
            let folder = devices.path().join(name);
            std::fs::create_dir(&folder).unwrap();
            std::fs::write(folder.join("type"), format!("{kind}\n")).unwrap();
            std::fs::write(folder.join(file), format!("{cpus}\n")).unwrap();
        }
        (0..4).map(|cpu| of_cpu(devices.path(), cpu)).collect()
    }

    #[test]
    fn each_kind_of_intel_core_gets_its_own_pmu() {
        let pmus = [
            ("cpu_core", 4, "cpus", "0-1"),
            ("cpu_atom", 10, "cpus", "2-3"),
            ("uncore_imc", 20, "cpumask", "0"),
        ];
        assert_eq!(choices(&pmus), [4, 4, 10, 10].map(Some));
    }

    #[test]
    fn big_and_little_cores_may_interleave() {
        let pmus = [("armv8_cortex_a53", 8, "cpus", "0,3"), ("armv8_cortex_a72", 9, "cpus", "1-2")];
        assert_eq!(choices(&pmus), [8, 9, 9, 8].map(Some));
    }

    #[test]
    fn a_kind_of_core_may_be_all_offline() {
        let pmus = [("cpu_core", 4, "cpus", "0-1"), ("cpu_atom", 10, "cpus", "")];
        assert_eq!(choices(&pmus), [Some(4), Some(4), None, None]);
    }

    #[test]
    fn one_kind_of_core_needs_no_choice() {
        assert_eq!(
            choices(&[("armv8_pmuv3_0", 8, "cpus", "0-3"), ("arm_dsu_0", 9, "cpumask", "0")]),
            [None; 4]
        );
    }
}
