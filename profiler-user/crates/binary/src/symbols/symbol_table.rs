//! `.symtab` and `.dynsym`, through blazesym.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicI32, Ordering};

use blazesym::helper::ElfResolver;
use blazesym::symbolize::{FindSymOpts, Symbolize};
use bpfprof_profile::demangle::is_mangled;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use rustc_hash::FxHashMap;

use crate::image::Image;

/// At most this many symbols without a size are skipped in search of the function around them.
const MAX_LABELS: usize = 64;

static BEING_OPENED: AtomicI32 = AtomicI32::new(-1);

/// blazesym opens files only by path. While it does, this returns the descriptor that the path stands
/// for, so that the sandbox can answer the `open` with a copy. It may be called in a signal handler.
pub fn file_being_opened() -> Option<RawFd> {
    Some(BEING_OPENED.load(Ordering::SeqCst)).filter(|file| *file >= 0)
}

pub struct SymbolTable {
    resolver: ElfResolver,
    /// The address at which the last section ends. A symbol that reaches further is damaged.
    end: u64,
    /// For each function with several aliases, by its address, the name that its callers write.
    public_names: FxHashMap<u64, String>,
}

impl SymbolTable {
    /// blazesym is built without DWARF, so it follows no link to another file. If the table cannot
    /// be read, the file's addresses are counted as unsymbolized.
    pub fn open(image: &Image) -> Option<Self> {
        let descriptor = image.descriptor().ok()?;
        let file = descriptor.as_raw_fd();
        BEING_OPENED.store(file, Ordering::SeqCst);
        let resolver = ElfResolver::open(format!("/proc/self/fd/{file}"));
        BEING_OPENED.store(-1, Ordering::SeqCst);
        let resolver = resolver.ok()?;
        let elf = image.elf()?;
        let end = elf
            .sections()
            .filter(|section| section.address() != 0)
            .map(|section| section.address().saturating_add(section.size()))
            .max()?;
        Some(Self { resolver, end, public_names: public_names(&elf) })
    }

    /// Returns a symbol without a size that is exactly at `address`, such as a signal trampoline.
    pub fn label(&self, address: u64) -> Option<&str> {
        self.label_between(address, address)
    }

    /// Returns a symbol without a size that is at `start`, unless another follows it by `address`.
    pub fn label_between(&self, start: u64, address: u64) -> Option<&str> {
        let symbol = self.resolver.find_sym(address, &FindSymOpts::Basic).ok()?.ok()?;
        Some(self.public_names.get(&start).map_or(symbol.name, String::as_str)).filter(|name| {
            symbol.addr == start
                && (start == address || symbol.size.is_none())
                && !name.is_empty()
                && !name.starts_with('$')
        })
    }

    /// Returns the symbol whose extent holds `address`. A symbol without a size has no extent.
    pub fn find(&self, address: u64) -> Option<&str> {
        let (name, extent) = self.with_extent(address)?;
        Some(self.public_names.get(&extent.start).map_or(name, String::as_str))
    }

    /// Returns a symbol and its addresses. A lookup that fails is counted like one that finds nothing.
    pub fn with_extent(&self, address: u64) -> Option<(&str, std::ops::Range<u64>)> {
        let mut probe = address;
        for _ in 0..MAX_LABELS {
            let symbol = self.resolver.find_sym(probe, &FindSymOpts::Basic).ok()?.ok()?;
            match symbol.size {
                Some(size) if symbol.addr.saturating_add(size as u64) > self.end => return None,
                Some(size) if address - symbol.addr >= size as u64 => return None,
                Some(size) => return Some((symbol.name, symbol.addr..symbol.addr + size as u64)),
                None => probe = symbol.addr.checked_sub(1)?,
            }
        }
        None
    }
}

/// Picks the public alias of each function. C libraries export `read` as `__read` and `__libc_read`
/// too, and have yet other names for it internally.
fn public_names(elf: &object::File) -> FxHashMap<u64, String> {
    const MAX_SYMBOLS: usize = 20_000;
    let mut best = FxHashMap::<u64, &str>::default();
    let exported =
        if elf.dynamic_symbol_table().is_some() { elf.dynamic_symbols() } else { elf.symbols() };
    let rank = |name: &str| (name.len() - name.trim_start_matches('_').len(), name.len());
    for symbol in exported.take(MAX_SYMBOLS) {
        if symbol.kind() == SymbolKind::Text && symbol.is_global() && symbol.address() != 0
            && let Ok(name) = symbol.name()
            // A mangled name has no better alias.
            && !name.is_empty() && !is_mangled(name)
        {
            let known = best.entry(symbol.address()).or_insert(name);
            if rank(name) < rank(known) {
                *known = name;
            }
        }
    }
    best.into_iter().map(|(address, name)| (address, name.to_owned())).collect()
}
