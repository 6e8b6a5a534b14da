// The NIFs of the module `calls`, of which one runs on a dirty scheduler.
#include <erl_nif.h>

static ERL_NIF_TERM burn(ErlNifEnv *env, int count, const ERL_NIF_TERM arguments[]) {
    volatile unsigned sum = count + (arguments != NULL);
    for (int round = 0; round < 500000; round++) sum = sum * 31 + round;
    return enif_make_int(env, sum & 255);
}

static ErlNifFunc functions[] = {{"burn", 0, burn, 0}, {"burn_dirty", 0, burn, ERL_NIF_DIRTY_JOB_CPU_BOUND}};

ERL_NIF_INIT(calls, functions, NULL, NULL, NULL, NULL)
