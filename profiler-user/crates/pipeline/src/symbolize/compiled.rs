//! The locations in code that a runtime compiled, and that its own step in the walk has found.

use bpfprof_profile::{Function, Id, Interner, Line, List, Listing, Location, Module, ModuleKind};
use bpfprof_runtimes::CompiledCode;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::functions::FunctionKey;

/// One interval keeps no more machine code than this.
const MAX_KEPT_BYTES: usize = 32 << 20;
/// A process may compile without end, so the map from addresses to locations is emptied at this size.
const MAX_KEYS: usize = 1 << 18;

/// Where new locations go.
pub(super) struct Tables<'a> {
    pub modules: &'a mut List<Module>,
    pub functions: &'a mut Interner<Function>,
    pub locations: &'a mut List<Location>,
}

#[derive(Default)]
pub(super) struct CompiledLocations {
    /// Each instance of a runtime has a module, whose offsets are the addresses in its process.
    modules: FxHashMap<u64, Id<Module>>,
    locations: FxHashMap<(FunctionKey, u64), Id<Location>>,
    kept: FxHashSet<FunctionKey>,
    kept_bytes: usize,
}

impl CompiledLocations {
    /// Returns the location of an address in `code`, which is the compilation of `function`.
    pub fn location(
        &mut self,
        Tables { modules, functions, locations }: Tables,
        (key, address): (FunctionKey, u64),
        function: &Function,
        CompiledCode { start, inlined, code }: &CompiledCode,
    ) -> Id<Location> {
        if let Some(known) = self.locations.get(&(key, address)) {
            return *known;
        } else if self.locations.len() >= MAX_KEYS {
            self.locations.clear();
        }
        let module = *self.modules.entry(key.instance_sequence).or_insert_with_key(|sequence| {
            // The id keeps the code of two processes apart, also when their profiles are merged.
            let build_id = format!("{start:016x}{sequence:016x}");
            let (kind, path) = (ModuleKind::Jit, "[jit]".into());
            modules.push(Module { kind, path, build_id, ..Module::default() })
        });
        let bytes = code.len() + inlined.bytes();
        if !code.is_empty() && self.kept_bytes + bytes <= MAX_KEPT_BYTES && self.kept.insert(key) {
            self.kept_bytes += bytes;
            modules[module].listings.push(Listing {
                address: *start,
                full_name: function.full_name.clone(),
                code: code.clone(),
                inlined: inlined.clone(),
            });
        }
        let mut line = |(function, number): (&Function, u32)| Line {
            function: functions.intern(function.clone()),
            number,
        };
        let mut lines = Vec::from_iter(inlined.at(address.wrapping_sub(*start)).map(&mut line));
        if lines.is_empty() {
            lines.push(line((function, 0)));
        }
        let location = locations.push(Location {
            module: Some(module),
            offset: address,
            lines,
            function_start: 0,
        });
        self.locations.insert((key, address), location);
        location
    }
}
