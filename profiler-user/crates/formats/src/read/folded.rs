//! Reads folded stacks, with the line endings, comments and fractional counts that other tools
//! write.

use anyhow::{Context, Result, ensure};
use bpfprof_profile::text::printable;
use bpfprof_profile::{
    FOLDED_EVENT, Function, Id, Interner, Line, Location, Module, ModuleKind, Profile, Recording,
    Row, SampleType, Slice, Stack, Task, Values,
};
use rustc_hash::FxHashMap;

use crate::read::MAX_DEPTH;
use crate::read::budget::{MemoryBudget, RECORD_BYTES, frame_bytes};

/// Sums of weights must stay exact in a float.
const MAX_TOTAL: f64 = (1u64 << 53) as f64;

#[derive(Default)]
struct FoldedReader<'a> {
    modules: Interner<Module>,
    functions: Interner<Function>,
    locations: Interner<Location>,
    /// The locations so far, by the text of a frame and of the inlined frames that follow it, and whether it is user code.
    known: FxHashMap<(&'a [u8], bool), Id<Location>>,
    stacks: Interner<Stack>,
    weights: Vec<f64>,
}

/// Reads `bytes`, which must be UTF-8 with no byte-order mark.
pub fn read(mut bytes: &[u8], budget: &mut MemoryBudget) -> Result<Profile> {
    let newline = if memchr::memchr(b'\n', bytes).is_some() { b'\n' } else { b'\r' };
    let (mut reader, mut number) = (FoldedReader::default(), 0);
    while !bytes.is_empty() {
        let (line, rest) =
            bytes.split_at(memchr::memchr(newline, bytes).map_or(bytes.len(), |at| at + 1));
        (bytes, number) = (rest, number + 1);
        let new_bytes = reader.line(line.trim_ascii()).with_context(|| {
            let start = String::from_utf8_lossy(&line.trim_ascii()[..line.trim_ascii().len().min(60)]);
            format!("it is not a pprof profile, and as folded stacks, line {number} (\"{}\") cannot be read", printable(&start))
        })?;
        budget.spend(new_bytes)?;
    }
    reader.finish()
}

impl<'a> FoldedReader<'a> {
    /// Adds one line to the profile, and returns the bytes of memory that this took.
    fn line(&mut self, line: &'a [u8]) -> Result<usize> {
        let (frames, count) =
            line.split_at(line.iter().rposition(u8::is_ascii_whitespace).map_or(0, |at| at + 1));
        let weight = str::from_utf8(count)
            .ok()
            .and_then(|text| text.parse::<f64>().ok())
            .filter(|weight| (0.0..MAX_TOTAL).contains(weight));
        // A name may start with a comment marker too. Such a line has no space after the marker,
        // and ends in a count.
        let is_comment = |mark: &[u8]| match line.strip_prefix(mark) {
            Some([next, ..]) => weight.is_none() || next.is_ascii_whitespace() || *next == mark[0],
            rest => rest.is_some(),
        };
        if line.is_empty() || is_comment(b"#") || is_comment(b"//") {
            return Ok(0);
        }
        let known_before = self.known.len();
        let weight = weight.context("it must end in a space and a count that is not negative")?;
        let frames = frames.trim_ascii();
        let separators = memchr::memchr_iter(b';', frames).count();
        ensure!(separators < MAX_DEPTH, "it has more than the limit of {MAX_DEPTH} frames");
        let mut stack = Stack { frames: Vec::with_capacity(separators + 1), ..Stack::default() };
        let (mut end, mut frame_end) = (frames.len(), frames.len());
        for start in memchr::memrchr_iter(b';', frames).map(|at| at + 1).chain([0]) {
            // An inlined frame is part of its caller's location.
            if !frames[start..frame_end].ends_with(b"_[i]") || start == 0 {
                let text = &frames[start..end];
                let in_kernel = text
                    .strip_suffix(b"_[k]")
                    .filter(|_| stack.kernel_frames == stack.frames.len());
                stack.kernel_frames += usize::from(in_kernel.is_some());
                stack.frames.push(self.location(in_kernel.unwrap_or(text), in_kernel.is_none()));
                end = start.saturating_sub(1);
            }
            frame_end = start.saturating_sub(1);
        }
        let index = self.stacks.intern(stack).index();
        let stack_bytes = 2 * RECORD_BYTES + (separators + 1) * frame_bytes(0) + frames.len();
        let new_bytes = usize::from(index == self.weights.len()) * stack_bytes
            + (self.known.len() - known_before) * 4 * RECORD_BYTES;
        self.weights.resize(self.weights.len().max(index + 1), 0.0);
        self.weights[index] += weight;
        Ok(new_bytes)
    }

    fn location(&mut self, text: &'a [u8], may_be_managed: bool) -> Id<Location> {
        *self.known.entry((text, may_be_managed)).or_insert_with(|| {
            let mut module = None;
            let line = |(depth, name): (usize, &str)| {
                let managed =
                    name.strip_suffix("_[j]").filter(|name| !name.is_empty() && may_be_managed);
                if managed.is_some() {
                    module = Some(
                        self.modules.intern(Module { kind: ModuleKind::Jit, ..Module::default() }),
                    );
                }
                let name =
                    managed.or(name.strip_suffix("_[i]").filter(|_| depth > 0)).unwrap_or(name);
                Line { function: self.functions.intern(Function::named(name)), number: 0 }
            };
            let mut lines =
                Vec::from_iter(String::from_utf8_lossy(text).split(';').enumerate().map(line));
            lines.reverse();
            self.locations.intern(Location { module, lines, ..Location::default() })
        })
    }

