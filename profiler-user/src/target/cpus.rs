//! Lists of CPUs, as the kernel and `--cpu` write them.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Result};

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
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|it| !it.is_empty())
        };
        let ranges = text.split(',').map(range).collect::<Option<_>>();
        ranges.map(Self).ok_or("write CPU numbers and ranges, as in 0,2-3")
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
    read("/sys/devices/system/cpu/online")
}

/// Every CPU that is online or could come online.
pub fn possible() -> Result<CpuList> {
    read("/sys/devices/system/cpu/possible")
}

fn read(path: &str) -> Result<CpuList> {
    let text = std::fs::read_to_string(path)
        .with_context(|| format!("cannot read {path}; mount sysfs on /sys"))?;
    text.parse().ok().with_context(|| format!("{path} is not a list of CPUs"))
}

#[test]
fn lists_may_have_ranges_and_gaps() {
    let list: CpuList = "0,2-3,128\n".parse().unwrap();
    assert_eq!(Vec::from_iter(list.iter()), [0, 2, 3, 128]);
    assert_eq!(list.to_string(), "0,2-3,128");
    for bad in ["", "a", "3-1", "1,", "-1", "1-2-3", "99999999999"] {
        assert!(bad.parse::<CpuList>().is_err(), "{bad}");
    }
}
