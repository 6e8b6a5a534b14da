//! Reads the names of Ruby's symbols and classes. The BPF program copies none of this.

use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::ruby::Layout;
use profiler_ebpf::unwind::runtimes::ruby::iseq::{self, OBJECT_MEMBERS, TYPE_MASK};

use super::LAYOUTS;
use crate::layouts::Row;
use crate::script::{self, member};

/// The array of all symbols is one of arrays, each of which has the string and the symbol of this many.
const SYMBOLS_PER_ARRAY: u64 = 512;
/// A class's hidden variables are looked for among this many.
const MAX_VARIABLES: u64 = 256;
/// An entry of a hash table has a hash, a key and a value.
const ENTRY_BYTES: u64 = 24;

pub struct Objects<'a> {
    layout: &'a Layout,
    row: Row,
    memory: &'a mut dyn Memory,
}

impl<'a> Objects<'a> {
    pub fn new(layout: &'a Layout, memory: &'a mut dyn Memory) -> Option<Self> {
        Some(Self { layout, row: Row::all(LAYOUTS).nth(layout.row.into())?, memory })
    }

    fn word(&mut self, base: u64, offset_name: &str) -> Option<u64> {
        member(self.memory, base, self.row.get(offset_name)?)
    }

    fn constant(&self, name: &str) -> Option<u64> {
        self.row.get(name).map(u64::from)
    }

    fn flags(&mut self, object: u64) -> Option<u64> {
        member(self.memory, object, 0u16)
    }

    fn string(&mut self, address: u64) -> Option<String> {
        // What is not a string leaves the caller without a name.
        script::text(iseq::text(&self.layout.offsets, address, &mut self.memory).ok()?, self.memory)
    }

    fn item(&mut self, array: u64, index: u64) -> Option<u64> {
        let [flags, _, mut length, _, mut items]: [u64; 5] = member(self.memory, array, 0u16)?;
        if flags & u64::from(self.layout.offsets.array_embed_flag) != 0 {
            length = flags >> self.constant("array_length_shift")?
                & self.constant("array_length_mask")?;
            items = array.wrapping_add(OBJECT_MEMBERS);
        }
        let has_item = Some(flags & TYPE_MASK) == self.constant("array_type") && index < length;
        has_item.then(|| member(self.memory, items, index.wrapping_mul(8)))?
    }

    /// Returns the text of the symbol that has this id.
    pub fn symbol(&mut self, id: u64) -> Option<String> {
        let is_operator = id <= self.constant("last_operator")?;
        let number = if is_operator { id } else { id >> self.constant("symbol_shift")? };
        let arrays = member(self.memory, self.layout.symbols, 0u16)?;
        let array = self.item(arrays, number / SYMBOLS_PER_ARRAY)?;
        let string = self.item(array, number % SYMBOLS_PER_ARRAY * 2)?;
        self.string(string)
    }

    /// Returns what comes before the name of a method of `class`: `Shop#`, or `Shop.` in its singleton.
    /// That is nothing for a class without a name, and `None` if the class cannot be read.
    pub fn method_prefix(&mut self, class: u64) -> Option<String> {
        let mut prefix = || {
            if self.flags(class)? >> self.constant("singleton_shift")? & 1 == 0 {
                return Some(self.class_name(class)? + "#");
            }
            let attached = self.class_member(class, "class_attached", "__attached__")?;
            Some(self.class_name(attached)? + ".")
        };
        prefix().or_else(|| self.flags(class).map(|_| String::new()))
    }

    pub fn class_name(&mut self, class: u64) -> Option<String> {
        let kind = Some(self.flags(class)? & TYPE_MASK);
        if kind != self.constant("class_type") && kind != self.constant("module_type") {
            return None;
        }
        let path = self.class_member(class, "class_path", "__classpath__")?;
        // A name that starts like this has the address of an anonymous class in it.
        self.string(path).filter(|name| !name.starts_with('#'))
    }

    /// From 3.3 on this is a member of the class's struct, and before that a hidden variable.
    fn class_member(&mut self, class: u64, offset_name: &str, variable: &str) -> Option<u64> {
        if self.row.get(offset_name).is_some() {
            self.word(class, offset_name)
        } else if self.layout.shapes != 0 {
            self.variable_by_shape(class, variable)
        } else {
            self.variable_in_table(class, variable)
        }
    }

    fn variable_in_table(&mut self, class: u64, name: &str) -> Option<u64> {
        let extension = self.word(class, "class_extension")?;
        let table = self.word(extension, "extension_variables")?;
        let (entries, count) = (self.word(table, "table_entries")?, self.word(table, "table_end")?);
        (0..count.min(MAX_VARIABLES)).find_map(|index| {
            let [_, id, value]: [u64; 3] = member(self.memory, entries, index * ENTRY_BYTES)?;
            (self.symbol(id)? == name).then_some(value)
        })
    }

    /// Each shape adds one variable to those of its parent.
    fn variable_by_shape(&mut self, class: u64, name: &str) -> Option<u64> {
        let mut number = self.flags(class)? >> self.constant("shape_shift")?;
        for _ in 0..MAX_VARIABLES {
            let shape = self.layout.shapes.wrapping_add(number * self.constant("shape_bytes")?);
            let id = self.word(shape, "shape_name")?;
            if self.symbol(id).as_deref() == Some(name) {
                let count: u32 = member(self.memory, shape, self.row.get("shape_count")?)?;
                let values = self.word(class, "class_variables")?;
                return member(self.memory, values, 8 * u64::from(count.checked_sub(1)?));
            }
            let parent: u32 = member(self.memory, shape, self.row.get("shape_parent")?)?;
            number = Some(parent).filter(|parent| *parent != u32::MAX)?.into();
        }
        None
    }
}
