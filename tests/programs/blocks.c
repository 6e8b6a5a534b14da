// blocks HOW SECONDS: computes a quarter of the time, and is blocked for the rest.
//   sleep  in nanosleep          lock  on a mutex that another thread holds
//   storm  trades a byte with another thread as fast as it can, then sleeps for as long again
//   stuck  after a line of input, sleeps for ever
#define _GNU_SOURCE
#include "work.h"

#include <pthread.h>
#include <semaphore.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static sem_t asked, held;
static int there[2], back[2];

static double wall(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

// A clock that stands still while the thread waits for a CPU.
static double time_not_queued(void) {
    double queued = 0;
    FILE *file = fopen("/proc/thread-self/schedstat", "r");
    if (file) {
        fscanf(file, "%*f %lf", &queued), fclose(file);
    }
    return wall() - queued / 1e9;
}

FRAME void compute(double seconds) { burn(seconds); }
FRAME void doze(double seconds) { usleep(seconds * 1e6); }

FRAME void wait_for_lock(void) {
    pthread_mutex_lock(&mutex);
    pthread_mutex_unlock(&mutex);
}

FRAME void *hold(void *unused) {
    while (sem_wait(&asked) == 0) {
        pthread_mutex_lock(&mutex);
        sem_post(&held);
        usleep(30000);
        pthread_mutex_unlock(&mutex);
    }
}

FRAME void *echo(void *unused) {
    for (char byte; read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1;) {
    }
}

FRAME void trade(double seconds) {
    char byte = 0;
    for (double end = wall() + seconds; wall() < end && write(there[1], &byte, 1) && read(back[0], &byte, 1);) {
    }
}

int main(int argc, char **argv) {
    char how = argv[1][2];
    double seconds = atof(argv[2]), start = wall();
    pthread_t other;
    pipe(there), pipe(back), sem_init(&asked, 0, 0), sem_init(&held, 0, 0);
    pthread_create(&other, 0, how == 'o' ? echo : hold, 0);
    pthread_setname_np(other, "other");
    if (how == 'u') {
        ready(), getchar(), doze(600);
    } else if (how == 'o') {
        trade(seconds / 2), doze(seconds / 2);
    }
    // A hypervisor can stretch any step by pausing the CPU, so each step is of the kind that is behind.
    for (double lead = 0; how != 'o' && (wall() < start + seconds || lead < -0.04 || lead > 0.04);) {
        double before = time_not_queued();
        int computes = lead <= 0;
        computes ? compute(0.01) : how == 'e' ? doze(0.03) : (sem_post(&asked), sem_wait(&held), wait_for_lock());
        lead += (time_not_queued() - before) * (computes ? 3 : -1);
    }
}
