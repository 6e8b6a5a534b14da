//! Follows a function's machine code, to find the instructions by which it returns and the best one to probe at its start.

use bpfprof_profile::Segment;
use gimli::EhFrame;
use profiler_ebpf::unwind::Isa;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Function, Role, Site, x86_64};
use crate::symbols::stubs::{self, Callee};
use crate::unwind::{FdeTable, Flow, flow_at, isa_of};
use crate::{Image, Section};

/// At most this many instructions of a function are followed.
const MAX_INSTRUCTIONS: usize = 20_000;
/// A Go function has checked the room on its stack within this many instructions.
const STACK_CHECK_INSTRUCTIONS: usize = 7;
const RETURN_THEIR_ARGUMENT: [&str; 3] = ["memset", "memcpy", "memmove"];

pub struct Code<'a> {
    image: &'a Image,
    isa: Isa,
    segments: Vec<Segment>,
    tables: Option<FdeTable<EhFrame<Section>>>,
    functions: &'a [Function<'a>],
    /// The start of each function, and whether it is one of [`RETURN_THEIR_ARGUMENT`].
    starts: FxHashMap<u64, bool>,
}

/// A function, together with those of the same file that it jumps to.
#[derive(Default)]
pub struct Body {
    pub exits: Vec<Site>,
    jump_targets: FxHashSet<u64>,
}

/// Where a jump leads.
enum Destination {
    Code(u64),
    ReturnsArgument,
    OtherFile,
}

impl<'a> Code<'a> {
    pub fn new(image: &'a Image, functions: &'a [Function<'a>]) -> Option<Self> {
        let mut starts = FxHashMap::default();
        for function in functions {
            *starts.entry(function.address).or_default() |=
                RETURN_THEIR_ARGUMENT.contains(&function.name);
        }
        let (isa, segments, tables) =
            (isa_of(&image.elf()?)?, image.segments(), FdeTable::eh_frame(image));
        Some(Self { image, isa, segments, tables, functions, starts })
    }

    fn bytes_at(&self, address: u64) -> Option<&[u8]> {
        self.image.bytes.get(Segment::file_offset(&self.segments, address)? as usize..)
    }

    /// Returns the address of the next instruction, and where this one passes control to.
    fn step(&self, address: u64) -> Option<(u64, Flow)> {
        let (length, flow) = flow_at(self.isa, self.bytes_at(address)?, address)?;
        Some((address.checked_add(length as u64)?, flow))
    }

    fn site(&self, address: u64, role: Role) -> Option<Site> {
        let is_emulated = match self.isa {
            Isa::Arm64 => self.step(address)?.1 != Flow::Next,
            _ => x86_64::is_emulated(self.bytes_at(address)?),
        };
        Some(Site {
            role,
            file_offset: Segment::file_offset(&self.segments, address)?,
            is_stepped: !is_emulated,
        })
    }

    /// Returns a site that each call passes once, while the stack and the arguments that `role` needs are as they came.
    pub fn entry_site(&self, start: u64, role: Role, body: &Body) -> Option<Site> {
        let emulated = (self.isa == Isa::X86_64)
            .then(|| {
                x86_64::first_emulated(
                    self.bytes_at(start)?,
                    role.arguments(),
                    role.takes_samples() && role != Role::Call,
                )
            })
            .flatten()
            .filter(|distance| {
                !(1..=*distance)
                    .any(|within| body.jump_targets.contains(&start.wrapping_add(within)))
            });
        self.site(start.checked_add(emulated.unwrap_or(0))?, role)
    }

    /// A Go function starts again after its stack has grown, so a probe before that check would count the call twice.
    pub fn site_after_stack_check(&self, start: u64) -> Option<Site> {
        let restarts = |target: u64| {
            let steps = std::iter::successors(self.step(target), |(next, _)| self.step(*next));
            let mut flows = steps.take(64).map(|(_, flow)| flow);
            flows.find(|flow| !matches!(flow, Flow::Next | Flow::Call(_)))
                == Some(Flow::Jump(start))
        };
        let steps = std::iter::successors(self.step(start), |(next, _)| self.step(*next));
        let checks = steps
            .take(STACK_CHECK_INSTRUCTIONS)
            .filter(|(_, flow)| matches!(flow, Flow::Branch(target, _) if restarts(*target)));
        self.site(checks.last().map_or(start, |(next, _)| next), Role::Call)
    }

    pub fn explore(&self, start: u64) -> Body {
        let (mut body, mut seen, mut waiting) =
            (Body::default(), FxHashSet::default(), vec![start]);
        while let Some(address) = waiting.pop().filter(|_| seen.len() < MAX_INSTRUCTIONS) {
            let Some((next, flow)) = self.step(address).filter(|_| seen.insert(address)) else {
                continue;
            };
            let destination = match flow {
                Flow::Jump(target) | Flow::Branch(target, _) => Some(self.destination(target)),
                Flow::IndirectJump => {
                    self.slot_of_jump(address).map(|callee| self.destination_of(callee))
                }
                _ => None,
            };
            match (destination, flow) {
                (Some(Destination::Code(target)), _) => {
                    body.jump_targets.insert(target);
                    waiting.push(target);
                }
                (Some(Destination::ReturnsArgument), Flow::Jump(_) | Flow::IndirectJump) => {
                    body.exits.extend(self.site(address, Role::ReturnOfArgument))
                }
                (_, Flow::Return) => body.exits.extend(self.site(address, Role::Return)),
                _ => {}
            }
            let goes_on = match flow {
                Flow::Next | Flow::Branch(..) => true,
                // What follows a call that never returns may be another function.
                Flow::Call(_) => self
                    .tables
                    .as_ref()
                    .and_then(|tables| tables.extent_at(address))
                    .is_none_or(|extent| next < extent.end),
                _ => false,
            };
            waiting.extend((goes_on && !self.starts.contains_key(&next)).then_some(next));
        }
        body
    }

    fn slot_of_jump(&self, address: u64) -> Option<Callee> {
        let slot = x86_64::slot_of_jump(
            self.bytes_at(address).filter(|_| self.isa == Isa::X86_64)?,
            address,
        )?;
        stubs::in_slot(&self.image.elf()?, slot)
    }

    fn destination(&self, target: u64) -> Destination {
        match self.starts.get(&target) {
            Some(true) => Destination::ReturnsArgument,
            Some(false) => Destination::Code(target),
            None if !self.is_stub(target) => Destination::Code(target),
            // A static program has no table of its stubs, which all lead to the IFUNCs of string functions.
            None => stubs::find(self.image, target)
                .map_or(Destination::ReturnsArgument, |callee| self.destination_of(callee)),
        }
    }

    /// Whether the code at `address` only jumps on through a slot of the global offset table.
    fn is_stub(&self, address: u64) -> bool {
        let steps = std::iter::successors(self.step(address), |(next, _)| self.step(*next));
        let mut flows = steps.take(5).map(|(_, flow)| flow);
        flows.find(|flow| *flow != Flow::Next) == Some(Flow::IndirectJump)
            && stubs::is_in_table(self.image, address)
    }

    fn destination_of(&self, callee: Callee) -> Destination {
        match callee {
            Callee::Named(name) if !RETURN_THEIR_ARGUMENT.contains(&name.as_str()) => {
                let own = self
                    .functions
                    .iter()
                    .find(|function| function.name == name && !function.is_ifunc);
                own.map_or(Destination::OtherFile, |function| Destination::Code(function.address))
            }
            _ => Destination::ReturnsArgument,
        }
    }
}
