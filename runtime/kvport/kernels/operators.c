/* The kernels as ONNX Runtime custom operators. A file is untrusted, so every type, shape and index is checked here.

   Each operator is also a local function of the file, whose body says in stock operators what it computes. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "compute.h"
#include "ort_api.h"

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED __attribute__((visibility("default")))
#endif

#define TRY(call) do { OrtStatus *status = (call); if (status) return status; } while (0)
#define REQUIRE(condition, message) TRY((condition) ? NULL : api->CreateStatus(ORT_INVALID_ARGUMENT, message))
#define OUT_OF_MEMORY "kvport's kernel failed to allocate memory"

enum { MAX_RANK = 8, MAX_INPUTS = 9, MAX_OUTPUTS = 3 };

static const OrtApi *api;

/* The best kernels that this processor runs, or those that KVPORT_KERNELS names if it runs them. */
static const Kernels *best_kernels(void) {
#ifdef __x86_64__
    const char *wanted = getenv("KVPORT_KERNELS");
    if (__builtin_cpu_supports("avx512f") && !(wanted && !strcmp(wanted, avx2_kernels.name))) return &avx512_kernels;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &avx2_kernels : NULL;
#else
    return &neon_kernels;
#endif
}

typedef struct {
    void *data;
    const int64_t *shape;
    size_t rank; /* 0 also for an input that is left out, which has the type ORT_ANY. */
    OrtType type;
    int64_t size;
} Tensor;

/* A node of the graph, with the attributes of attention. */
typedef struct Node {
    const struct Operator *operator;
    const Kernels *kernels;
    int64_t heads, kv_heads, window, rotates;
    float scale, softcap;
} Node;

typedef struct {
    Pool pool; /* First, so that a pointer to it is a pointer to the call. */
    OrtKernelContext *context;
    Tensor inputs[MAX_INPUTS];
} Call;

typedef struct Operator {
    OrtCustomOp base;
    const char *name;
    OrtStatus *(*read_attributes)(Node *, const OrtKernelInfo *);
    OrtStatus *(*compute)(const Node *, const Call *);
    size_t required_inputs, input_count, output_count;
    OrtType inputs[MAX_INPUTS], outputs[MAX_OUTPUTS];
} Operator;

static OrtStatus *allocate_output(const Call *call, size_t index, const int64_t *shape, size_t rank, void *data) {
    OrtValue *value = NULL;
    TRY(api->KernelContext_GetOutput(call->context, index, shape, rank, &value));
    REQUIRE(value, "an output is missing");
    return api->GetTensorMutableData(value, data);
}

/* ---- MatMul16(x [..., in], panels) and Gather16(ids [...], panels) */

static OrtStatus *check_panels(const Tensor *panels, Format *format) {
    REQUIRE(panels->type == ORT_BFLOAT16 || panels->type == ORT_FLOAT16, "the weight is not in 16 bits");
    REQUIRE(panels->rank == 3 && panels->shape[2] == PANEL && panels->size > 0, "the weight is not laid out as panels");
    *format = panels->type == ORT_BFLOAT16 ? BFLOAT16 : FLOAT16;
    return NULL;
}

/* Allocates the output, whose shape is the first `rank` sizes of `like` and then `last`. */
static OrtStatus *allocate_like(const Call *call, const Tensor *like, size_t rank, int64_t last, float **data) {
    int64_t shape[MAX_RANK];
    REQUIRE(rank < MAX_RANK, "the input has too many axes");
    for (size_t axis = 0; axis < rank; axis++) shape[axis] = like->shape[axis];
    shape[rank] = last;
    return allocate_output(call, 0, shape, rank + 1, data);
}

static OrtStatus *matmul(const Node *node, const Call *call) {
    const Tensor *x = &call->inputs[0], *panels = &call->inputs[1];
    Product product = {.x = x->data, .panels = panels->data};
    TRY(check_panels(panels, &product.format));
    product.columns = panels->shape[0] * PANEL, product.depth = panels->shape[1];
    REQUIRE(x->rank > 0 && x->shape[x->rank - 1] == product.depth, "the input is not as wide as the weight");
    product.rows = x->size / product.depth;
    TRY(allocate_like(call, x, x->rank - 1, product.columns, &product.y));
    REQUIRE(!product.rows || node->kernels->multiply(&product, &call->pool), OUT_OF_MEMORY);
    return NULL;
}

