// main LIBRARY...: prints where each binary is, and where two threads have their thread-local variables.
// It has its own start code and prototypes, so that it can be linked against nothing but a libc.so.
typedef struct { const char *file; void *base, *unused[2]; } SymbolInfo;
int dladdr(const void *, SymbolInfo *), dprintf(int, const char *, ...), pause(void);
void *dlopen(const char *, int), *dlsym(void *, const char *);
int pthread_create(unsigned long *, void *, void *(*)(void *), void *);
int pthread_key_create(unsigned *, void *), pthread_setspecific(unsigned, void *);
int sem_init(void *, int, unsigned), sem_post(void *), sem_wait(void *);

__thread char before[3] = {1};
__thread long variable __attribute__((aligned(64))) = 2;
static long printed[8];
static unsigned keys[40];
static char **libraries;

static void *address_of_variable(void) { return &variable; }

static void print(const char *file, void *(*function)(void)) {
    SymbolInfo info;
    dladdr(function, &info);
    dprintf(1, "variable %lu %s %lu %lu\n", (long)__builtin_thread_pointer(), file, (long)info.base, (long)function());
}

static void *report(void *program) {
    print(program, address_of_variable);
    for (char **library = libraries; *library; library++) {
        print(*library, dlsym(dlopen(*library, 2), "address_of_variable"));
    }
    // glibc keeps the first 32 keys in the thread's own struct, and the others elsewhere.
    for (int index = 1; index < 40; index += 38) {
        pthread_setspecific(keys[index], &before[0] + index);
        dprintf(1, "key %lu %s %u %lu\n", (long)__builtin_thread_pointer(), (char *)program, keys[index], (long)&before[0] + index);
    }
    sem_post(printed);
    return 0;
}

static void *report_and_stay(void *program) {
    report(program);
    pause();
    return 0;
}

int main(int count, char **arguments) {
    unsigned long thread;
    libraries = arguments + 1;
    sem_init(printed, 0, 0);
    for (int index = 0; index < 40; index++) {
        pthread_key_create(&keys[index], 0);
    }
    pthread_create(&thread, 0, report_and_stay, arguments[0]);
    sem_wait(printed);
    report(arguments[0]);
    dprintf(1, "end\n");
    pause();
}

#if defined(__x86_64__)
__asm__(".globl _start\n_start: mov %rdx, %r9; pop %rsi; mov %rsp, %rdx; and $-16, %rsp; push %rax; push %rsp\n"
        "xor %r8d, %r8d; xor %ecx, %ecx; lea main(%rip), %rdi; call __libc_start_main@PLT");
#else
__asm__(".globl _start\n_start: mov x5, x0; ldr x1, [sp]; add x2, sp, 8; mov x6, sp; adr x0, main\n"
        "mov x3, 0; mov x4, 0; bl __libc_start_main");
#endif
