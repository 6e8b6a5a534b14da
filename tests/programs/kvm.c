// kvm SECONDS: spends that long in host_work, and then as long in a KVM guest that only loops.
#include "work.h"
#include <fcntl.h>
#include <linux/kvm.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/time.h>

static long checked(long result) {
    if (result < 0) {
        perror("CANNOT RUN HERE: KVM");
        exit(1);
    }
    return result;
}

static int make_guest(void) {
    int machine = checked(ioctl(checked(open("/dev/kvm", O_RDWR)), KVM_CREATE_VM, 0));
    char *memory = mmap(0, 1 << 16, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    struct kvm_userspace_memory_region region = {.memory_size = 1 << 16, .userspace_addr = (long)memory};
#if defined(__x86_64__)
    // A CPU starts 16 bytes below 4 GiB. The instruction jumps to itself.
    region.guest_phys_addr = 0xffff0000;
    memcpy(memory + 0xfff0, "\xeb\xfe", 2);
#else
    // A CPU starts at address 0. The instruction branches to itself.
    *(unsigned *)memory = 0x14000000;
#endif
    checked(ioctl(machine, KVM_SET_USER_MEMORY_REGION, &region));
    int cpu = checked(ioctl(machine, KVM_CREATE_VCPU, 0));
#if defined(__aarch64__)
    struct kvm_vcpu_init target;
    checked(ioctl(machine, KVM_ARM_PREFERRED_TARGET, &target));
    checked(ioctl(cpu, KVM_ARM_VCPU_INIT, &target));
#endif
    return cpu;
}

static void interrupt(int signal) {}

FRAME void host_work(double seconds) { burn(seconds); }

FRAME void run_guest(int cpu, double seconds) {
    for (double end = cpu_seconds() + seconds; cpu_seconds() < end;) {
        ioctl(cpu, KVM_RUN, 0);
    }
}

int main(int count, char **arguments) {
    int cpu = make_guest();
    host_work(atof(arguments[1]));
    // Each signal ends a run of the guest.
    signal(SIGALRM, interrupt);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 50000}, {0, 50000}}, 0);
    run_guest(cpu, atof(arguments[1]));
}
