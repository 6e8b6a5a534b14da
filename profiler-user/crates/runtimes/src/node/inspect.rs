//! Works out what the walk of V8 needs, from the constants that it has for debuggers. Those leave a few offsets out,
//! so only the versions that Node's long-term releases have are accepted.

use std::collections::HashMap;

use profiler_ebpf::abi::RuntimeInstance;
use profiler_ebpf::unwind::runtimes::v8::{self, Layout, Offsets};

use crate::inspect::{MappedBinary, Recognized, Walkable};

/// The versions of V8 in Node 18, 20, 22, 24 and 26.
const VERSIONS: [[i32; 2]; 5] = [[10, 2], [11, 3], [12, 4], [13, 6], [14, 6]];

/// What the code takes for granted. A build that compresses its pointers has other values.
const ASSUMED: [(&str, i32); 14] = [
    ("SmiShiftSize", 31),
    ("off_fp_context", -8),
    ("off_fp_function", -16),
    ("off_fp_bytecode_array", -32),
    ("off_fp_bytecode_offset", -40),
    ("CodeKindFieldMask", 15),
    ("CodeKindFieldShift", 0),
    ("class_Map__instance_type__uint16_t", 12),
    ("class_FixedArray__data__uintptr_t", 16),
    ("class_String__length__int32_t", 12),
    ("class_SeqOneByteString__chars__char", 16),
    ("class_Script__source__Object", 8),
    ("class_Script__name__Object", 16),
    ("class_Script__line_ends__Object", 56),
];

pub fn inspect(binary: &mut MappedBinary) -> Option<Recognized> {
    let constants = binary.integers(Some("v8dbg_").filter(|prefix| binary.mentions(prefix))?);
    let part = |name| {
        let [address, _] = binary.symbol(&format!("_ZN2v88internal7Version6{name}_E"))?;
        Some(binary.constant(address).unwrap_or(0))
    };
    let own @ [major, minor] = [part("major")?, part("minor")?];
    let version = node_version(binary).unwrap_or_else(|| format!("with V8 {major}.{minor}"));
    let is_known = VERSIONS.contains(&own)
        && ASSUMED.iter().all(|(name, value)| constants.get(name) == Some(value));
    let walk = match offsets(&constants, major)
        .filter(|_| is_known)
        .zip(binary.symbol("_ZN2v82V810GetVersionEv"))
    {
        Some((at, [code, _])) => {
            let sizes = binary.symbol("_ZN2v88internal11interpreter9Bytecodes14kBytecodeSizesE");
            let mut found = RuntimeInstance { walker: v8::ID, ..RuntimeInstance::default() };
            found.ranges[0] = [code, 0];
            Walkable::Yes(
                found.with_layout(Layout { bytecode_sizes: sizes.unwrap_or_default(), at }),
            )
        }
        None => Walkable::Never,
    };
    Some(Recognized { version, walk })
}

/// The function for add-ons returns the address of a constant, which starts with the three numbers.
fn node_version(binary: &MappedBinary) -> Option<String> {
    let addresses = binary.addresses_in(binary.symbol("napi_get_node_version")?);
    addresses.into_iter().find_map(|address| match binary.constant::<[u32; 3]>(address)? {
        [major @ 1..100, minor @ ..100, patch @ ..100] => Some(format!("{major}.{minor}.{patch}")),
        _ => None,
    })
}

/// Returns `None` if a constant that the walk needs is missing.
fn offsets(constants: &HashMap<&str, i32>, major: i32) -> Option<Offsets> {
    let constant = |name: &str| constants.get(name).copied();
    // The name of a member or of a class is followed by that of its type.
    let typed = |start: String| {
        constants.iter().find(|(name, _)| name.starts_with(&start)).map(|(_, value)| *value)
    };
    let member = |name: &str| typed(format!("class_{name}__"));
    let instance_type = |class: &str| typed(format!("type_{class}__"));
    let by_version = |values: [i32; 3]| Some(values[(major - 10).clamp(0, 2) as usize]);
    let deopt = |name: &str, in_node_18| {
        constant(&format!("DeoptimizationData{name}Index")).or((major == 10).then_some(in_node_18))
    };
    let value_of = |name: &str| match name {
        "function_shared" => member("JSFunction__shared"),
        "shared_data" => Some(8),
        "shared_name" => member("SharedFunctionInfo__name_or_scope_info"),
        "shared_script" => member("SharedFunctionInfo__script")
            .or(member("SharedFunctionInfo__script_or_debug_info")),
        "shared_literal_id" => Some(member("SharedFunctionInfo__flags")? + 4),
        "shared_in_wrapper" => member("SharedFunctionInfoWrapper__shared_info").or(Some(0)),
        "stream_instructions" => {
            member("InstructionStream__instruction_start").or(member("Code__instruction_start"))
        }
        "stream_code" => by_version([0, 8, 8]),
        "code_flags" => member("Code__flags").or((major == 11).then_some(48)),
        "code_size" => member("Code__instruction_size").or((major == 11).then_some(56)),
        "code_data" => by_version([16, 16, 8]),
        "code_positions" => by_version([24, 24, 16]),
        // Only in Node 22 does a regular expression lead to its code through a wrapper.
        "code_wrapper" => member("Code__wrapper").filter(|_| major == 12).or(Some(0)),
        "bytecode_start" => member("BytecodeArray__data"),
        "bytecode_positions" => by_version([32, 32, 24]),
        "scope_variables" => constant("scopeinfo_idx_first_vars"),
        "regexp_source" => member("RegExpData__source").or(Some(24)),
        "regexp_code" => {
            Some(member("IrRegExpData__capture_name_map").map_or(40, |next| next - 16))
        }
        "deopt_literals" => deopt("LiteralArray", 2),
        "deopt_shared" => deopt("SharedFunctionInfo", 6).or(deopt("WrappedSharedFunctionInfo", 6)),
        "deopt_inlining" => deopt("InliningPositions", 7),
        "script_type" => instance_type("Script"),
        "shared_type" => instance_type("SharedFunctionInfo"),
        "scope_type" => instance_type("ScopeInfo"),
        "stream_type" => instance_type("InstructionStream").or(instance_type("Code")),
        "code_type" => instance_type("Code"),
        "bytecode_type" => instance_type("BytecodeArray"),
        "byte_array_type" => instance_type("TrustedByteArray").or(instance_type("ByteArray")),
        "interpreter_data_type" => instance_type("InterpreterData"),
        "regexp_kind" => Some(if major < 14 { 3 } else { 4 }),
        "baseline_kind" => constant("CodeKindBaseline"),
        "wasm_frame" => constant("frametype_WasmFrame"),
        "wasm_exit_frame" => constant("frametype_WasmExitFrame"),
        "wasm_to_js_frame" => constant("frametype_WasmToJsFrame"),
        "has_breakable_positions" => Some((major >= 14).into()),
        _ => None,
    };
    Offsets::from_names(|name| value_of(name)?.try_into().ok())
}
