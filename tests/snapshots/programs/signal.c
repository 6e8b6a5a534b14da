// Spins in a signal handler, on an alternate stack. The signal comes from the first instruction of a
// leaf function, so a walk that took that address for a return address would name another function.
#include <signal.h>
#include <unistd.h>

static char alternate_stack[1 << 16];

__attribute__((noipa)) void spin(void) {
    for (;;) {}
}

__attribute__((noipa)) void handler(int number) {
    spin();
}

__attribute__((noipa)) int load(const int *address) {
    return *address;
}

__attribute__((noipa)) int load_from_null(void) {
    return load(NULL) + 1;
}

int main(void) {
    sigaltstack(&(stack_t){.ss_sp = alternate_stack, .ss_size = sizeof alternate_stack}, NULL);
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_ONSTACK}, NULL);
    write(STDOUT_FILENO, "ready\n", 6);
    return load_from_null();
}
