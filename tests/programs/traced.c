// traced [LIBRARY]: is busy in two spans, in one that is marked invalid, and in none, and publishes which as an
// OpenTelemetry SDK does. With -DLIBRARY this is only the variable, which the program loads after a line of input.
#include "work.h"

#include <dlfcn.h>
#include <string.h>

#ifndef WITHOUT_VARIABLE
__thread void *volatile otel_thread_ctx_v1;
void publish(void *context) { otel_thread_ctx_v1 = context; }
#endif

#ifndef LIBRARY
struct context {
    unsigned char trace_id[16], span_id[8], valid, flags;
    unsigned short attribute_bytes;
};

FRAME void first_span(void) { spin(100000); }
FRAME void second_span(void) { spin(100000); }
FRAME void invalid_span(void) { spin(100000); }
FRAME void no_span(void) { spin(100000); }

int main(int argc, char **argv) {
    static struct context contexts[3];
    for (int index = 0; index < 3; index++) {
        memset(contexts[index].trace_id, 0xa1 + index, 16);
        memset(contexts[index].span_id, 0xb1 + index, 8);
        contexts[index].valid = index < 2;
    }
#ifdef WITHOUT_VARIABLE
    ready();
    getchar();
    burn(0.1);
    void (*publish)(void *) = dlsym(dlopen(argv[1], RTLD_NOW), "publish");
#endif
    for (ready();;) {
        publish(&contexts[0]), first_span();
        publish(&contexts[1]), second_span();
        publish(&contexts[2]), invalid_span();
        publish(NULL), no_span();
    }
}
#endif
