//! The process that compiles unwind tables.

use std::os::fd::OwnedFd;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::compile::Compiler;
use crate::process::Stamp;
use crate::symbols::Image;

pub const SUBCOMMAND: &str = "unwind-worker";

const MAX_OPEN_FILES: usize = 64;

/// Comes with a descriptor that points at the file. The answer is the page's rules, as words.
#[derive(Serialize, Deserialize)]
pub struct Question {
    pub key: usize,
    pub stamp: Stamp,
    pub page: u64,
}

pub fn serve() -> anyhow::Result<()> {
    // The least recently used first.
    let mut open = IndexMap::new();
    crate::worker::serve(|question, fds| {
        answer(&question, fds.first(), &mut open).unwrap_or_default()
    })
}

fn answer(
    question: &Question,
    file: Option<&OwnedFd>,
    open: &mut IndexMap<usize, Compiler>,
) -> Option<Vec<[u32; 4]>> {
    let file =
        file.filter(|file| Stamp::of(file).is_some_and(|now| now.is_same_size(question.stamp)))?;
    let compiler =
        open.shift_remove(&question.key).or_else(|| Compiler::new(Image::open(file).ok()?))?;
    let rules = compiler.page(question.page);
    if open.len() >= MAX_OPEN_FILES {
        open.shift_remove_index(0);
    }
    open.insert(question.key, compiler);
    Some(rules.into_iter().map(bytemuck::cast).collect())
}
