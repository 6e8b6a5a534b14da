//! PHP 8, built without thread safety. With it, there is no `executor_globals`.

use bpfprof_binary::Image;
use profiler_ebpf::tables::language;

use super::Found;

const VERSION_TEXT: &[u8] = b"X-Powered-By: PHP/";
/// The offsets of `zend_executor_globals.current_execute_data` and `zend_op_array.filename`.
const VERSIONS: [(&[u8], u64, u32); 6] = [
    (b"8.0.", 488, 144),
    (b"8.1.", 488, 144),
    (b"8.2.", 488, 152),
    (b"8.3.", 488, 144),
    (b"8.4.", 488, 168),
    (b"8.5.", 512, 168),
];

pub fn find(image: &Image) -> Option<Found> {
    let found = Found::by_symbols(image, "execute_ex", "executor_globals")?;
    let constants = image.section(".rodata")?;
    let constants = constants.bytes();
    let version = &constants[memchr::memmem::find(constants, VERSION_TEXT)? + VERSION_TEXT.len()..];
    let (_, current_frame, file_name) = VERSIONS.iter().find(|it| version.starts_with(it.0))?;
    let distance = found.distance.wrapping_add(*current_frame);
    Some(Found { language: language::PHP, offsets: [*file_name, 0, 0], distance, ..found })
}
