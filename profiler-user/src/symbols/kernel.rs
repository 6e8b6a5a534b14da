//! Names of kernel code, from `/proc/kallsyms` and from perf's records of BPF programs.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};

use rustix::thread::CapabilitySet;

use crate::capture::host::{self, Obstacle};
use crate::target::procfs;

pub const CORE: &str = "[kernel.kallsyms]";

/// kallsyms gives no sizes, so a function ends where the next symbol starts. Outside the kernel's
/// own text and its modules there may be a gap before that, so a limit holds too.
const MAX_LOOSE_FUNCTION_BYTES: u64 = 64 << 10;

/// Where an address is. The offset does not give away where the kernel was loaded.
#[derive(Debug, PartialEq)]
pub struct Place<'a> {
    pub module: &'a str,
    pub offset: u64,
    pub name: Option<&'a str>,
}

struct Symbol {
    address: u64,
    /// A range of `names`. Empty for a symbol that only ends the one before it.
    name: (u32, u32),
    /// An index into `modules`.
    module: u32,
}

struct Module {
    name: String,
    /// `None` for BPF programs and the like, which are each on their own.
    range: Option<(u64, u64)>,
}

#[derive(Default)]
pub struct Symbols {
    sorted: Vec<Symbol>,
    names: String,
    modules: Vec<Module>,
    /// The kernel modules that were loaded when this was read.
    pub loaded: Vec<Loaded>,
    /// Code that came or went after kallsyms was read, by its start: its end, and its name.
    recent: BTreeMap<u64, (u64, Option<String>)>,
}

