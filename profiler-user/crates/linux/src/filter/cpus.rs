//! Lists of CPUs in the kernel's `0,2-3` syntax, which sysfs and `--cpu` both use.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CpuList(Vec<RangeInclusive<u32>>);

impl CpuList {
    pub fn contains(&self, cpu: u32) -> bool {
        self.0.iter().any(|range| range.contains(&cpu))
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().cloned().flatten()
    }
}

impl FromStr for CpuList {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse_range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (first.trim().parse::<u32>(), last.trim().parse()) {
                (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
                _ => Err("write CPU numbers and ranges, as in 0,2-3"),
            }
        };
        text.split(',').map(parse_range).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for CpuList {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (index, range) in self.0.iter().enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { "," }, range.start())?;
            if range.start() != range.end() {
                write!(f, "-{}", range.end())?;
            }
        }
        Ok(())
    }
}

pub fn online() -> Result<CpuList> {
    read_sysfs_list("/sys/devices/system/cpu/online")
}

/// Returns every CPU that is online or could be brought online.
pub fn possible() -> Result<CpuList> {
    read_sysfs_list("/sys/devices/system/cpu/possible")
}

fn read_sysfs_list(path: &str) -> Result<CpuList> {
    let text = std::fs::read_to_string(path)
        .with_context(|| format!("cannot read {path}; mount sysfs on /sys"))?;
    text.parse().map_err(|_| anyhow!("{path} is not a list of CPUs"))
}

#[test]
fn cpu_lists_may_have_ranges_and_gaps() {
    let list: CpuList = "0,2-3,128\n".parse().unwrap();
    assert_eq!(Vec::from_iter(list.iter()), [0, 2, 3, 128]);
    assert_eq!(list.to_string(), "0,2-3,128");
    for bad in ["", "a", "3-1", "1,", "-1", "1-2-3", "99999999999"] {
        assert!(bad.parse::<CpuList>().is_err(), "{bad}");
    }
}
