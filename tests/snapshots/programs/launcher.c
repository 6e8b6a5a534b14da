// launcher LIBJVM MODE: runs Resting.java on the process's first thread, and has its native methods.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <jni.h>
#include <signal.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

void Java_Resting_viaNative(JNIEnv *env, jclass resting) {
    (*env)->CallStaticVoidMethod(env, resting, (*env)->GetStaticMethodID(env, resting, "calledBack", "()V"));
}

void Java_Resting_compiledStop(JNIEnv *env, jclass resting, jint left) {
    if (left == 0) raise(SIGABRT);
}

static const char *wanted;

// SIGABRT is blocked in here, so it arrives when the interrupted registers are back.
static void on_timer(int signal, siginfo_t *info, void *context) {
#ifdef __x86_64__
    const char *pc = (const char *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    if (!strcmp(wanted, "stub") || (!strcmp(wanted, "prologue") && !memcmp(pc, "\x48\x81\xec", 3)) ||
        (!strcmp(wanted, "epilogue") && *pc == '\xc3' && pc[-6] == 0x0f) ||
        (!strcmp(wanted, "vtable") && !memcmp(pc, "\x8b\x46\x08", 3)))
        raise(SIGABRT);
#endif
}

void Java_Resting_stopAt(JNIEnv *env, jclass resting, jstring kind) {
    wanted = (*env)->GetStringUTFChars(env, kind, 0);
    struct sigaction action = {.sa_sigaction = on_timer, .sa_flags = SA_SIGINFO};
    sigaddset(&action.sa_mask, SIGABRT);
    sigaction(SIGALRM, &action, 0);
    timer_t timer;
    timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGALRM, ._sigev_un._tid = gettid()}, &timer);
    timer_settime(timer, 0, &(struct itimerspec){{0, 3000000}, {0, 100000000}}, 0);
}

int main(int argc, char **argv) {
    JavaVMOption options[] = {
        {"-Djava.class.path=/app"}, {"-Xmx16m"}, {"-Xshare:off"}, {"-Xbatch"}, {"-XX:+UseSerialGC"}, {"-XX:-UsePerfData"},
        {"-XX:-TieredCompilation"}, {"-XX:CompileCommand=quiet"}, {"-XX:CompileCommand=compileonly,*::compiled*"},
        {"-XX:CompileCommand=dontinline,*Shape::*"}, {"-XX:CompileCommand=dontinline,*::stay"}, {"-XX:TypeProfileWidth=0"},
    };
    jint (*create)(JavaVM **, JNIEnv **, JavaVMInitArgs *) = dlsym(dlopen(argv[1], RTLD_NOW), "JNI_CreateJavaVM");
    JavaVM *machine;
    JNIEnv *env;
    if (create(&machine, &env, &(JavaVMInitArgs){JNI_VERSION_1_8, sizeof options / sizeof *options, options})) return 1;
    jclass resting = (*env)->FindClass(env, "Resting"), string = (*env)->FindClass(env, "java/lang/String");
    JNINativeMethod methods[] = {
        {"viaNative", "()V", Java_Resting_viaNative},
        {"compiledStop", "(I)V", Java_Resting_compiledStop},
        {"stopAt", "(Ljava/lang/String;)V", Java_Resting_stopAt},
    };
    (*env)->RegisterNatives(env, resting, methods, 3);
    jmethodID start = (*env)->GetStaticMethodID(env, resting, "main", "([Ljava/lang/String;)V");
    (*env)->CallStaticVoidMethod(env, resting, start, (*env)->NewObjectArray(env, 1, string, (*env)->NewStringUTF(env, argv[2])));
    (*env)->ExceptionDescribe(env);
}
