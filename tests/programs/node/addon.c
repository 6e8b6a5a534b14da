// An add-on whose function `visit` works for a while, and then calls the function that it is given.
#include <stddef.h>

// These are Node-API's declarations, which are the same in every version.
typedef void *env, *value;
int napi_get_cb_info(env, void *info, size_t *count, value *arguments, value *self, void **data);
int napi_call_function(env, value self, value function, size_t count, const value *arguments, value *result);
int napi_create_function(env, const char *name, size_t length, value (*)(env, void *), void *data, value *result);
int napi_set_named_property(env, value object, const char *name, value);
int napi_create_int32(env, int, value *result);

__attribute__((noinline)) static int burn(void) {
    volatile int sum = 0;
    for (int round = 0; round < 20000; round++) sum = sum * 31 + round;
    return sum;
}

static value visit(env node, void *info) {
    size_t count = 1;
    value function, self, number, result;
    napi_get_cb_info(node, info, &count, &function, &self, NULL);
    napi_create_int32(node, burn() & 0xffff, &number);
    napi_call_function(node, self, function, 1, &number, &result);
    return result;
}

value napi_register_module_v1(env node, value exports) {
    value function;
    napi_create_function(node, "visit", 5, visit, NULL, &function);
    napi_set_named_property(node, exports, "visit", function);
    return exports;
}
