//! End-to-end tests. Those in `core` also run in every guest; those in `host` need its tools.

mod core {
    mod containers;
    mod interrupts;
    mod stacks;
    mod targets;
}

mod host {
    mod command;
    mod endings;
    mod names;
    mod outputs;
    mod refusals;
    mod report;
}
