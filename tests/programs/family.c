// family SECONDS: after a line on standard input, is busy in a second thread and in a forked child.
// It prints the thread's id first.
#include "work.h"
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/wait.h>

static double seconds;
static pthread_barrier_t go;

FRAME void in_main(void) { burn(seconds); }
FRAME void in_child(void) { burn(seconds); }

FRAME void *in_thread(void *unused) {
    prctl(PR_SET_NAME, "helper");
    dprintf(1, "%ld\n", call_kernel(SYS_gettid, 0, 0, 0));
    pthread_barrier_wait(&go);
    burn(seconds);
    return unused;
}

int main(int argc, char **argv) {
    pthread_t thread;
    seconds = atof(argv[1]);
    pthread_barrier_init(&go, 0, 2);
    pthread_create(&thread, 0, in_thread, 0);
    getchar();
    if (fork() == 0) {
        in_child();
        _exit(0);
    }
    pthread_barrier_wait(&go);
    in_main();
    pthread_join(thread, 0);
    wait(0);
}
