//! What is known of the registers and the stack at one instruction, on every path that leads to it.

use super::instruction::Abi;

const MAX_PRESERVED: usize = 12;
/// Code that has no frame writes no further than this into its caller's.
const MAX_ARGUMENT_BYTES: i32 = 128;

/// An address in the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    /// The offset counts from the CFA if this is 0. Otherwise it counts from a value that the instruction with this
    /// number computed, by aligning the stack or by growing it by a variable amount.
    pub origin: u32,
    pub offset: i32,
}

impl Place {
    pub fn offset_from_cfa(self) -> Option<i32> {
        (self.origin == 0).then_some(self.offset)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    Unknown,
    Constant(i32),
    /// What the register with this index in [`Abi::preserved`] held when the function was entered.
    Entry(u8),
    Stack(Place),
}

impl Value {
    pub const RETURN_ADDRESS: Self = Self::Entry(0);

    pub fn plus(self, addend: i64) -> Self {
        let sum = |offset: i32| i32::try_from(addend.checked_add(offset.into())?).ok();
        match self {
            _ if addend == 0 => Some(self),
            Self::Constant(value) => sum(value).map(Self::Constant),
            Self::Stack(place) => {
                sum(place.offset).map(|offset| Self::Stack(Place { offset, ..place }))
            }
            Self::Unknown | Self::Entry(_) => None,
        }
        .unwrap_or(Self::Unknown)
    }

    pub fn place(self) -> Option<Place> {
        if let Self::Stack(place) = self { Some(place) } else { None }
    }

