//! Drops every block that a replay can do without.
//!
//! The product maps its files, so its reads cannot be watched. Instead, blocks are taken away, half of
//! a range at a time, and put back if the replay then gives another answer. This needs no knowledge
//! of any runtime's data.

use std::ops::Range;

use anyhow::{Context, Result};
use bpfprof_snapshots::{BLOCK_BYTES, Blocks, MappedFile, Snapshot, Stack, replay, unwind_tables};
use object::LittleEndian as LE;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, SectionHeader};

/// Our own programs are in this folder. A small one is kept whole, so that its snapshot still replays
/// when the symbolizer comes to read other parts of its debug info. The launcher of a JVM is not, since the JVM
/// takes all the room.
const OWN_FOLDER: &str = "/app/";
const MAX_WHOLE_BYTES: u64 = 128 << 10;

/// `stack` is what the snapshot replays to, before and after.
pub fn minimize(snapshot: &mut Snapshot, stack: &Stack) -> Result<()> {
    let gives_stack = |snapshot: &Snapshot| replay(snapshot).is_ok_and(|given| given == *stack);
    // Memory goes first and then the largest files, since those make every replay slow.
    // Of a runtime with a JIT compiler, the replay has read all that it needs from the blocks themselves.
    let (was_read, all) = (snapshot.memory.1.take(), snapshot.memory.0.clone());
    snapshot.memory.0.retain(|position, _| was_read.contains(position));
    if !gives_stack(snapshot) {
        snapshot.memory.0 = all;
    }
    let addresses = Vec::from_iter(snapshot.memory.0.keys().copied());
    drop_unneeded(snapshot, None, &addresses, &gives_stack);
    let mut paths: Vec<String> = snapshot.files.keys().cloned().collect();
    paths.sort_by_key(|path| {
        let is_on_stack = stack.positions.iter().any(|position| position.path == *path);
        (is_on_stack, std::cmp::Reverse(snapshot.files[path].size))
    });
    for path in &paths {
        let file = &snapshot.files[path];
        let is_on_stack = stack.positions.iter().any(|position| position.path == *path);
        if is_on_stack
            && path.starts_with(OWN_FOLDER)
            && file.size <= MAX_WHOLE_BYTES
            && !stack.has_jit_frames()
        {
            continue;
        }
        let (headers, index) = if is_on_stack { header_ranges(file)? } else { Default::default() };
        let is_header = |offset: u64| {
            headers.iter().any(|range| range.start < offset + BLOCK_BYTES && offset < range.end)
        };
        let offsets =
            Vec::from_iter(file.blocks.0.keys().copied().filter(|offset| !is_header(*offset)));
        // The tables must stay the same too. Otherwise a file that has frame pointers could lose all
        // of its unwind information, and the snapshot would test only the frame-pointer fallback.
        let tables = unwind_tables(snapshot, path, stack);
        // Without its index, all of `.eh_frame` before a function would be needed, so the index goes last.
        let (in_index, others): (Vec<u64>, _) =
            offsets.iter().partition(|offset| index.contains(offset));
        for offsets in [others, in_index] {
            drop_unneeded(snapshot, Some(path), &offsets, &|snapshot| {
                unwind_tables(snapshot, path, stack) == tables && gives_stack(snapshot)
            });
        }
    }
    Ok(())
}

/// Returns where an ELF file has its headers and section names. They are always kept, so that a
/// snapshot's files still parse when the product comes to read more of them. Also returns the blocks of
/// `.eh_frame_hdr`.
fn header_ranges(file: &MappedFile) -> Result<(Vec<Range<u64>>, Range<u64>)> {
    let mut bytes = vec![0; file.size as usize];
    file.blocks.read(0, &mut bytes).context("the file is minimized already")?;
    let header = FileHeader64::<LE>::parse(&*bytes)?;
    let sections = header.section_headers(LE, &*bytes)?;
    let names = sections.get(usize::from(header.e_shstrndx(LE)));
    let extents = [
        (0, size_of_val(header) as u64),
        (header.e_phoff(LE), size_of_val(header.program_headers(LE, &*bytes)?) as u64),
        (header.e_shoff(LE), size_of_val(sections) as u64),
        names.and_then(|names| names.file_range(LE)).unwrap_or_default(),
    ];
    let index = header.sections(LE, &*bytes)?.section_by_name(LE, b".eh_frame_hdr");
    let (first, size) = index.and_then(|(_, section)| section.file_range(LE)).unwrap_or_default();
    let headers = extents.into_iter().map(|(start, size)| start..start.saturating_add(size));
    Ok((headers.collect(), first / BLOCK_BYTES * BLOCK_BYTES..first.saturating_add(size)))
}

/// Drops those of the blocks at `positions` without which `still_holds`. They are blocks of the file
/// at `path`, or of memory if that is `None`.
fn drop_unneeded(
    snapshot: &mut Snapshot,
    path: Option<&str>,
    positions: &[u64],
    still_holds: &dyn Fn(&Snapshot) -> bool,
) {
    let kept = &mut blocks_of(snapshot, path).0;
    let taken = Vec::from_iter(positions.iter().filter_map(|position| kept.remove_entry(position)));
    if still_holds(snapshot) {
        return;
    }
    blocks_of(snapshot, path).0.extend(taken);
    if positions.len() > 1 {
        let (lower, upper) = positions.split_at(positions.len() / 2);
        drop_unneeded(snapshot, path, upper, still_holds);
        drop_unneeded(snapshot, path, lower, still_holds);
    }
}

fn blocks_of<'a>(snapshot: &'a mut Snapshot, path: Option<&str>) -> &'a mut Blocks {
    match path {
        Some(path) => {
            let file = snapshot.files.get_mut(path).expect("no file is ever removed");
            file.copy.take();
            &mut file.blocks
        }
        None => &mut snapshot.memory,
    }
}
