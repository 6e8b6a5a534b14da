//! Names of kernel code, from the kernel itself and from perf's records of BPF programs.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::ops::Range;

use rustix::thread::CapabilitySet;

use crate::capture::host::{self, Obstacle};
use crate::target::procfs;

pub const CORE: &str = "[kernel.kallsyms]";
const BPF: &str = "[bpf]";
const MAX_CORE_BYTES: u64 = 512 << 20;

/// Where an address is. The offset does not give away where the kernel was loaded.
#[derive(Debug, PartialEq)]
pub struct Place {
    pub module: String,
    pub offset: u64,
    pub name: Option<String>,
    /// The code was there when the kernel was asked, and no record says since when.
    pub is_presumed: bool,
}

/// What the kernel prints for an address with `%pS`.
type Describe = Box<dyn Fn(u64) -> Option<String>>;

pub struct Symbols {
    describe: Describe,
    /// As much of the kernel's own text as has been met. `None` if addresses are hidden.
    core: Option<Range<u64>>,
    /// Code in any other module has no name yet.
    pub loaded: Vec<Loaded>,
    /// BPF code that came during the recording, by its start: its end, and its name.
    recent: BTreeMap<u64, (u64, String)>,
}

/// `None` if the kernel hides its addresses from us, in which case we do not ask for names either.
pub fn text_start() -> Option<u64> {
    let lines = BufReader::new(std::fs::File::open("/proc/kallsyms").ok()?).lines();
    let line = lines.map_while(Result::ok).find(|it| it.contains(" T ") || it.contains(" t "))?;
    u64::from_str_radix(line.split(' ').next()?, 16).ok().filter(|address| *address != 0)
}

/// If the names are hidden: why, and the way to bring them back.
pub fn check() -> Result<(), Obstacle> {
    let (why, fix) = match host::sysctl("kernel.kptr_restrict") {
        _ if text_start().is_some() => return Ok(()),
        Some(2) => ("kernel.kptr_restrict is 2", "sudo sysctl kernel.kptr_restrict=1".into()),
        _ if !host::has(CapabilitySet::SYSLOG) => (
            "that takes CAP_SYSLOG",
            format!("use sudo, or {}", host::setcap_line(host::FOR_ALL_NAMES)),
        ),
        _ => ("/proc/kallsyms cannot be read", "boot a kernel built with CONFIG_KALLSYMS=y".into()),
    };
    Err(Obstacle::new(format!("kernel frames have no names: {why}"), fix))
}

/// A kernel module's name, start and end.
pub type Loaded = (String, u64, u64);

pub fn loaded_modules() -> Vec<Loaded> {
    parse_modules(&procfs::read("/proc/modules").unwrap_or_default())
}

fn parse_modules(text: &str) -> Vec<Loaded> {
    let parse = |line: &str| {
        let fields: Vec<&str> = line.split(' ').collect();
        let start = u64::from_str_radix(fields.get(5)?.strip_prefix("0x")?, 16).ok()?;
        Some((format!("[{}]", fields[0]), start, start.checked_add(fields[1].parse().ok()?)?))
    };
    text.lines().filter_map(parse).collect()
}

impl Symbols {
    pub fn new(describe: Describe, text_start: Option<u64>, loaded: Vec<Loaded>) -> Self {
        Self { describe, core: text_start.map(|it| it..it), loaded, recent: BTreeMap::new() }
    }

    /// Whether the address is known to be in the kernel's own text, whose names never change.
    pub fn is_core(&self, address: u64) -> bool {
        self.core.as_ref().is_some_and(|core| core.contains(&address))
    }

    pub fn are_hidden(&self) -> bool {
        self.core.is_none()
    }

    /// Takes in that code came, with a name, or went.
    pub fn update(&mut self, start: u64, length: u64, name: Option<String>) {
        let end = start.saturating_add(length);
        while let Some((&old, _)) =
            self.recent.range(..end).next_back().filter(|(_, old)| old.0 > start)
        {
            self.recent.remove(&old);
        }
        self.recent.extend(name.map(|name| (start, (end, name))));
    }