/// The same as [`Symbols::are_hidden`], without reading them all.
pub fn names_are_hidden() -> bool {
    let Ok(file) = std::fs::File::open("/proc/kallsyms") else { return true };
    let first_code =
        BufReader::new(file).lines().map_while(Result::ok).find(|line| line.contains(" T "));
    first_code.is_none_or(|line| line.trim_start_matches('0').starts_with(' '))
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
    pub fn read() -> Self {
        let Ok(file) = std::fs::File::open("/proc/kallsyms") else { return Self::default() };
        Self::parse(BufReader::with_capacity(64 << 10, file), loaded_modules())
    }

    fn parse(mut kallsyms: impl BufRead, loaded: Vec<Loaded>) -> Self {
        let mut symbols = Self { loaded, ..Self::default() };
        symbols.modules.push(Module { name: CORE.into(), range: None });
        let (mut line, mut text_start) = (String::new(), None);
        while kallsyms.read_line(&mut line).is_ok_and(|length| length > 0) {
            let mut fields = line.split_ascii_whitespace();
            let address = fields.next().and_then(|hex| u64::from_str_radix(hex, 16).ok());
            if let (Some(address), Some(kind), Some(name)) = (address, fields.next(), fields.next())
            {
                let is_code = matches!(kind, "t" | "T" | "w" | "W");
                if address == 0 && is_code {
                    return Self::default();
                }
                if matches!(name, "_text" | "_stext") {
                    text_start = text_start.or(Some(address));
                } else if name == "_etext" {
                    symbols.modules[0].range = text_start.map(|start| (start, address));
                }
                let module = fields.next().map_or(0, |name| symbols.module(name));
                symbols.add(address, if is_code && is_function(name) { name } else { "" }, module);
            }
            line.clear();
        }
        // Of the symbols at one address, the first that has a name is kept.
        symbols.sorted.sort_by_key(|symbol| (symbol.address, symbol.name.0 == symbol.name.1));
        symbols.sorted.dedup_by_key(|symbol| symbol.address);
        symbols
    }

    fn add(&mut self, address: u64, name: &str, module: u32) {
        let start = self.names.len() as u32;
        self.names.push_str(name);
        self.sorted.push(Symbol { address, name: (start, self.names.len() as u32), module });
    }

    fn module(&mut self, name: &str) -> u32 {
        let known = self.modules.iter().rposition(|module| module.name == name);
        known.unwrap_or_else(|| {
            let range = self.loaded.iter().find(|it| it.0 == name).map(|it| (it.1, it.2));
            self.modules.push(Module { name: name.into(), range });
            self.modules.len() - 1
        }) as u32
    }

    /// Whether the address is in the kernel's own text, whose names never change.
    pub fn is_core(&self, address: u64) -> bool {
        self.modules
            .first()
            .and_then(|core| core.range)
            .is_some_and(|(start, end)| (start..end).contains(&address))
    }

    /// Takes the place of `self`, keeping the exact extents that records gave.
    pub fn replace_with(&mut self, newer: Self) {
        *self = Self { recent: std::mem::take(&mut self.recent), ..newer };
    }

    pub fn are_hidden(&self) -> bool {
        self.sorted.is_empty()
    }

    /// If the names are hidden: why, and the way to bring them back.
    pub fn check(&self) -> Result<(), Obstacle> {
        let (why, fix) = match host::sysctl("kernel.kptr_restrict") {
            _ if !self.are_hidden() => return Ok(()),
            Some(2) => ("kernel.kptr_restrict is 2", "sudo sysctl kernel.kptr_restrict=1".into()),
            _ if !host::has(CapabilitySet::SYSLOG) => (
                "that takes CAP_SYSLOG",
                format!("use sudo, or {}", host::setcap_line(host::FOR_ALL_NAMES)),
            ),
            _ => (
                "/proc/kallsyms cannot be read",
                "boot a kernel built with CONFIG_KALLSYMS=y".into(),
            ),
        };
        Err(Obstacle::new(format!("kernel frames have no names: {why}"), fix))
    }

    /// Takes in that code came, with a name, or went.
    pub fn update(&mut self, start: u64, length: u64, name: Option<String>) {
        let end = start.saturating_add(length);
        while let Some((&old, _)) =
            self.recent.range(..end).next_back().filter(|(_, old)| old.0 > start)
        {
            self.recent.remove(&old);
        }
        let first = self.sorted.partition_point(|symbol| symbol.address < start);
        let replaced = self.sorted[first..].iter_mut().take_while(|symbol| symbol.address < end);
        replaced.for_each(|symbol| symbol.name = (0, 0));
        if name.is_some() {
            self.recent.insert(start, (end, name));
        }
    }

    pub fn find(&self, address: u64) -> Option<Place<'_>> {
        if let Some((start, (end, name))) = self.recent.range(..=address).next_back()
            && address < *end
        {
            return Some(Place { module: "[bpf]", offset: address - start, name: name.as_deref() });
        }
        let symbol =
            &self.sorted[self.sorted.partition_point(|it| it.address <= address).checked_sub(1)?];
        let module = &self.modules[symbol.module as usize];
        let name = Some(&self.names[symbol.name.0 as usize..symbol.name.1 as usize])
            .filter(|it| !it.is_empty());
        let loose = (symbol.address, symbol.address.saturating_add(MAX_LOOSE_FUNCTION_BYTES));
        let (start, end) = module.range.unwrap_or(loose);
        (start..end).contains(&address).then(|| Place {
            module: &module.name,
            offset: address - start,
            name,
        })
    }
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

    const KALLSYMS: &str = "\
1000 T _text
1100 T __irqentry_text_start
1100 T irq_entries_start
11f0 t __pfx_vfs_read
1200 T vfs_read
1300 T _etext
1400 D jiffies
5000 t nvme_irq\t[nvme]
9000 t bpf_prog_1_old\t[bpf]
";

    fn symbols() -> Symbols {
        Symbols::parse(KALLSYMS.as_bytes(), parse_modules("nvme 256 2 - Live 0x5000\n"))
    }

    fn name(symbols: &Symbols, address: u64) -> Option<&str> {
        symbols.find(address)?.name
    }

    #[test]
    fn an_address_gets_its_own_functions_name_or_none() {
        let symbols = symbols();
        assert_eq!(
            symbols.find(0x1210),
            Some(Place { module: CORE, offset: 0x210, name: Some("vfs_read") })
        );
        assert_eq!(
            symbols.find(0x5010),
            Some(Place { module: "[nvme]", offset: 0x10, name: Some("nvme_irq") })
        );
        assert_eq!(name(&symbols, 0x1100), Some("irq_entries_start"));
        for outside in [0xfff, 0x11f8, 0x1300, 0x1410, 0x5100, 0x9_0000] {
            assert_eq!(name(&symbols, outside), None, "{outside:#x}");
        }
    }

    #[test]
    fn a_bpf_program_has_its_name_only_while_it_is_loaded() {
        let mut symbols = symbols();
        assert_eq!(name(&symbols, 0x9010), Some("bpf_prog_1_old"));
        symbols.update(0x9000, 0x100, None);
        assert_eq!(name(&symbols, 0x9010), None);
        symbols.update(0x9008, 0x40, Some("bpf_prog_2_new".into()));
        assert_eq!(
            (name(&symbols, 0x9010), name(&symbols, 0x9048)),
            (Some("bpf_prog_2_new"), None)
        );
    }

    #[test]
    fn zeroed_addresses_name_nothing() {
        let symbols = Symbols::parse("0000 T _text\n0000 T vfs_read\n".as_bytes(), Vec::new());
        assert!(symbols.are_hidden() && symbols.find(0x1200).is_none());
    }
}
