// mangled SECONDS: busy in a C++ method.
#include "work.h"

namespace shop {
template <typename Price> struct Cart {
    FRAME Price total(double seconds) const {
        burn(seconds);
        return 0;
    }
};
} // namespace shop

int main(int argc, char **argv) { return shop::Cart<int>().total(atof(argv[1])); }
