//! Works out what the walk of a BEAM needs. It publishes no offsets, so each is found in the live process, as the one
//! place where the values make sense.

use profiler_ebpf::abi::RuntimeInstance;
use profiler_ebpf::unwind::runtimes::beam::modules::RANGES_BYTES;
use profiler_ebpf::unwind::runtimes::beam::{self, Layout, Offsets};

use super::terms;
use crate::inspect::{MappedBinary, Recognized, Walkable};

const RELEASES: std::ops::RangeInclusive<u32> = 25..=29;
/// The release of OTP is this much higher than the version of its runtime system.
const RELEASE_OVER_ERTS: u32 = 12;
/// From this release on, the text of an atom is a binary.
const ATOMS_IN_BINARIES: u32 = 28;
/// This is `mov N(%r13), %rsp` without its last byte, by which JIT code loads a process's stack pointer.
const LOAD_STACK_POINTER: &[u8] = &[0x49, 0x8b, 0x65];

pub fn inspect(binary: &mut MappedBinary) -> Option<Recognized> {
    binary.exported("enif_make_atom")?;
    // The banner is `Erlang/OTP 27%s [erts-15.2] … [jit:ns%s]`, where `ns` says that Erlang code runs on rsp.
    let banner = binary.text_after("%s [erts-")?;
    let release = u32::from(banner.split('.').next()?.parse::<u16>().ok()?) + RELEASE_OVER_ERTS;
    let version = release.to_string();
    let symbols =
        Symbols::find(binary).filter(|_| RELEASES.contains(&release) && banner.contains("[jit:ns"));
    let walk = symbols.map_or(Walkable::Never, |symbols| {
        instance(binary, &symbols, release).unwrap_or(Walkable::NotYet)
    });
    Some(Recognized { version, walk })
}

/// The linked addresses of variables, and the extent of one function.
struct Symbols {
    active_code_index: u64,
    normal_exit: u64,
    frame_layout: u64,
    schedulers: u64,
    scheduler_key: u64,
    atom_table: [u64; 2],
    dirty_scheduler: [u64; 2],
    /// One of these is the array of ranges, which has no symbol in a stripped binary.
    candidates: Vec<u64>,
}

impl Symbols {
    fn find(binary: &MappedBinary) -> Option<Self> {
        const LOOKUP: &str = "erts_lookup_function_info";
        let address = |name| binary.symbol(name).map(|[address, _]| address);
        let functions = [binary.symbol(LOOKUP)?].into_iter().chain(binary.callees_of(LOOKUP)?);
        Some(Self {
            active_code_index: address("the_active_code_index")?,
            normal_exit: address("beam_normal_exit")?,
            frame_layout: address("erts_frame_layout")?,
            schedulers: address("erts_aligned_scheduler_data")?,
            scheduler_key: binary.first_global_of("erts_get_scheduler_data")?,
            atom_table: binary.symbol("erts_atom_table")?,
            dirty_scheduler: binary.symbol("erts_dirty_process_main")?,
            candidates: functions.flat_map(|function| binary.addresses_in(function)).collect(),
        })
    }
}

/// Returns `None` until the BEAM has loaded its first modules and has started its schedulers.
fn instance(
    binary: &mut MappedBinary,
    symbols: &Symbols,
    release: u32,
) -> Option<Walkable<RuntimeInstance>> {
    let normal_exit: u64 = binary.read(symbols.normal_exit)?;
    let exit_code: [u8; 128] = binary.read_absolute(normal_exit)?;
    let scheduler: u64 = binary.read(symbols.schedulers)?;
    // The first member is set once the scheduler has entered JIT code.
    let scheduler = binary.read_absolute::<[u64; 64]>(scheduler).filter(|words| words[0] != 0)?;
    let load_bias = binary.load_bias();
    let found = (|| {
        let (ranges, header) =
            symbols.candidates.iter().find_map(|at| Some((*at, first_module(binary, *at)?)))?;
        // The process is followed by the scheduler's type, its number and its number as a dirty scheduler.
        let process =
            scheduler.windows(4).position(|words| words[1] as u32 == 0 && words[2..] == [1, 0])?;
        let load = memchr::memmem::find(&exit_code, LOAD_STACK_POINTER)?;
        let at = Offsets {
            header_functions: header_functions(binary, header)?,
            current_process: 8 * process as u16,
            process_stack: (*exit_code.get(load + LOAD_STACK_POINTER.len())?).into(),
            has_frame_pointers: binary.read(symbols.frame_layout)?,
            // The table of atoms ends with its array of segments.
            atom_segments: symbols.atom_table[1].checked_sub(8)?.try_into().ok()?,
            has_atoms_in_binaries: (release >= ATOMS_IN_BINARIES).into(),
            ..Offsets::default()
        };
        let [active_code_index, ranges, atom_table] =
            [symbols.active_code_index, ranges, symbols.atom_table[0]]
                .map(|linked| linked.wrapping_add(load_bias));
        let layout = Layout { active_code_index, ranges, atom_table, normal_exit, at };
        (terms::atom(&layout, terms::FIRST_ATOM, binary.memory())? == "false").then_some(layout)
    })();
    let Some(layout) = found else { return Some(Walkable::Never) };
    let key = binary.read(symbols.scheduler_key)?;
    Some(binary.pthread_key(key).map(|state| {
        let mut instance =
            RuntimeInstance { walker: beam::ID, evaluator_ranges: 1, state, ..Default::default() };
        instance.ranges[0] = symbols.dirty_scheduler;
        instance.with_layout(layout)
    }))
}

/// Returns the start and the end of the first module, if the array of ranges is at this linked address.
fn first_module(binary: &mut MappedBinary, ranges: u64) -> Option<[u64; 2]> {
    // Each of the three code indexes has its modules, their number, and room for at least that many.
    (0..3).find_map(|index| {
        let [first, count, room]: [u64; 3] =
            binary.read(ranges.wrapping_add(index * RANGES_BYTES))?;
        let [start, end, next]: [u64; 3] = binary.read_absolute(first)?;
        (2 <= count && count <= room && room < 1 << 20 && start < end && end <= next)
            .then_some([start, end])
    })
}

/// Returns the offset of a module's table of functions, in which each entry is higher than the one before it.
fn header_functions(binary: &mut MappedBinary, [start, end]: [u64; 2]) -> Option<u16> {
    let words: [u64; 32] = binary.read_absolute(start)?;
    let is_inside = |word: u64| (start..end).contains(&word);
    // The table follows the address of the module's MD5 sum, which is inside it, and a pointer that is not.
    let index = words.windows(4).position(|words| {
        is_inside(words[0])
            && !is_inside(words[1])
            && start < words[2]
            && words[2] < words[3]
            && words[3] < words[0]
    })?;
    Some(8 * (index as u16 + 2))
}