static OrtStatus *gather(const Node *node, const Call *call) {
    const Tensor *ids = &call->inputs[0], *panels = &call->inputs[1];
    Embedding embedding = {.ids = ids->data, .panels = panels->data, .count = ids->size};
    TRY(check_panels(panels, &embedding.format));
    embedding.depth = panels->shape[1];
    for (int64_t i = 0; i < ids->size; i++)
        REQUIRE(embedding.ids[i] >= 0 && embedding.ids[i] < panels->shape[0] * PANEL, "an id is out of range");
    TRY(allocate_like(call, ids, ids->rank, embedding.depth, &embedding.y));
    node->kernels->embed(&embedding);
    return NULL;
}

/* ---- SwiGLU(x [..., 2 width]) */

static OrtStatus *swiglu(const Node *node, const Call *call) {
    const Tensor *x = &call->inputs[0];
    const int64_t both = x->rank ? x->shape[x->rank - 1] : 0;
    REQUIRE(both > 0 && both % 2 == 0, "the input has no two halves");
    SwiGLU gated = {.x = x->data, .rows = x->size / both, .width = both / 2};
    TRY(allocate_like(call, x, x->rank - 1, gated.width, &gated.y));
    if (gated.rows) node->kernels->swiglu(&gated, &call->pool);
    return NULL;
}

/* ---- Attention(qkv, past_key, past_value, last_positions, total_length, [key_scales, value_scales,] cos?, sin?) */

static OrtStatus *read_attention(Node *node, const OrtKernelInfo *info) {
    TRY(api->KernelInfoGetAttribute_int64(info, "num_heads", &node->heads));
    TRY(api->KernelInfoGetAttribute_int64(info, "kv_num_heads", &node->kv_heads));
    TRY(api->KernelInfoGetAttribute_int64(info, "local_window_size", &node->window));
    TRY(api->KernelInfoGetAttribute_int64(info, "do_rotary", &node->rotates));
    TRY(api->KernelInfoGetAttribute_float(info, "scale", &node->scale));
    TRY(api->KernelInfoGetAttribute_float(info, "softcap", &node->softcap));
    REQUIRE(node->kv_heads > 0 && node->heads > 0 && node->heads <= 1 << 16 && node->heads % node->kv_heads == 0,
            "the query heads are not a multiple of the KV heads");
    REQUIRE(node->window == -1 || node->window > 0, "the window is empty");
    REQUIRE(node->rotates == 0 || node->rotates == 1, "do_rotary is neither 0 nor 1");
    return NULL;
}

static bool has_shape(const Tensor *tensor, size_t rank, const int64_t *shape) {
    return tensor->rank == rank && !memcmp(tensor->shape, shape, rank * sizeof(int64_t));
}

/* Allocates the present keys or values. Unless they share the past's buffer, the past is copied into it. */
static OrtStatus *make_present(const Call *call, size_t index, const Attention *a, void **present) {
    const Tensor *past = &call->inputs[index];
    TRY(allocate_output(call, index, (int64_t[]){a->batch, a->kv_heads, a->capacity, a->width}, 4, present));
    if (*present == past->data) {
        REQUIRE(past->shape[2] == a->capacity, "a past that is updated in place is too short");
        return NULL;
    }
    const int64_t row = a->width * (past->type == ORT_INT8 ? 1 : 4), old = past->shape[2] * row, new = a->capacity * row;
    for (int64_t head = 0; head < a->batch * a->kv_heads; head++) {
        if (old) memmove((char *)*present + head * new, (const char *)past->data + head * old, old);
        memset((char *)*present + head * new + old, 0, new - old);
    }
    return NULL;
}

