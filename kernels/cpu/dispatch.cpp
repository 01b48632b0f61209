// Asks the CPU which kernels it can run. Compiled for the architecture's baseline.
#include <array>

#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace twinpool {
namespace isa {
extern const Kernels portable, avx2, avx512, avx512_vnni, neon_dot;
}

const Kernels* const* usable_kernels() {
    static const auto usable = [] {
        std::array<const Kernels*, 5> found{};
        auto next = found.begin();
#if defined(__x86_64__)
        if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
            __builtin_cpu_supports("avx512vl")) {
            if (__builtin_cpu_supports("avx512vnni")) *next++ = &isa::avx512_vnni;
            // Without VNNI only the product is wider. It gives AVX2's bits, so they share their KV.
            // Both divide a cell among planes, so its product reads what AVX2 packs.
            static Kernels avx512 = isa::avx2;
            avx512.name = isa::avx512.name, avx512.multiply = isa::avx512.multiply;
            *next++ = &avx512;
        }
        // Every CPU with these two also has F16C, which older compilers cannot ask about.
        if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) *next++ = &isa::avx2;
#elif defined(__aarch64__) && defined(__APPLE__)
        *next++ = &isa::neon_dot;
#elif defined(__aarch64__) && defined(__linux__)
        if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) *next++ = &isa::neon_dot;
#endif
        *next = &isa::portable;
        return found;
    }();
    return usable.data();
}

}  // namespace twinpool
