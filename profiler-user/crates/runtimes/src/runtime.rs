//! The trait that each runtime implements, and the id by which other crates refer to one.

use std::ops::Deref;
use std::path::Path;
use std::sync::LazyLock;

use bpfprof_profile::{Function, RuntimeHint};
use profiler_ebpf::abi::{RuntimeFrame, RuntimeInstance};
use profiler_ebpf::unwind::{Memory, RuleRow};
use serde::{Deserialize, Serialize};

use crate::attach::Attacher;
use crate::environment::Variable;
use crate::inspect::{InspectedProcess, MappedBinary, Recognized};
use crate::jit::names::ShortName;
use crate::{RUNTIMES, ScriptFunction, SourceCache};

/// A language runtime. Only its name is required: each other method's default means that the runtime
/// needs nothing special there.
pub trait Runtime: Sync {
    /// The name that people know it by. The summary's `attached` list shows it too.
    fn name(&self) -> &'static str;

    /// Whether a process that maps a file of this name gets its JIT code from this runtime.
    fn owns_file(&self, _file_name: &str) -> bool {
        false
    }

    /// Whether a program of this name starts the runtime, which is in another file.
    fn is_launcher(&self, _file_name: &str) -> bool {
        false
    }

    /// The id of this runtime's step in the BPF program, if it has one. The runtime then implements
    /// [`Self::inspect`], and [`Self::function`] or [`Self::live_function`].
    fn walker(&self) -> Option<u32> {
        None
    }

    /// Whether its step also names the code that its JIT compiler makes.
    fn walks_jit_code(&self) -> bool {
        false
    }

    /// Recognizes this runtime by a binary's symbols, and works out what its step needs. This runs in
    /// a worker.
    fn inspect(&self, _binary: &mut MappedBinary) -> Option<Recognized> {
        None
    }

    /// Reads the function of a frame that its step gave. `memory` is what the BPF program copied, or
    /// else the live process. Returns `None` unless the function still has the frame's check value.
    fn function(
        &self,
        _instance: &RuntimeInstance,
        _frame: &RuntimeFrame,
        _memory: &mut dyn Memory,
    ) -> Option<ScriptFunction> {
        None
    }

    /// Reads a function from the live process. This runs in a worker, whose `cache` outlasts the call.
    fn live_function(
        &self,
        instance: &RuntimeInstance,
        frame: &RuntimeFrame,
        process: &mut dyn InspectedProcess,
        _cache: &mut SourceCache,
    ) -> Option<ScriptFunction> {
        self.function(instance, frame, process)
    }

    /// How the native calls of its evaluator relate to its frames.
    fn evaluator(&self) -> Evaluator {
        Evaluator::RunsFrames
    }

    /// How the unwinder gets from a frame of this runtime's JIT code to its caller.
    fn jit_unwinding(&self) -> JitUnwinding {
        JitUnwinding::FramePointers
    }

    /// The flag without which its JIT code keeps no frame pointers, as [`Attacher::read_flags`] names it.
    fn frame_pointer_option(&self) -> Option<&'static str> {
        None
    }

    /// For [`JitUnwinding::Arenas`], returns the unwind rules of each table page of an arena, or
    /// `None` if the bytes are not an arena's. This runs in a worker.
    fn arena_rules(&self, _arena: &[u8]) -> Option<Vec<Vec<RuleRow>>> {
        None
    }

    /// The path of the memory file through which the runtime maps its JIT code twice, once to write
    /// and once to run. A mapping of that file counts as anonymous memory.
    fn jit_memory_file(&self) -> Option<&'static str> {
        None
    }

    /// The functions in which its stacks begin. A stack that ends in one of these is complete.
    fn start_functions(&self) -> &'static [&'static str] {
        &[]
    }

    /// Whether `next`, the frame that a walk finds above `callee`, is a leftover that stands where
    /// the true caller belongs. Both are JIT functions.
    fn hides_caller(&self, _callee: &Function, _next: &Function) -> bool {
        false
    }

    /// Shortens a name from a perf map or a jitdump file of one of this runtime's processes.
    fn short_name<'a>(&self, _full_name: &'a str) -> Option<ShortName<'a>> {
        None
    }

    /// Whether its names carry a tag such as `py::`, so that [`Self::short_name`] can be tried on
    /// the names of any process.
    fn tags_names(&self) -> bool {
        false
    }

    /// The variables that make a command of this runtime write its JIT symbols. They are set only where its step
    /// cannot run.
    fn environment(&self) -> &'static [Variable] {
        &[]
    }

    /// The way to ask a running process for its JIT symbols, if there is one.
    fn attacher(&self) -> Option<&'static dyn Attacher> {
        None
    }

    /// What the user can do when the runtime's JIT code has no symbols.
    fn jit_symbols_advice(&self) -> &'static str {
        ""
    }

    /// Says which of its objects `--alloc` cannot see, and what would show them.
    fn own_heap(&self) -> &'static str {
        "keeps its objects in a heap of its own"
    }

    /// The facts from which the summary and `annotate` make their advice about this runtime.
    fn hints(&self) -> &'static [RuntimeHint] {
        &[]
    }
}

