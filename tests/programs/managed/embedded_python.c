// embedded_python SCRIPT MODE: a program of another name that has Python in it.
#include <Python.h>

int main(int count, char **arguments) {
    // Another library's key comes first, and the dynamic linker moves this type into the program.
    pthread_key_t key;
    pthread_key_create(&key, NULL);
    pthread_setspecific(key, &PyCode_Type);
    return Py_BytesMain(count, arguments);
}
