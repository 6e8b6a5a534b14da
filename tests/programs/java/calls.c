// The native half of Calls.java. As a program, `calls LIBJVM OPTION... MODE MILLISECONDS` starts a JVM itself.
#include <dlfcn.h>
#include <jni.h>

JNIEXPORT jlong JNICALL Java_Calls_viaNative(JNIEnv *env, jclass calls, jlong x) {
    jmethodID spin = (*env)->GetStaticMethodID(env, calls, "spin", "(J)J");
    for (int turn = 0; turn < 100; turn++) x = (*env)->CallStaticLongMethod(env, calls, spin, x);
    return x;
}

int main(int argc, char **argv) {
    jint (*create)(JavaVM **, JNIEnv **, JavaVMInitArgs *) = dlsym(dlopen(argv[1], RTLD_NOW), "JNI_CreateJavaVM");
    JavaVMOption options[argc];
    for (int at = 2; at < argc - 2; at++) options[at - 2].optionString = argv[at];
    JavaVM *machine;
    JNIEnv *env;
    if (create(&machine, &env, &(JavaVMInitArgs){JNI_VERSION_1_8, argc - 4, options}) != JNI_OK) return 1;
    jclass calls = (*env)->FindClass(env, "Calls"), string = (*env)->FindClass(env, "java/lang/String");
    jobjectArray arguments = (*env)->NewObjectArray(env, 2, string, (*env)->NewStringUTF(env, argv[argc - 2]));
    (*env)->SetObjectArrayElement(env, arguments, 1, (*env)->NewStringUTF(env, argv[argc - 1]));
    jmethodID start = (*env)->GetStaticMethodID(env, calls, "main", "([Ljava/lang/String;)V");
    (*env)->CallStaticVoidMethod(env, calls, start, arguments);
}
