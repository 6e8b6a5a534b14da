//! Symbols of kernel code, from the kernel itself and from perf's records of BPF programs.

use std::collections::BTreeMap;
use std::ops::Range;

/// The module name of the kernel's own text, as perf writes it.
pub const CORE_KERNEL: &str = "[kernel.kallsyms]";
const BPF: &str = "[bpf]";
const MAX_CORE_BYTES: u64 = 512 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct KernelModule {
    /// The name in brackets, as the kernel prints it after a symbol.
    pub name: String,
    pub addresses: Range<u64>,
}

/// What is at a kernel address.
#[derive(Debug, PartialEq)]
pub struct KernelSymbol {
    pub module: String,
    /// The offset within the module, which does not give away where the kernel was loaded.
    pub offset: u64,
    pub name: Option<String>,
    /// True for a BPF program that was there at the time of the lookup, if no record says when it
    /// was loaded. A record may still show that it came after the sample.
    pub is_provisional: bool,
}

pub struct KernelSymbols {
    /// The part of the kernel's own text that lookups have met, or `None` if addresses are hidden.
    core: Option<Range<u64>>,
    /// An address in a module that is not in this list gets no symbol.
    pub modules: Vec<KernelModule>,
    /// Maps the start of each BPF program that was loaded during the recording to its end and name.
    bpf_programs: BTreeMap<u64, (u64, String)>,
    /// The same for each function of the kernel's own text that a lookup has found.
    core_functions: BTreeMap<u64, (u64, String)>,
}

impl KernelSymbols {
    /// `text_start` is `None` if the kernel hides its addresses.
    pub fn new(text_start: Option<u64>, modules: Vec<KernelModule>) -> Self {
        let (bpf_programs, core_functions) = Default::default();
        Self { core: text_start.map(|start| start..start), modules, bpf_programs, core_functions }
    }

    /// Whether the address is known to be in the kernel's own text, whose symbols never change.
    pub fn is_core(&self, address: u64) -> bool {
        self.core.as_ref().is_some_and(|core| core.contains(&address))
    }

    pub fn are_hidden(&self) -> bool {
        self.core.is_none()
    }

    /// Records that code of this name was loaded, or without a name, that code was unloaded.
    pub fn replace_code(&mut self, start: u64, length: u64, name: Option<String>) {
        let end = start.saturating_add(length);
        while let Some((&old_start, (old_end, _))) = self.bpf_programs.range(..end).next_back()
            && *old_end > start
        {
            self.bpf_programs.remove(&old_start);
        }
        self.bpf_programs.extend(name.map(|name| (start, (end, name))));
    }

    /// `look_up` is [`crate::Host::kernel_symbol`]. Returns `None` if the kernel knows no symbol
    /// there, and the frame is then counted as unsymbolized.
    pub fn find(
        &mut self,
        address: u64,
        look_up: impl FnOnce(u64) -> Option<String>,
    ) -> Option<KernelSymbol> {
        let core = self.core.as_mut()?;
        let known = |functions: &BTreeMap<u64, (u64, String)>, module: &str, base: Option<u64>| {
            let (start, (_, name)) =
                functions.range(..=address).next_back().filter(|(_, (end, _))| address < *end)?;
            let (offset, name) = (address - base.unwrap_or(*start), Some(name.clone()));
            Some(KernelSymbol { module: module.into(), offset, name, is_provisional: false })
        };
        let found = known(&self.bpf_programs, BPF, None)
            .or_else(|| known(&self.core_functions, CORE_KERNEL, Some(core.start)));
        if found.is_some() {
            return found;
        }
        let text = look_up(address)?;
        let (name, rest) = text.split_once("+0x")?;
        let (offset_in_function, size) = rest.split(' ').next()?.split_once("/0x")?;
        let [offset_in_function, size] =
            [offset_in_function, size].map(|number| u64::from_str_radix(number, 16).ok());
        let (offset_in_function, size) = (offset_in_function?, size?);
        let (module, offset) = match rest.split_once(' ').map(|(_, module)| module) {
            Some(name) if !name.starts_with("[__builtin__") => {
                let holds = |module: &&KernelModule| {
                    module.name == name && module.addresses.contains(&address)
                };
                (name, address - self.modules.iter().find(holds)?.addresses.start)
            }
            None if !is_bpf(name) && address.wrapping_sub(core.start) < MAX_CORE_BYTES => {
                let start = address.wrapping_sub(offset_in_function);
                let end = start.saturating_add(size);
                core.end = core.end.max(address + 1);
                // A copy of kallsyms gives no sizes.
                if size > 0 && is_function(name) {
                    self.core_functions.insert(start, (end, name.into()));
                    core.end = core.end.max(end);
                }
                (CORE_KERNEL, address - core.start)
            }
            // The trampolines of ftrace and kprobes have a module name such as `[__builtin__ftrace]`.
            builtin => (builtin.unwrap_or(BPF), offset_in_function),
        };
        let name = is_function(name).then(|| name.to_owned());
        Some(KernelSymbol { module: module.into(), offset, name, is_provisional: module == BPF })
    }
}

