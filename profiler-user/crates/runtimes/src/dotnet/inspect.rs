//! Works out what the walk of .NET needs. From version 9 the runtime describes its structs in JSON, and from 10 that
//! has the members that we read. An offset that is wrong leads to no DLL, or to a type without the method.

use bytemuck::Zeroable;
use profiler_ebpf::abi::RuntimeInstance;
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::Block;
use profiler_ebpf::unwind::runtimes::clr::code_map::Section;
use profiler_ebpf::unwind::runtimes::clr::{self, Layout, Offsets};
use serde_json::Value;

use crate::inspect::{MappedBinary, Recognized, Walkable};
use crate::script::table_bytes;

const VERSIONS: std::ops::RangeInclusive<u16> = 8..=10;

pub fn inspect(binary: &mut MappedBinary) -> Option<Recognized> {
    let [variables, _] = binary.exported("g_dacTable")?;
    let (major, version) = version(&binary.text_after("@(#)Version ").unwrap_or_default());
    let walk = match binary
        .section_extent(".text")
        .filter(|_| VERSIONS.contains(&major) && !binary.is_arm64())
    {
        Some([code, _]) => {
            layout(binary, variables, major).unwrap_or(Walkable::NotYet).map(|layout| {
                let mut found = RuntimeInstance { walker: clr::ID, ..RuntimeInstance::default() };
                found.ranges[0] = [code, 0];
                found.with_layout(layout)
            })
        }
        None => Walkable::Never,
    };
    Some(Recognized { version, walk })
}

/// The third number of a file's version is that of its patch, followed by two digits of the year.
fn version(text: &str) -> (u16, String) {
    let numbers =
        Vec::from_iter(text.split(['.', ' ']).map_while(|number| number.parse::<u16>().ok()));
    match numbers[..] {
        [major, minor, build, ..] => (major, format!("{major}.{minor}.{}", build / 100)),
        _ => (0, "of an unknown version".into()),
    }
}

/// Returns `None` until the runtime has some code.
fn layout(binary: &mut MappedBinary, variables: u64, major: u16) -> Option<Walkable<Layout>> {
    let descriptor = if major == 8 { Value::Null } else { descriptor(binary)? };
    let Some(at) = offsets(&descriptor["types"], major) else { return Some(Walkable::Never) };
    // The table of variables for debuggers starts with the map.
    let layout = Layout { code_map: binary.read(variables)?, at };
    let mut memory = binary.memory();
    let address = first_code(&layout, &mut memory)?;
    let section = Section::find(&layout, address, &mut Block::zeroed(), &mut memory);
    Some(if section.is_some_and(|section| section.holds(address)) {
        Walkable::Yes(layout)
    } else {
        Walkable::Never
    })
}

fn descriptor(binary: &mut MappedBinary) -> Option<Value> {
    // The struct has a magic number, flags, the size of the JSON and its address.
    let [_, sizes, text]: [u64; 3] =
        binary.read(binary.symbol("DotNetRuntimeContractDescriptor")?[0])?;
    let bytes = table_bytes(profiler_ebpf::abi::Span::new(text, sizes >> 32), binary.memory())?;
    serde_json::Deserializer::from_slice(&bytes).into_iter().next()?.ok()
}

/// Returns the lowest address in the map, by its first entry at each level.
fn first_code(layout: &Layout, memory: &mut impl Memory) -> Option<u64> {
    let mut next = layout.code_map;
    for _ in 0..5 {
        next = memory.read_value::<[u64; 256]>(next)?.into_iter().find(|entry| *entry != 0)? & !1;
    }
    memory.read_value(next.wrapping_add(layout.at.fragment_begin.into()))
}

/// A member that the descriptor does not have is where it is in version 8, or in 9.
fn offsets(types: &Value, major: u16) -> Option<Offsets> {
    let member = |class: &str, name: &str, defaults: [u64; 2]| {
        let described = &types[class][name];
        described
            .as_u64()
            .or(described[0].as_u64())
            .or(defaults.get(usize::from(major) - 8).copied())
    };
    let value_of = |name: &str| match name {
        "fragment_begin" => member("RangeSectionFragment", "RangeBegin", [8; 2]),
        "fragment_section" => member("RangeSectionFragment", "RangeSection", [24; 2]),
        "section_flags" => member("RangeSection", "Flags", [16; 2]),
        "section_module" => member("RangeSection", "R2RModule", [32; 2]),
        "section_heap" => member("RangeSection", "HeapList", [40; 2]),
        "heap_map_base" => member("CodeHeapListNode", "MapBase", [32; 2]),
        "heap_nibbles" => member("CodeHeapListNode", "HeaderMap", [40; 2]),
        "header_method" => member("RealCodeHeader", "MethodDesc", [24; 2]),
        "header_functions" => member("RealCodeHeader", "NumUnwindInfos", [32; 2]),
        "method_flags" => member("MethodDesc", "Flags", [6; 2]),
        "chunk_bytes" => member("MethodDescChunk", "!", [24; 2]),
        "chunk_tokens" => member("MethodDescChunk", "FlagsAndTokenRange", [18; 2]),
        "table_module" => member("MethodTable", "Module", [24; 2]),
        "table_canonical" => member("MethodTable", "EEClassOrCanonMT", [40; 2]),
        "dynamic_name" => member("DynamicMethodDesc", "MethodName", [24, 32]),
        "module_base" => member("Module", "Base", [272, 288]),
        "image_layout" => Some(if major == 8 { 120 } else { 0 }),
        "module_ready_to_run" => member("Module", "ReadyToRunInfo", [1152, 984]),
        "entry_points" => member("ReadyToRunInfo", "EntryPointToMethodDescMap", [432; 2]),
        "major_version" => Some(major.into()),
        _ => None,
    };
    Offsets::from_names(|name| value_of(name)?.try_into().ok())
}

#[test]
fn the_version_is_that_of_the_release() {
    assert_eq!(version("8.0.1525.16413 @Commit: 50c4cb9"), (8, "8.0.15".into()));
    assert_eq!(version("10.0.25.52411"), (10, "10.0.0".into()));
    assert_eq!(version("N/A").0, 0);
}
