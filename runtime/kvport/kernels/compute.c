/* The kernels. This file is compiled once for each instruction set.

   Every sum is taken in one fixed order. So a token's result is the same to the last bit whatever else is in its pass,
   and on any number of threads. The exception is a masked value that is not finite: 0 times it is NaN, as in the body. */
#include "compute.h"

#include <float.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "vectors.h"

enum { CACHE_LINE = 64, PANEL_VECTORS = PANEL / LANES };

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t blocks_of(int64_t size, int64_t count) { return (count + size - 1) / size; }

/* A prefetch never faults, so its address may lie past the end of a tensor. */
INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

/* ---- One tile of a matrix product, which MatMul16 and attention are built on. */

/* out [rows, PANEL] = x [rows, depth] times panel [depth, PANEL]. Strides count elements. */
typedef struct {
    const float *x;
    const void *panel;
    float *out;
    int64_t x_stride, panel_stride, out_stride, depth;
    uintptr_t ahead, ahead_stride; /* Memory that will be needed next. Each row of the panel prefetches a little. */
} Tile;

/* Loads two vectors. From bfloat16, they are the even and the odd columns, which takes the fewest instructions. */
INLINE void load_pair(Format format, const void *values, int64_t index, Floats pair[2]) {
    const uint16_t *halves = (const uint16_t *)values + index;
    if (format == BFLOAT16) {
        const Bits both = (Bits)load((const float *)halves);
        pair[0] = (Floats)(both << 16), pair[1] = (Floats)(both & 0xffff0000);
    } else if (format == FLOAT16) {
        pair[0] = (Floats)load_float16(halves), pair[1] = (Floats)load_float16(halves + LANES);
    } else {
        pair[0] = load((const float *)values + index), pair[1] = load((const float *)values + index + LANES);
    }
}

/* Stores what was computed from `load_pair`, in the order of the columns. */
INLINE void store_pair(Format format, float *at, const Floats pair[2]) {
    store(at, format == BFLOAT16 ? zip(pair[0], pair[1], 0) : pair[0]);
    store(at + LANES, format == BFLOAT16 ? zip(pair[0], pair[1], LANES / 2) : pair[1]);
}

/* `format` and `rows` are constants where this is inlined, so that all sums stay in registers. */
INLINE void multiply_rows(Format format, int rows, Tile tile) {
    const int vectors = rows * PANEL_VECTORS <= ACCUMULATORS ? PANEL_VECTORS : ACCUMULATORS / TILE_ROWS;
    for (int column = 0; column < PANEL; column += vectors * LANES) {
        Floats sums[TILE_ROWS][PANEL_VECTORS];
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
        for (int64_t k = 0; k < tile.depth; k++) {
            Floats weights[PANEL_VECTORS];
            prefetch(tile.ahead + k * tile.ahead_stride);
            UNROLLED for (int v = 0; v < vectors; v += 2)
                load_pair(format, tile.panel, k * tile.panel_stride + column + v * LANES, weights + v);
            UNROLLED for (int r = 0; r < rows; r++) {
                Floats x = splat(tile.x[r * tile.x_stride + k]);
                UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = multiply_add(x, weights[v], sums[r][v]);
            }
        }
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v += 2)
            store_pair(format, tile.out + r * tile.out_stride + column + v * LANES, sums[r] + v);
    }
}

INLINE void multiply_format(Format format, int64_t rows, const Tile *tile) {
    UNROLLED for (int count = 1; count <= TILE_ROWS; count++)
        if (count == rows) multiply_rows(format, count, *tile);
}

/* For 1 to TILE_ROWS rows. */
static void multiply_tile(Format format, int64_t rows, const Tile *tile) {
    if (format == FLOAT32) multiply_format(FLOAT32, rows, tile);
    if (format == BFLOAT16) multiply_format(BFLOAT16, rows, tile);
    if (format == FLOAT16) multiply_format(FLOAT16, rows, tile);
}

/* The rows of the next tile. Tiles of equal size avoid a last one of few rows, which would be slow. */
INLINE int64_t tile_rows(int64_t rows_left) { return blocks_of(blocks_of(TILE_ROWS, rows_left), rows_left); }

