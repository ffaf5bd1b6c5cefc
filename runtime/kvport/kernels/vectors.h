/* Vectors of floats, in the compiler's portable notation. All that differs between instruction sets is in this file. */
#pragma once
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

#if defined(__AVX512F__)
#include <immintrin.h>
#define KERNELS avx512_kernels
#define INSTRUCTION_SET "avx512"
#define LANES 16
#define ACCUMULATORS 24 /* How many vector registers a product keeps its sums in. */
#define TILE_ROWS 12
#define ZIP(half) half, half + 16, half + 1, half + 17, half + 2, half + 18, half + 3, half + 19, \
                  half + 4, half + 20, half + 5, half + 21, half + 6, half + 22, half + 7, half + 23
#define multiply_add _mm512_fmadd_ps
#define load_float16(at) _mm512_cvtph_ps(_mm256_loadu_si256((const void *)(at)))
#define load_int8(at) _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)(at))))
#elif defined(__AVX2__)
#include <immintrin.h>
#define KERNELS avx2_kernels
#define INSTRUCTION_SET "avx2"
#define LANES 8
#define ACCUMULATORS 12
#define TILE_ROWS 6
#define ZIP(half) half, half + 8, half + 1, half + 9, half + 2, half + 10, half + 3, half + 11
#define multiply_add _mm256_fmadd_ps
#define load_float16(at) _mm256_cvtph_ps(_mm_loadu_si128((const void *)(at)))
#define load_int8(at) _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)(at))))
#elif defined(__aarch64__)
#include <arm_neon.h>
#define KERNELS neon_kernels
#define INSTRUCTION_SET "neon"
#define LANES 4
#define ACCUMULATORS 24
#define TILE_ROWS 6
#define ZIP(half) half, half + 4, half + 1, half + 5
#define multiply_add(a, b, sum) vfmaq_f32(sum, a, b)
#define load_float16(at) vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(at)))
#define load_int8(at) ((Floats){(at)[0], (at)[1], (at)[2], (at)[3]})
#else
#error "The kernels need AVX2, AVX-512 or NEON."
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef float UnalignedFloats __attribute__((vector_size(4 * LANES), aligned(2), may_alias));

#ifdef __clang__
#define zip(a, b, half) __builtin_shufflevector(a, b, ZIP(half))
#else
#define zip(a, b, half) __builtin_shuffle(a, b, (Integers){ZIP(half)})
#endif

INLINE Floats load(const float *at) { return *(const UnalignedFloats *)at; }
INLINE void store(float *at, Floats values) { *(UnalignedFloats *)at = values; }
INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Floats where(Integers mask, Floats a, Floats b) { return (Floats)((mask & (Integers)a) | (~mask & (Integers)b)); }
INLINE Floats maximum(Floats a, Floats b) { return where(a > b, a, b); }

/* Loads or stores a whole vector, or only the `left` values that remain of a row. The lanes after them are zero. */
INLINE Floats load_up_to(const float *at, int64_t left) {
    Floats values = {0};
    if (left >= LANES) return load(at);
    memcpy(&values, at, left * sizeof(float));
    return values;
}
INLINE void store_up_to(float *at, int64_t left, Floats values) {
    if (left >= LANES) store(at, values);
    else memcpy(at, &values, left * sizeof(float));
}

/* The sum and the maximum of all lanes, in every lane. */
INLINE Floats sum_of_lanes(Floats v) {
    UNROLLED for (int left = LANES; left > 1; left /= 2) v = zip(v, v, 0) + zip(v, v, LANES / 2);
    return v;
}
INLINE Floats maximum_of_lanes(Floats v) {
    UNROLLED for (int left = LANES; left > 1; left /= 2) v = maximum(zip(v, v, 0), zip(v, v, LANES / 2));
    return v;
}

/* Transposes a square of LANES vectors, by interleaving its upper and lower half log2(LANES) times. */
INLINE void transpose(Floats square[LANES]) {
    UNROLLED for (int left = LANES; left > 1; left /= 2) {
        Floats mixed[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = zip(square[i], square[i + LANES / 2], 0);
            mixed[2 * i + 1] = zip(square[i], square[i + LANES / 2], LANES / 2);
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = mixed[i];
    }
}

/* exp(x) = power * (1 + rest * series), where power is 2^n, rest is x - n ln 2, and series is a Taylor series in it. */
typedef struct {
    Floats power, rest, series;
} Exponential;

/* Splits exp(x), for x from -87 to 0. */
INLINE Exponential split_exp(Floats x) {
    const float rounder = 12582912.0f; /* 1.5 * 2^23. Adding it leaves a whole number in the lowest bits. */
    Floats shifted = multiply_add(x, splat(1.44269504f), splat(rounder)), n = shifted - rounder;
    Floats rest = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    const float inverse_factorials[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1};
    Floats series = splat(1 / 5040.f);
    UNROLLED for (int i = 0; i < 6; i++) series = multiply_add(series, rest, splat(inverse_factorials[i]));
    return (Exponential){(Floats)(((Bits)shifted + 127) << 23), rest, series};
}

/* Computes exp(x) for x <= 0, to the last bit or two. Below -87 it is 0. NaN stays NaN. */
INLINE Floats exp_of_negative(Floats x) {
    const Exponential e = split_exp(x);
    return where(x < -87.0f, splat(0), multiply_add(e.series, e.rest, splat(1)) * e.power);
}

/* Computes tanh(x) from exp(-2|x|) - 1. That is found without cancellation, as a large soft cap makes x tiny. */
INLINE Floats hyperbolic_tangent(Floats x) {
    const Integers negative = x < 0;
    const Exponential e = split_exp(maximum(splat(-87), 2 * where(negative, x, -x))); /* NaN stays NaN. */
    const Floats expm1 = multiply_add(e.power * e.rest, e.series, e.power - 1), of_negative = expm1 / (2 + expm1);
    return where(negative, of_negative, -of_negative);
}
