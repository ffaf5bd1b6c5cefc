/* The part of ONNX Runtime's C interface that custom operators need. Its Python package has no headers.

   OrtApi is a table of functions that only ever grows at its end, so each one is found by its place in it. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { ORT_API_VERSION = 24, ORT_INVALID_ARGUMENT = 2 };
typedef enum { ORT_ANY = 0, ORT_FLOAT = 1, ORT_INT8 = 3, ORT_INT32 = 6, ORT_INT64 = 7, ORT_FLOAT16 = 10, ORT_BFLOAT16 = 16 } OrtType;

typedef struct OrtStatus OrtStatus; /* A null one is success. */
typedef struct OrtValue OrtValue;
typedef struct OrtKernelInfo OrtKernelInfo;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtCustomOpDomain OrtCustomOpDomain;
typedef struct OrtCustomOp OrtCustomOp;

#define AT(place, name, result, ...) struct { void *before_##name[place]; result (*name)(__VA_ARGS__); }
typedef union {
    OrtStatus *(*CreateStatus)(int code, const char *message);
    AT(26, CreateCustomOpDomain, OrtStatus *, const char *name, OrtCustomOpDomain **);
    AT(27, CustomOpDomain_Add, OrtStatus *, OrtCustomOpDomain *, const OrtCustomOp *);
    AT(28, AddCustomOpDomain, OrtStatus *, OrtSessionOptions *, OrtCustomOpDomain *);
    AT(51, GetTensorMutableData, OrtStatus *, const OrtValue *, void **data);
    AT(85, KernelInfoGetAttribute_float, OrtStatus *, const OrtKernelInfo *, const char *name, float *);
    AT(86, KernelInfoGetAttribute_int64, OrtStatus *, const OrtKernelInfo *, const char *name, int64_t *);
    AT(90, KernelContext_GetInput, OrtStatus *, const OrtKernelContext *, size_t index, const OrtValue **);
    AT(91, KernelContext_GetOutput, OrtStatus *, OrtKernelContext *, size_t index, const int64_t *shape, size_t rank, OrtValue **);
    AT(274, KernelContext_ParallelFor, OrtStatus *, const OrtKernelContext *, void (*)(void *, size_t), size_t tasks, size_t batches, void *);
    AT(414, GetTensorElementTypeAndShapeDataReference, OrtStatus *, const OrtValue *, OrtType *, const int64_t **shape, size_t *rank);
} OrtApi;

typedef struct {
    const OrtApi *(*GetApi)(uint32_t version);
} OrtApiBase;

enum { ORT_CUSTOM_OP_VERSION = 17 }; /* ONNX Runtime reads no field that is newer than this. */
struct OrtCustomOp {
    uint32_t version;
    void *CreateKernel;
    const char *(*GetName)(const OrtCustomOp *);
    const char *(*GetExecutionProviderType)(const OrtCustomOp *);
    OrtType (*GetInputType)(const OrtCustomOp *, size_t index);
    size_t (*GetInputTypeCount)(const OrtCustomOp *);
    OrtType (*GetOutputType)(const OrtCustomOp *, size_t index);
    size_t (*GetOutputTypeCount)(const OrtCustomOp *);
    void *KernelCompute;
    void (*KernelDestroy)(void *kernel);
    int (*GetInputCharacteristic)(const OrtCustomOp *, size_t index); /* 1 if it is optional. */
    int (*GetOutputCharacteristic)(const OrtCustomOp *, size_t index);
    int (*GetInputMemoryType)(const OrtCustomOp *, size_t index);
    void *for_variadic_operators[4];
    OrtStatus *(*CreateKernelV2)(const OrtCustomOp *, const OrtApi *, const OrtKernelInfo *, void **kernel);
    OrtStatus *(*KernelComputeV2)(void *kernel, OrtKernelContext *);
    void *InferOutputShapeFn;
    int (*GetStartVersion)(const OrtCustomOp *);
    int (*GetEndVersion)(const OrtCustomOp *);
};
