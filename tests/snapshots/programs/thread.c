// A second thread waits in a system call, so its stack both starts and ends in libc.
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

__attribute__((noipa)) void wait_forever(void) {
    pause();
}

__attribute__((noipa)) void *run_thread(void *argument) {
    wait_forever();
    return argument;
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, run_thread, NULL);
    // The thread that takes SIGABRT is the one that is saved.
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    write(STDOUT_FILENO, "ready\n", 6);
    pthread_join(thread, NULL);
}
