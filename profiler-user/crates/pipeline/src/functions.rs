//! The functions of language runtimes. A frame has only an id and a check value, and each function is
//! read once: from the memory that the BPF program copied, or else by the host from the live process.

use std::sync::Arc;
use std::time::Duration;

use bpfprof_profile::Function;
use bpfprof_runtimes::inspect::InspectedProcess;
use bpfprof_runtimes::{RuntimeId, ScriptFunction, SourceCache};
use lru::LruCache;
use profiler_ebpf::abi::{RuntimeFrame, RuntimeInstance};
use profiler_ebpf::unwind::Memory;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::RuntimeStack;

/// The cache may take this much. A function counts as its text, its lines and a fixed amount.
const BUDGET_BYTES: usize = 16 << 20;
const ENTRY_BYTES: usize = 140;
/// A function that the host has failed to read this often stays unknown. One that is known in
/// part is requested once.
const MAX_ATTEMPTS: u8 = 3;
/// The functions of a process are dropped once it has had no sample through this many calls of `evict_unused`.
const EVICTIONS_WITHOUT_SAMPLE: u8 = 6;
/// [`crate::Pipeline::evict_unused_symbols`] must not be called more often than this.
pub const EVICTION_INTERVAL: Duration = Duration::from_secs(10);
/// Within its budget, the cache keeps a function for this long, so a host need not read it again sooner.
pub const MIN_LIFETIME: Duration =
    EVICTION_INTERVAL.saturating_mul(EVICTIONS_WITHOUT_SAMPLE as u32 / 2);

/// Identifies a function among those of all processes. Forked processes share their keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FunctionKey {
    pub(crate) instance_sequence: u64,
    check: u64,
}

impl FunctionKey {
    pub fn of(instance: &RuntimeInstance, frame: &RuntimeFrame) -> Self {
        Self { instance_sequence: instance.sequence, check: frame.check }
    }
}

/// A function for the host to read.
pub struct FunctionRequest {
    pub instance: RuntimeInstance,
    pub frame: RuntimeFrame,
    /// The host leaves this `None` if it cannot read the function.
    pub response: Option<ScriptFunction>,
}

/// Returns the function of a frame, if the live process still has it.
pub fn read_live(
    instance: &RuntimeInstance,
    frame: &RuntimeFrame,
    process: &mut dyn InspectedProcess,
    cache: &mut SourceCache,
) -> Option<ScriptFunction> {
    RuntimeId::of_walker(instance.walker)?.live_function(instance, frame, process, cache)
}

/// Returns the function of a frame, if the copied `memory` has it.
fn read(
    instance: &RuntimeInstance,
    frame: &RuntimeFrame,
    memory: &mut dyn Memory,
) -> Option<ScriptFunction> {
    RuntimeId::of_walker(instance.walker)?.function(instance, frame, memory)
}

#[derive(Default)]
struct Entry {
    known: Option<ScriptFunction>,
    attempts_left: u8,
    is_requested: bool,
}

impl Entry {
    fn bytes(&self) -> usize {
        ENTRY_BYTES + self.known.as_ref().map_or(0, ScriptFunction::bytes)
    }
}

pub(crate) struct FunctionCache {
    entries: LruCache<FunctionKey, Entry, FxBuildHasher>,
    bytes: usize,
    /// One copy of each function that is inlined in an entry, or was when the set had half its size.
    inlined: FxHashSet<Arc<Function>>,
    inlined_in_use: usize,
    /// For the sequence number of each instance, how many more evictions its functions survive without a sample.
    evictions_left: FxHashMap<u64, u8>,
}

impl Default for FunctionCache {
    fn default() -> Self {
        let (bytes, inlined, inlined_in_use, evictions_left) = Default::default();
        Self {
            entries: LruCache::unbounded_with_hasher(FxBuildHasher),
            bytes,
            inlined,
            inlined_in_use,
            evictions_left,
        }
    }
}

impl FunctionCache {
    pub fn get(&mut self, key: FunctionKey) -> Option<&ScriptFunction> {
        self.entries.get(&key)?.known.as_ref()
    }

    fn drop_unused_inlined(&mut self) {
        self.inlined.retain(|function| Arc::strong_count(function) > 1);
        self.inlined_in_use = self.inlined.len();
    }

    fn share_inlined(&mut self, functions: &mut [Arc<Function>]) {
        if self.inlined.len() > 2 * self.inlined_in_use {
            self.drop_unused_inlined();
        }
        for function in functions {
            match self.inlined.get(function) {
                Some(shared) => *function = shared.clone(),
                None => drop(self.inlined.insert(function.clone())),
            }
        }
    }

    fn insert(&mut self, key: FunctionKey, mut entry: Entry) {
        if let Some(ScriptFunction { compiled: Some(code), .. }) = &mut entry.known {
            self.share_inlined(&mut code.inlined.functions);
        }
        self.bytes += entry.bytes();
        self.bytes -= self.entries.put(key, entry).map_or(0, |old| old.bytes());
        while self.bytes > BUDGET_BYTES
            && let Some((_, oldest)) = self.entries.pop_lru()
        {
            self.bytes -= oldest.bytes();
        }
    }

