//! What a binary says about its code: symbols, source lines, unwind rules and the places for uprobes. It is given open files,
//! and opens none. The files are untrusted, so a recording uses this crate only in its workers.

mod image;
pub mod probes;
pub mod symbols;
pub mod unwind;

pub use image::{Image, Section};