/* ---- Products with 16-bit weights. */

enum { WEIGHTS_AHEAD = 4096, TASK_BYTES = 1 << 16 };

typedef struct {
    Product p;
    int64_t x_stride, panels_per_task;
} ProductJob;

static void multiply_panels(void *job, size_t task) {
    const ProductJob *j = job;
    const Product *p = &j->p;
    const int64_t first = task * j->panels_per_task * PANEL, tiles = blocks_of(TILE_ROWS, p->rows);
    for (int64_t column = first; column < min(first + j->panels_per_task * PANEL, p->columns); column += PANEL) {
        const uint16_t *panel = p->panels + column * p->depth;
        /* One tile prefetches just ahead of itself. Several share out the next panel, so that memory is never idle. */
        const uintptr_t share = blocks_of(tiles, PANEL * sizeof *panel);
        uintptr_t ahead = (uintptr_t)panel + (tiles == 1 ? WEIGHTS_AHEAD : PANEL * sizeof *panel * p->depth);
        for (int64_t row = 0, rows; row < p->rows; row += rows, ahead += share * p->depth) {
            rows = tile_rows(p->rows - row);
            multiply_tile(p->format, rows, &(Tile){
                .x = p->x + row * j->x_stride, .x_stride = j->x_stride, .depth = p->depth,
                .panel = panel, .panel_stride = PANEL, .ahead = ahead, .ahead_stride = share,
                .out = p->y + row * p->columns + column, .out_stride = p->columns});
        }
    }
}

static bool multiply(const Product *p, const Pool *pool) {
    ProductJob job = {*p, p->depth, max(TASK_BYTES / (2 * PANEL * p->depth * p->rows), 1)};
    float *spread = NULL;
    if (p->rows > 4 && p->depth % 512 == 0) { /* Rows so far apart would evict each other from the L1 cache. */
        job.x_stride += CACHE_LINE / sizeof(float);
        if (!(job.p.x = spread = malloc(p->rows * job.x_stride * sizeof(float)))) return false;
        for (int64_t row = 0; row < p->rows; row++)
            memcpy(spread + row * job.x_stride, p->x + row * p->depth, p->depth * sizeof(float));
    }
    pool->run(pool, multiply_panels, blocks_of(job.panels_per_task * PANEL, p->columns), &job);
    free(spread);
    return true;
}

static void embed(const Embedding *e) {
    for (int64_t i = 0; i < e->count; i++) {
        const int64_t id = e->ids[i], lane = id % (2 * LANES);
        const uint16_t *panel = e->panels + id / PANEL * PANEL * e->depth + (id % PANEL - lane);
        for (int64_t k = 0; k < e->depth; k++) {
            Floats pair[2];
            float columns[2 * LANES];
            load_pair(e->format, panel, k * PANEL, pair);
            store_pair(e->format, columns, pair);
            e->y[i * e->depth + k] = columns[lane];
        }
    }
}

/* ---- SwiGLU. */

INLINE int64_t rows_per_task(const SwiGLU *s) { return blocks_of(s->width * sizeof(float), TASK_BYTES); }

static void swiglu_rows(void *job, size_t task) {
    const SwiGLU s = *(const SwiGLU *)job;
    const int64_t first = task * rows_per_task(&s);
    for (int64_t row = first; row < min(first + rows_per_task(&s), s.rows); row++) {
        const float *gates = s.x + 2 * row * s.width, *ups = gates + s.width;
        for (int64_t i = 0, left = s.width; left > 0; i += LANES, left -= LANES) {
            const Floats gate = load_up_to(gates + i, left), small = exp_of_negative(where(gate < 0, gate, -gate));
            const Floats sigmoid = where(gate < 0, small, splat(1)) / (1 + small);
            store_up_to(s.y + row * s.width + i, left, gate * sigmoid * load_up_to(ups + i, left));
        }
    }
}

static void swiglu(const SwiGLU *s, const Pool *pool) {
    pool->run(pool, swiglu_rows, blocks_of(rows_per_task(s), s->rows), (void *)s);
}

