//! End-to-end tests. Those in `core` also run in every guest; those in `host` need its tools.

mod guest;
mod packages;

mod core {
    mod containers;
    mod interrupts;
    mod kernel;
    mod off_cpu;
    mod stacks;
    mod targets;
    mod unwinding;
}

mod host {
    mod agent;
    mod annotate;
    mod command;
    mod comparing;
    mod debug_files;
    mod debuginfod;
    mod endings;
    mod events;
    mod hostile_files;
    mod inside_container;
    mod interrupts;
    mod jit;
    mod mappings;
    mod names;
    mod off_cpu;
    mod oracle;
    mod other_tools;
    mod outputs;
    mod page;
    mod refusals;
    mod report;
    mod runtimes;
    mod servers;
    mod stored;
    mod top;
    mod unwinding;
}