    pub fn offset_from_cfa(self) -> Option<i32> {
        self.place()?.offset_from_cfa()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct State {
    pub registers: [Value; 32],
    /// Where each of [`Abi::preserved`] is saved.
    pub saved: [Option<Place>; MAX_PRESERVED],
    /// Where a function that has realigned its stack has stored the old stack pointer, and that one's offset from the CFA.
    pub stored_sp: Option<(Place, i32)>,
    /// The register with which the last instruction compared the stack pointer, as a loop that probes the stack does.
    pub compared_with_sp: Option<u8>,
    pub has_made_system_call: bool,
    /// Whether the code is the outermost of its thread.
    pub is_root: bool,
    /// Whether a subroutine may be running on the function's frame, so that a `ret` need not be the function's.
    pub may_be_in_subroutine: bool,
    /// Set by an instruction that no function would run in this state. It is cleared once it has been noticed.
    pub is_implausible: bool,
}

impl State {
    pub fn at_entry(abi: &Abi) -> Self {
        let mut state = Self {
            registers: [Value::Unknown; 32],
            saved: [None; MAX_PRESERVED],
            stored_sp: None,
            compared_with_sp: None,
            has_made_system_call: false,
            is_root: false,
            may_be_in_subroutine: false,
            is_implausible: false,
        };
        for (index, register) in (0..).zip(abi.preserved) {
            state.registers[*register] = Value::Entry(index);
        }
        let top = Place { origin: 0, offset: abi.entry_offset };
        state.registers[abi.sp] = Value::Stack(top);
        if abi.entry_offset != 0 {
            (state.saved[0], state.registers[abi.preserved[0]]) = (Some(top), Value::Unknown);
        }
        state
    }

    /// Whether the preserved register with this index has the value that it had on entry.
    pub fn is_intact(&self, abi: &Abi, index: usize) -> bool {
        self.registers[abi.preserved[index]] == Value::Entry(index as u8)
    }

    fn is_lost(&self, abi: &Abi, index: usize) -> bool {
        self.saved[index].is_none()
            && !self.is_intact(abi, index)
            && !self.registers.contains(&Value::Entry(index as u8))
    }

    pub fn has_lost_register(&self, abi: &Abi) -> bool {
        (0..abi.preserved.len()).any(|index| self.is_lost(abi, index))
    }

    /// Notes that an address is computed from a register. No function knows what its caller keeps in a preserved one.
    pub fn use_as_address(&mut self, register: usize) {
        self.is_implausible |= matches!(self.registers[register], Value::Entry(1..));
    }

    /// Whether the frame pointer points to the place at which the caller's is saved.
    pub fn has_frame_record(&self, abi: &Abi) -> bool {
        self.saved[1].is_some() && self.saved[1] == self.registers[abi.fp].place()
    }

    /// The offset of the stack pointer from the CFA.
    pub fn depth(&self, abi: &Abi) -> Option<i32> {
        self.registers[abi.sp].offset_from_cfa()
    }

    /// Whether the function could be left from here, by a return or a tail call.
    pub fn has_no_frame(&self, abi: &Abi) -> bool {
        self.depth(abi) == Some(abi.entry_offset)
    }

    pub fn load(&self, address: Value) -> Value {
        let Some(place) = address.place() else { return Value::Unknown };
        match (self.saved.iter().position(|saved| *saved == Some(place)), self.stored_sp) {
            (Some(index), _) => Value::Entry(index as u8),
            (None, Some((at, offset))) if at == place => Value::Stack(Place { origin: 0, offset }),
            _ => Value::Unknown,
        }
    }

    pub fn store(&mut self, abi: &Abi, address: Value, value: Value) {
        let Some(place) = address.place() else { return };
        self.saved
            .iter_mut()
            .filter(|saved| **saved == Some(place))
            .for_each(|saved| *saved = None);
        self.stored_sp.take_if(|(at, _)| *at == place);
        self.is_implausible |=
            self.has_no_frame(abi) && place.offset_from_cfa() >= Some(MAX_ARGUMENT_BYTES);
        let has_cfa_in_record =
            self.registers[abi.fp].offset_from_cfa().is_some() && self.has_frame_record(abi);
        match value {
            Value::Entry(index) => {
                self.saved[usize::from(index)] = self.saved[usize::from(index)].or(Some(place))
            }
            // With a frame record the old stack pointer is not needed, and this may be any pointer to a local.
            Value::Stack(Place { origin: 0, offset })
                if place.origin != 0
                    && !has_cfa_in_record
                    && self.stored_sp.is_none_or(|(_, known)| known == offset) =>
            {
                self.stored_sp = Some((place, offset))
            }
            _ => {}
        }
    }

    pub fn set(&mut self, abi: &Abi, register: usize, value: Value) {
        self.registers[register] = value;
        if register == abi.sp
            && let Some(top) = value.place()
        {
            self.is_implausible |=
                top.offset_from_cfa().is_some_and(|depth| depth > abi.entry_offset);
            // What has been restored and popped is no longer needed, and may be overwritten.
            for index in 0..abi.preserved.len() {
                let is_restored = self.registers.contains(&Value::Entry(index as u8));
                let is_popped = |at: &mut Place| match at.origin == top.origin {
                    true => at.offset < top.offset,
                    false => top.origin == 0,
                };
                if is_restored {
                    self.saved[index].take_if(is_popped);
                }
            }
            self.stored_sp.take_if(|_| top.origin == 0);
        } else if register == abi.fp && value == Value::Constant(0) {
            // The ABI has a new thread mark its outermost frame so. Any other code would have saved the register.
            self.is_root |= self.has_made_system_call && self.is_lost(abi, 1);
        }
    }

    /// Gives a register a stack address whose distance from the CFA is not known. `instruction` is any nonzero number
    /// that is the present instruction's alone.
    pub fn set_new_origin(&mut self, abi: &Abi, register: usize, instruction: u32) {
        self.set(abi, register, Value::Stack(Place { origin: instruction, offset: 0 }));
    }

    /// Forgets the registers that a callee may change.
    pub fn call(&mut self, abi: &Abi) {
        // Code that has nothing else to find its frame by knows that its callee leaves such a register alone.
        let has_other_way = self.depth(abi).is_some()
            || self.stored_sp.is_some()
            || self.registers[abi.fp].offset_from_cfa().is_some();
        let before = self.registers;
        for value in &mut self.registers {
            if has_other_way || value.offset_from_cfa().is_none() {
                *value = Value::Unknown;
            }
        }
        for register in abi.preserved[1..].iter().chain([&abi.sp]) {
            self.registers[*register] = before[*register];
        }
        // On arm64, a new thread shows itself by a call that overwrites the only copy of the return address.
        self.is_root |= self.has_made_system_call && self.is_lost(abi, 0);
    }

    /// Returns what is known on both of two paths. If their stack pointers differ, the result's has a new `origin`.
    pub fn meet(mut self, other: &Self, abi: &Abi, origin: u32) -> Self {
        if self.registers[abi.sp] != other.registers[abi.sp] {
            return self.rebased(abi, origin).meet(&other.rebased(abi, origin), abi, origin);
        }
        for (value, other) in self.registers.iter_mut().zip(&other.registers) {
            if value != other {
                *value = Value::Unknown;
            }
        }
        for (saved, other) in self.saved.iter_mut().zip(&other.saved) {
            saved.take_if(|saved| Some(*saved) != *other);
        }
        self.stored_sp.take_if(|stored| Some(*stored) != other.stored_sp);
        self.compared_with_sp = None;
        self.has_made_system_call &= other.has_made_system_call;
        self.is_root &= other.is_root;
        self.may_be_in_subroutine |= other.may_be_in_subroutine;
        self
    }

    /// Has the stack pointer count from `origin`, and with it the place of the stored one, unless the frame pointer leads there.
    fn rebased(mut self, abi: &Abi, origin: u32) -> Self {
        let (sp, fp) = (self.registers[abi.sp].place(), self.registers[abi.fp].place());
        self.stored_sp = self.stored_sp.and_then(|(at, value)| match fp {
            Some(fp)
                if fp.origin == at.origin && at.origin != origin && self.has_frame_record(abi) =>
            {
                Some((at, value))
            }
            _ => Some((
                Place {
                    origin,
                    offset: at
                        .offset
                        .checked_sub(sp.filter(|sp| sp.origin == at.origin)?.offset)?,
                },
                value,
            )),
        });
        let is_stale = |place: Option<Place>| place.is_some_and(|place| place.origin == origin);
        self.registers
            .iter_mut()
            .filter(|value| is_stale(value.place()))
            .for_each(|value| *value = Value::Unknown);
        self.saved.iter_mut().filter(|saved| is_stale(**saved)).for_each(|saved| *saved = None);
        self.registers[abi.sp] = Value::Stack(Place { origin, offset: 0 });
        self
    }

    /// Returns what holds throughout the body of a function that has this state somewhere.
    pub fn of_body(mut self, abi: &Abi) -> Self {
        for register in (0..32).filter(|register| *register != abi.sp) {
            let index = abi.preserved.iter().position(|preserved| *preserved == register);
            let is_kept = match self.registers[register] {
                Value::Entry(_) => index.is_some_and(|index| self.saved[index].is_none()),
                Value::Stack(_) if register == abi.fp && self.has_frame_record(abi) => true,
                Value::Stack(place) => place.origin == 0 && self.depth(abi).is_none(),
                Value::Unknown | Value::Constant(_) => false,
            };
            if !is_kept {
                self.registers[register] = Value::Unknown;
            }
        }
        Self { compared_with_sp: None, has_made_system_call: false, ..self }
    }
}