/* ---- Attention.

   The queries of all heads that share a KV head, and of all new tokens, are the rows of one product, so each key is
   read once for a block of them. Keys are taken in segments. A segment gives each row a partial result: the largest
   score, and the weights' sum and the weighted values relative to it. Those are merged in order (online softmax).
   In prefill a task takes one block of rows through all segments, and in decode each segment is a task of its own. */

enum { SEGMENT = 128, BLOCK_ROWS = 96 };

typedef struct {
    float top, sum, padding[LANES - 2], mixed[];
} Partial;

typedef struct {
    Attention a;
    int64_t group, rows, blocks; /* For each KV head: its query heads, their queries, and the blocks of those. */
    int64_t padded;              /* The width, in whole panels. */
    int64_t segments;            /* Of the longest sequence. */
    Partial *split;              /* [batch, kv_heads, segments, rows], where each segment is a task. */
    atomic_bool out_of_memory;
} AttentionJob;

/* One KV head of one sequence, a block of its query rows, and scratch memory for them. */
typedef struct {
    const AttentionJob *job;
    int64_t sequence, head, first_row, rows;
    float *queries;    /* [rows, width], rotated and scaled. */
    float *scores;     /* [rows, SEGMENT] */
    float *transposed; /* [padded, PANEL]: a panel of keys. */
    float *staged;     /* For a panel of keys or of values that is not read where it lies. */
} Block;

INLINE int64_t partial_floats(const AttentionJob *j) { return LANES + j->padded; }
INLINE Partial *partial_at(const AttentionJob *j, Partial *first, int64_t index) {
    return (Partial *)((float *)first + index * partial_floats(j));
}
INLINE int64_t cache_index(const Attention *a, int64_t sequence, int64_t head, int64_t position) {
    return ((sequence * a->kv_heads + head) * a->capacity + position) * a->width;
}
INLINE const float *projection(const Attention *a, int64_t sequence, int64_t token, int64_t head) {
    return a->qkv + ((sequence * a->length + token) * (a->heads + 2 * a->kv_heads) + head) * a->width;
}
INLINE int64_t past_length(const Attention *a, int64_t sequence) {
    return max(a->last_positions[sequence] - a->length + 1, 0);
}
/* The position of a row's token. Padding takes that of the last real token, so that no key of padding is ever read. */
INLINE int64_t position_of(const Block *b, int64_t row) {
    const Attention *a = &b->job->a;
    return min(past_length(a, b->sequence) + (b->first_row + row) / b->job->group, a->last_positions[b->sequence]);
}

/* Applies RoPE, and multiplies by `factor`. */
static void rotate(const Attention *a, const float *restrict x, int64_t position, float factor, float *restrict out) {
    const int64_t n = a->rotated;
    for (int64_t i = 0; i < n; i++) {
        const float cos = a->cos[position * n + i], sin = a->sin[position * n + i];
        out[i] = (x[i] * cos - x[i + n] * sin) * factor;
        out[i + n] = (x[i] * sin + x[i + n] * cos) * factor;
    }
    for (int64_t i = 2 * n; i < a->width; i++) out[i] = x[i] * factor;
}

/* Stores a key or a value. With scales it is quantized as the body does it: by the reciprocal, and ties to even. */
static void write_cache(void *cache, int64_t index, const float *x, const float *scales, int64_t width) {
    if (!scales) memcpy((float *)cache + index, x, width * sizeof(float));
    for (int64_t i = 0; scales && i < width; i++) {
        const float code = nearbyintf(x[i] * (1 / scales[i]));
        ((int8_t *)cache)[index + i] = code < -128 ? -128 : code < 127 ? (int8_t)code : 127;
    }
}

