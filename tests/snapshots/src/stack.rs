//! The stack that a replay gives, and its text, which is also the form of an expected stack.

use std::fmt;

/// The last line of a stack whose walk reached the thread's outermost frame.
const COMPLETE: &str = "complete";
const INCOMPLETE: &str = "incomplete";
/// Stands for the function of a frame that has no symbol.
const UNSYMBOLIZED: &str = "?";

#[derive(Clone, Debug, PartialEq)]
pub struct Stack {
    /// Innermost first. An inlined call is a frame of its own.
    pub frames: Vec<Frame>,
    /// Where each native frame is, innermost first. Inlined calls and script frames have no entry.
    pub positions: Vec<CodePosition>,
    pub is_complete: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub function: Option<String>,
    /// The name of the mapped file without its folder, or the runtime of a script frame.
    pub module: String,
    /// The source file's name without its folder, and the line.
    pub source: Option<(String, u32)>,
}

/// A byte of code in a mapped file.
#[derive(Clone, Debug, PartialEq)]
pub struct CodePosition {
    pub path: String,
    pub file_offset: u64,
}

impl Stack {
    pub fn has_jit_frames(&self) -> bool {
        self.frames.iter().any(|frame| frame.module == "[jit]")
    }

    /// Returns the columns of each line of the text: the frames, and then how the walk ended.
    pub fn lines(&self) -> Vec<Vec<String>> {
        let columns = |frame: &Frame| {
            let function = frame.function.as_deref().unwrap_or(UNSYMBOLIZED).to_owned();
            let source = frame.source.as_ref().map(|(file, line)| format!("{file}:{line}"));
            [function, frame.module.clone()].into_iter().chain(source).collect()
        };
        let end = if self.is_complete { COMPLETE } else { INCOMPLETE };
        self.frames.iter().map(columns).chain([vec![end.to_owned()]]).collect()
    }
}

impl fmt::Display for Stack {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for columns in self.lines() {
            let line: String = columns.iter().map(|column| format!("{column:24}  ")).collect();
            writeln!(out, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

impl fmt::Display for CodePosition {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}+{:#x}", self.path, self.file_offset)
    }
}