    pub fn find(&mut self, address: u64) -> Option<Place> {
        let core = self.core.as_mut()?;
        if let Some((start, (end, name))) = self.recent.range(..=address).next_back()
            && address < *end
        {
            let (offset, name) = (address - start, Some(name.clone()));
            return Some(Place { module: BPF.into(), offset, name, is_presumed: false });
        }
        let text = (self.describe)(address)?;
        let (name, rest) = text.split_once("+0x")?;
        let within = u64::from_str_radix(rest.split_once('/')?.0, 16).ok()?;
        let (module, offset) = match rest.split_once(' ').map(|(_, module)| module) {
            Some(module) if !module.starts_with("[__builtin__") => {
                let holds = |it: &&Loaded| it.0 == module && (it.1..it.2).contains(&address);
                (module, address - self.loaded.iter().find(holds)?.1)
            }
            None if !is_bpf(name) && address.wrapping_sub(core.start) < MAX_CORE_BYTES => {
                core.end = core.end.max(address + 1);
                (CORE, address - core.start)
            }
            trampolines => (trampolines.unwrap_or(BPF), within),
        };
        let name = is_function(name).then(|| name.to_owned());
        Some(Place { module: module.into(), offset, name, is_presumed: module == BPF })
    }
}

/// A program is `bpf_prog_` and its tag, and a trampoline has a number.
fn is_bpf(name: &str) -> bool {
    let tag = name.strip_prefix("bpf_prog_").and_then(|rest| rest.get(..16));
    tag.is_some_and(|tag| u64::from_str_radix(tag, 16).is_ok())
        || name.strip_prefix("bpf_trampoline_").is_some_and(|it| it.starts_with(char::is_numeric))
        || name.starts_with("bpf__")
        || name == "bpf_dispatcher_xdp"
}

/// Padding before a function, and the linker's marks of sections, are symbols too.
fn is_function(name: &str) -> bool {
    let marks_section = name.starts_with("__")
        && (name.ends_with("_start") || name.ends_with("_end"))
        && name.contains("text");
    !(marks_section
        || matches!(name, "_text" | "_stext" | "_etext")
        || ["__pfx_", "__cfi_", "$", ".L"].iter().any(|prefix| name.starts_with(prefix)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn symbols(text_start: Option<u64>) -> Symbols {
        let describe = |address| {
            let text = match address {
                0x11f8 => "__pfx_vfs_read+0x8/0x10",
                0x1210 => "vfs_read+0x10/0x100",
                0x5010 => "nvme_irq+0x4/0x40 [nvme]",
                0x6010 => "ovl_open+0x4/0x40 [overlay]",
                0x9010 => "bpf_prog_0123456789abcdef_old+0x10/0x80",
                _ => "0x9048",
            };
            Some(text.to_owned())
        };
        Symbols::new(Box::new(describe), text_start, parse_modules("nvme 256 2 - Live 0x5000\n"))
    }

    fn found(symbols: &mut Symbols, address: u64) -> String {
        let said = |it: Place| Some(format!("{} {} {:#x}", it.name?, it.module, it.offset));
        symbols.find(address).and_then(said).unwrap_or_default()
    }

    #[test]
    fn an_address_gets_its_own_functions_name_or_none() {
        let mut symbols = symbols(Some(0x1000));
        assert_eq!(found(&mut symbols, 0x1210), "vfs_read [kernel.kallsyms] 0x210");
        assert_eq!(found(&mut symbols, 0x5010), "nvme_irq [nvme] 0x10");
        assert_eq!([0x11f8, 0x6010, 0x9048].map(|at| found(&mut symbols, at)), ["", "", ""]);
        assert!(symbols.is_core(0x1100) && !symbols.is_core(0x5010));
    }

    #[test]
    fn a_record_of_a_bpf_program_outweighs_what_is_there_now() {
        let mut symbols = symbols(Some(0x1000));
        assert!(symbols.find(0x9010).unwrap().is_presumed && !symbols.is_core(0x9010));
        symbols.update(0x9008, 0x40, Some("new".into()));
        assert_eq!([0x9010, 0x9048].map(|at| found(&mut symbols, at)), ["new [bpf] 0x8", ""]);
    }

    #[test]
    fn hidden_addresses_name_nothing() {
        assert_eq!(symbols(None).find(0x1210), None);
    }
}
