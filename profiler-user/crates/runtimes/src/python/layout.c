// Prints CPython's row of layouts.txt. `cargo xtask layout python` compiles and runs this.
#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>
#include <stdio.h>

#if PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif
#if PY_MINOR_VERSION >= 13
#include <internal/pycore_code.h>
#include <internal/pycore_runtime.h>
#endif
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#endif

#define VALUE(name, value) printf(" %s=%ld", #name, (long)(value))
#define OFFSET(name, type, member) VALUE(name, offsetof(type, member))
// A build that publishes the offset gives it at this position of its _Py_DebugOffsets.
#if PY_MINOR_VERSION >= 13
#define PUBLISHED(name, type, member, published) OFFSET(@name, _Py_DebugOffsets, published)
#else
#define PUBLISHED(name, type, member, published) OFFSET(name, type, member)
#endif

#define STATE_SHIFT(name, member)                       \
    do {                                                \
        PyASCIIObject string = {.state.member = 1};     \
        unsigned word;                                  \
        memcpy(&word, &string.state, sizeof word);      \
        VALUE(name, __builtin_ctz(word));               \
    } while (0)

static void thread_state(void) {
    // Before 3.15, the state of a thread that has released the GIL is only under a pthread key.
    VALUE(has_thread_local, PY_MINOR_VERSION >= 15);
    PUBLISHED(state_thread_id, PyThreadState, thread_id, thread_state.thread_id);
#if PY_MINOR_VERSION == 11 || PY_MINOR_VERSION == 12
    OFFSET(state_frame, PyThreadState, cframe);
    VALUE(has_c_frame, 1);
    OFFSET(c_frame_frame, _PyCFrame, current_frame);
#else
    PUBLISHED(state_frame, PyThreadState, frame, thread_state.current_frame);
    VALUE(has_c_frame, 0);
    VALUE(c_frame_frame, 0);
#endif
}

static void frame(void) {
#if PY_MINOR_VERSION <= 10
    OFFSET(frame_previous, PyFrameObject, f_back);
    OFFSET(frame_code, PyFrameObject, f_code);
    OFFSET(frame_instruction, PyFrameObject, f_lasti);
    OFFSET(frame_locals, PyFrameObject, f_localsplus);
#else
    PUBLISHED(frame_previous, _PyInterpreterFrame, previous, interpreter_frame.previous);
    PUBLISHED(frame_code, _PyInterpreterFrame, f_code, interpreter_frame.executable);
    PUBLISHED(frame_instruction, _PyInterpreterFrame, prev_instr, interpreter_frame.instr_ptr);
    VALUE(frame_locals, 0);
#endif
    // Only 3.10 counts instructions and not bytes.
    VALUE(instruction_shift, PY_MINOR_VERSION != 10);

    // The mark tells the frames that a native call entered. Before 3.11, that is all of them.
    VALUE(is_mark_on_caller, PY_MINOR_VERSION >= 12);
#if PY_MINOR_VERSION <= 10
    VALUE(frame_mark, 0);
    VALUE(mark_value, 0);
#elif PY_MINOR_VERSION == 11
    OFFSET(frame_mark, _PyInterpreterFrame, is_entry);
    VALUE(mark_value, true);
#else
    PUBLISHED(frame_mark, _PyInterpreterFrame, owner, interpreter_frame.owner);
#if PY_MINOR_VERSION <= 13
    VALUE(mark_value, FRAME_OWNED_BY_CSTACK);
#else
    VALUE(mark_value, FRAME_OWNED_BY_INTERPRETER);
#endif
#endif

#if defined(Py_GIL_DISABLED) && PY_MINOR_VERSION >= 14
    PUBLISHED(frame_copy, , , interpreter_frame.tlbc_index);
    PUBLISHED(code_copies, , , code_object.co_tlbc);
    OFFSET(copies_entries, _PyCodeArray, entries);
#else
    VALUE(frame_copy, 0);
    VALUE(code_copies, 0);
    VALUE(copies_entries, 0);
#endif
}

static void code(void) {
    PUBLISHED(code_file, PyCodeObject, co_filename, code_object.filename);
    PUBLISHED(code_first_line, PyCodeObject, co_firstlineno, code_object.firstlineno);
    PUBLISHED(code_arguments, PyCodeObject, co_argcount, code_object.argcount);
    VALUE(has_qualified_names, PY_MINOR_VERSION >= 11);
#if PY_MINOR_VERSION <= 10
    VALUE(code_size, sizeof(PyCodeObject));
    OFFSET(code_name, PyCodeObject, co_name);
    VALUE(code_instructions, 0);
#else
    PUBLISHED(code_size, PyCodeObject, co_code_adaptive, code_object.co_code_adaptive);
    PUBLISHED(code_name, PyCodeObject, co_qualname, code_object.qualname);
    PUBLISHED(code_instructions, PyCodeObject, co_code_adaptive, code_object.co_code_adaptive);
#endif
#if PY_MINOR_VERSION <= 9
    OFFSET(code_lines, PyCodeObject, co_lnotab);
#else
    PUBLISHED(code_lines, PyCodeObject, co_linetable, code_object.linetable);
#endif
    VALUE(line_format, PY_MINOR_VERSION <= 9 ? 8 : PY_MINOR_VERSION == 10 ? 10 : 11);
}

static void objects(void) {
    PUBLISHED(object_type, PyObject, ob_type, pyobject.ob_type);
    PUBLISHED(string_length, PyASCIIObject, length, unicode_object.length);
    PUBLISHED(string_state, PyASCIIObject, state, unicode_object.state);
    STATE_SHIFT(string_kind_shift, kind);
    STATE_SHIFT(string_ascii_shift, ascii);
    VALUE(ascii_text, sizeof(PyASCIIObject));
    VALUE(other_text, sizeof(PyCompactUnicodeObject));
    PUBLISHED(bytes_length, PyVarObject, ob_size, bytes_object.ob_size);
    PUBLISHED(bytes_text, PyBytesObject, ob_sval, bytes_object.ob_sval);
    OFFSET(type_size, PyTypeObject, tp_basicsize);

    // These lead to the qualified name of a method, before 3.11.
    OFFSET(type_flags, PyTypeObject, tp_flags);
    VALUE(type_flag_shift, __builtin_ctzl(Py_TPFLAGS_TYPE_SUBCLASS));
    OFFSET(type_order, PyTypeObject, tp_mro);
    OFFSET(type_dict, PyTypeObject, tp_dict);
    OFFSET(dict_used, PyDictObject, ma_used);
    OFFSET(dict_keys, PyDictObject, ma_keys);
    OFFSET(tuple_items, PyTupleObject, ob_item);
    OFFSET(function_code, PyFunctionObject, func_code);
    OFFSET(function_name, PyFunctionObject, func_qualname);
    OFFSET(function_closure, PyFunctionObject, func_closure);
    OFFSET(wrapped_object, PyCellObject, ob_ref);
}

int main(void) {
    printf("%d.%d.0", PY_MAJOR_VERSION, PY_MINOR_VERSION);
#ifdef Py_GIL_DISABLED
    printf("t");
#endif
    thread_state();
    frame();
    code();
    objects();
    puts("");
}