static OrtStatus *attention(const Node *node, const Call *call) {
    const Tensor *qkv = &call->inputs[0], *keys = qkv + 1, *values = qkv + 2, *lasts = qkv + 3, *length = qkv + 4;
    const Tensor *cos = qkv + node->operator->required_inputs, *sin = cos + 1;
    REQUIRE(qkv->rank == 3 && qkv->size > 0 && keys->rank == 4, "the projections or the cache have the wrong axes");
    Attention a = {.qkv = qkv->data, .batch = qkv->shape[0], .length = qkv->shape[1], .width = keys->shape[3],
                   .heads = node->heads, .kv_heads = node->kv_heads, .scale = node->scale, .softcap = node->softcap};
    REQUIRE(a.width <= MAX_HEAD_WIDTH && qkv->shape[2] == (a.heads + 2 * a.kv_heads) * a.width,
            "the projections do not fit the heads");
    if (a.scale == 0) a.scale = 1 / sqrtf(a.width); /* As in GroupQueryAttention. */
    REQUIRE(keys->shape[0] == a.batch && keys->shape[1] == a.kv_heads && has_shape(values, 4, keys->shape),
            "the cache does not fit the batch and the heads");
    REQUIRE(lasts->size == a.batch && length->size == 1, "the lengths do not fit the batch");
    const int64_t total = *(const int32_t *)length->data;
    REQUIRE(total >= a.length, "the total length is less than the new tokens");
    a.capacity = total > keys->shape[2] ? total : keys->shape[2];
    a.window = node->window > 0 && node->window < total ? node->window : total;
    if (keys->type == ORT_INT8) {
        const Tensor *scales = qkv + 5;
        REQUIRE(scales[0].size == a.kv_heads * a.width && scales[1].size == scales[0].size, "each channel needs one scale");
        a.key_scales = scales[0].data, a.value_scales = scales[1].data;
    }
    if (node->rotates) {
        REQUIRE(cos->rank == 2 && has_shape(sin, 2, cos->shape) && cos->shape[0] >= total && cos->shape[1] <= a.width / 2,
                "the RoPE tables do not fit the heads and the length");
        a.cos = cos->data, a.sin = sin->data, a.rotated = cos->shape[1];
    }
    const int32_t *last = a.last_positions = lasts->data;
    const bool is_prompt = total == a.length; /* Its sequences have no past, and may be padded on the right. */
    for (int64_t i = 0; i < a.batch; i++)
        REQUIRE(last[i] < total && last[i] >= (is_prompt ? 0 : a.length - 1) &&
                    (is_prompt || last[i] + 1 - a.length <= keys->shape[2]),
                "a sequence's length does not fit the cache");
    TRY(allocate_output(call, 0, (int64_t[]){a.batch, a.length, a.heads * a.width}, 3, &a.y));
    TRY(make_present(call, 1, &a, &a.keys));
    TRY(make_present(call, 2, &a, &a.values));
    REQUIRE(node->kernels->attend(&a, &call->pool), OUT_OF_MEMORY);
    return NULL;
}

/* ---- Registration. */

static Operator operators[] = {
    {{0}, "MatMul16", NULL, matmul, 2, 2, 1, {ORT_FLOAT, ORT_ANY}, {ORT_FLOAT}},
    {{0}, "Gather16", NULL, gather, 2, 2, 1, {ORT_INT64, ORT_ANY}, {ORT_FLOAT}},
    {{0}, "SwiGLU", NULL, swiglu, 1, 1, 1, {ORT_FLOAT}, {ORT_FLOAT}},
    {{0}, "CachedAttention", read_attention, attention, 5, 7, 3,
     {ORT_FLOAT, ORT_FLOAT, ORT_FLOAT, ORT_INT32, ORT_INT32, ORT_FLOAT, ORT_FLOAT}, {ORT_FLOAT, ORT_FLOAT, ORT_FLOAT}},
    {{0}, "CachedAttentionInt8", read_attention, attention, 7, 9, 3,
     {ORT_FLOAT, ORT_INT8, ORT_INT8, ORT_INT32, ORT_INT32, ORT_FLOAT, ORT_FLOAT, ORT_FLOAT, ORT_FLOAT},
     {ORT_FLOAT, ORT_INT8, ORT_INT8}},
};

