//! What a JIT compiler says of the instructions of one compilation: their lines, and the calls that it inlined.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Function;

/// A table comes from a worker or from a stored profile, so none of its indexes is trusted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InlineTable {
    /// Many compilations inline the same functions, and can share them.
    pub functions: Vec<Arc<Function>>,
    /// A caller comes before the scopes that are inlined in it.
    pub scopes: Vec<Scope>,
    /// In order, each offset in the code from which on the instructions have another scope, and its index.
    pub starts: Vec<[u32; 2]>,
}

/// One line of one call of a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Scope {
    pub function: u32,
    pub line: u32,
    /// The scope of the call that this one was inlined for.
    pub caller: Option<u32>,
}

impl InlineTable {
    /// The index in `starts` for instructions that the compiler does not describe.
    pub const NO_SCOPE: u32 = u32::MAX;
    /// A longer chain of inlined calls loses its outer ones.
    pub const MAX_DEPTH: usize = 256;

    pub fn is_empty(&self) -> bool {
        self.starts.is_empty()
    }

    /// Returns the functions and the lines of the instruction at `offset`, innermost first.
    pub fn at(&self, offset: u64) -> impl Iterator<Item = (&Function, u32)> {
        let passed = self.starts.partition_point(|[start, _]| u64::from(*start) <= offset);
        let scope = |index: u32| self.scopes.get(index as usize);
        let innermost = passed.checked_sub(1).and_then(|index| scope(self.starts[index][1]));
        std::iter::successors(innermost, move |inner| scope(inner.caller?))
            .take(Self::MAX_DEPTH)
            .map_while(|scope| Some((&**self.functions.get(scope.function as usize)?, scope.line)))
    }

    /// About how much memory the table takes.
    pub fn bytes(&self) -> usize {
        let functions: usize = self.functions.iter().map(|function| function.bytes()).sum();
        functions + size_of_val(&self.scopes[..]) + size_of_val(&self.starts[..])
    }
}

#[test]
fn an_instruction_has_its_chain_of_calls_and_a_damaged_table_ends() {
    let scope = |function, line, caller| Scope { function, line, caller };
    let table = InlineTable {
        functions: ["outer", "inner"].map(|name| Function::named(name).into()).into(),
        scopes: vec![
            scope(0, 3, None),
            scope(1, 9, Some(0)),
            scope(1, 1, Some(2)),
            scope(7, 1, None),
        ],
        starts: vec![[4, 0], [8, 1], [12, InlineTable::NO_SCOPE], [16, 2], [20, 3]],
    };
    let at = |offset| Vec::from_iter(table.at(offset).map(|(found, line)| (&found.name[..], line)));
    assert_eq!((at(7), at(8)), (vec![("outer", 3)], vec![("inner", 9), ("outer", 3)]));
    assert_eq!([3, 12, 16, 20].map(|offset| at(offset).len()), [0, 0, InlineTable::MAX_DEPTH, 0]);
}
