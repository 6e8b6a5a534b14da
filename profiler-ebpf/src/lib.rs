//! What the BPF program and userspace must agree on. The program itself is in `program/`.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

pub mod config;
pub mod tables;
pub mod unwind;
pub mod wire;
