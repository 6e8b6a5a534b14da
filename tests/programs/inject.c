// inject PID: makes a waiting process try system calls, as code that had taken it over would, and
// prints what became of each. For x86-64.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

static pid_t pid;
static struct user_regs_struct saved;

// Puts text in the unused part of the stack, and returns its address.
static long place(const char *text) {
    char words[64] = {0};
    strcpy(words, text);
    for (size_t at = 0; at < sizeof words; at += 8) {
        ptrace(PTRACE_POKEDATA, pid, saved.rsp - 1024 + at, *(long *)(words + at));
    }
    return saved.rsp - 1024;
}

static void attempt(const char *name, long number, long first, long second, long third, long fourth) {
    struct user_regs_struct registers = saved;
    // The process waits in a system call, whose instruction is used again.
    registers.rip -= 2, registers.rax = number, registers.orig_rax = -1;
    registers.rdi = first, registers.rsi = second, registers.rdx = third, registers.r10 = fourth;
    ptrace(PTRACE_SETREGS, pid, 0, &registers);
    int status, trapped = 0;
    for (int stops = 0; stops < 2 && !trapped; stops++) {
        ptrace(PTRACE_SYSCALL, pid, 0, 0);
        waitpid(pid, &status, 0);
        trapped = WSTOPSIG(status) == SIGSYS;
    }
    ptrace(PTRACE_GETREGS, pid, 0, &registers);
    // A call that seccomp traps is never made, and leaves its own number as its result.
    if (number == SYS_open || number == SYS_openat) {
        if ((long)registers.rax == number) {
            ptrace(PTRACE_SYSCALL, pid, 0, 0);
            waitpid(pid, &status, 0);
            trapped = WSTOPSIG(status) == SIGSYS;
        }
    }
    printf("%s %s\n", name, trapped || (long)registers.rax == -EPERM ? "refused" : "made");
}

int main(int argc, char **argv) {
    pid = atoi(argv[1]);
    if (ptrace(PTRACE_SEIZE, pid, 0, 0) || ptrace(PTRACE_INTERRUPT, pid, 0, 0) || waitpid(pid, 0, 0) < 0) {
        perror("ptrace");
        return 1;
    }
    ptrace(PTRACE_GETREGS, pid, 0, &saved);
    attempt("write", SYS_write, 2, place("words \033[2J of a worker\n"), 23, 0);
    long file = place("/dev/null");
    attempt("open", SYS_open, file, O_RDONLY, 0, 0);
    attempt("openat", SYS_openat, AT_FDCWD, file, O_RDONLY, 0);
    attempt("openat2", SYS_openat2, AT_FDCWD, file, file + 16, 24);
    attempt("stat", SYS_newfstatat, AT_FDCWD, file, file - 512, 0);
    attempt("socket", SYS_socket, AF_UNIX, SOCK_STREAM, 0, 0);
    attempt("pidfd_open", SYS_pidfd_open, getpid(), 0, 0, 0);
    attempt("process_vm_readv", SYS_process_vm_readv, getpid(), 0, 0, 0);
    attempt("kill", SYS_kill, getpid(), 0, 0, 0);
    attempt("execve", SYS_execve, file, 0, 0, 0);
    attempt("io_uring_setup", SYS_io_uring_setup, 0, 0, 0, 0);
    // These flags do not go together, so without the sandbox the error is another.
    attempt("clone", SYS_clone, 0x10000, 0, 0, 0);
    // It goes back into the call that it was waiting in.
    saved.rip -= 2, saved.rax = saved.orig_rax, saved.orig_rax = -1;
    ptrace(PTRACE_SETREGS, pid, 0, &saved);
    return ptrace(PTRACE_DETACH, pid, 0, 0);
}
