// jit map|dump|silent SECONDS: a JIT compiler that runs `first` and then, at the same address,
// `second`. It announces them in a perf map among bad lines, in a jitdump file, or not at all.
// These modes write a map too: `rewrite` writes it anew, and `unlink` deletes it and goes on writing.
// `big` has 1.5 million more lines after `first`. `fail` puts a FIFO in its place.
#include "work.h"

#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

// It is copied, so it refers to nothing outside itself.
__attribute__((section("template"))) FRAME void pattern(void) { spin(100000); }
extern const char __start_template[], __stop_template[];

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000UL + time.tv_nsec;
}

FRAME void run(void (*code)(void), double seconds) {
    for (double end = cpu_seconds() + seconds; cpu_seconds() < end;) {
        code();
    }
}

static void filler(int file, long lines) {
    FILE *out = fdopen(dup(file), "a");
    for (long line = 0; line < lines; line++) {
        fprintf(out, "%lx 10 some_generated_function_name_%ld\n", 0x10000 + 16 * line, line);
    }
    if (out) {
        fclose(out);
    }
}

FRAME void early(void *code, double seconds) { run(code, seconds); }
FRAME void late(void *code, double seconds) { run(code, seconds); }

int main(int argc, char **argv) {
    uint64_t size = __stop_template - __start_template;
    char *code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, __start_template, size);
    __builtin___clear_cache(code, code + size);
    char path[64], mode = argv[1][0];
    const char *folder = access("/tmp", F_OK) == 0 ? "/tmp" : ".";
    sprintf(path, mode == 'd' ? "%s/jit-%d.dump" : "%s/perf-%d.map", folder, getpid());
    int file = mode == 's' ? -1 : open(path, O_CREAT | O_RDWR | O_APPEND, 0644);
    if (mode == 'd') {
        write(file, (uint64_t[]){0x14a695444, 40, (uint64_t)getpid() << 32, now(), 0}, 40);
        mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
    }
    for (int turn = 0; turn < 2; turn++) {
        const char *name = turn ? "second" : "first";
        uint64_t start = (uint64_t)code, length = strlen(name) + 1;
        if (mode == 'd') {
            write(file, (uint64_t[]){(56 + length + size) << 32, now(), 0, start, start, size, turn}, 56);
            write(file, name, length);
            write(file, code, size);
        } else if (mode == 'r') {
            // Its end stays as it was, and where it was.
            ftruncate(file, 0);
            dprintf(file, "%lx %lx %-6s\n", start, size, name);
            filler(file, 10 + 10 * turn);
        } else {
            if (turn && mode == 'u') {
                unlink(path);
            } else if (turn && mode == 'f') {
                unlink(path);
                mkfifo(path, 0644);
            }
            dprintf(file, "not a line\n%lx zz bad\n%#lx %lx %s\r\n", start, start, size, name);
            filler(file, mode == 'b' && !turn ? 1500000 : 0);
        }
        (turn ? late : early)(code, atof(argv[2]));
        // A map has no times, so a reader can only tell which line was there when it last looked.
        usleep(mode == 'd' || mode == 's' || turn && mode != 'u' ? 0 : mode == 'b' ? 5000000 : 600000);
    }
}
