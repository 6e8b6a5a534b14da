//! Tells from the symbols of a kernel stack whether the CPU was running a task, a softirq, a
//! hardirq or an NMI.

/// The kernel's softirq vectors in its own order, each with the functions that only it runs. A
/// handler may leave the stack by a tail call, so what it calls is listed too.
const VECTORS: [(&str, &[&str]); 10] = [
    ("HI", &["tasklet_hi_action"]),
    (
        "TIMER",
        &[
            "run_timer_softirq",
            "run_timer_base",
            "__run_timer_base",
            "__run_timers",
            "tmigr_handle_remote",
        ],
    ),
    ("NET_TX", &["net_tx_action"]),
    ("NET_RX", &["net_rx_action"]),
    ("BLOCK", &["blk_done_softirq", "blk_complete_reqs"]),
    ("IRQ_POLL", &["irq_poll_softirq"]),
    ("TASKLET", &["tasklet_action", "tasklet_action_common"]),
    (
        "SCHED",
        &[
            "sched_balance_softirq",
            "sched_balance_domains",
            "sched_balance_update_blocked_averages",
            "run_rebalance_domains",
            "rebalance_domains",
            "update_blocked_averages",
            "_nohz_idle_balance",
        ],
    ),
    ("HRTIMER", &["hrtimer_run_softirq"]),
    ("RCU", &["rcu_core_si", "rcu_core", "rcu_process_callbacks"]),
];

/// A softirq vector, by the kernel's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Vector(u8);

impl Vector {
    pub fn name(self) -> &'static str {
        VECTORS[usize::from(self.0)].0
    }

    pub fn numbered(number: u8) -> Option<Self> {
        (usize::from(number) < VECTORS.len()).then_some(Self(number))
    }

    pub fn from_name(name: &str) -> Option<Self> {
        VECTORS.iter().position(|(vector, _)| *vector == name).map(|index| Self(index as u8))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Context {
    /// The vector is `None` if the CPU was between two handlers.
    Softirq(Option<Vector>),
    Hardirq,
    Nmi,
}

impl Context {
    /// Returns the name of the frame that follows `[softirq]` or `[hardirq]` in a graph.
    pub fn label(self) -> Option<&'static str> {
        match self {
            Self::Softirq(vector) => vector.map(Vector::name),
            Self::Hardirq => None,
            Self::Nmi => Some("NMI"),
        }
    }
}

/// The innermost interrupt on a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Interrupt {
    pub context: Context,
    /// How many of the stack's innermost frames belong to the interrupt.
    pub frames: usize,
}

/// What a kernel function's presence on a stack says about interrupts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Ordinary,
    HardirqEntry,
    NmiEntry,
    /// The entry of a page fault or another exception, whose work is charged to the code that
    /// caused it.
    ExceptionEntry,
    /// With FRED, x86 has one entry for all events. The frames inside it say which kind this is.
    EventEntry,
    SoftirqLoop,
    SoftirqHandler(Vector),
    /// The handler has returned. What runs now, such as preemption or signal delivery, is charged
    /// to the interrupted code.
    Return,
    /// An exec is under way, so the saved user registers may be those of the program that is gone.
    Loader,
}

impl Role {
    pub fn of(symbol: &str) -> Self {
        // The compiler names its clones of a function `name.isra.0`, `name.cold` and the like.
        let name = symbol.split('.').next().unwrap_or_default();
        let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        match name {
            "load_elf_binary" => Self::Loader,
            "asm_fred_entrypoint_user"
            | "asm_fred_entrypoint_kernel"
            | "asm_fred_entry_from_kvm"
            | "fred_entry_from_user"
            | "fred_entry_from_kernel"
            | "__fred_entry_from_kvm" => Self::EventEntry,
            "handle_softirqs" | "__do_softirq" => Self::SoftirqLoop,
            "asm_exc_nmi"
            | "exc_nmi"
            | "end_repeat_nmi"
            | "fred_exc_nmi"
            | "__gic_handle_nmi"
            | "generic_handle_domain_nmi"
            | "__sdei_handler" => Self::NmiEntry,
            "asm_common_interrupt"
            | "common_interrupt"
            | "asm_spurious_interrupt"
            | "irq_entries_start"
            | "spurious_entries_start"
            | "fred_extint"
            | "xen_pv_evtchn_do_upcall"
            | "el0_interrupt"
            | "el1_interrupt"
            | "gic_handle_irq" => Self::HardirqEntry,
            "irqentry_exit"
            | "irqentry_exit_to_user_mode"
            | "preempt_schedule_irq"
            | "arm64_preempt_schedule_irq"
            | "arm64_exit_to_user_mode"
            | "do_notify_resume"
            | "schedule" => Self::Return,
            _ if starts(&["exit_to_user_mode"]) => Self::Return,
            _ if starts(&["asm_sysvec_", "sysvec_", "fred_sysvec_"]) => Self::HardirqEntry,
            _ if starts(&["asm_exc_"]) => Self::ExceptionEntry,
            _ if starts(&["el1h_64_", "el0t_64_", "el0t_32_"]) => {
                let is_interrupt = name.contains("_irq") || name.contains("_fiq");
                if is_interrupt { Self::HardirqEntry } else { Self::ExceptionEntry }
            }
            _ => VECTORS
                .iter()
                .position(|(_, functions)| functions.contains(&name))
                .map_or(Self::Ordinary, |index| Self::SoftirqHandler(Vector(index as u8))),
        }
    }
}

