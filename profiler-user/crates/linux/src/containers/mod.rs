//! Maps a cgroup to the container that it belongs to, and reads cgroupfs. May import `procfs` and
//! `os`.
//!
//! "Engine" here means any program that runs containers: Docker, containerd, Podman, CRI-O or runc.

pub mod cgroupfs;
mod container_id;
mod engines;
mod throttling;

pub use cgroupfs::Hierarchy;
pub use engines::ContainerIndex;
pub use throttling::CpuThrottling;