/// What a native call of an interpreter's evaluator does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evaluator {
    /// It runs one group of frames, or JIT code takes its place.
    RunsFrames,
    /// It runs one group of frames. It may be called through a trampoline, which a perf map names
    /// after the first of them.
    AfterTrampoline,
    /// It calls the loop that runs one group of frames, and either may call JIT code.
    CallsLoop,
    /// It runs one group of frames, except that a call which is only one frame away from the last goes
    /// on with the same group. That is how Perl catches exceptions.
    Reenters,
    /// It runs frames on a stack of their own, and the walk ends with those.
    HasOwnStack,
}

/// How the frames of a runtime's JIT code are walked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JitUnwinding {
    /// By frame pointers. In a small region, code that keeps none gets inferred rules, unless the runtime has a step for it.
    FramePointers,
    /// By frame pointers, which may lead to another stack: the JIT code has a stack of its own, and
    /// calls native code on the thread's.
    OwnStack,
    /// The code fills arenas of this size, whose unwind rules come from [`Runtime::arena_rules`].
    Arenas { bytes: u64 },
}

/// A runtime's position in the registry. The lower of two ids has priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RuntimeId(u8);

impl RuntimeId {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..RUNTIMES.len() as u8).map(Self)
    }

    /// The runtime whose own code the file at `path` holds.
    pub fn of_file(path: &Path) -> Option<Self> {
        let file_name = path.file_name()?.to_str()?;
        Self::all().find(|runtime| runtime.owns_file(file_name))
    }

    /// The runtime that a command will run, if the name of its program at `path` tells that.
    pub fn of_program(path: &Path) -> Option<Self> {
        let file_name = path.file_name()?.to_str()?;
        Self::of_file(path).or_else(|| Self::all().find(|runtime| runtime.is_launcher(file_name)))
    }

    /// The runtime whose step has this id in the BPF program.
    pub fn of_walker(walker: u32) -> Option<Self> {
        Self::all().find(|runtime| runtime.walker() == Some(walker))
    }

    /// The runtime that has this [`Runtime::name`].
    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|runtime| runtime.name() == name)
    }
}

/// Returns the hints of all runtimes.
pub fn hints() -> &'static [RuntimeHint] {
    static HINTS: LazyLock<Vec<RuntimeHint>> =
        LazyLock::new(|| RUNTIMES.iter().flat_map(|runtime| runtime.hints()).copied().collect());
    &HINTS
}

impl Deref for RuntimeId {
    type Target = dyn Runtime;

    fn deref(&self) -> &Self::Target {
        RUNTIMES[usize::from(self.0)]
    }
}

#[test]
fn a_file_belongs_to_the_runtime_whose_code_it_holds() {
    for (path, expected) in [
        ("/jdk/lib/server/libjvm.so", Some("JVM")),
        ("/dotnet/libcoreclr.so", Some(".NET")),
        ("/usr/lib/libnode.so.108", Some("Node")),
        ("/erts/bin/beam.smp", Some("Erlang")),
        ("/usr/sbin/php-fpm8.2", Some("PHP")),
        ("/usr/lib/libpython3.12.so.1.0", Some("Python")),
        ("/usr/lib/libruby-3.1.so.3.1.2", Some("Ruby")),
        ("/usr/bin/perl", Some("Perl")),
        ("/opt/node/libc.so.6", None),
    ] {
        assert_eq!(RuntimeId::of_file(Path::new(path)).map(|runtime| runtime.name()), expected);
    }
}
