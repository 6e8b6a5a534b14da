//! Decides which tasks are sampled. A probe asks first, so that an unwanted sample costs little.

pub mod cgroup;
pub mod pid;
