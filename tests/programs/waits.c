// waits HOW SECONDS: threads that wait for one another, for known times.
//   lock      two threads wait for a mutex that a third holds for 50 ms at a time
//   deadlock  two threads each hold the mutex that the other wants
//   callers   two functions wait in one `read`: one for microseconds and very often, the other for 30 ms and rarely.
//             At the end it prints for how long the second waited
//   ping-pong only the first of those. At the end it prints the nanoseconds of one call
//   states    waits for a child of `vfork`, which is uninterruptible, then computes, and then sleeps
//   listen    prints a TCP port, and reads from the connection to it
//   write     writes to the port that is given in place of SECONDS, every 20 ms
#define _GNU_SOURCE
#include "work.h"

#include <arpa/inet.h>
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>

static pthread_mutex_t first = PTHREAD_MUTEX_INITIALIZER, second = PTHREAD_MUTEX_INITIALIZER;
static int there[2], back[2];

static double wall(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void start(const char *name, void *(*work)(void *)) {
    pthread_t thread;
    pthread_create(&thread, 0, work, 0);
    pthread_setname_np(thread, name);
}

FRAME void doze(double seconds) { usleep(seconds * 1e6); }
FRAME void compute(double seconds) { burn(seconds); }

FRAME void take_briefly(void) {
    pthread_mutex_lock(&first);
    spin(1000);
    pthread_mutex_unlock(&first);
}

FRAME void *worker(void *unused) {
    for (;;) take_briefly(), compute(0.0005), doze(0.002);
}

FRAME void hold_for_long(void) {
    pthread_mutex_lock(&first);
    doze(0.05);
    pthread_mutex_unlock(&first);
}

FRAME void *forwards(void *unused) { pthread_mutex_lock(&first), doze(0.1), pthread_mutex_lock(&second); }
FRAME void *backwards(void *unused) { pthread_mutex_lock(&second), doze(0.1), pthread_mutex_lock(&first); }

FRAME void *answer(void *unused) {
    for (char byte; read(there[0], &byte, 1) == 1; write(back[1], &byte, 1)) {
        if (byte) doze(0.03);
    }
}

FRAME void ask(char byte) { write(there[1], &byte, 1), read(back[0], &byte, 1); }
FRAME void fast_caller(void) { ask(0); }
FRAME void slow_caller(void) { ask(1); }

FRAME void wait_for_child(void) {
    struct timespec pause = {0, 40000000};
    if (vfork() == 0) call_kernel(SYS_nanosleep, (long)&pause, 0, 0), _exit(0);
}

FRAME void receive(int connection) {
    for (char byte; read(connection, &byte, 1) == 1;) {
    }
}

FRAME void send_now_and_then(int connection) {
    while (write(connection, "x", 1) == 1) doze(0.02);
}

int main(int argc, char **argv) {
    double end = wall() + atof(argv[2]), figure = 0;
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    if (!strcmp(argv[1], "lock")) {
        start("worker", worker), start("worker", worker), ready();
        while (wall() < end) hold_for_long(), doze(0.15);
    } else if (!strcmp(argv[1], "deadlock")) {
        start("forwards", forwards), start("backwards", backwards), doze(0.5), ready(), doze(600);
    } else if (!strcmp(argv[1], "callers")) {
        pipe(there), pipe(back), start("answer", answer);
        while (wall() < end) {
            for (int call = 0; call < 2000; call++) fast_caller();
            double before = wall();
            slow_caller();
            figure += wall() - before;
        }
    } else if (!strcmp(argv[1], "ping-pong")) {
        pipe(there), pipe(back), start("answer", answer);
        for (; wall() < end; figure += 100) {
            for (int call = 0; call < 100; call++) fast_caller();
        }
        figure = atof(argv[2]) * 1e9 / figure;
    } else if (!strcmp(argv[1], "states")) {
        for (ready(); wall() < end; wait(0)) wait_for_child(), compute(0.02), doze(0.01);
    } else if (!strcmp(argv[1], "listen")) {
        int server = socket(AF_INET, SOCK_STREAM, 0);
        socklen_t size = sizeof address;
        bind(server, &address, size), listen(server, 1), getsockname(server, &address, &size);
        printf("%d\n", ntohs(address.sin_port)), fflush(stdout);
        receive(accept(server, 0, 0));
    } else {
        int connection = socket(AF_INET, SOCK_STREAM, 0);
        address.sin_port = htons(atoi(argv[2]));
        connect(connection, &address, sizeof address), ready(), send_now_and_then(connection);
    }
    printf("%f\n", figure);
}
