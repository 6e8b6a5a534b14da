//! Reads a HotSpot JVM's flags from its memory. The command line is not enough, because flags also come
//! from variables, from files and from a program that embeds the JVM.

use super::structs::VmStructs;
use crate::attach::RuntimeFlags;
use crate::inspect::MappedBinary;

const MAX_FLAGS: u64 = 4096;

/// Returns whether each flag's first byte is set, which for a boolean flag is its value. Returns
/// `None` if the process is not HotSpot or its memory cannot be read, and then it is not signalled.
pub fn read(binary: &mut MappedBinary) -> Option<RuntimeFlags> {
    let structs = VmStructs::read(binary)?;
    let first: u64 = structs.value(binary, 0, "JVMFlag::flags")?;
    let count: u64 = structs.value(binary, 0, "JVMFlag::numFlags")?;
    let read_flag = |index: u64| {
        let flag = first.wrapping_add(index.wrapping_mul(structs.size("JVMFlag")?));
        let name = structs.value(binary, flag, "JVMFlag::_name")?;
        let value = structs.value(binary, flag, "JVMFlag::_addr")?;
        Some((binary.literal(name)?, binary.read_absolute::<u8>(value)? != 0))
    };
    Some((0..count.min(MAX_FLAGS)).filter_map(read_flag).collect())
}
