//! The program's entry points, one file for each source of events.
//!
//! To add a kind of sample, write a probe that checks the filters and then calls
//! [`crate::record::begin`], [`crate::stack::walk_kernel`] and
//! [`crate::stack::walk_user_and_send`], as [`cpu`] does.

mod cpu;
mod irq;
mod ksym;
mod sched;
