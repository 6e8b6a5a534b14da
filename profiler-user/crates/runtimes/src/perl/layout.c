// Prints Perl's row of layouts.txt. `cargo xtask layout perl` compiles and runs this.
#define _GNU_SOURCE
#define PERL_NO_INLINE_FUNCTIONS
#include <EXTERN.h>
#include <perl.h>

#undef printf
#define VALUE(name, value) printf(" %s=%ld", #name, (long)(value))
#define OFFSET(name, type, member) VALUE(name, offsetof(type, member))

#ifndef USE_ITHREADS
#error "only a build with threads is walked"
#endif
#ifndef CXp_EVALBLOCK
#define CXp_EVALBLOCK CXp_TRYBLOCK
#endif

// The walk takes these for granted.
_Static_assert(offsetof(SV, sv_any) == 0 && offsetof(SV, sv_flags) == 12, "");
_Static_assert(offsetof(SV, sv_u) == 16 && SVTYPEMASK == 0xff, "");
_Static_assert(offsetof(HEK, hek_hash) == 0 && offsetof(HEK, hek_len) == 4, "");
_Static_assert(offsetof(PERL_CONTEXT, cx_type) == 0 && CXTYPEMASK == 0xf, "");
_Static_assert(offsetof(PERL_CONTEXT, blk_sub.cv) == offsetof(PERL_CONTEXT, blk_format.cv), "");
_Static_assert(offsetof(PERL_CONTEXT, blk_sub.retop) == offsetof(PERL_CONTEXT, blk_eval.retop), "");

int main(void) {
    printf("%d.%d.0", PERL_REVISION, PERL_VERSION);
    OFFSET(interpreter_statement, PerlInterpreter, Icurcop);
    OFFSET(interpreter_stack, PerlInterpreter, Icurstackinfo);

    VALUE(stack_bytes, offsetof(PERL_SI, si_markoff));
    OFFSET(stack_contexts, PERL_SI, si_cxstack);
    OFFSET(stack_previous, PERL_SI, si_prev);
    OFFSET(stack_top, PERL_SI, si_cxix);
    OFFSET(stack_kind, PERL_SI, si_type);
    VALUE(main_stack, PERLSI_MAIN);

    VALUE(context_bytes, sizeof(PERL_CONTEXT));
    OFFSET(context_statement, PERL_CONTEXT, blk_oldcop);
    OFFSET(context_return, PERL_CONTEXT, blk_sub.retop);
    OFFSET(context_sub, PERL_CONTEXT, blk_sub.cv);
    VALUE(sort_context, CXt_NULL);
    VALUE(block_context, CXt_BLOCK);
    VALUE(sub_context, CXt_SUB);
    VALUE(format_context, CXt_FORMAT);
    VALUE(eval_context, CXt_EVAL);
    VALUE(eval_block_flag, CXp_EVALBLOCK);

    OFFSET(statement_line, COP, cop_line);
    OFFSET(statement_file, COP, cop_file);

    VALUE(sub_bytes, sizeof(XPVCV));
    OFFSET(sub_glob, XPVCV, xcv_gv_u);
    OFFSET(sub_package, XPVCV, xcv_stash);
    OFFSET(sub_file, XPVCV, xcv_file);
    OFFSET(sub_flags, XPVCV, xcv_flags);
    OFFSET(sub_depth, XPVCV, xcv_depth);
    OFFSET(sub_sequence, XPVCV, xcv_outside_seq);
    VALUE(named_flag_shift, __builtin_ctz(CVf_NAMED));
    VALUE(sub_type, SVt_PVCV);
    VALUE(format_type, SVt_PVFM);
    OFFSET(glob_name, XPVGV, xiv_u.xivu_namehek);
    OFFSET(glob_package, XPVGV, xnv_u.xgv_stash);
    OFFSET(key_text, HEK, hek_key);

    OFFSET(hash_last, XPVHV, xhv_max);
#if PERL_VERSION >= 36
    OFFSET(hash_extra, struct xpvhv_with_aux, xhv_aux);
#else
    VALUE(hash_extra, 0);
#endif
    OFFSET(extra_name, struct xpvhv_aux, xhv_name_u);
    OFFSET(extra_name_count, struct xpvhv_aux, xhv_name_count);
    printf("\n");
}
