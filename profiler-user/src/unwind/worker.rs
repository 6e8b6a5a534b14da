//! The process that compiles unwind tables.

use std::os::fd::OwnedFd;

use bpfprof_binary::Image;
use bpfprof_binary::unwind::Compiler;
use profiler_ebpf::tables::PAGE_BYTES;
use profiler_ebpf::unwind::Rule;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{interpreters, trampolines};
use crate::process::Stamp;
use crate::worker::{Parsed, broker};

pub const SUBCOMMAND: &str = "unwind-worker";

/// The first two come with a descriptor that points at the file, which the broker opens. For the
/// third, it opens the process's memory.
#[derive(Serialize, Deserialize)]
pub enum Question {
    Page { key: u64, stamp: Stamp, page: u64 },
    Interpreter,
    Trampolines { start: u64 },
    Forget { keys: Vec<u64> },
}

#[derive(Default, Serialize, Deserialize)]
pub struct Answer {
    /// Each page's rules, as bytes, which are copied whole.
    pages: Vec<ByteBuf>,
    pub interpreter: Option<interpreters::Found>,
}

impl Answer {
    fn of(pages: Vec<Vec<Rule>>) -> Self {
        let pages = pages.iter().map(|rules| ByteBuf::from(bytemuck::cast_slice(rules))).collect();
        Self { pages, interpreter: None }
    }

    /// Up to the first that is not a page's.
    pub fn pages(&self) -> impl Iterator<Item = Vec<Rule>> {
        let pages = self.pages.iter().map(|bytes| bytemuck::pod_collect_to_vec::<_, Rule>(bytes));
        pages.take_while(|it| {
            it.len() <= PAGE_BYTES as usize && it.first().is_some_and(|it| it.start == 0)
        })
    }
}

pub fn serve() -> anyhow::Result<()> {
    let mut open = Parsed::default();
    crate::worker::serve(|question, fds| {
        answer(question, fds.first(), &mut open).unwrap_or_default()
    })
}

fn answer(
    question: Question,
    file: Option<&OwnedFd>,
    open: &mut Parsed<Compiler>,
) -> Option<Answer> {
    let image = || Image::of(broker::open(&()).ok()?);
    match question {
        Question::Forget { keys } => {
            keys.into_iter().for_each(|key| drop(open.take(key)));
            None
        }
        Question::Trampolines { start } => {
            trampolines::compile(&broker::open(&()).ok()?, start).map(Answer::of)
        }
        Question::Interpreter => {
            Some(Answer { interpreter: interpreters::find(&image()?), pages: Vec::new() })
        }
        Question::Page { key, stamp, page } => {
            file.filter(|file| Stamp::of(file).is_some_and(|now| now.is_same_size(stamp)))?;
            let compiler = open.take(key).or_else(|| Compiler::new(image()?))?;
            let rules = compiler.page(page);
            open.put(key, compiler);
            Some(Answer::of(vec![rules]))
        }
    }
}
