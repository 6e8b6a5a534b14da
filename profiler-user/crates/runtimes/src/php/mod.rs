//! PHP 8. The BPF program walks the interpreter's frames, starting from its executor globals.

mod function;

use bpfprof_profile::RuntimeHint;
use profiler_ebpf::abi::{RuntimeFrame, RuntimeInstance};
use profiler_ebpf::unwind::runtimes::php::{self, Layout, range};
use profiler_ebpf::unwind::{Memory, VariablePath};

use crate::inspect::{MappedBinary, Recognized, Walkable};
use crate::{Runtime, ScriptFunction};

const EVALUATOR: &str = "execute_ex";
/// In PHP's read-only data, the version follows this text.
const VERSION_PREFIX: &str = "X-Powered-By: PHP/";
const MAX_VERSION_BYTES: usize = 32;

/// Returns the offset of `zend_executor_globals.current_execute_data` in a version, and its other
/// offsets.
fn layout(version: &str) -> Option<(u64, Layout)> {
    let (current_frame, [opcode_count, opcodes, file_name, generator_fake_frame, fiber_caller]) =
        match version.get(..4)? {
            "8.0." => (488, [68, 72, 144, 192, 0]),
            "8.1." => (488, [68, 72, 144, 184, 152]),
            "8.2." => (488, [80, 88, 152, 184, 168]),
            "8.3." => (488, [76, 80, 144, 184, 168]),
            "8.4." => (488, [96, 104, 168, 184, 168]),
            "8.5." => (512, [96, 104, 168, 184, 168]),
            _ => return None,
        };
    let layout =
        Layout { opcode_count, opcodes, file_name, generator_fake_frame, fiber_caller, padding: 0 };
    Some((current_frame, layout))
}

fn version(binary: &MappedBinary) -> Option<String> {
    let text = binary.text_after(VERSION_PREFIX)?;
    Some(text.chars().take(MAX_VERSION_BYTES).take_while(char::is_ascii_graphic).collect())
}

/// Returns the way to the executor globals. In a thread-safe build, each thread has its own, at an
/// offset in the block that `tsrm_get_ls_cache` finds by a pthread key.
fn executor_globals(binary: &mut MappedBinary) -> Walkable<VariablePath> {
    if let Some([address, _]) = binary.symbol("executor_globals") {
        return Walkable::Yes(VariablePath::global(address));
    }
    let (Some([offset, _]), Some(key)) =
        (binary.symbol("executor_globals_offset"), binary.first_global_of("tsrm_get_ls_cache"))
    else {
        return Walkable::Never;
    };
    // PHP makes the key before it sets the offset, so they are read in the other order.
    let (Some(offset @ 1..), Some(key)) = (binary.read::<u64>(offset), binary.read(key)) else {
        return Walkable::NotYet;
    };
    binary.pthread_key(key).map(|block| block.follow().plus(offset))
}

pub struct Php;

impl Runtime for Php {
    fn name(&self) -> &'static str {
        "PHP"
    }

    fn own_heap(&self) -> &'static str {
        "has a heap of its own, unless it is started with USE_ZEND_ALLOC=0"
    }

    fn owns_file(&self, file_name: &str) -> bool {
        file_name.trim_start_matches("lib").starts_with("php")
    }

    fn walker(&self) -> Option<u32> {
        Some(php::ID)
    }

    fn inspect(&self, binary: &mut MappedBinary) -> Option<Recognized> {
        if !binary.mentions("executor_globals") {
            return None;
        }
        let mut ranges = binary.with_cold_part(binary.symbol(EVALUATOR)?);
        for (index, name) in [
            (range::FIBER_START, "make_fcontext"),
            (range::FIBER_SWITCH, "zend_fiber_switch_context"),
        ] {
            ranges[index as usize] = binary.symbol(name).unwrap_or_default();
        }
        let version = version(binary)?;
        let Some((current_frame, layout)) = layout(&version) else {
            return Some(Recognized { version, walk: Walkable::Never });
        };
        let walk = executor_globals(binary).map(|globals| RuntimeInstance {
            walker: php::ID,
            evaluator_ranges: range::EVALUATORS,
            ranges,
            state: globals.plus(current_frame),
            ..RuntimeInstance::default().with_layout(layout)
        });
        Some(Recognized { version, walk })
    }

    fn function(
        &self,
        instance: &RuntimeInstance,
        frame: &RuntimeFrame,
        memory: &mut dyn Memory,
    ) -> Option<ScriptFunction> {
        function::read(instance, frame, memory)
    }

    fn jit_symbols_advice(&self) -> &'static str {
        "PHP names its JIT's code with -d opcache.jit_debug=16, and that of regular expressions never"
    }

    fn hints(&self) -> &'static [RuntimeHint] {
        &[RuntimeHint::InterpreterLoop {
            function: EVALUATOR,
            advice: "PHP's functions are symbolized under --unwind auto, in versions 8.0 to 8.5",
        }]
    }
}
