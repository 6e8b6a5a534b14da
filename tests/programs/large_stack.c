// large_stack SECONDS MODE LIBRARY...: calls `run` in each library in turn, from under 240 KiB of stack.
// In the mode `mmap`, it also changes its amount of executable memory before each call. In the mode
// `reload`, it loads each library for one call, so that they take turns at one address.
#include "work.h"
#include <dlfcn.h>
#include <string.h>
#include <sys/mman.h>

typedef void Run(double);

FRAME void descend(int depth, Run *run, double seconds) {
    volatile char buffer[4096];
    buffer[0] = 0;
    depth > 1 ? descend(depth - 1, run, seconds) : run(seconds);
}

int main(int count, char **arguments) {
    int reloads = !strcmp(arguments[2], "reload");
    void *libraries[count];
    for (int index = 3; index < count && !reloads; index++) {
        libraries[index] = dlopen(arguments[index], RTLD_NOW);
    }
    for (long call = 0; cpu_seconds() < atof(arguments[1]); call++) {
        int index = 3 + call % (count - 3);
        long bytes = strcmp(arguments[2], "mmap") ? 0 : 4096 * (1 + call % 61);
        void *code = mmap(0, bytes, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        void *library = reloads ? dlopen(arguments[index], RTLD_NOW) : libraries[index];
        descend(60, dlsym(library, "run"), reloads ? 0.1 : 0.0002);
        if (reloads) {
            dlclose(library);
        }
        munmap(code, bytes);
    }
}