    fn finish(self) -> Result<Profile> {
        let total: f64 = self.weights.iter().sum();
        ensure!(total < MAX_TOTAL, "its counts add up to more than 2^53");
        // Rounding would distort counts that are mostly fractions, so those are kept in
        // thousandths.
        let distortion: f64 =
            self.weights.iter().map(|weight| (weight - weight.round()).abs()).sum();
        let mixed_rates = distortion > total / 10.0;
        let (event, target) = (FOLDED_EVENT.into(), "folded stacks".into());
        let recording =
            Recording { foreign: true, mixed_rates, event, target, ..Recording::default() };
        let row = |(index, weight): (usize, &f64)| {
            let [samples, events] = [1.0, 1000.0].map(|scale| (weight * scale).round() as u64);
            Row {
                waits: None,
                stack: Id::at(index),
                task: Id::at(0),
                cpu: None,
                slice: Slice::default(),
                samples,
                values: Values::of(SampleType::Cpu, events),
            }
        };
        Ok(Profile {
            recording,
            modules: self.modules.into_list(),
            functions: self.functions.into_list(),
            locations: self.locations.into_list(),
            stacks: self.stacks.into_list(),
            tasks: [Task::default()].into_iter().collect(),
            rows: self.weights.iter().enumerate().map(row).collect(),
            ..Profile::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use bpfprof_profile::view::{FoldedStacks, FrameKind, ViewOptions};
    use proptest::prelude::*;

    use super::*;

    fn read(bytes: &[u8]) -> Result<Profile> {
        crate::read::profile(bytes, u64::MAX)
    }

    fn again(text: &[u8]) -> Result<String> {
        let mut bytes = Vec::new();
        crate::write::folded::write(
            &FoldedStacks::of(&read(text)?, &ViewOptions::default()),
            &mut bytes,
        )?;
        Ok(String::from_utf8(bytes)?)
    }

    #[test]
    fn a_file_as_people_have_it_reads_like_a_clean_one() {
        let clean = "main;my func;inner_[i] 3\nmain;write;sys_write_[k] 12\n";
        assert_eq!(again(clean.as_bytes()).unwrap(), clean);
        let messy = "\u{feff}# made in 2026\r\n\r\nmain;my func;inner_[i]\t1.5 \r\n  main;write;sys_write_[k]   1.2e1\r\n#end\r\nmain;my func;inner_[i] 1.5";
        assert_eq!(again(messy.as_bytes()).unwrap(), clean);
        let with_slashes = "// made in 2026\n//\n/// 3\n//no count\n".to_owned() + clean;
        assert_eq!(again(with_slashes.as_bytes()).unwrap(), clean);
        assert_eq!(again(b"//lib:rule;f 2").unwrap(), "//lib:rule;f 2\n");
        for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
            let wide = Vec::from_iter(messy.encode_utf16().flat_map(to_bytes));
            assert_eq!(again(&wide).unwrap(), clean);
        }
        assert_eq!(
            [&b""[..], b"\xff\xfe", b"\r\n"].map(|input| again(input).unwrap()),
            ["", "", ""]
        );
        assert_eq!(again(b" 4\na;\xff 1\n").unwrap(), "[unknown] 4\na;\u{fffd} 1\n");
        assert_eq!(again(b"a 0.25\nb 0.001\n").unwrap(), "a 250\nb 1\n");
    }

    #[test]
    fn each_suffix_gives_its_frame_a_kind() {
        let text = "main;run_[j];part_[i];odd_[j]_[k];sys_read_[k] 1\n";
        assert_eq!(again(text.as_bytes()).unwrap(), text);
        let view = FoldedStacks::of(&read(text.as_bytes()).unwrap(), &ViewOptions::default());
        let kinds = view.stacks[0].0.iter().map(|id| view.frames[*id].kind);
        use FrameKind::{Inlined, Kernel, Managed, User};
        assert!(kinds.eq([User, Managed, Inlined, Kernel, Kernel]));
    }

    #[test]
    fn a_line_that_cannot_be_read_is_named_by_its_number() {
        let deep = format!("{} 1", "f;".repeat(MAX_DEPTH + 1));
        for bad in ["no count", "negative -1", "endless inf", "odd NaN", &deep] {
            assert!(
                format!("{:#}", again(format!("a 1\n\n{bad}\n").as_bytes()).unwrap_err())
                    .contains("line 3 ")
            );
        }
    }

    proptest! {
        #![proptest_config(bpfprof_profile::example::seeded())]

        #[test]
        fn what_was_written_reads_back_the_same(text in "([a#/é;]{0,3}(_\\[[ijk]\\])?;?){0,5} [0-9]") {
            let once = again(text.as_bytes()).unwrap();
            let total = |text: &str| read(text.as_bytes()).unwrap().rows.iter().map(|row| row.samples).sum::<u64>();
            prop_assert_eq!(total(&once), total(&text));
        }
    }
}
