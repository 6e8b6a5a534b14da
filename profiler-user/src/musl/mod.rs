//! Stands in for the parts of musl that the static binary would spend most time in. Imports nothing.

#[cfg(target_env = "musl")]
mod allocator;
#[cfg(all(target_arch = "x86_64", any(target_env = "musl", test)))]
mod bytes;
