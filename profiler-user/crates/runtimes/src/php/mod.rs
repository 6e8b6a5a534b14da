//! PHP 8. The BPF program walks the interpreter's frames, starting from `executor_globals`, which a
//! thread-safe build does not have.

use bpfprof_binary::Image;
use bpfprof_profile::RuntimeHint;
use profiler_ebpf::unwind::runtimes::php;

use crate::Runtime;
use crate::interpreter::InterpreterInFile;

const EVALUATOR: &str = "execute_ex";
/// In PHP's read-only data, the version follows this text.
const VERSION_PREFIX: &[u8] = b"X-Powered-By: PHP/";
/// For each version, the offsets of `zend_executor_globals.current_execute_data` and of
/// `zend_op_array.filename`.
const VERSIONS: [(&[u8], u64, u32); 6] = [
    (b"8.0.", 488, 144),
    (b"8.1.", 488, 144),
    (b"8.2.", 488, 152),
    (b"8.3.", 488, 144),
    (b"8.4.", 488, 168),
    (b"8.5.", 512, 168),
];

pub struct Php;

impl Runtime for Php {
    fn name(&self) -> &'static str {
        "PHP"
    }

    fn owns_file(&self, file_name: &str) -> bool {
        file_name.trim_start_matches("lib").starts_with("php")
    }

    fn find_interpreter(&self, image: &Image) -> Option<InterpreterInFile> {
        let mut found = InterpreterInFile::from_symbols(image, EVALUATOR, "executor_globals")?;
        let constants = image.section(".rodata")?;
        let prefix_start = memchr::memmem::find(constants.bytes(), VERSION_PREFIX)?;
        let version = &constants.bytes()[prefix_start + VERSION_PREFIX.len()..];
        let (_, current_frame, file_name) =
            VERSIONS.iter().find(|(number, ..)| version.starts_with(number))?;
        found.language = php::ID;
        found.offsets = [*file_name, 0, 0];
        found.state_distance = found.state_distance.wrapping_add(*current_frame);
        Some(found)
    }

    fn jit_symbols_advice(&self) -> &'static str {
        "PHP names its JIT's code with -d opcache.jit_debug=16, and that of regular expressions never"
    }

    fn hints(&self) -> &'static [RuntimeHint] {
        &[RuntimeHint::InterpreterLoop {
            function: EVALUATOR,
            advice: "PHP's functions are symbolized under --unwind auto, in versions 8.0 to 8.5 without thread safety",
        }]
    }
}
