//! Looks up in the running kernel's BTF the offsets of the struct members that the BPF program reads.

use std::io::Read;

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use memmap2::MmapOptions;
use profiler_ebpf::abi::{CgroupHierarchy, Config, KernelOffsets};

use super::btf::Btf;
use crate::containers::Hierarchy;
use crate::preflight::BTF_PATH;

/// Returns a configuration that has its offsets filled in, and zero in every other field. With `off_cpu`, it also
/// returns the BTF id of the task iterator.
pub fn read(
    hierarchies: &[Hierarchy],
    off_cpu: bool,
    uprobes: bool,
) -> Result<(Config, Option<u32>)> {
    let mut file =
        std::fs::File::open(BTF_PATH).with_context(|| format!("cannot read {BTF_PATH}"))?;
    let length = file.metadata()?.len() as usize;
    // SAFETY: the kernel's BTF never changes. It can be mapped from Linux 6.16 on.
    let mapped =
        unsafe { MmapOptions::new().len(length.next_multiple_of(4)).map_copy_read_only(&file) };
    let mut copy = Vec::new();
    if mapped.is_err() {
        copy.resize(length.div_ceil(4), 0u32);
        file.read_exact(&mut bytemuck::cast_slice_mut(&mut copy)[..length])?;
    }
    let words = mapped.as_ref().map_or(&copy[..], |bytes| bytemuck::cast_slice(bytes));
    let btf = Btf::parse(words).with_context(|| format!("{BTF_PATH} is not BTF"))?;
    let mut config = Config { offsets: offsets(&btf)?, ..Config::zeroed() };
    for (slot, hierarchy) in config.hierarchies.iter_mut().zip(hierarchies) {
        *slot = match *hierarchy {
            Hierarchy::V2 => {
                CgroupHierarchy { version: 2, offset: btf.offset("css_set.dfl_cgrp")? }
            }
            Hierarchy::V1(controller) => {
                let name = if controller == "blkio" { "io" } else { controller };
                let index = btf.enum_value("cgroup_subsys_id", &format!("{name}_cgrp_id"));
                let index =
                    index.with_context(|| format!("this kernel's BTF has no {name} controller"))?;
                CgroupHierarchy { version: 1, offset: btf.offset("css_set.subsys")? + 8 * index }
            }
        };
    }
    if uprobes {
        let missing = "this kernel has no uprobes\n  boot one built with CONFIG_UPROBE_EVENTS=y";
        config.offsets.task_uprobe_state = btf.offset("task_struct.utask").ok().context(missing)?;
        config.offsets.uprobe_being_stepped = btf.offset("uprobe_task.active_uprobe")?;
    }
    let task_iterator =
        off_cpu.then(|| add_scheduler_offsets(&btf, &mut config.offsets)).transpose()?;
    Ok((config, task_iterator))
}

fn add_scheduler_offsets(btf: &Btf, offsets: &mut KernelOffsets) -> Result<u32> {
    offsets.task_on_cpu = btf.offset("task_struct.on_cpu")?;
    offsets.task_wake_cpu = btf.offset("task_struct.wake_cpu")?;
    offsets.task_runtime = btf.offset("task_struct.se.sum_exec_runtime")?;
    offsets.task_run_delay = btf.offset("task_struct.sched_info.run_delay").unwrap_or(0);
    // The first of these came with Linux 6.6, and the last was renamed to the second in 5.19.
    let mut clocks = ["self", "pelt", "task"].into_iter();
    if let Some(time) =
        clocks.find_map(|clock| btf.offset(&format!("cfs_rq.throttled_clock_{clock}_time")).ok())
    {
        offsets.run_queue_throttled_time = time;
        offsets.run_queue_throttle_count = btf.offset("cfs_rq.throttle_count")?;
        offsets.task_run_queue = btf.offset("task_struct.se.cfs_rq")?;
    }
    btf.function_id("bpf_iter_task").context("this kernel has no BPF task iterator, which --off-cpu needs\n  boot 5.10 or later, or RHEL 8.9 or later")
}

fn offsets(btf: &Btf) -> Result<KernelOffsets> {
    Ok(KernelOffsets {
        task_flags: btf.offset("task_struct.flags")?,
        // The member had the second name before Linux 5.14.
        task_state: btf
            .offset("task_struct.__state")
            .or_else(|_| btf.offset("task_struct.state"))?,
        task_mm: btf.offset("task_struct.mm")?,
        task_pid: btf.offset("task_struct.pid")?,
        task_tgid: btf.offset("task_struct.tgid")?,
        task_comm: btf.offset("task_struct.comm")?,
        task_group_leader: btf.offset("task_struct.group_leader")?,
        task_thread_pid: btf.offset("task_struct.thread_pid")?,
        task_cgroups: btf.offset("task_struct.cgroups")?,
        task_start_time: btf.offset("task_struct.start_time")?,
        task_exec_id: btf.offset("task_struct.self_exec_id").unwrap_or(0),
        task_stack: btf.offset("task_struct.stack")?,
        mm_exec_vm: btf.offset("mm_struct.exec_vm")?,
        mm_start_stack: btf.offset("mm_struct.start_stack")?,
        task_thread_pointer: btf.offset(if cfg!(target_arch = "aarch64") {
            "task_struct.thread.uw.tp_value"
        } else {
            "task_struct.thread.fsbase"
        })?,
        mm_end_code: btf.offset("mm_struct.end_code")?,
        mm_exe_file: btf.offset("mm_struct.exe_file")?,
        file_dentry: btf.offset("file.f_path.dentry")?,
        dentry_name: btf.offset("dentry.d_name.name")?,
        pid_level: btf.offset("pid.level")?,
        pid_numbers: btf.offset("pid.numbers")?,
        pid_namespace_inode: btf.offset("pid_namespace.ns.inum")?,
        css_cgroup: btf.offset("cgroup_subsys_state.cgroup")?,
        css_parent: btf.offset("cgroup_subsys_state.parent")?,
        cgroup_node: btf.offset("cgroup.kn")?,
        node_id: btf.offset("kernfs_node.id")?,
        node_name: btf.offset("kernfs_node.name")?,
        ..KernelOffsets::zeroed()
    })
}
