// The AVX-512 intrinsics that the kernels use, for a CPU without them.
#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// Older releases of SIMDe give this alias the wrong arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// And they lack these four.
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_dpbusd_epi32

using SixteenHalves = _Float16 __attribute__((vector_size(32)));

inline __m512i _mm512_cvtepi8_epi32(__m128i bytes) {
    using Bytes = int8_t __attribute__((vector_size(16)));
    using Ints = int32_t __attribute__((vector_size(64)));
    return __m512i(__builtin_convertvector(Bytes(bytes), Ints));
}

inline __m512 _mm512_cvtph_ps(__m256i h) {
    return __builtin_convertvector(SixteenHalves(h), __m512);
}

inline __m256i _mm512_cvtps_ph(__m512 f, int) {
    return __m256i(__builtin_convertvector(f, SixteenHalves));
}

inline __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
    using Sums = int32_t __attribute__((vector_size(64)));
    using Unsigned = uint8_t __attribute__((vector_size(64)));
    using Signed = int8_t __attribute__((vector_size(64)));
    Sums result = Sums(sums);
    for (int i = 0; i < 64; i++) result[i / 4] += Unsigned(a)[i] * Signed(b)[i];
    return __m512i(result);
}
