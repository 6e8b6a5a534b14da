//! The code that the BPF program and userspace share: [`abi`] has the types that cross between
//! them, and [`unwind`] has the steps of a stack walk. The program itself is the binary in
//! `program/`.
#![cfg_attr(not(test), no_std)]
#![cfg_attr(not(target_arch = "bpf"), forbid(unsafe_code))]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch))]

pub mod abi;
mod barrier;
pub mod unwind;

pub use barrier::{barrier, mask_if_at_most, opaque_zero, untracked};
