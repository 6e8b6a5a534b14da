//! Works out what the walk of a JVM needs. Every offset comes from the process, except those of the
//! interpreter's frame, which it does not publish.

use profiler_ebpf::abi::RuntimeInstance;
use profiler_ebpf::unwind::runtimes::MAX_BLOCK_BYTES;
use profiler_ebpf::unwind::runtimes::hotspot::{self, Layout, MAX_HEAPS, Offsets};

use super::structs::VmStructs;
use crate::inspect::{MappedBinary, Recognized, Walkable};

/// The interpreter has about 300 codelets.
const MAX_CODELETS: usize = 1024;

pub fn inspect(binary: &mut MappedBinary) -> Option<Recognized> {
    binary.exported("gHotSpotVMStructs")?;
    let Some(structs) = VmStructs::read(binary) else {
        return Some(Recognized { version: String::new(), walk: Walkable::NotYet });
    };
    let release = structs.value(binary, 0, "Abstract_VM_Version::_s_vm_release");
    let release = release.and_then(|text| binary.literal(text)).unwrap_or_default();
    let (major, version) = version(&release, structs.member("CodeCache::_heap").is_some());
    let walk = match offsets(&structs, major, binary.is_arm64()) {
        Some(at) if major >= 8 => instance(binary, &structs, at).unwrap_or(Walkable::NotYet),
        _ => Walkable::Never,
    };
    Some(Recognized { version, walk })
}

/// Up to JDK 8, which has one code heap, HotSpot had numbers of its own: 25.472 is that of JDK 8u472.
fn version(release: &str, has_one_heap: bool) -> (u32, String) {
    let numbers = release.split(['+', '-']).next().unwrap_or_default();
    let (major, rest) = numbers.split_once('.').unwrap_or((numbers, ""));
    match major.parse().unwrap_or(0) {
        own @ 17.. if has_one_heap => (own - 17, format!("{}u{rest}", own - 17)),
        major => (major, numbers.chars().take(32).collect()),
    }
}

