//! Reads the `gHotSpotVM*` tables, in which `libjvm.so` describes its structs for debuggers.

use std::collections::HashMap;

use crate::inspect::MappedBinary;

/// No more entries than this are read from any one table.
const MAX_ENTRIES: u64 = 4096;
const MAX_ENTRY_WORDS: u64 = 16;

/// The names are those of the source, as in `CodeBlob::_size`.
pub struct VmStructs {
    /// The offset of each member, or the address of a static one.
    members: HashMap<String, u64>,
    sizes: HashMap<String, u64>,
}

/// Returns, for each entry of a table, the words in the wanted columns. `table` is `Struct` or `Type`, and
/// the first column must be one that is null only in the last entry.
fn entries<const N: usize>(
    binary: &mut MappedBinary,
    table: &str,
    columns: [&str; N],
) -> Option<Vec<[u64; N]>> {
    let mut variable = |suffix: &str| {
        let [address, _] = binary.symbol(&format!("gHotSpotVM{table}{suffix}"))?;
        binary.read::<u64>(address)
    };
    let (first, words) = (variable("s")?, variable("EntryArrayStride")? / 8);
    let columns = columns.map(|column| variable(&format!("Entry{column}Offset")));
    let mut entry = vec![0u64; Some(words).filter(|words| *words <= MAX_ENTRY_WORDS)? as usize];
    let mut found = Vec::new();
    for index in 0..MAX_ENTRIES {
        let address = first.wrapping_add(8 * words * index);
        // An entry that cannot be read is left out, and whoever needs it fails.
        if binary.memory().read(address, bytemuck::cast_slice_mut(&mut entry)).is_none() {
            continue;
        }
        let mut values = [0; N];
        for (value, column) in values.iter_mut().zip(columns) {
            *value = *entry.get(column? as usize / 8)?;
        }
        if values[0] == 0 {
            break;
        }
        found.push(values);
    }
    Some(found)
}

impl VmStructs {
    /// Returns `None` until the dynamic linker has filled the tables in.
    pub fn read(binary: &mut MappedBinary) -> Option<Self> {
        let members = entries(binary, "Struct", ["TypeName", "FieldName", "Offset", "Address"])?;
        let types = entries(binary, "Type", ["TypeName", "Size"])?;
        let member = |[owner, name, offset, address]: [u64; 4]| {
            let name = format!("{}::{}", binary.literal(owner)?, binary.literal(name)?);
            Some((name, if address == 0 { offset } else { address }))
        };
        let size = |[name, size]: [u64; 2]| Some((binary.literal(name)?, size));
        Some(Self {
            members: members.into_iter().filter_map(member).collect(),
            sizes: types.into_iter().filter_map(size).collect(),
        })
        .filter(|structs| !structs.members.is_empty())
    }

    /// Returns the offset or the address of the first of these members that this version has. The names are
    /// separated by spaces.
    pub fn member(&self, names: &str) -> Option<u64> {
        names.split(' ').find_map(|name| self.members.get(name).copied())
    }

    pub fn size(&self, name: &str) -> Option<u64> {
        self.sizes.get(name).copied()
    }

    /// Reads a member of the struct at `base`, which is 0 for a static member.
    pub fn value<T: bytemuck::Pod>(
        &self,
        binary: &mut MappedBinary,
        base: u64,
        names: &str,
    ) -> Option<T> {
        binary.read_absolute(base.wrapping_add(self.member(names)?))
    }
}
