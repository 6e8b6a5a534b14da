// tricks NAME ARGUMENTS...: ways for a process to mislead a profiler about its code.
#define _GNU_SOURCE
#include "work.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/sched.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/time.h>
#include <sys/wait.h>

FRAME void own_work(double seconds) { burn(seconds); }

INLINE void *run_library(const char *path, double seconds) {
    void *library = dlopen(path, RTLD_NOW);
    if (!library) {
        fprintf(stderr, "%s\n", dlerror());
        exit(1);
    }
    ((void (*)(double))dlsym(library, "run"))(seconds);
    return library;
}

// The second library gets the addresses of the first.
FRAME void with_first(const char *path) { dlclose(run_library(path, 0.2)); }
FRAME void with_second(const char *path) { dlclose(run_library(path, 0.2)); }

// Writes a library anew, so that it may get the inode number of the one before, and runs it.
INLINE void replace_and_run(const char *library, double seconds) {
    unlink("current.so");
    int from = open(library, O_RDONLY), to = creat("current.so", 0755);
    sendfile(to, from, 0, 1 << 30);
    close(from), close(to);
    dlclose(run_library("./current.so", seconds));
}

FRAME void replaced_first(const char *library) { replace_and_run(library, 0.0005); }
FRAME void replaced_second(const char *library) { replace_and_run(library, 0.0005); }

// Moves the second library's code over the first's, of which the kernel makes no record.
FRAME void move_code(const char *first, const char *second) {
    char *runs[] = {dlsym(run_library(first, 0.1), "run"), dlsym(run_library(second, 0.1), "run")};
    long size = getpagesize();
    mremap(runs[1] - (long)runs[1] % size, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, runs[0] - (long)runs[0] % size);
    ((void (*)(double))runs[0])(2);
    _exit(0);
}

FRAME void *outlive_main(void *unused) {
    usleep(100000);
    ready();
    getchar();
    own_work(0.3);
    char path[4096];
    if (scanf("%4095s", path) == 1) run_library(path, 0.3);
    exit(0);
}

// Runs a program in a child that has exactly this pid.
static void run_as(pid_t pid, char *program) {
    struct clone_args request = {.exit_signal = SIGCHLD, .set_tid = (long)&pid, .set_tid_size = 1};
    long child = syscall(SYS_clone3, &request, sizeof request);
    if (child == 0 && program) execl(program, program, "0.2", NULL);
    if (child == 0) own_work(0.2), _exit(0);
    if (child != pid) exit(1);
    waitpid(pid, 0, 0);
}

FRAME void read_clock(void) {
    struct timespec now;
    for (int round = 0; round < 100000; round++) clock_gettime(CLOCK_MONOTONIC, &now);
}

static void leave(int signal) { _exit(0); }

// Makes a PLT stub jump to itself, and stays in it. Needs a build at a fixed address.
FRAME void call_stub(void) {
    extern void *_DYNAMIC[];
    int (*volatile stub)(FILE *) = fileno;
    stub(stdin);
    // The slots follow the dynamic section.
    void **slot = _DYNAMIC, *function = dlsym(RTLD_NEXT, "fileno");
    while (*slot != function) slot++;
    *slot = stub;
    signal(SIGVTALRM, leave);
    setitimer(ITIMER_VIRTUAL, &(struct itimerval){.it_value = {0, 300000}}, 0);
    stub(stdin);
}

int main(int argc, char **argv) {
    char *trick = argv[1], path[4096];
    if (!strcmp(trick, "reload")) {
        with_first(argv[2]);
        with_second(argv[3]);
    } else if (!strcmp(trick, "replace") && chdir(argv[4]) == 0) {
        while (cpu_seconds() < 1) replaced_first(argv[2]), replaced_second(argv[3]);
    } else if (!strcmp(trick, "move")) {
        move_code(argv[2], argv[3]);
    } else if (!strcmp(trick, "exec")) {
        own_work(0.2);
        execl(argv[2], argv[2], "0.2", NULL);
    } else if (!strcmp(trick, "memfd")) {
        int copy = memfd_create("hidden", 0);
        sendfile(copy, open(argv[2], O_RDONLY), 0, 1 << 30);
        fexecve(copy, (char *[]){"hidden", "0.3", 0}, environ);
    } else if (!strcmp(trick, "orphan")) {
        pthread_t thread;
        pthread_create(&thread, 0, outlive_main, 0);
        pthread_exit(0);
    } else if (!strcmp(trick, "reuse")) {
        pid_t pid = fork();
        if (pid == 0) _exit(0);
        waitpid(pid, 0, 0);
        run_as(pid, argv[2]);
        run_as(pid, 0);
        run_as(pid, argv[3]);
    } else if (!strcmp(trick, "many")) {
        for (int number = 0; number < 5000; number++) {
            snprintf(path, sizeof path, "%s/%d.so", argv[2], number);
            run_library(path, 0.0005);
        }
    } else if (!strcmp(trick, "clock")) {
        while (cpu_seconds() < 0.3) read_clock();
    } else if (!strcmp(trick, "stub")) {
        call_stub();
    }
}