/// Returns `None` if a member that the walk needs is missing.
fn offsets(structs: &VmStructs, major: u32, is_arm64: bool) -> Option<Offsets> {
    let (blob, has) = (structs.size("HeapBlock")?, |name| structs.member(name).is_some());
    let in_blob = |names| blob.checked_add(structs.member(names)?);
    let value_of = |name: &str| match name {
        // Each heap says this of itself, once it exists.
        "segment_shift" => Some(0),
        "block_used" => structs.member("HeapBlock::Header::_used"),
        "blob" => Some(blob),
        "blob_bytes" => blob
            .checked_add(structs.size("nmethod")?)
            .filter(|bytes| *bytes <= MAX_BLOCK_BYTES as u64),
        "blob_name" => in_blob("CodeBlob::_name"),
        "blob_size" => in_blob("CodeBlob::_size"),
        "header_size" => in_blob("CodeBlob::_header_size"),
        "frame_size" => in_blob("CodeBlob::_frame_size"),
        "frame_complete" => in_blob("CodeBlob::_frame_complete_offset"),
        "code_begin" => in_blob("CodeBlob::_code_begin CodeBlob::_code_offset"),
        "has_pointers" => Some(has("CodeBlob::_code_begin").into()),
        "nmethod_bytes" => structs.size("nmethod"),
        "compile_id" => in_blob("nmethod::_compile_id"),
        "original_pc" => in_blob("nmethod::_orig_pc_offset"),
        "deopt_handler" => in_blob(DEOPT_HANDLER),
        "deopt_mh_handler" => in_blob(DEOPT_MH_HANDLER).or(in_blob(DEOPT_HANDLER)),
        "verified_entry" => match has("nmethod::_immutable_data") {
            true => in_blob("nmethod::_verified_entry_offset"),
            false => in_blob("nmethod::_verified_entry_point"),
        },
        "nmethod_method" => in_blob("nmethod::_method CompiledMethod::_method"),
        "scopes_pcs" => in_blob("nmethod::_scopes_pcs_offset"),
        "scopes_data" => in_blob("CompiledMethod::_scopes_data_begin nmethod::_scopes_data_offset"),
        "scopes_end" => in_blob("nmethod::_immutable_data_size nmethod::_dependencies_offset"),
        "metadata" => {
            in_blob("nmethod::_metadata_offset").or(has("CodeBlob::_mutable_data").then_some(0))
        }
        "immutable_data" => in_blob("nmethod::_immutable_data").or(Some(0)),
        "mutable_data" => in_blob("CodeBlob::_mutable_data").or(Some(0)),
        "data_offset" => in_blob("CodeBlob::_data_offset"),
        "relocation_size" => in_blob("CodeBlob::_relocation_size").or(Some(0)),
        "const_method" => structs.member("Method::_constMethod"),
        "const_method_bytes" => structs.size("ConstMethod"),
        "const_method_words" => structs.member("ConstMethod::_constMethod_size"),
        "method_flags" => structs.member("ConstMethod::_flags ConstMethod::_flags._flags"),
        "constants" => structs.member("ConstMethod::_constants"),
        "code_size" => structs.member("ConstMethod::_code_size"),
        "name_index" => structs.member("ConstMethod::_name_index"),
        "signature_index" => structs.member("ConstMethod::_signature_index"),
        "pool_bytes" => structs.size("ConstantPool"),
        "pool_holder" => structs.member("ConstantPool::_pool_holder"),
        "class_name" => structs.member("Klass::_name"),
        "source_in_class" => structs.member("InstanceKlass::_source_file_name_index").or(Some(0)),
        "source_in_pool" => structs
            .member("ConstantPool::_source_file_name_index")
            .or(has("InstanceKlass::_source_file_name_index").then_some(0)),
        "symbol_length" => structs.member("Symbol::_length"),
        "symbol_body" => structs.member("Symbol::_body"),
        // JDK 9 added the class's mirror to the interpreter's frame, with padding on arm64.
        "bcp_slot" => Some(if major == 8 { 7 } else { 8 + u64::from(is_arm64) }),
        // These are r13 as `pt_regs` numbers it, x13, and x19.
        "sender_sp_register" if !is_arm64 => Some(2),
        "sender_sp_register" => Some(if major < 20 { 13 } else { 19 }),
        "is_arm64" => Some(is_arm64.into()),
        "stubs_have_index" => Some((major == 8).into()),
        "skips_zero_bytes" => Some((major >= 20).into()),
        _ => None,
    };
    Offsets::from_names(|name| value_of(name)?.try_into().ok())
}

const DEOPT_HANDLER: &str = "nmethod::_deoptimize_offset CompiledMethod::_deopt_handler_begin nmethod::_deopt_handler_offset nmethod::_deopt_handler_entry_offset";
const DEOPT_MH_HANDLER: &str = "nmethod::_deoptimize_mh_offset CompiledMethod::_deopt_mh_handler_begin nmethod::_deopt_mh_handler_offset";

