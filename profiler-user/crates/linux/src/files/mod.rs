//! Finds the very file behind a mapping, and holds it for as long as it may be needed. A file is held
//! by an `O_PATH` descriptor, which reads nothing, and paths are followed only within the root of
//! the process that mapped them.

mod file;
mod identity;
mod open_files;
mod retention;
mod roots;

pub use file::{FileVersion, HeldFile};
pub use identity::{has_generation, is_file};
pub use open_files::{OpenFiles, VDSO, is_anonymous, own_vdso};

/// An executable mapping whose file, if it has one, is held.
pub type Region = bpfprof_pipeline::address_space::Region<std::sync::Arc<HeldFile>>;
pub type AddressSpace = bpfprof_pipeline::address_space::AddressSpace<std::sync::Arc<HeldFile>>;