/// Whether the next frame outside this function was interrupted, so that its address is not a
/// return address.
pub fn saves_registers(symbol: &str) -> bool {
    symbol == "asm_fred_entrypoint_kernel"
        || matches!(Role::of(symbol), Role::HardirqEntry | Role::NmiEntry | Role::ExceptionEntry)
            && (symbol.starts_with("asm_")
                || symbol.starts_with("el1h_") && !symbol.ends_with("handler"))
}

/// Whether this is code by which the kernel returns to user mode, where the saved user registers are
/// still valid.
pub fn is_exit_code(symbol: &str) -> bool {
    let prefixes = [
        "syscall_return_via_sysret",
        "entry_SYSRET",
        "swapgs_restore_regs_and_return_to_usermode",
        "common_interrupt_return",
        "asm_fred_exit_user",
        "ret_to_user",
    ];
    prefixes.iter().any(|prefix| symbol.starts_with(prefix))
}

/// Returns the interrupt that a stack's innermost frame runs in. `roles` is innermost first.
pub fn classify(roles: &[Role]) -> Option<Interrupt> {
    // This lists the interrupts that have been entered and not left, outermost first. `None` stands
    // for an exception.
    let mut entered: Vec<Option<Interrupt>> = Vec::new();
    let (mut previous, mut event_frames) = (Role::Ordinary, 0);
    for (index, &role) in roles.iter().enumerate().rev() {
        let here = |context| Some(Interrupt { context, frames: index + 1 });
        let inside = entered.last().copied().flatten().map(|interrupt| interrupt.context);
        match (role, inside) {
            (Role::EventEntry, _) if previous == Role::EventEntry => {}
            (Role::EventEntry, _) => {
                event_frames = index + 1;
                entered.push(None);
            }
            (Role::HardirqEntry | Role::NmiEntry, _) if previous == Role::EventEntry => {
                let context = if role == Role::NmiEntry { Context::Nmi } else { Context::Hardirq };
                entered.pop();
                entered.push(Some(Interrupt { context, frames: event_frames }));
            }
            (Role::HardirqEntry, Some(Context::Hardirq)) | (Role::NmiEntry, Some(Context::Nmi)) => {
            }
            (Role::ExceptionEntry, _) if previous == Role::ExceptionEntry => {}
            (Role::HardirqEntry, _) => entered.push(here(Context::Hardirq)),
            (Role::NmiEntry, _) => entered.push(here(Context::Nmi)),
            (Role::ExceptionEntry, _) => entered.push(None),
            (Role::SoftirqLoop, _) => entered.push(here(Context::Softirq(None))),
            (Role::SoftirqHandler(vector), Some(Context::Softirq(None))) => {
                entered.push(here(Context::Softirq(Some(vector))));
            }
            (Role::Return, None | Some(Context::Hardirq)) => drop(entered.pop()),
            _ => {}
        }
        previous = role;
    }
    entered.into_iter().flatten().next_back()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Classifies a stack that is written outermost first. Returns its context and the outermost
    /// frame that belongs to that context.
    fn classified(stack: &str) -> String {
        let names: Vec<&str> = stack.split_whitespace().rev().collect();
        let roles: Vec<Role> = names.iter().map(|name| Role::of(name)).collect();
        let Some(Interrupt { context, frames }) = classify(&roles) else { return "task".into() };
        let context = match context {
            Context::Softirq(vector) => vector.map_or("softirq", Vector::name),
            Context::Hardirq => "hardirq",
            Context::Nmi => "nmi",
        };
        format!("{context} {}", names[frames - 1])
    }

    #[test]
    fn each_stack_goes_to_whoever_did_the_work() {
        let timer = "asm_sysvec_apic_timer_interrupt sysvec_apic_timer_interrupt";
        let disk = "asm_common_interrupt common_interrupt __common_interrupt nvme_irq";
        let arm = "el1h_64_irq el1h_64_irq_handler el1_interrupt";
        let send = "entry_SYSCALL_64 udp_sendmsg __local_bh_enable_ip do_softirq";
        let receive = format!("{send} handle_softirqs net_rx_action process_backlog");
        let fred = "asm_fred_entrypoint_kernel fred_entry_from_kernel";
        let fred_timer = format!("{fred} fred_extint fred_sysvec_apic_timer_interrupt");
        for (stack, expected) in [
            ("asm_fred_entrypoint_user fred_entry_from_user do_syscall_64".into(), "task"),
            (format!("{receive} {fred_timer}"), "hardirq asm_fred_entrypoint_kernel"),
            (format!("{fred} common_interrupt nvme_irq"), "hardirq asm_fred_entrypoint_kernel"),
            (format!("{fred} fred_exc_nmi exc_nmi"), "nmi asm_fred_entrypoint_kernel"),
            (format!("{receive} {fred} irqentry_exit"), "NET_RX net_rx_action"),
            (
                format!("{fred_timer} {fred} exc_page_fault irqentry_exit"),
                "hardirq asm_fred_entrypoint_kernel",
            ),
            ("entry_SYSCALL_64 ksys_write".to_owned(), "task"),
            ("asm_exc_page_fault exc_page_fault handle_mm_fault".into(), "task"),
            ("el0t_64_sync el0t_64_sync_handler el0_da do_mem_abort".into(), "task"),
            (send.into(), "task"),
            (receive.clone(), "NET_RX net_rx_action"),
            (format!("{send} __do_softirq"), "softirq __do_softirq"),
            (format!("{timer} irq_exit_rcu"), "hardirq asm_sysvec_apic_timer_interrupt"),
            (format!("{timer} irq_exit_rcu handle_softirqs rcu_core"), "RCU rcu_core"),
            (format!("{receive} {disk}"), "hardirq asm_common_interrupt"),
            (format!("{receive} {timer} irqentry_exit"), "NET_RX net_rx_action"),
            (format!("{receive} asm_exc_page_fault irqentry_exit"), "NET_RX net_rx_action"),
            (format!("{disk} asm_exc_page_fault irqentry_exit"), "hardirq asm_common_interrupt"),
            (format!("{disk} asm_exc_nmi exc_nmi nmi_handle"), "nmi asm_exc_nmi"),
            (format!("do_idle default_idle {disk}"), "hardirq asm_common_interrupt"),
            (format!("{timer} irqentry_exit preempt_schedule_irq __schedule"), "task"),
            (format!("{timer} exit_to_user_mode_loop arch_do_signal_or_restart"), "task"),
            (
                "kthread run_ksoftirqd __do_softirq __run_timers.part.0".into(),
                "TIMER __run_timers.part.0",
            ),
            ("kthread run_ksoftirqd".into(), "task"),
            ("kthread irq_thread irq_thread_fn iwl_pcie_irq_handler".into(), "task"),
            (
                "kthread irq_thread do_softirq handle_softirqs net_rx_action".into(),
                "NET_RX net_rx_action",
            ),
            ("kthread rcu_cpu_kthread rcu_core".into(), "task"),
            (format!("{arm} gic_handle_irq arch_timer_handler_virt"), "hardirq el1h_64_irq"),
            (format!("{arm} irq_exit_rcu __do_softirq blk_done_softirq"), "BLOCK blk_done_softirq"),
            (
                format!("{arm} gic_handle_irq generic_handle_domain_nmi"),
                "nmi generic_handle_domain_nmi",
            ),
            ("el0t_64_irq el0t_64_irq_handler el0_interrupt do_notify_resume".into(), "task"),
        ] {
            assert_eq!(classified(&stack), expected, "{stack}");
        }
    }

    #[test]
    fn only_an_entry_stub_has_an_interrupted_frame_outside_it() {
        assert!(
            ["asm_exc_page_fault", "asm_fred_entrypoint_kernel", "el1h_64_irq"]
                .map(saves_registers)
                == [true; 3]
        );
        assert!(
            ["common_interrupt", "el1h_64_irq_handler", "asm_foo"].map(saves_registers)
                == [false; 3]
        );
    }
}
