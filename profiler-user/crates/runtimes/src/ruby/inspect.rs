//! Recognizes Ruby in a binary, and tries its layout on the live process. Ruby publishes no offsets,
//! and has moved members in patch releases.

use bpfprof_profile::text::until_nul;
use profiler_ebpf::abi::{RuntimeFrame, RuntimeInstance};
use profiler_ebpf::unwind::runtimes::ruby::{self, Layout, Offsets};
use profiler_ebpf::unwind::{Memory, VariablePath};

use super::objects::Objects;
use super::{EVALUATOR, LAYOUTS, function};
use crate::inspect::{MappedBinary, Recognized, Walkable, WordRow};
use crate::layouts::Row;
use crate::script::member;

const COLLECTING: &str = "rb_during_gc";
/// The layout is tried on this many of a thread's outermost frames.
const TRIED_FRAMES: u64 = 4;
/// The frames change while they are read, if the thread switches between fibers.
const MAX_TRIES: u32 = 8;
/// Members that come after a lock are at other offsets on each architecture and under each libc. They
/// are looked for among this many words of their struct.
const SEARCHED_WORDS: u64 = 192;
const MAX_DATA_BYTES: u64 = 1 << 20;

pub fn recognize(binary: &mut MappedBinary) -> Option<Recognized> {
    binary.exported(COLLECTING)?;
    let version = until_nul(binary.constant_bytes("ruby_version")?);
    let row = Row::of(LAYOUTS, &version);
    let offsets = row.and_then(|row| Offsets::from_names(|name| row.get(name)));
    let (Some(row), Some(offsets)) = (row, offsets) else {
        return Some(Recognized { version, walk: Walkable::Never });
    };
    let walk = context_words(binary, &offsets).and_then(|words| {
        let layout = Layout {
            offsets,
            row: row.index as u16,
            word_count: words.count as u8,
            ..Layout::default()
        };
        // The VM is complete by the time that it reads its options, and sets this.
        let has_started = binary.global("rb_argv0").and_then(|path| pointer_at(binary, path));
        let is_fit = (0..MAX_TRIES).any(|_| fit(binary, row, &layout).is_some());
        match (is_fit.then(|| instance(binary, row, layout, words.first)).flatten(), has_started) {
            (Some(instance), _) => Walkable::Yes(instance),
            (None, Some(_)) if vm(binary).is_some() => Walkable::Never,
            (None, _) => Walkable::NotYet,
        }
    });
    Some(Recognized { version, walk })
}

fn context_words(binary: &mut MappedBinary, offsets: &Offsets) -> Walkable<WordRow> {
    let only = |first| Walkable::Yes(WordRow { first, stride: 8, count: 1 });
    if offsets.has_global_context != 0 {
        binary.global("ruby_current_execution_context_ptr").map_or(Walkable::Never, only)
    } else if binary.symbol("ruby_current_ec").is_some() {
        binary.thread_local("ruby_current_ec").map_or(Walkable::NotYet, only)
    } else {
        binary.thread_local_words()
    }
}

fn pointer_at(binary: &mut MappedBinary, path: VariablePath) -> Option<u64> {
    // Memory that cannot be read counts as that of a VM that has not started.
    let address = path.follow().address(binary.load_bias(), 0, &mut binary.memory());
    address.ok()?
}

fn vm(binary: &mut MappedBinary) -> Option<u64> {
    let stripped = || binary.first_global_of(COLLECTING).map(VariablePath::global);
    pointer_at(binary, binary.global("ruby_current_vm_ptr").or_else(stripped)?)
}

/// Returns `None` unless the layout gives a label, a path and a sound table of lines for a frame of one
/// of the threads that the VM points to.
fn fit(binary: &mut MappedBinary, row: Row, layout: &Layout) -> Option<()> {
    let (vm, memory, offsets) = (vm(binary)?, binary.memory(), &layout.offsets);
    let instance = RuntimeInstance::default().with_layout(*layout);
    (0..SEARCHED_WORDS).find_map(|index| {
        let thread = member(memory, vm, 8 * index)?;
        let context = context_of(row, offsets, vm, thread, memory)?;
        let [stack, words]: [u64; 2] = member(memory, context, offsets.context_stack)?;
        (1..=TRIED_FRAMES).find_map(|depth| {
            let offset = words.wrapping_mul(8).wrapping_sub(depth * u64::from(offsets.frame_bytes));
            let id = member(memory, stack.wrapping_add(offset), offsets.frame_iseq)?;
            let frame = RuntimeFrame { id, ..Default::default() };
            function::read(&instance, &frame, memory)?
                .lines
                .filter(|lines| !lines.is_empty())
                .map(drop)
        })
    })
}

