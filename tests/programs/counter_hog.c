// counter_hog: takes more hardware counters than any CPU has, so that every other event must take turns.
#include "work.h"
#include <linux/perf_event.h>

int main(void) {
    struct perf_event_attr cycles = {.size = sizeof cycles, .type = PERF_TYPE_HARDWARE, .config = PERF_COUNT_HW_CPU_CYCLES};
    for (long cpu = 0; cpu < sysconf(_SC_NPROCESSORS_ONLN); cpu++) {
        for (int count = 0; count < 20; count++) {
            if (syscall(SYS_perf_event_open, &cycles, -1, cpu, -1, 0) < 0) {
                perror("perf_event_open");
                return 1;
            }
        }
    }
    ready();
    pause();
}