/* Adds the new keys and values of one KV head of one sequence to the cache. */
static void append(void *job, size_t task) {
    const Attention *a = job;
    const int64_t sequence = task / a->kv_heads, head = task % a->kv_heads, channel = head * a->width;
    float key[MAX_HEAD_WIDTH];
    for (int64_t token = 0; token < a->length; token++) {
        const int64_t position = past_length(a, sequence) + token, index = cache_index(a, sequence, head, position);
        const float *value = projection(a, sequence, token, a->heads + a->kv_heads + head);
        rotate(a, projection(a, sequence, token, a->heads + head), position, 1, key);
        write_cache(a->keys, index, key, a->key_scales ? a->key_scales + channel : NULL, a->width);
        write_cache(a->values, index, value, a->value_scales ? a->value_scales + channel : NULL, a->width);
    }
}

/* Some rows of the cache as floats, in whole panels. */
typedef struct {
    const float *first;
    int64_t stride;
} Rows;

/* Reads `columns` channels of `count` positions: where they lie, or else dequantized and padded with zeros. */
static Rows read_cache(const Block *b, const void *cache, const float *scales, int64_t start, int64_t count,
                       int64_t channel, int64_t columns) {
    const Attention *a = &b->job->a;
    const int64_t index = cache_index(a, b->sequence, b->head, start) + channel, width = a->width;
    const int64_t real = min(columns, width - channel);
    if (!scales && real == columns) return (Rows){(const float *)cache + index, width};
    if (real < columns) memset(b->staged, 0, count * columns * sizeof(float));
    if (!scales) {
        for (int64_t row = 0; row < count; row++)
            memcpy(b->staged + row * columns, (const float *)cache + index + row * width, real * sizeof(float));
        return (Rows){b->staged, columns};
    }
    const int8_t *codes = (const int8_t *)cache + index;
    float *staged = b->staged;
    int64_t i = 0;
    for (scales += b->head * width + channel; i + LANES <= real; i += LANES) {
        const Floats scale = load(scales + i);
        for (int64_t row = 0; row < count; row++)
            store(staged + row * columns + i, (Floats)load_int8(codes + row * width + i) * scale);
    }
    for (; i < real; i++)
        for (int64_t row = 0; row < count; row++) staged[row * columns + i] = codes[row * width + i] * scales[i];
    return (Rows){staged, columns};
}

/* Lays out up to PANEL keys as a panel. The last key also fills the rest of it, where it gets no weight. */
static void transpose_keys(const Block *b, Rows keys, int64_t count, uintptr_t ahead, int64_t element) {
    float *panel = b->transposed;
    for (int64_t key = 0, width = b->job->a.width; key < PANEL; key += LANES) {
        for (int64_t channel = 0; channel < width; channel += LANES) {
            Floats square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) {
                square[i] = load(keys.first + min(key + i, count - 1) * keys.stride + channel);
                prefetch(ahead += LANES * element);
            }
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) store(panel + (channel + i) * PANEL + key, square[i]);
        }
    }
}

/* Turns a row of `count` scores into unnormalized weights. Only the keys from `first` to `last` are visible. */
static void softmax_weights(float *scores, int64_t count, int64_t first, int64_t last, float softcap, Partial *partial) {
    Floats top = splat(-FLT_MAX), sum = splat(0), keys;
    for (int i = 0; i < LANES; i++) keys[i] = i;
    for (int64_t key = 0; key < count; key += LANES, keys += LANES) {
        Floats score = load(scores + key);
        if (softcap > 0) score = hyperbolic_tangent(score / softcap) * softcap;
        score = where((keys >= (float)first) & (keys <= (float)last), score, splat(-INFINITY));
        top = maximum(score, top);
        store(scores + key, score);
    }
    top = maximum_of_lanes(top);
    for (int64_t key = 0; key < count; key += LANES) {
        Floats weight = exp_of_negative(load(scores + key) - top);
        sum += weight;
        store(scores + key, weight);
    }
    partial->top = top[0];
    partial->sum = sum_of_lanes(sum)[0];
}

/* Computes the partial result of each of the block's rows on the segment that begins at key `start`.

   Memory is kept busy throughout: the segment's values are prefetched while its keys are transposed, and the next
   segment's keys during the two products. */
