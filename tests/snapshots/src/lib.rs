//! Saved stacks that replay through the unwinder without root.
