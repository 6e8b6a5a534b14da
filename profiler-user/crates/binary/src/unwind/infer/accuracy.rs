//! Measures inference against the truth. It hides a file's tables, infers its rules from the code and the exported
//! symbols alone, and compares them with the tables at every instruction.

use std::ops::Range;

use object::{Object, ObjectSection};
use profiler_ebpf::abi::PAGE_BYTES;
use profiler_ebpf::unwind::{Isa, Rule, base, detail};

use super::instruction::Decoder;
use super::{Area, Inferred, arm64, infer, rules, x86_64};
use crate::Image;
use crate::unwind::FdeTable;
use crate::unwind::gaps::{function_symbols, window_of};

/// The instructions that a table gives an ordinary rule, without padding.
#[derive(Debug, Default)]
pub struct Accuracy {
    pub right: usize,
    /// The addresses of those that got no rule.
    pub missed: Vec<u64>,
    /// The addresses of those that got a wrong rule, whether or not the walk's check would catch it.
    pub wrong: Vec<u64>,
}

impl Accuracy {
    /// Returns `None` unless the file is for x86-64 or arm64, and has `.text` and `.eh_frame`.
    pub fn of(image: &Image) -> Option<Self> {
        let (elf, table) = (image.elf()?, FdeTable::eh_frame(image)?);
        let (isa, text) = (crate::unwind::isa_of(&elf)?, elf.section_by_name(".text")?);
        let (symbols, all) =
            (function_symbols(elf.dynamic_symbols()), text.address()..text.address() + text.size());
        let (mut accuracy, mut start) = (Self::default(), all.start);
        while start < all.end {
            let (served, window) = window_of(&all, start);
            let code = text.data_range(window.start, window.end - window.start).ok()??;
            let area = Area {
                isa,
                code,
                address: window.start,
                symbols: &symbols,
                entry_point: None,
                is_generated: false,
            };
            let landmarks = area.sweep();
            // Each page is inferred apart from the others, as in a recording.
            for page in served.clone().step_by(PAGE_BYTES as usize) {
                let page = page..served.end.min(page + PAGE_BYTES);
                let mut rows = Vec::new();
                table.for_each_rule(isa, &page, |range, rule| rows.push((range, rule)));
                rows.retain(|(range, rule)| page.contains(&range.start) && is_ordinary(rule));
                let end = rows.iter().fold(page.end, |end, (range, _)| end.max(range.end));
                let span = landmarks
                    .span((page.start - window.start) as usize..(end - window.start) as usize);
                let inferred = infer(&area, &landmarks, span, |abi, state| {
                    Vec::from_iter(rules::all(abi, state))
                });
                for (range, truth) in rows {
                    instructions(&area, range)
                        .into_iter()
                        .for_each(|address| accuracy.add(isa, address, &inferred, &truth));
                }
            }
            start = served.end;
        }
        Some(accuracy)
    }

    fn add(&mut self, isa: Isa, address: u64, inferred: &Inferred<Vec<Rule>>, truth: &Rule) {
        match inferred.runs(&(address..address + 1)).next().map(|(_, rules)| &rules[..]) {
            None | Some([]) => self.missed.push(address),
            Some(rules) if rules.iter().any(|rule| agrees(isa, rule, truth)) => self.right += 1,
            Some(_) => self.wrong.push(address),
        }
    }

    pub fn instructions(&self) -> usize {
        self.right + self.missed.len() + self.wrong.len()
    }
}

fn is_ordinary(rule: &Rule) -> bool {
    ![base::UNSUPPORTED, base::ROOT, base::SIGNAL].contains(&rule.base)
}

fn instructions(area: &Area, range: Range<u64>) -> Vec<u64> {
    fn list(mut decoder: impl Decoder, area: &Area, range: Range<u64>) -> Vec<u64> {
        let (mut addresses, mut address) = (Vec::new(), range.start);
        while let Some(instruction) = area
            .offset_of(address)
            .filter(|_| address < range.end)
            .and_then(|at| decoder.decode(at))
        {
            addresses.extend((!instruction.is_padding).then_some(address));
            address += instruction.length as u64;
        }
        addresses
    }
    match area.isa {
        Isa::Arm64 => list(arm64::Arm64::new(area.code, area.address), area, range),
        _ => list(x86_64::X86_64::new(area.code, area.address), area, range),
    }
}

/// Several registers may lead to the CFA, so a state has several rules, of which one must be the table's. A register
/// that has been saved and is still intact may be taken from either place.
fn agrees(isa: Isa, rule: &Rule, truth: &Rule) -> bool {
    let slots = |rule: &Rule| {
        [
            (rule.fp, rule.details & detail::FP_BY_SP),
            (rule.extra, rule.details & detail::EXTRA_BY_SP),
        ]
    };
    let is_same_slot =
        |(ours, theirs): ((i32, u16), (i32, u16))| ours == theirs || ours.0 == 0 || theirs.0 == 0;
    let matter = if isa == Isa::Arm64 { 2 } else { 1 };
    (rule.base, rule.operand, rule.cfa) == (truth.base, truth.operand, truth.cfa)
        && slots(rule).into_iter().zip(slots(truth)).take(matter).all(is_same_slot)
}