static void attend_segment(const Block *b, int64_t start, Partial *partials) {
    const AttentionJob *j = b->job;
    const Attention *a = &j->a;
    const int64_t count = min(position_of(b, b->rows - 1) + 1 - start, SEGMENT), width = a->width;
    const int64_t element = a->key_scales ? 1 : sizeof(float), index = cache_index(a, b->sequence, b->head, start);
    const uintptr_t own_values = (uintptr_t)a->values + index * element, half_row = PANEL / 2 * element;
    uintptr_t next_keys = (uintptr_t)a->keys + (index + SEGMENT * width) * element;
    for (int64_t key = 0; key < count; key += PANEL, next_keys += width * half_row) {
        const int64_t keys = min(count - key, PANEL);
        transpose_keys(b, read_cache(b, a->keys, a->key_scales, start + key, keys, 0, j->padded), keys,
                       own_values + key * width * element, element);
        for (int64_t row = 0, rows; row < b->rows; row += rows) {
            rows = tile_rows(b->rows - row);
            multiply_tile(FLOAT32, rows, &(Tile){
                .x = b->queries + row * width, .x_stride = width, .depth = width,
                .panel = b->transposed, .panel_stride = PANEL, .ahead = next_keys, .ahead_stride = half_row,
                .out = b->scores + row * SEGMENT + key, .out_stride = SEGMENT});
        }
    }
    for (int64_t row = 0; row < b->rows; row++) {
        const int64_t own = position_of(b, row) - start;
        softmax_weights(b->scores + row * SEGMENT, count, own - a->window + 1, own, a->softcap,
                        partial_at(j, partials, row));
    }
    for (int64_t channel = 0; channel < width; channel += PANEL, next_keys += SEGMENT * half_row) {
        const Rows values = read_cache(b, a->values, a->value_scales, start, count, channel, PANEL);
        for (int64_t row = 0, rows; row < b->rows; row += rows) {
            rows = tile_rows(b->rows - row);
            multiply_tile(FLOAT32, rows, &(Tile){
                .x = b->scores + row * SEGMENT, .x_stride = SEGMENT, .depth = count,
                .panel = values.first, .panel_stride = values.stride, .ahead = next_keys, .ahead_stride = half_row,
                .out = partial_at(j, partials, row)->mixed + channel, .out_stride = partial_floats(j)});
        }
    }
}

/* Adds the next segment's partial result to the total. One whose row saw no key changes no bit of it. */
static void merge(const AttentionJob *j, Partial *total, const Partial *next) {
    const float top = next->top > total->top ? next->top : total->top;
    const Floats old_share = exp_of_negative(splat(total->top - top)), share = exp_of_negative(splat(next->top - top));
    for (int64_t i = 0; i < j->padded; i += LANES)
        store(total->mixed + i, multiply_add(load(next->mixed + i), share, load(total->mixed + i) * old_share));
    total->sum = fmaf(next->sum, share[0], total->sum * old_share[0]);
    total->top = top;
}

static void write_result(const Block *b, int64_t row, const Partial *total) {
    const Attention *a = &b->job->a;
    const int64_t group = b->job->group, token = (b->first_row + row) / group, head = b->head * group + (b->first_row + row) % group;
    float *y = a->y + ((b->sequence * a->length + token) * a->heads + head) * a->width;
    for (int64_t i = 0; i < a->width; i++) y[i] = total->mixed[i] / total->sum;
}

/* The block numbered `index`, of [batch, kv_heads, blocks], without scratch memory. */
static Block block_at(const AttentionJob *j, int64_t index) {
    const int64_t head = index / j->blocks, first_row = index % j->blocks * BLOCK_ROWS;
    return (Block){j, head / j->a.kv_heads, head % j->a.kv_heads, first_row, min(j->rows - first_row, BLOCK_ROWS), NULL, NULL, NULL, NULL};
}
INLINE int64_t first_segment(const Block *b) { return max(position_of(b, 0) - b->job->a.window + 1, 0) / SEGMENT; }
INLINE int64_t last_segment(const Block *b) { return position_of(b, b->rows - 1) / SEGMENT; }

