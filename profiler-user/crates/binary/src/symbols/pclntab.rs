//! Reads Go's `pclntab`: the table of functions, lines and inlined calls that even a stripped
//! binary keeps. It supports the layouts of Go 1.18 and later. This file imports nothing of the
//! crate, so that the fuzzer can build it.
//!
//! A damaged table makes a lookup return `None`, and the address is then counted as unsymbolized.

const MAGIC_1_18: u32 = 0xffff_fff0;
const MAGIC_1_20: u32 = 0xffff_fff1;
const PCDATA_INLINE_INDEX: usize = 2;
const FUNCDATA_INLINE_TREE: usize = 3;
const MAX_INLINED_DEPTH: usize = 256;
const MAX_NAME_BYTES: usize = 8192;

fn word(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn string(table: &[u8], offset: u32) -> Option<&[u8]> {
    let rest = table.get(offset as usize..)?;
    Some(&rest[..rest.iter().take(MAX_NAME_BYTES).position(|byte| *byte == 0)?])
}

pub struct Pclntab<'a> {
    /// The address that the functions' entries count from. Go 1.26 leaves this field 0.
    pub text_start: u64,
    has_start_lines: bool,
    instruction_bytes: u32,
    count: usize,
    names: &'a [u8],
    units: &'a [u8],
    files: &'a [u8],
    values: &'a [u8],
    functions: &'a [u8],
}

#[derive(Debug, PartialEq)]
pub struct GoFrame<'a> {
    pub function: &'a [u8],
    pub file: &'a [u8],
    pub line: u32,
    /// The line of the `func` keyword, or 0 before Go 1.20.
    pub start_line: u32,
}

pub struct GoFunction<'a> {
    table: &'a Pclntab<'a>,
    /// The function's offset from the start of the text.
    pub entry: u32,
    pub size: u32,
    record: &'a [u8],
}

impl<'a> Pclntab<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let magic = word(bytes, 0).filter(|magic| [MAGIC_1_18, MAGIC_1_20].contains(magic))?;
        let &[0, 0, instruction_bytes @ (1 | 2 | 4), width @ (4 | 8)] = bytes.get(4..8)? else {
            return None;
        };
        let field = |index: usize| {
            let at = 8 + index * usize::from(width);
            Some(
                u64::from(word(bytes, at)?)
                    | if width == 8 { u64::from(word(bytes, at + 4)?) << 32 } else { 0 },
            )
        };
        let part = |index| bytes.get(usize::try_from(field(index)?).ok()?..);
        let functions = part(7)?;
        Some(Self {
            text_start: field(2)?,
            has_start_lines: magic == MAGIC_1_20,
            instruction_bytes: instruction_bytes.into(),
            count: usize::try_from(field(0)?).ok().filter(|count| *count < functions.len() / 8)?,
            names: part(3)?,
            units: part(4)?,
            files: part(5)?,
            values: part(6)?,
            functions,
        })
    }

    pub fn function(&self, index: usize) -> Option<GoFunction<'_>> {
        if index >= self.count {
            return None;
        }
        let (entry, next) =
            (word(self.functions, index * 8)?, word(self.functions, index * 8 + 8)?);
        let record = self.functions.get(word(self.functions, index * 8 + 4)? as usize..)?;
        Some(GoFunction { table: self, entry, size: next.checked_sub(entry)?, record })
    }

    /// Returns the index of the last function that starts at or before `offset`, or else 0.
    pub fn index_at(&self, offset: u32) -> usize {
        let entries = &self.functions.as_chunks::<8>().0[..self.count];
        entries.partition_point(|entry| word(entry, 0) <= Some(offset)).saturating_sub(1)
    }

    /// Returns the calls at an address, innermost first. `function_data` holds the trees of inlined
    /// calls. Without it, only the outermost function is returned.
    pub fn find(&self, address: u64, function_data: Option<&'a [u8]>) -> Option<Vec<GoFrame<'_>>> {
        let offset = u32::try_from(address.checked_sub(self.text_start)?).ok()?;
        let function = self.function(self.index_at(offset))?;
        let mut pc = offset.checked_sub(function.entry).filter(|pc| *pc < function.size)?;
        // This rejects the padding after a function, which has no line.
        function.place(pc)?;
        let mut calls = Vec::new();
        while let Some(index) = function.inline_index(pc) {
            let Some(data) = function_data.filter(|_| calls.len() < MAX_INLINED_DEPTH) else {
                // The table's line may be that of an inlined function, so it is left out.
                return Some(vec![GoFrame {
                    function: function.name()?,
                    file: b"",
                    line: 0,
                    start_line: 0,
                }]);
            };
            let ((name, parent_pc, start_line), (file, line)) =
                (function.inlined(data, index)?, function.place(pc)?);
            calls.push(GoFrame { function: name, file, line, start_line });
            pc = parent_pc;
        }
        let (file, line) = function.place(pc)?;
        let start_line = if self.has_start_lines { word(function.record, 36)? } else { 0 };
        calls.push(GoFrame { function: function.name()?, file, line, start_line });
        Some(calls)
    }

    /// Whether `data` holds the trees of inlined calls. Go's versions keep the pointer to them in
    /// different fields, so each candidate is tested.
    pub fn is_function_data(&self, data: &[u8]) -> bool {
        let functions = (0..self.count.min(2000)).filter_map(|index| self.function(index));
        let mut with_trees =
            functions.filter(|function| function.inline_tree().is_some()).take(100).peekable();
        with_trees.peek().is_some()
            && with_trees.all(|function| {
                function.inlined(data, 0).is_some_and(|(name, ..)| name.contains(&b'.'))
            })
    }
}

