// moved same|other: puts anonymous memory in place of a library's code, as a loader for huge pages does, and then
// runs that code until it is killed. With `other`, the memory differs from the file. It prints a line when it has.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

static int is_other;

static int move_code(struct dl_phdr_info *object, size_t size, void *path) {
    for (int index = 0; index < object->dlpi_phnum && !strcmp(object->dlpi_name, path); index++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[index];
        if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_X)) continue;
        char *code = (char *)(object->dlpi_addr + segment->p_vaddr), kept[segment->p_memsz];
        memcpy(kept, code, sizeof kept);
        kept[0] ^= is_other;
        mmap(code, sizeof kept, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
        memcpy(code, kept, sizeof kept);
        mprotect(code, sizeof kept, PROT_READ | PROT_EXEC);
    }
    return 0;
}

int main(int argc, char **argv) {
    is_other = !strcmp(argv[1], "other");
    void (*run)(double) = dlsym(dlopen(argv[2], RTLD_NOW), "run");
    dl_iterate_phdr(move_code, argv[2]);
    puts("moved"), fflush(stdout);
    run(argc > 3 ? 1.5 : 1000);
    return 0;
}
