//! The symbols of the kernel that perf ran on: perf's copy of its `kallsyms`, or the running kernel's if that is the
//! same build.

use std::io::Read;
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use bpfprof_pipeline::kernel::{CORE_KERNEL, KernelModule};

use super::records::{Header, KernelMmap};
use crate::capture::Kallsyms;
use crate::os::files::{open_path_as_user, reopen_regular};

pub const ADVICE: &str = "the kernel's symbols were not found, so its frames have no names and interrupts do not stand apart; record as root, and read the file as root on the same kernel, or unpack the output of `perf archive` into a folder and give that as --debug-dir";
const MAX_KALLSYMS_BYTES: u64 = 256 << 20;

pub struct RecordedKernel {
    symbols: Kallsyms,
    text: Range<u64>,
    /// What is added to a recorded address to get that in `symbols`, which may be of another boot.
    slide: u64,
    pub modules: Vec<KernelModule>,
}

impl RecordedKernel {
    /// Returns `None` if the symbols of that very build cannot be had.
    pub fn find(header: &Header, mappings: &[KernelMmap], folders: &[PathBuf]) -> Option<Self> {
        let core = mappings
            .iter()
            .find(|mapping| header.sees_kernel && mapping.name.starts_with(CORE_KERNEL))?;
        let is_running = match hex::decode(&core.build_id).ok()? {
            id if id.is_empty() => header.is_of_this_kernel(),
            id => std::fs::read("/sys/kernel/notes")
                .is_ok_and(|notes| memchr::memmem::find(&notes, &id).is_some()),
        };
        let in_cache = core
            .build_id
            .split_at_checked(2)
            .map(|(first, rest)| format!(".build-id/{first}/{rest}/kallsyms"));
        let mut copies = folders.iter().filter_map(|folder| Some(folder.join(in_cache.as_ref()?)));
        let from = |path: PathBuf| Self::from_list(&read(&path)?, core, mappings);
        // The kernel is slow to print its list, so that is read only if a copy lacks a module of this boot.
        match copies.find_map(from) {
            Some(copy) if copy.modules.len() + 1 >= mappings.len() => Some(copy),
            copy => is_running.then(|| from("/proc/kallsyms".into())).flatten().or(copy),
        }
    }

    fn from_list(list: &str, core: &KernelMmap, mappings: &[KernelMmap]) -> Option<Self> {
        let reference = core.name.strip_prefix(CORE_KERNEL)?;
        let line = list.lines().find(|line| line.rsplit(' ').next() == Some(reference))?;
        let listed = u64::from_str_radix(line.split(' ').next()?, 16).ok()?;
        // An address is 0 where it was hidden from whoever read it.
        if listed == 0 || core.symbol_address == 0 {
            return None;
        }
        let (symbols, slide) =
            (Kallsyms::parse(list.as_bytes()), listed.wrapping_sub(core.symbol_address));
        // A module can be loaded anywhere, so the list serves it only if it has the module at the same address.
        let module = |mapping: &KernelMmap| {
            let name = module_name(&mapping.name);
            let is_same = slide == 0
                && symbols.look_up(mapping.start)?.ends_with(&format!("+0x0/0x0 {name}"));
            is_same.then_some(KernelModule { name, addresses: mapping.start..mapping.end })
        };
        let modules = mappings.iter().filter_map(module).collect();
        Some(Self { symbols, text: core.start..core.end, slide, modules })
    }

    pub fn text_start(&self) -> u64 {
        self.text.start
    }

    /// Implements [`bpfprof_pipeline::Host::kernel_symbol`].
    pub fn look_up(&self, address: u64) -> Option<String> {
        let is_in_module = || self.modules.iter().any(|module| module.addresses.contains(&address));
        (self.text.contains(&address) || is_in_module())
            .then(|| self.symbols.look_up(address.wrapping_add(self.slide)))?
    }
}

/// A list that cannot be read is passed over.
fn read(path: &Path) -> Option<String> {
    let (file, mut list) =
        (reopen_regular(open_path_as_user(path).ok()?.as_fd()).ok()?, String::new());
    file.take(MAX_KALLSYMS_BYTES).read_to_string(&mut list).ok().map(|_| list)
}

/// Returns a module's name as the kernel prints it, given its path or that name.
fn module_name(path: &str) -> String {
    let file = path.rsplit('/').next().unwrap_or_default();
    format!(
        "[{}]",
        file.split(".ko").next().unwrap_or_default().trim_matches(['[', ']']).replace('-', "_")
    )
}

#[test]
fn a_list_of_another_boot_serves_the_kernels_own_text_and_no_module() {
    let list = "1000 T _text\n1200 t vfs_read\n5000 t nvme_irq\t[nvme_core]\n";
    let names = |base: u64| {
        let mapping = |name: &str, start: u64| KernelMmap {
            start,
            end: start + 0x800,
            name: name.into(),
            symbol_address: start,
            build_id: String::new(),
        };
        let mappings =
            [mapping("[kernel.kallsyms]_text", base), mapping("/lib/nvme-core.ko.xz", 0x5000)];
        let kernel = RecordedKernel::from_list(list, &mappings[0], &mappings).unwrap();
        [base + 0x210, 0x5008, base + 0x900]
            .map(|address| kernel.look_up(address).unwrap_or_default())
    };
    assert_eq!(names(0x1000), ["vfs_read+0x10/0x0", "nvme_irq+0x8/0x0 [nvme_core]", ""]);
    assert_eq!(names(0x3000), ["vfs_read+0x10/0x0", "", ""]);
}