/// The kernel calls a BPF program `bpf_prog_` and its tag, and a BPF trampoline by a number.
fn is_bpf(name: &str) -> bool {
    let tag = name.strip_prefix("bpf_prog_").and_then(|rest| rest.get(..16));
    tag.is_some_and(|tag| u64::from_str_radix(tag, 16).is_ok())
        || name.strip_prefix("bpf_trampoline_").is_some_and(|id| id.starts_with(char::is_numeric))
        || name.starts_with("bpf__")
        || name == "bpf_dispatcher_xdp"
}

/// The kernel also has symbols for the padding before a function and for the ends of sections.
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

    fn look_up(address: u64) -> Option<String> {
        let text = match address {
            0x11f8 => "__pfx_vfs_read+0x8/0x10",
            0x1210 => "vfs_read+0x10/0x100",
            0x5010 => "nvme_irq+0x4/0x40 [nvme]",
            0x6010 => "ovl_open+0x4/0x40 [overlay]",
            0x9010 => "bpf_prog_0123456789abcdef_old+0x10/0x80",
            _ => "0x9048",
        };
        Some(text.to_owned())
    }

    fn symbols(text_start: Option<u64>) -> KernelSymbols {
        let nvme = KernelModule { name: "[nvme]".into(), addresses: 0x5000..0x5100 };
        KernelSymbols::new(text_start, vec![nvme])
    }

    fn found(symbols: &mut KernelSymbols, address: u64) -> String {
        match symbols.find(address, look_up) {
            Some(KernelSymbol { module, offset, name: Some(name), .. }) => {
                format!("{name} {module} {offset:#x}")
            }
            _ => String::new(),
        }
    }

    #[test]
    fn an_address_gets_its_own_functions_name_or_none() {
        let mut symbols = symbols(Some(0x1000));
        assert_eq!(found(&mut symbols, 0x1210), "vfs_read [kernel.kallsyms] 0x210");
        assert_eq!(found(&mut symbols, 0x5010), "nvme_irq [nvme] 0x10");
        assert_eq!([0x11f8, 0x6010, 0x9048].map(|address| found(&mut symbols, address)), [""; 3]);
        assert!(symbols.is_core(0x1100) && !symbols.is_core(0x5010));
    }

    #[test]
    fn a_record_of_a_bpf_program_outweighs_what_is_there_now() {
        let mut symbols = symbols(Some(0x1000));
        assert!(symbols.find(0x9010, look_up).unwrap().is_provisional && !symbols.is_core(0x9010));
        symbols.replace_code(0x9008, 0x40, Some("new".into()));
        let names = [0x9010, 0x9048].map(|address| found(&mut symbols, address));
        assert_eq!(names, ["new [bpf] 0x8", ""]);
    }

    #[test]
    fn hidden_addresses_get_no_symbols() {
        assert_eq!(symbols(None).find(0x1210, look_up), None);
    }
}
