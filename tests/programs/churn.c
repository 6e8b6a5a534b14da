// Makes and drops things as fast as real programs do at their worst.
//   churn unmap|keep SECONDS   maps 2,000 executable pages a second at new addresses
//   churn plugins LIB FOLDER SECONDS   copies a library into FOLDER, runs it, unloads and deletes it
//   churn unload LIB FOLDER    does so once, deleting first, and says when it has unloaded it
//   churn threads COUNT        starts threads that sleep once, one after another
#include "work.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

FRAME void work(void) { spin(2000); }

FRAME void mappings(int keeps, double seconds) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    double start = now();
    for (long count = 1; now() - start < seconds; count++) {
        if (keeps) {
            // The page after it keeps the kernel from joining it to its neighbours.
            mprotect(mmap(0, 8192, PROT_NONE, flags, -1, 0), 4096, PROT_READ | PROT_EXEC);
        } else {
            munmap(mmap((char *)(1L << 36) + count * 8192, 4096, PROT_READ | PROT_EXEC, flags, -1, 0), 4096);
        }
        while (now() - start < count / 2000.0) {
            work();
        }
    }
}

static char path[4096];

// Ends the program if the disk is full.
static void *load_copy(const char *library, const char *folder, long number) {
    sprintf(path, "%s/plugin-%ld.so", folder, number);
    int from = open(library, O_RDONLY), to = open(path, O_WRONLY | O_CREAT, 0755);
    off_t size = lseek(from, 0, SEEK_END), offset = 0;
    if (sendfile(to, from, &offset, size) != size) {
        fprintf(stderr, "no room for plugin %ld\n", number);
        exit(1);
    }
    close(from);
    close(to);
    return dlopen(path, RTLD_NOW);
}

FRAME void call(void *plugin, double seconds) { ((void (*)(double))dlsym(plugin, "run"))(seconds); }

FRAME void *doze(void *unused) {
    usleep(1);
    return unused;
}

int main(int argc, char **argv) {
    if (!strcmp(argv[1], "plugins")) {
        double end = now() + atof(argv[4]);
        for (long number = 0; now() < end; number++) {
            void *plugin = load_copy(argv[2], argv[3], number);
            call(plugin, 0.001);
            usleep(3000);
            dlclose(plugin);
            unlink(path);
        }
    } else if (!strcmp(argv[1], "unload")) {
        ready();
        getchar();
        void *plugin = load_copy(argv[2], argv[3], 0);
        unlink(path);
        call(plugin, 0.5);
        dlclose(plugin);
        ready();
        getchar();
    } else if (!strcmp(argv[1], "threads")) {
        for (long left = atol(argv[2]); left > 0; left--) {
            pthread_t thread;
            pthread_create(&thread, 0, doze, 0);
            pthread_join(thread, 0);
        }
    } else {
        ready();
        mappings(!strcmp(argv[1], "keep"), atof(argv[2]));
    }
}
