//! Turns the user addresses of a walk into locations, as far as they can be believed.

use bpfprof_profile::{Id, Location, Stack, StackEnd};
use profiler_ebpf::unwind::{SKIPPED_FRAME, WalkEnd};
use profiler_ebpf::wire::flag;

use super::interpreted;
use super::kernel_half::Begun;
use super::locations::Locations;
use super::stacks::Doubt;
use crate::capture::Sample;
use crate::process::{AddressSpace, Region};

/// `kernel_limit` is the most frames that the kernel's own walker returns.
pub fn resolve(
    sample: &Sample,
    begun: Begun,
    space: Option<&AddressSpace>,
    locations: &mut Locations,
    kernel_limit: usize,
) -> (Stack, Doubt) {
    let (header, mut stack) = (&sample.header, begun.stack);
    let mut locate = |address| match (space.and_then(|it| it.region_at(address)), begun.generator) {
        (Some(region), Some(process)) if region.is_generated() => {
            locations.generated(process, address, header.time)
        }
        (region, _) => locations.user(region, address),
    };
    let mut doubt = if begun.in_exec {
        Doubt::None
    } else {
        add_frames(sample, space, kernel_limit, &mut locate, &mut stack)
    };
    stack.exact = match header.exact_address {
        0 => None,
        address if (address as i64) >= 0 => Some(locate(address)),
        address => Some(locations.kernel(address).location),
    };
    if let Some(frames) = sample.interpreted.as_ref().filter(|_| !begun.in_exec) {
        if let Doubt::Guessed { sure_frames } = std::mem::replace(&mut doubt, Doubt::None) {
            stack.frames.truncate(sure_frames);
        }
        let native = stack.frames.split_off(stack.kernel_frames);
        let native = sample.halves().1.iter().copied().zip(native);
        let is_generated =
            |at| space.and_then(|it| it.region_at(at)).is_some_and(Region::is_generated);
        let is_whole = stack.end == StackEnd::Root;
        stack.frames.extend(interpreted::merge(native, is_whole, is_generated, frames, |it| {
            locations.interpreted(it)
        }));
    }
    (stack, doubt)
}

fn add_frames(
    sample: &Sample,
    space: Option<&AddressSpace>,
    kernel_limit: usize,
    mut locate: impl FnMut(u64) -> Id<Location>,
    stack: &mut Stack,
) -> Doubt {
    let (header, addresses) = (&sample.header, sample.halves().1);
    let kernel_walked = header.flags & flag::KERNEL_WALKED != 0;
    let after_system_call = header.flags & flag::AFTER_SYSTEM_CALL != 0;
    let at_kernel_limit = kernel_walked && addresses.len() >= kernel_limit;
    let mut end =
        if at_kernel_limit { WalkEnd::TooDeep } else { WalkEnd::from_wire(header.walk_end) };
    let mut by_tables = header.view != 0 || header.sure_frames != 0;
    let mut ends_in_generated = false;
    for (depth, &address) in addresses.iter().enumerate() {
        // A call is charged to itself, and not to what follows it, which may be another function's.
        let is_after_call = if depth == 0 { after_system_call } else { kernel_walked };
        let address = address.wrapping_sub(is_after_call.into());
        let region = space.and_then(|space| space.region_at(address));
        // What is not in executable memory is no return address: the walk had left the stack.
        if region.is_none() && depth > 0 && address != SKIPPED_FRAME {
            end = WalkEnd::Lost;
            break;
        }
        stack.frames.push(locate(address));
        ends_in_generated = region.is_some_and(Region::is_generated);
        // The kernel went on by the rules of a file that had been there before.
        if header.view != 0
            && region.is_some_and(|it| it.file.is_some() && it.serial > header.view)
            && depth < sample.walked_in_kernel
        {
            (end, by_tables) = (WalkEnd::Lost, true);
            break;
        }
    }
    stack.end = match end {
        WalkEnd::Root => StackEnd::Root,
        WalkEnd::TooDeep => StackEnd::Truncated,
        _ => StackEnd::Broken,
    };
    let (ended_in_zero, sure_frames) =
        (end == WalkEnd::ZeroFramePointer, stack.kernel_frames + header.sure_frames as usize);
    match (stack.end, by_tables, header.sure_frames) {
        (StackEnd::Broken, false, _) => Doubt::FramePointers { ended_in_zero },
        (StackEnd::Broken, true, 1..) if ended_in_zero || ends_in_generated => {
            Doubt::Guessed { sure_frames }
        }
        // A guess that led nowhere was no frame pointer, so what it found are no callers.
        (StackEnd::Broken, true, 1..) => {
            stack.frames.truncate(sure_frames);
            // The last sure caller may still be start code: musl's has no table.
            if header.sure_frames > 1 { Doubt::Guessed { sure_frames } } else { Doubt::None }
        }
        _ => Doubt::None,
    }
}
