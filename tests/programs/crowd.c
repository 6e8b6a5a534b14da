// crowd threads|processes|mappings COUNT: makes that many, idle, and is then busy in `work`.
// crowd spawn SECONDS: starts itself 1,000 times a second, for a moment's `work` each.
// crowd stacks BITS: is busy under 2^BITS distinct stacks of 40 frames.
#include "work.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>

FRAME void work(long rounds) { spin(rounds); }
FRAME void left(int depth, unsigned long path);
FRAME void right(int depth, unsigned long path) { depth ? (path & 1 ? left : right)(depth - 1, path / 2) : work(20000); }
FRAME void left(int depth, unsigned long path) { depth ? (path & 1 ? left : right)(depth - 1, path / 2) : work(20000); }

static void *idle(void *unused) {
    for (;;) pause();
}

static void make(const char *what, int count) {
    pthread_t thread;
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 128 << 10);
    for (int made = 0, file = open("/proc/self/exe", O_RDONLY), parent = getpid(); made < count; made++) {
        if (what[0] == 't') {
            pthread_create(&thread, &small, idle, 0) && (exit(1), 0);
        } else if (what[0] == 'm') {
            mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0) == MAP_FAILED && (exit(1), 0);
        } else if (fork() == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            getppid() == parent ? idle(0) : (exit(0), NULL);
        }
    }
}

static void spawn(char *self, long count) {
    struct timespec next;
    clock_gettime(CLOCK_MONOTONIC, &next);
    signal(SIGCHLD, SIG_IGN);
    prctl(PR_SET_NAME, "spawner");
    for (pid_t child; count-- > 0 && posix_spawn(&child, self, 0, 0, (char *[]){self, 0}, 0) == 0;) {
        next.tv_sec += (next.tv_nsec + 1000000) / 1000000000;
        next.tv_nsec = (next.tv_nsec + 1000000) % 1000000000;
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &next, 0);
    }
}

int main(int argc, char **argv) {
    if (argc == 1) {
        work(200000);
    } else if (strcmp(argv[1], "spawn") == 0) {
        spawn(argv[0], atof(argv[2]) * 1000);
    } else if (strcmp(argv[1], "stacks") == 0) {
        ready();
        for (unsigned long state = 1;;) left(40, (unsigned long)(jitter(&state) * (1 << 24)) % (1 << atoi(argv[2])));
    } else {
        make(argv[1], atoi(argv[2]));
        for (ready();;) work(100000);
    }
}