    /// Reads the new functions of a sample from the memory that came with it.
    pub fn learn_copied(&mut self, stack: &mut RuntimeStack) {
        self.evictions_left.extend(
            stack.instances().map(|instance| (instance.sequence, EVICTIONS_WITHOUT_SAMPLE)),
        );
        if stack.memory.0.is_empty() {
            return;
        }
        let mut memory = std::mem::take(&mut stack.memory);
        for frame in &stack.frames {
            let instance = stack.instance_of(frame);
            let key = FunctionKey::of(instance, frame);
            if self.get(key).is_none()
                && let Some(function) = read(instance, frame, &mut memory)
            {
                let attempts_left = function.is_partial.into();
                self.insert(
                    key,
                    Entry { known: Some(function), attempts_left, is_requested: false },
                );
            }
        }
        stack.memory = memory;
    }

    /// Like [`Self::learn_copied`], and returns the requests for the functions that are not wholly known.
    /// The list is empty if the sample must only wait for earlier requests, and `None` if it need not.
    pub fn learn(&mut self, stack: &mut RuntimeStack) -> Option<Vec<FunctionRequest>> {
        self.learn_copied(stack);
        let mut requests: Option<Vec<_>> = None;
        for frame in &stack.frames {
            let instance = stack.instance_of(frame);
            let key = FunctionKey::of(instance, frame);
            if !self.entries.contains(&key) {
                self.insert(key, Entry { attempts_left: MAX_ATTEMPTS, ..Entry::default() });
            }
            let Some(entry) = self.entries.get_mut(&key) else { continue };
            if entry.is_requested {
                requests.get_or_insert_default();
            } else if entry.attempts_left > 0 {
                (entry.attempts_left, entry.is_requested) = (entry.attempts_left - 1, true);
                let request =
                    FunctionRequest { instance: *instance, frame: *frame, response: None };
                requests.get_or_insert_default().push(request);
            }
        }
        requests
    }

    /// Drops the functions of the processes that have had no sample for a while, most of which have exited.
    pub fn evict_unused(&mut self) {
        let instances = self.evictions_left.len();
        self.evictions_left.retain(|_, left| {
            *left -= 1;
            *left > 0
        });
        if self.evictions_left.len() < instances {
            let keys = self.entries.iter().map(|(key, _)| *key);
            for key in Vec::from_iter(
                keys.filter(|key| !self.evictions_left.contains_key(&key.instance_sequence)),
            ) {
                self.bytes -= self.entries.pop(&key).map_or(0, |entry| entry.bytes());
            }
            self.drop_unused_inlined();
        }
    }

    pub fn add_responses(&mut self, responses: Vec<FunctionRequest>) {
        for FunctionRequest { instance, frame, response } in responses {
            let key = FunctionKey::of(&instance, &frame);
            if response.is_some() {
                self.insert(key, Entry { known: response, ..Entry::default() });
            } else if let Some(entry) = self.entries.peek_mut(&key) {
                entry.is_requested = false;
            }
        }
    }
}

#[test]
fn a_function_is_requested_once_at_a_time_and_not_for_ever() {
    let mut cache = FunctionCache::default();
    let frames = [8, 16, 8].map(|check| RuntimeFrame { check, ..RuntimeFrame::default() }).to_vec();
    let mut stack = RuntimeStack { frames, ..RuntimeStack::default() };
    let mut requests = cache.learn(&mut stack).unwrap();
    assert_eq!((requests.len(), cache.learn(&mut stack).unwrap().len()), (2, 0));
    requests[0].response = Some(ScriptFunction::by_line(Function::named("found")));
    for _ in 1..MAX_ATTEMPTS {
        cache.add_responses(requests);
        requests = cache.learn(&mut stack).unwrap();
        assert_eq!(Vec::from_iter(requests.iter().map(|request| request.frame.check)), [16]);
    }
    cache.add_responses(requests);
    assert!(cache.learn(&mut stack).is_none());
}

#[test]
fn the_functions_of_a_process_without_samples_are_dropped() {
    let mut cache = FunctionCache::default();
    let [mut gone, mut busy] = [1, 2].map(|sequence| {
        let mut stack =
            RuntimeStack { frames: vec![RuntimeFrame::default()], ..RuntimeStack::default() };
        stack.state.slots[0].instance =
            RuntimeInstance { sequence, walker: 1, ..RuntimeInstance::default() };
        stack
    });
    cache.learn(&mut gone);
    for _ in 0..EVICTIONS_WITHOUT_SAMPLE {
        cache.learn(&mut busy);
        assert_eq!(cache.entries.len(), 2);
        cache.evict_unused();
    }
    assert_eq!(Vec::from_iter(cache.entries.iter().map(|(key, _)| key.instance_sequence)), [2]);
    assert_eq!(cache.bytes, ENTRY_BYTES);
}