static void run_on_pool(const Pool *pool, void (*task)(void *, size_t), size_t count, void *job) {
    if (count == 1) task(job, 0);
    else api->KernelContext_ParallelFor(((const Call *)pool)->context, task, count, 0, job); /* It never fails. */
}

static OrtStatus *compute(void *kernel, OrtKernelContext *context) {
    const Node *node = kernel;
    const Operator *operator = node->operator;
    Call call = {.pool = {run_on_pool}, .context = context};
    for (size_t index = 0; index < operator->input_count; index++) {
        const OrtValue *value = NULL;
        Tensor *input = &call.inputs[index];
        TRY(api->KernelContext_GetInput(context, index, &value));
        REQUIRE(value || index >= operator->required_inputs, "an input is missing");
        if (!value) continue;
        TRY(api->GetTensorElementTypeAndShapeDataReference(value, &input->type, &input->shape, &input->rank));
        REQUIRE(operator->inputs[index] == ORT_ANY || operator->inputs[index] == input->type, "an input has the wrong type");
        TRY(api->GetTensorMutableData(value, &input->data));
        input->size = 1;
        for (size_t axis = 0; axis < input->rank; axis++) input->size = (uint64_t)input->size * input->shape[axis];
    }
    return operator->compute(node, &call);
}

static OrtStatus *create(const OrtCustomOp *op, const OrtApi *same_api, const OrtKernelInfo *info, void **kernel) {
    Node node = {.operator = (const Operator *)op, .kernels = best_kernels()};
    REQUIRE(node.kernels, "this processor runs none of kvport's kernels");
    if (node.operator->read_attributes) TRY(node.operator->read_attributes(&node, info));
    REQUIRE(*kernel = malloc(sizeof node), OUT_OF_MEMORY);
    memcpy(*kernel, &node, sizeof node);
    return NULL;
}

#define OF(op) ((const Operator *)(op))
static const char *name(const OrtCustomOp *op) { return OF(op)->name; }
static const char *on_the_cpu(const OrtCustomOp *op) { return NULL; }
static OrtType input_type(const OrtCustomOp *op, size_t index) { return OF(op)->inputs[index]; }
static OrtType output_type(const OrtCustomOp *op, size_t index) { return OF(op)->outputs[index]; }
static size_t input_count(const OrtCustomOp *op) { return OF(op)->input_count; }
static size_t output_count(const OrtCustomOp *op) { return OF(op)->output_count; }
static int is_optional(const OrtCustomOp *op, size_t index) { return index >= OF(op)->required_inputs; }
static int the_default(const OrtCustomOp *op, size_t index) { return 0; }
static int version(const OrtCustomOp *op) { return 1; }

/* The name of the instruction set that the kernels will use, or null if this processor has none of them. */
EXPORTED const char *kvport_instruction_set(void) {
    const Kernels *kernels = best_kernels();
    return kernels ? kernels->name : NULL;
}

/* ONNX Runtime calls this for each session. kvport loads one session at a time. */
EXPORTED OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
    static OrtCustomOpDomain *domain;
    if (!(api = base->GetApi(ORT_API_VERSION))) return NULL; /* On an older release the functions' bodies run. */
    if (!domain) {
        TRY(api->CreateCustomOpDomain("kvport", &domain));
        for (Operator *operator = operators; operator < operators + sizeof operators / sizeof *operators; operator++) {
            operator->base = (OrtCustomOp){
                .version = ORT_CUSTOM_OP_VERSION, .GetName = name, .GetExecutionProviderType = on_the_cpu,
                .GetInputType = input_type, .GetInputTypeCount = input_count, .GetInputCharacteristic = is_optional,
                .GetOutputType = output_type, .GetOutputTypeCount = output_count, .GetOutputCharacteristic = the_default,
                .GetInputMemoryType = the_default, .GetStartVersion = version, .GetEndVersion = version,
                .CreateKernelV2 = create, .KernelComputeV2 = compute, .KernelDestroy = free};
            TRY(api->CustomOpDomain_Add(domain, &operator->base));
        }
    }
    return api->AddCustomOpDomain(options, domain);
}