/* Attends one block of rows to all its segments, or to one of them where the keys are split over tasks. */
static void attend_task(void *job, size_t task) {
    AttentionJob *j = job;
    const Attention *a = &j->a;
    Block b = block_at(j, j->split ? task / j->segments : task);
    const int64_t segment = task % j->segments, panel_floats = PANEL * max(j->padded, SEGMENT);
    if (j->split && (segment < first_segment(&b) || segment > last_segment(&b))) return;
    float *scratch = malloc(CACHE_LINE + (2 * panel_floats + b.rows * (SEGMENT + a->width + 2 * partial_floats(j))) * sizeof(float));
    if (!scratch) {
        j->out_of_memory = true;
        return;
    }
    b.transposed = (float *)(((uintptr_t)scratch + CACHE_LINE) & -(uintptr_t)CACHE_LINE);
    b.staged = b.transposed + panel_floats;
    b.scores = b.staged + panel_floats;
    Partial *totals = (Partial *)(b.scores + b.rows * SEGMENT), *next = partial_at(j, totals, b.rows);
    b.queries = (float *)partial_at(j, next, b.rows);
    for (int64_t row = 0; row < b.rows; row++) {
        const int64_t token = (b.first_row + row) / j->group, head = b.head * j->group + (b.first_row + row) % j->group;
        rotate(a, projection(a, b.sequence, token, head), position_of(&b, row), a->scale, b.queries + row * a->width);
    }
    if (j->split) {
        attend_segment(&b, segment * SEGMENT, partial_at(j, j->split, task * j->rows));
    } else {
        attend_segment(&b, first_segment(&b) * SEGMENT, totals);
        for (int64_t later = first_segment(&b) + 1; later <= last_segment(&b); later++) {
            attend_segment(&b, later * SEGMENT, next);
            for (int64_t row = 0; row < b.rows; row++) merge(j, partial_at(j, totals, row), partial_at(j, next, row));
        }
        for (int64_t row = 0; row < b.rows; row++) write_result(&b, row, partial_at(j, totals, row));
    }
    free(scratch);
}

/* Merges the segments of one KV head of one sequence. */
static void merge_task(void *job, size_t task) {
    const AttentionJob *j = job;
    const Block b = block_at(j, task);
    for (int64_t row = 0; row < b.rows; row++) {
        Partial *first = partial_at(j, j->split, task * j->segments * j->rows + row);
        Partial *total = partial_at(j, first, first_segment(&b) * j->rows);
        for (int64_t later = first_segment(&b) + 1; later <= last_segment(&b); later++)
            merge(j, total, partial_at(j, first, later * j->rows));
        write_result(&b, row, total);
    }
}

/* Runs tasks on the pool, or here if they are small. Waking the pool takes longer than a few small tasks do. */
static void run_tasks(const Pool *pool, bool are_small, void (*task)(void *, size_t), int64_t count, void *job) {
    if (!are_small) pool->run(pool, task, count, job);
    for (int64_t index = 0; are_small && index < count; index++) task(job, index);
}

static bool attend(const Attention *a, const Pool *pool) {
    const int64_t group = a->heads / a->kv_heads, rows = a->length * group, heads = a->batch * a->kv_heads;
    AttentionJob job = {*a, group, rows, blocks_of(BLOCK_ROWS, rows), blocks_of(PANEL, a->width) * PANEL, 0, NULL, false};
    for (int64_t i = 0; i < a->batch; i++) job.segments = max(job.segments, blocks_of(SEGMENT, a->last_positions[i] + 1));
    run_tasks(pool, heads * a->length < 64, append, heads, &job.a);
    if (job.blocks > 1 || job.segments == 1) {
        pool->run(pool, attend_task, heads * job.blocks, &job);
        return !job.out_of_memory;
    }
    if (!(job.split = malloc(heads * job.segments * rows * partial_floats(&job) * sizeof(float)))) return false;
    pool->run(pool, attend_task, heads * job.segments, &job);
    if (!job.out_of_memory) run_tasks(pool, heads * job.segments * rows < 256, merge_task, heads, &job);
    free(job.split);
    return !job.out_of_memory;
}

const Kernels KERNELS = {INSTRUCTION_SET, multiply, embed, attend, swiglu};
