// bpf_churn SECONDS: loads, runs and unloads one BPF program, then another, which is likely to get
// the first one's address.
#include "work.h"
#include <linux/bpf.h>
#include <string.h>
#include <sys/resource.h>

INLINE void run_for(const char *name, double seconds) {
    static struct bpf_insn code[2000];
    static char packet[64];
    code[0] = (struct bpf_insn){.code = BPF_ALU64 | BPF_MOV | BPF_K, .imm = 1};
    for (int at = 1; at < 1999; at++) {
        code[at] = (struct bpf_insn){.code = BPF_ALU | BPF_MUL | BPF_K, .imm = 3};
    }
    code[1999] = (struct bpf_insn){.code = BPF_JMP | BPF_EXIT};
    static union bpf_attr load, run;
    load.prog_type = BPF_PROG_TYPE_SOCKET_FILTER;
    load.insn_cnt = 2000, load.insns = (long)code, load.license = (long)"MIT";
    strcpy(load.prog_name, name);
    run.test.prog_fd = call_kernel(SYS_bpf, BPF_PROG_LOAD, (long)&load, sizeof load);
    for (double end = cpu_seconds() + seconds; cpu_seconds() < end;) {
        run.test.data_in = (long)packet, run.test.data_size_in = sizeof packet, run.test.repeat = 1000;
        if (call_kernel(SYS_bpf, BPF_PROG_TEST_RUN, (long)&run, sizeof run) != 0) {
            exit(1);
        }
    }
    close(run.test.prog_fd);
    usleep(300000);
}

FRAME void with_first(double seconds) { run_for("first", seconds); }
FRAME void with_second(double seconds) { run_for("second", seconds); }

int main(int argc, char **argv) {
    // Before Linux 5.11, the profiler's maps count against this limit too, since the user is the same.
    setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY});
    with_first(atof(argv[1]));
    with_second(atof(argv[1]));
}
