// objects [no-failures]: calls each form of `new` ten times for 1,024 bytes, and keeps four of the blocks. It then has `new` fail, and
// leaves it by an exception and by longjmp. It succeeds if all of that worked.
#include "work.h"
#include <csetjmp>
#include <new>
#include <sys/resource.h>

struct Plain {
    char bytes[1024];
};
struct alignas(256) Aligned {
    char bytes[1024];
};

FRAME Plain *by_new() { return new Plain; }
FRAME Plain *by_nothrow_new() { return new (std::nothrow) Plain; }
FRAME char *by_array_new() { return new char[1024]; }
FRAME Aligned *by_aligned_new() { return new Aligned; }

namespace shop {
struct Cart {
    int items;
    FRAME void add(int count) { items += count; }
    FRAME void add(const char *) { throw items; }
};
}

static std::jmp_buf way_out;

FRAME void *too_much() { return operator new(600 << 20); }

FRAME bool leaves_by_exception() {
    try {
        too_much();
    } catch (std::bad_alloc &) {
        return true;
    }
    return false;
}

FRAME bool leaves_by_longjmp() {
    if (setjmp(way_out)) return true;
    std::set_new_handler([] { std::longjmp(way_out, 1); });
    return !too_much();
}

int main(int argc, char **) {
    Plain *plain[10], *nothrow[10];
    char *arrays[10];
    Aligned *aligned[10];
    for (int call = 0; call < 10; call++)
        plain[call] = by_new(), nothrow[call] = by_nothrow_new(), arrays[call] = by_array_new(), aligned[call] = by_aligned_new();
    for (int call = 4; call < 10; call++) delete plain[call], delete nothrow[call], delete[] arrays[call], delete aligned[call];

    shop::Cart cart{};
    for (int call = 0; call < 7; call++) cart.add(1);
    for (int call = 0; call < 3; call++) try {
            cart.add("nothing");
        } catch (int) {
        }

    // mimalloc aborts where it should throw.
    if (argc > 1) return 0;
    rlimit limit{512 << 20, 512 << 20};
    return setrlimit(RLIMIT_AS, &limit) || !leaves_by_exception() || !leaves_by_longjmp();
}