impl<'a> GoFunction<'a> {
    pub fn name(&self) -> Option<&'a [u8]> {
        string(self.table.names, word(self.record, 4)?)
    }

    /// Whether the function is the outermost frame of a stack, by Go's `TOPFRAME` flag.
    pub fn is_outermost(&self) -> bool {
        self.record.get(self.fixed_size() - 3).is_some_and(|flags| flags & 1 != 0)
    }

    /// Whether the function sets the stack pointer in a way that [`Self::frame_sizes`] does not
    /// describe.
    pub fn switches_stacks(&self) -> bool {
        self.record.get(self.fixed_size() - 3).is_some_and(|flags| flags & 2 != 0)
    }

    /// Returns each distance of the stack pointer from its value at the call, with the offset in
    /// the function up to which that distance holds.
    pub fn frame_sizes(&self) -> impl Iterator<Item = (i32, u32)> + use<'a> {
        self.runs(word(self.record, 16).unwrap_or(0))
    }

    fn fixed_size(&self) -> usize {
        if self.table.has_start_lines { 44 } else { 40 }
    }

    /// Decodes the pc-value table that starts at `start`. Each item is a value and the offset up to
    /// which it holds.
    fn runs(&self, start: u32) -> impl Iterator<Item = (i32, u32)> + use<'a> {
        let mut rest = self
            .table
            .values
            .get(start as usize..)
            .filter(|_| start != 0)
            .unwrap_or_default()
            .iter();
        let mut number = move || {
            let mut value = 0u32;
            for shift in (0..32).step_by(7) {
                let byte = *rest.next()?;
                value |= u32::from(byte & 0x7f) << shift;
                if byte < 0x80 {
                    return Some(value);
                }
            }
            None
        };
        let (mut value, mut end, unit) = (-1i32, 0u32, self.table.instruction_bytes);
        std::iter::from_fn(move || {
            let change = number().filter(|change| *change != 0 || end == 0)?;
            value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
            end = end.checked_add(number().filter(|length| *length > 0)?.checked_mul(unit)?)?;
            Some((value, end))
        })
    }

    fn value(&self, start: u32, pc: u32) -> Option<u32> {
        self.runs(start).find(|(_, end)| pc < *end)?.0.try_into().ok()
    }

    fn place(&self, pc: u32) -> Option<(&'a [u8], u32)> {
        let file = word(self.record, 32)?.checked_add(self.value(word(self.record, 20)?, pc)?)?;
        let file = string(self.table.files, word(self.table.units, file as usize * 4)?)
            .unwrap_or_default();
        Some((file, self.value(word(self.record, 24)?, pc)?))
    }

    fn pc_tables(&self) -> Option<usize> {
        Some(word(self.record, 28)? as usize)
    }

    fn inline_index(&self, pc: u32) -> Option<u32> {
        if self.pc_tables()? <= PCDATA_INLINE_INDEX {
            return None;
        }
        self.value(word(self.record, self.fixed_size() + 4 * PCDATA_INLINE_INDEX)?, pc)
    }

    fn inline_tree(&self) -> Option<usize> {
        if usize::from(*self.record.get(self.fixed_size() - 1)?) <= FUNCDATA_INLINE_TREE {
            return None;
        }
        let offset =
            word(self.record, self.fixed_size() + 4 * (self.pc_tables()? + FUNCDATA_INLINE_TREE))?;
        (offset != u32::MAX).then_some(offset as usize)
    }

    /// Returns an inlined function's name, the offset of an instruction that has the line of
    /// the call to it, and its start line.
    fn inlined(&self, data: &[u8], index: u32) -> Option<(&'a [u8], u32, u32)> {
        let (size, name_at) = if self.table.has_start_lines { (16, 4) } else { (20, 12) };
        let at = self.inline_tree()? + index as usize * size + name_at;
        let name = word(data, at)?;
        // A real name starts just after the NUL that ends the one before it.
        if *self.table.names.get(name.checked_sub(1)? as usize)? != 0 {
            return None;
        }
        let start_line = if self.table.has_start_lines { word(data, at + 8)? } else { 0 };
        Some((
            string(self.table.names, name)?,
            word(data, at + 4).filter(|pc| *pc < self.size)?,
            start_line,
        ))
    }
}
