// embedded_php SECONDS: two threads of a thread-safe PHP each run a function that has the thread's name.
#include <pthread.h>
#include <sapi/embed/php_embed.h>

static const char *seconds;

static void *run(void *name) {
    char code[256];
    snprintf(code, sizeof code, "function %s() { for ($end = microtime(true) + %s; microtime(true) < $end;) for ($i = 0; $i < 9999; $i++); } %s();", (char *)name, seconds, (char *)name);
    pthread_setname_np(pthread_self(), name);
    ts_resource(0);
    php_request_startup();
    zend_eval_string(code, NULL, "embedded");
    return NULL;
}

int main(int count, char **arguments) {
    pthread_t left, right;
    seconds = arguments[1];
    php_embed_init(count, arguments);
    pthread_create(&left, NULL, run, "left");
    pthread_create(&right, NULL, run, "right");
    pthread_join(left, NULL);
    pthread_join(right, NULL);
}
