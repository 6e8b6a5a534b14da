//! What sysfs says of PMUs: which one counts on a CPU, and what the terms of their events mean.

use std::path::Path;

use bpfprof_profile::text::nearest;

use super::names::EventCode;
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

pub fn has_cpu(devices: &Path, pmu: &str, cpu: u32) -> bool {
    read(&devices.join(pmu), "cpus")
        .is_none_or(|list| list.parse::<CpuList>().is_ok_and(|list| list.contains(cpu)))
}

/// Reads one of a folder's own files. `name` is the user's.
fn read(folder: &Path, name: &str) -> Option<String> {
    let text = std::fs::read_to_string(folder.join(name)).ok().filter(|_| !name.contains('/'))?;
    Some(text.trim().to_owned())
}

fn suggest(name: &str, folders: &[&Path]) -> String {
    let entries = folders.iter().flat_map(|folder| folder.read_dir()).flatten().flatten();
    let mut all = Vec::from_iter(
        entries
            .map(|entry| entry.file_name().to_string_lossy().into_owned())
            .filter(|name| !name.contains('.')),
    );
    all.sort();
    match nearest(name, all.clone()) {
        _ if all.is_empty() => "there is only config".into(),
        near if near.is_empty() => format!("there are {}", all[..all.len().min(20)].join(", ")),
        near => format!("the nearest are {}", near.join(", ")),
    }
}

/// Reads `PMU/TERM=VALUE,TERM/`. A term without a value is one of the PMU's named events, or else has the value 1.
pub fn event(devices: &Path, text: &str) -> Result<EventCode, String> {
    let parts = text
        .strip_suffix('/')
        .and_then(|text| text.split_once('/'))
        .filter(|(pmu, _)| !pmu.is_empty() && !pmu.starts_with('.'));
    let (pmu, terms) =
        parts.ok_or("write PMU/TERM=VALUE,TERM=VALUE/, as in cpu/event=0xc2,umask=1/")?;
    let (folder, mut config) = (devices.join(pmu), [0; 3]);
    let kind = read(&folder, "type").and_then(|kind| kind.parse().ok());
    let kind =
        kind.ok_or_else(|| format!("this machine has no PMU {pmu}; {}", suggest(pmu, &[devices])))?;
    let [events, formats] = ["events", "format"].map(|name| folder.join(name));
    let expanded =
        Vec::from_iter(terms.split(',').map(|term| read(&events, term).unwrap_or(term.into())))
            .join(",");
    for term in expanded.split(',') {
        let (name, value) = term.split_once('=').unwrap_or((term, "1"));
        let format =
            read(&formats, name).or_else(|| WORDS.contains(&name).then(|| format!("{name}:0-63")));
        let format = format.ok_or_else(|| {
            format!("{pmu} has no term {name}; {}", suggest(name, &[&formats, &events]))
        })?;
        let number = value
            .strip_prefix("0x")
            .map_or(value.parse(), |digits| u64::from_str_radix(digits, 16));
        number
            .ok()
            .and_then(|number| set_bits(&mut config, &format, number))
            .ok_or_else(|| format!("{name} takes a number that fits in {format}"))?;
    }
    Ok(EventCode { name: text.to_owned().into(), kind, config })
}

const WORDS: [&str; 3] = ["config", "config1", "config2"];

/// Spreads `value` over the bits that a format such as `config:0-7,32-35` lists, its lowest first.
fn set_bits(config: &mut [u64; 3], format: &str, mut value: u64) -> Option<()> {
    let (word, bits) = format.split_once(':')?;
    let word = &mut config[WORDS.iter().position(|known| *known == word)?];
    // A list of bits is written as one of CPUs is.
    for bit in bits.parse::<CpuList>().ok()?.iter() {
        let mask = 1u64.checked_shl(bit)?;
        (*word, value) = (*word & !mask | (mask * (value & 1)), value >> 1);
    }
    (value == 0).then_some(())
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
    fn terms_go_to_the_bits_that_sysfs_gives() {
        let devices = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("type", "4"),
            ("format/event", "config:0-7,32-35"),
            ("format/edge", "config:18"),
            ("format/ldlat", "config1:0-15"),
            ("events/mem-loads", "event=0xcd,ldlat=3"),
        ] {
            let path = devices.path().join("cpu").join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{text}\n")).unwrap();
        }
        let config = |text| event(devices.path(), text).map(|code| (code.kind, code.config));
        assert_eq!(config("cpu/event=0x1c2,edge/"), Ok((4, [0x1_0004_00c2, 0, 0])));
        assert_eq!(config("cpu/mem-loads,ldlat=48/"), Ok((4, [0xcd, 48, 0])));
        for (text, words) in [
            ("cpu/evnt=1/", "nearest are event"),
            ("cpu/edge=2/", "fits in"),
            ("cpuu/edge/", "nearest are cpu"),
        ] {
            assert!(config(text).unwrap_err().contains(words), "{text}");
        }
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