fn instance(
    binary: &mut MappedBinary,
    row: Row,
    mut layout: Layout,
    state: VariablePath,
) -> Option<RuntimeInstance> {
    // From 3.3 on the evaluator is not exported. It is by far the largest callee of this function.
    let largest_callee =
        || binary.callees_of("rb_iseq_eval_main")?.into_iter().max_by_key(|[_, size]| *size);
    let ranges = binary.with_cold_part(binary.symbol(EVALUATOR).or_else(largest_callee)?);
    let vm = vm(binary)?;
    layout.symbols = symbols(binary, &layout).unwrap_or(0);
    layout.shapes = shapes(binary, row, &layout, vm).unwrap_or(0);
    let running = match layout.offsets.has_global_context {
        0 => running_context(binary, row, &layout.offsets, vm),
        _ => Some(0),
    };
    let ((flags, mask), running) =
        binary.flag_returned_by(COLLECTING).zip(running).unwrap_or_default();
    (layout.collecting_mask, layout.running_context) = (mask, running);
    Some(RuntimeInstance {
        walker: ruby::ID,
        evaluator_ranges: 2,
        ranges,
        state,
        other: VariablePath::global(flags.wrapping_sub(binary.load_bias())),
        ..RuntimeInstance::default().with_layout(layout)
    })
}

/// Returns the address of the variable that has the array of all symbols. It is not exported, so it is
/// taken for the word of `.data` whose array knows the operator `+`.
fn symbols(binary: &mut MappedBinary, layout: &Layout) -> Option<u64> {
    let [linked, bytes] =
        binary.symbol("ruby_global_symbols").or_else(|| binary.section_extent(".data"))?;
    let (start, memory) = (binary.load_bias().wrapping_add(linked), binary.memory());
    let mut words = vec![0u64; (bytes.min(MAX_DATA_BYTES) / 8) as usize];
    memory.read(start, bytemuck::cast_slice_mut(&mut words))?;
    // The struct has the number of symbols, a table, and then the array.
    let is_candidate = |words: &[u64]| (0x100..1 << 28).contains(&words[0]) && words[2] >= 1 << 16;
    let candidates = (2u64..).zip(words.windows(3)).filter(|(_, words)| is_candidate(words));
    candidates.map(|(index, _)| start.wrapping_add(8 * index)).find(|&symbols| {
        let layout = &Layout { symbols, ..*layout };
        Objects::new(layout, memory).and_then(|mut objects| objects.symbol(b'+'.into())).as_deref()
            == Some("+")
    })
}

/// In 3.2, returns the address of the array of shapes, which is the one that gives `Object` its name.
fn shapes(binary: &mut MappedBinary, row: Row, layout: &Layout, vm: u64) -> Option<u64> {
    row.get("shape_bytes")?;
    let (class, memory) = (pointer_at(binary, binary.global("rb_cObject")?)?, binary.memory());
    (0..SEARCHED_WORDS).find_map(|index| {
        // The pointer to the first shape follows the one to the array.
        let [shapes, first]: [u64; 2] = member(memory, vm, 8 * index)?;
        let layout = &Layout { shapes: Some(shapes).filter(|shapes| *shapes == first)?, ..*layout };
        (Objects::new(layout, memory)?.class_name(class)? == "Object").then_some(shapes)
    })
}

/// Returns the address of the main ractor's pointer to the context that has its lock.
fn running_context(binary: &mut MappedBinary, row: Row, offsets: &Offsets, vm: u64) -> Option<u64> {
    let memory = binary.memory();
    let ractor: u64 = member(memory, vm, row.get("vm_main_ractor")?)?;
    (0..SEARCHED_WORDS).map(|index| ractor.wrapping_add(8 * index)).find(|&address| {
        let context = member::<u64>(memory, address, 0u16);
        let thread = context.and_then(|context| member(memory, context, offsets.context_thread));
        thread.is_some_and(|thread| context_of(row, offsets, vm, thread, memory) == context)
    })
}

/// Returns `None` unless `thread` is one of the VM's. From 3.2 on, a thread and its context point to
/// each other at the same offset, so that alone does not tell them apart.
fn context_of(
    row: Row,
    offsets: &Offsets,
    vm: u64,
    thread: u64,
    memory: &mut dyn Memory,
) -> Option<u64> {
    member(memory, thread, row.get("thread_vm")?).filter(|own: &u64| *own == vm)?;
    let context = member(memory, thread, offsets.thread_context)?;
    (member(memory, context, offsets.context_thread) == Some(thread)).then_some(context)
}
