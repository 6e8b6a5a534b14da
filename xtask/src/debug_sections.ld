/* Of the debug info, the static binary keeps only .debug_frame, which has musl's unwind tables. bpfprof is in
   every recording of a whole machine, and would otherwise have to infer the rules of its own libc each time. */
SECTIONS { /DISCARD/ : { *(.debug_[a-e]* .debug_[h-z]*) } } INSERT AFTER .text;