/// Returns `None` until the JVM has made its code cache, its call stub and its interpreter.
fn instance(
    binary: &mut MappedBinary,
    structs: &VmStructs,
    at: Offsets,
) -> Option<Walkable<RuntimeInstance>> {
    let mut pointer = |names| structs.value::<u64>(binary, 0, names).filter(|value| *value != 0);
    let call_stub_return = pointer("StubRoutines::_call_stub_return_address")?;
    let queue = pointer("AbstractInterpreter::_code")?;
    let [interpreter, method_entries] = interpreter(binary, structs, queue)?;
    let stub_list = binary.symbol("_ZN12StubCodeDesc5_listE");
    let stub_list = stub_list.map_or(0, |[address, _]| address.wrapping_add(binary.load_bias()));
    let mut layout = Layout {
        call_stub_return,
        interpreter,
        method_entries,
        stub_list,
        at,
        ..Layout::default()
    };

    let mut found = RuntimeInstance { walker: hotspot::ID, ..RuntimeInstance::default() };
    found.ranges[0] = [binary.symbol("JNI_CreateJavaVM")?[0], 0];
    let heaps = heaps(binary, structs)?;
    if heaps.len() > MAX_HEAPS {
        return Some(Walkable::Never);
    }
    for (index, heap) in heaps.into_iter().enumerate() {
        let mut bound = |space, bound| -> Option<u64> {
            structs.value(binary, heap.wrapping_add(structs.member(space)?), bound)
        };
        let start = bound("CodeHeap::_memory", "VirtualSpace::_low_boundary")?;
        let end = bound("CodeHeap::_memory", "VirtualSpace::_high_boundary")?;
        layout.segment_maps[index] = bound("CodeHeap::_segmap", "VirtualSpace::_low_boundary")?;
        layout.at.segment_shift = structs.value(binary, heap, "CodeHeap::_log2_segment_size")?;
        found.ranges[1 + index] = [start.wrapping_sub(binary.load_bias()), end.checked_sub(start)?];
    }
    let placed = RuntimeInstance { load_bias: binary.load_bias(), ..found };
    let is_generated = |address| (1..=MAX_HEAPS).any(|heap| placed.range_holds(heap, address));
    Some(match is_generated(call_stub_return) && is_generated(interpreter[0]) {
        true => Walkable::Yes(found.with_layout(layout)),
        false => Walkable::Never,
    })
}

/// Returns the address of each `CodeHeap`, and of one too many if there are more than a walk can have.
fn heaps(binary: &mut MappedBinary, structs: &VmStructs) -> Option<Vec<u64>> {
    if structs.member("CodeCache::_heap").is_some() {
        return Some(vec![structs.value(binary, 0, "CodeCache::_heap")?]);
    }
    let list = structs.value(binary, 0, "CodeCache::_heaps")?;
    let count: u32 =
        structs.value(binary, list, "GrowableArrayBase::_len GenericGrowableArray::_len")?;
    let first: u64 = structs.value(binary, list, "GrowableArray<int>::_data")?;
    let indexes = 0..u64::from(count).min(MAX_HEAPS as u64 + 1);
    indexes.map(|index| binary.read_absolute(first.wrapping_add(8 * index))).collect()
}

/// Returns the start and the size of the interpreter, and of its method entries. The interpreter is a queue of
/// codelets, and is finished once it has the one for deoptimization.
fn interpreter(
    binary: &mut MappedBinary,
    structs: &VmStructs,
    queue: u64,
) -> Option<[[u64; 2]; 2]> {
    let start: u64 = structs.value(binary, queue, "StubQueue::_stub_buffer")?;
    let used: u32 = structs.value(binary, queue, "StubQueue::_queue_end")?;
    let (mut offset, mut entries, mut is_finished) = (0, None, false);
    for _ in 0..MAX_CODELETS {
        if offset >= u64::from(used) {
            let [first, end] = entries.filter(|_| is_finished)?;
            return Some([[start, used.into()], [start.wrapping_add(first), end - first]]);
        }
        let codelet = start.wrapping_add(offset);
        let size: u32 = structs.value(binary, codelet, "InterpreterCodelet::_size")?;
        let description = structs.value(binary, codelet, "InterpreterCodelet::_description")?;
        let description = binary.literal(description).unwrap_or_default();
        if description.starts_with("method entry point") {
            entries.get_or_insert([offset; 2])[1] = offset + u64::from(size);
        }
        is_finished |= description == "deoptimization entry points";
        offset += u64::from(size);
    }
    None
}

#[test]
fn the_version_is_that_of_the_jdk() {
    assert_eq!(version("25.472-b08", true), (8, "8u472".into()));
    assert_eq!(version("25.0.2+10-LTS", false), (25, "25.0.2".into()));
    assert_eq!(version("27-ea+3", false), (27, "27".into()));
    assert_eq!(version("", false).0, 0);
}
