//! Links and loads functions of the BPF object as programs, when they are first needed.
//!
//! aya's loader links all the programs of an object at once and keeps them, which for the runtimes' programs
//! would be more memory than the rest of a short recording takes. This makes the same calls for a few of them.

use std::collections::HashMap;
use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, bail};
use aya::Ebpf;
use aya::maps::Map;
use aya_obj::{Object, Program, ProgramSection};

use super::loading;
use super::syscall::{self, ProgramKind};

const VERIFIER_LOG_BYTES: usize = 16 << 20;

pub struct Linker {
    object: &'static [u8],
    /// The maps that aya has made for the object, by name.
    maps: HashMap<String, OwnedFd>,
}

impl Linker {
    /// No map may have been taken from `ebpf` yet.
    pub fn new(object: &'static [u8], ebpf: &Ebpf) -> Result<Self> {
        let mut maps = HashMap::new();
        for (name, map) in ebpf.maps() {
            let (Map::Array(data)
            | Map::ArrayOfMaps(data)
            | Map::HashMap(data)
            | Map::HashOfMaps(data)
            | Map::LruHashMap(data)
            | Map::PerCpuArray(data)
            | Map::PerCpuHashMap(data)
            | Map::PerfEventArray(data)
            | Map::ProgramArray(data)
            | Map::RingBuf(data)) = map
            else {
                bail!("the BPF map {name} is of an unexpected type");
            };
            maps.insert(name.to_owned(), data.fd().as_fd().try_clone_to_owned()?);
        }
        Ok(Self { object, maps })
    }

    pub fn map(&self, name: &str) -> Result<BorrowedFd<'_>> {
        Ok(self.maps.get(name).with_context(|| format!("no map {name}"))?.as_fd())
    }

    /// Loads each function as a program of its kind.
    pub fn load(&self, functions: &[(&str, ProgramKind)]) -> Result<Vec<OwnedFd>> {
        if functions.is_empty() {
            return Ok(Vec::new());
        }
        let mut object = Object::parse(self.object)?;
        let features = aya::features();
        let btf_features = features.btf().context("the kernel cannot load BTF")?;
        let btf = object.fixup_and_sanitize_btf(btf_features)?.context("the object has no BTF")?;
        let btf = syscall::load_btf(&btf.to_bytes())?;

        object.programs.clear();
        for (name, _) in functions {
            let found = object.functions.iter_mut().find(|(_, function)| function.name == *name);
            let (&(section_index, address), entry) = found.context("no such function")?;
            entry.func_info.func_info.iter_mut().for_each(|info| info.insn_off = 0);
            let (license, section) = (object.license.clone(), ProgramSection::PerfEvent);
            let program =
                Program { license, kernel_version: None, section, section_index, address };
            object.programs.insert(name.to_string(), program);
        }
        let sections = object.functions.keys().map(|(section, _)| *section).collect();
        let definitions = std::mem::take(&mut object.maps);
        let maps = definitions.iter().filter_map(|(name, definition)| {
            Some((name.as_str(), self.maps.get(name)?.as_raw_fd(), definition))
        });
        object.relocate_maps(maps, &sections)?;
        object.relocate_calls(&sections)?;
        object.sanitize_functions(features);

        let load_one = |&(name, kind): &(&str, ProgramKind)| {
            let (function, license) =
                (&object.functions[&object.programs[name].function_key()], &object.license);
            let load =
                |log: &mut [u8]| syscall::load_program(kind, function, license, btf.as_fd(), log);
            load(&mut []).map_err(|error| {
                let mut log =
                    vec![0; VERIFIER_LOG_BYTES * usize::from(log::log_enabled!(log::Level::Debug))];
                // This fails again, and says why.
                let _ = load(&mut log);
                let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
                loading::refused_with_log(&error, &log.to_string_lossy())
            })
        };
        functions.iter().map(load_one).collect()
    }
}
