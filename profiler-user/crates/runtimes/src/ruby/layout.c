// Prints Ruby's row of layouts.txt. `cargo xtask layout ruby` compiles and runs this. It needs the
// public headers, the private ones from the source, and the version as -DSERIES=34 -DTEENY=1 for 3.4.1.
#include <ruby/ruby.h>
#include <ruby/st.h>
#include <stddef.h>
#include <stdio.h>

#include "vm_core.h"
#include "iseq.h"

#if SERIES >= 30
#include "internal/class.h"
#include "internal/imemo.h"
#endif

#define NUMBER(name, value) printf(" %s=%ld", #name, (long)(value))
#define OFFSET(name, type, member) NUMBER(name, offsetof(type, member))
#define SHIFT(name, mask) NUMBER(name, __builtin_ctzl(mask))

typedef struct rb_iseq_constant_body body;
typedef rb_execution_context_t context;

// The walk takes these for granted.
_Static_assert(RUBY_T_MASK == 0x1f && RUBY_T_STRING == 5 && IMEMO_MASK == 0xf, "");
_Static_assert(offsetof(struct RString, as.heap.ptr) == 24, "");
_Static_assert(offsetof(struct RArray, as.heap.len) == 16 && offsetof(struct RArray, as.ary) == 16, "");
_Static_assert(offsetof(struct RArray, as.heap.ptr) == 32, "");
_Static_assert(offsetof(struct vm_svar, cref_or_me) == 8, "");
_Static_assert(offsetof(rb_callable_method_entry_t, def) == 16, "");
_Static_assert(offsetof(rb_method_definition_t, body.cfunc.func) == 8, "");
_Static_assert(offsetof(context, cfp) == offsetof(context, vm_stack) + 16, "");
_Static_assert(offsetof(struct iseq_insn_info_entry, line_no) == 0, "");
_Static_assert(VM_ENV_DATA_INDEX_ME_CREF == -2 && VM_ENV_DATA_INDEX_SPECVAL == -1, "");
_Static_assert(VM_INSN_INFO_TABLE_IMPL == 2, "");

static void frames(void) {
    OFFSET(context_stack, context, vm_stack);
    OFFSET(context_thread, context, thread_ptr);
    OFFSET(context_native_stack, context, machine.stack_start);
    OFFSET(thread_context, rb_thread_t, ec);
    OFFSET(thread_vm, rb_thread_t, vm);
    NUMBER(has_global_context, SERIES < 30);
#if SERIES >= 30
    OFFSET(vm_main_ractor, rb_vm_t, ractor.main_ractor);
#endif
    NUMBER(frame_bytes, sizeof(rb_control_frame_t));
    OFFSET(frame_pc, rb_control_frame_t, pc);
    OFFSET(frame_iseq, rb_control_frame_t, iseq);
    OFFSET(frame_environment, rb_control_frame_t, ep);
    NUMBER(local_flag, VM_ENV_FLAG_LOCAL);
    NUMBER(finish_flag, VM_FRAME_FLAG_FINISH);
    NUMBER(c_frame_flag, VM_FRAME_FLAG_CFRAME);
    NUMBER(c_method_magic, VM_FRAME_MAGIC_CFUNC >> 16);
    NUMBER(dummy_magic, VM_FRAME_MAGIC_DUMMY >> 16);
    NUMBER(memo_shift, FL_USHIFT);
    NUMBER(method_memo, imemo_ment);
    NUMBER(variable_memo, imemo_svar);
    OFFSET(method_name, rb_callable_method_entry_t, called_id);
    OFFSET(method_owner, rb_callable_method_entry_t, owner);
}

static void instruction_sequences(void) {
    OFFSET(iseq_body, rb_iseq_t, body);
    OFFSET(body_bytes, body, local_table);
    OFFSET(body_size, body, iseq_size);
    OFFSET(body_code, body, iseq_encoded);
    OFFSET(body_path, body, location.pathobj);
    OFFSET(body_base_label, body, location.base_label);
    OFFSET(body_label, body, location.label);
    OFFSET(body_lines, body, insns_info.body);
    OFFSET(body_line_count, body, insns_info.size);
    OFFSET(body_line_index, body, insns_info.succ_index_table);
    NUMBER(line_bytes, sizeof(struct iseq_insn_info_entry));
}

static void objects(void) {
    NUMBER(string_heap_flag, RSTRING_NOEMBED);
#if SERIES <= 31
    NUMBER(embedded_text, offsetof(struct RString, as));
    NUMBER(embedded_length_shift, RSTRING_EMBED_LEN_SHIFT);
#else
    OFFSET(embedded_text, struct RString, as.embed.ary);
    NUMBER(embedded_length_shift, 0);
#endif
    NUMBER(array_type, RUBY_T_ARRAY);
    NUMBER(array_embed_flag, RARRAY_EMBED_FLAG);
    NUMBER(array_length_shift, RARRAY_EMBED_LEN_SHIFT);
    NUMBER(array_length_mask, RARRAY_EMBED_LEN_MASK >> RARRAY_EMBED_LEN_SHIFT);
    NUMBER(last_operator, tLAST_OP_ID);
    NUMBER(symbol_shift, RUBY_ID_SCOPE_SHIFT);
}

static void classes(void) {
    NUMBER(class_type, RUBY_T_CLASS);
    NUMBER(module_type, RUBY_T_MODULE);
    SHIFT(singleton_shift, FL_SINGLETON);
#if SERIES <= 31
    OFFSET(class_extension, struct RClass, ptr);
    OFFSET(extension_variables, rb_classext_t, iv_tbl);
    OFFSET(table_entries, st_table, entries);
    OFFSET(table_end, st_table, entries_bound);
#elif SERIES == 32
    NUMBER(class_variables, sizeof(struct RClass) + offsetof(rb_classext_t, iv_ptr));
    NUMBER(shape_shift, SHAPE_FLAG_SHIFT);
    NUMBER(shape_bytes, sizeof(rb_shape_t));
    OFFSET(shape_name, rb_shape_t, edge_name);
    OFFSET(shape_count, rb_shape_t, next_iv_index);
    OFFSET(shape_parent, rb_shape_t, parent_id);
#else
    OFFSET(class_path, struct RClass_and_rb_classext_t, classext.classpath);
    OFFSET(class_attached, struct RClass_and_rb_classext_t, classext.as.singleton_class.attached_object);
#endif
}

int main(void) {
    printf("%d.%d.%d", SERIES / 10, SERIES % 10, TEENY);
    frames();
    instruction_sequences();
    objects();
    classes();
    puts("");
}
