/* The arithmetic of the kernels. It knows nothing of ONNX Runtime, and trusts its sizes: operators.c checks them. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A weight matrix [out, in] is stored as panels [out / PANEL, in, PANEL], so that a product reads it in order. */
enum { PANEL = 32, MAX_HEAD_WIDTH = 4096 };

typedef enum { FLOAT32, BFLOAT16, FLOAT16 } Format;

/* A thread pool. `run` calls `task` once for each index below `count`, and returns when all are done. */
typedef struct Pool {
    void (*run)(const struct Pool *pool, void (*task)(void *job, size_t index), size_t count, void *job);
} Pool;

/* y [rows, columns] = x [rows, depth] times the transposed weight. */
typedef struct {
    const float *x;
    const uint16_t *panels;
    float *y;
    Format format;
    int64_t rows, depth, columns;
} Product;

/* y [count, depth] = the rows `ids` of the weight. */
typedef struct {
    const int64_t *ids;
    const uint16_t *panels;
    float *y;
    Format format;
    int64_t count, depth;
} Embedding;

/* Causal attention of `length` new tokens in each sequence. Their keys and values are added to the cache first.
   A sequence that ends before `length` is padded on the right. The results at its padding mean nothing. */
typedef struct {
    const float *qkv;                       /* [batch, length, heads + 2 kv_heads, width] */
    const int32_t *last_positions;          /* [batch]: of the last new token, or the last before any padding. */
    void *keys, *values;                    /* [batch, kv_heads, capacity, width] */
    const float *key_scales, *value_scales; /* [kv_heads, width] for an int8 cache, and null for a float32 one. */
    const float *cos, *sin;                 /* [positions, rotated]: RoPE rotates channel i with channel i + rotated. */
    float *y;                               /* [batch, length, heads, width] */
    int64_t batch, length, heads, kv_heads, width, capacity, rotated;
    int64_t window; /* How many keys a query sees, its own among them. */
    float scale, softcap;
} Attention;

/* y [rows, width] = silu(gate) * up, where x [rows, 2, width] holds each row's gate and then its up projection. */
typedef struct {
    const float *x;
    float *y;
    int64_t rows, width;
} SwiGLU;

/* The kernels for one instruction set. Those that return false have run out of memory. */
typedef struct {
    const char *name;
    bool (*multiply)(const Product *, const Pool *);
    void (*embed)(const Embedding *);
    bool (*attend)(const Attention *, const Pool *);
    void (*swiglu)(const SwiGLU *, const Pool *);
} Kernels;

extern const Kernels avx512_kernels, avx2_kernels, neon_kernels;
