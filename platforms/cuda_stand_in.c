/* A stand-in for the CUDA runtime and driver, under which ONNX Runtime's real CUDA provider loads and runs a model.
 *
 * Allocations and copies are real, and are counted. Kernels are only noted by name: they compute NOTHING.
 * As on a real card, the host crashes if it touches a device address, and a kernel cannot have more shared memory than the
 * card has. STAND_IN_CAPABILITY is the card's compute capability, such as 86. cuda.sh defines every other function as success.
 */
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define DEVICE_BYTES ((size_t)16 << 30)
#define ALIGNMENT 256
#define MOST_KERNELS (1 << 18)
#define MOST_LAUNCHES (1 << 12)

/* cuda_check.py reads this, and clears it. */
struct {
    size_t to_device, to_host, within_device, launches;
    const char *launched[MOST_LAUNCHES];
} stand_in_activity;

/* The card. */

static int capability(void) {
    const char *given = getenv("STAND_IN_CAPABILITY");
    return given ? atoi(given) : 86;
}

static int shared_memory_limit(void) {
    int kibibytes = capability() == 75 ? 64 : capability() == 80 ? 163 : capability() == 90 ? 227 : 99;
    return kibibytes << 10;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
    *card = (struct cudaDeviceProp){
        .name = "stand-in",
        .major = capability() / 10,
        .minor = capability() % 10,
        .totalGlobalMem = DEVICE_BYTES,
        .l2CacheSize = 4 << 20,
        .multiProcessorCount = 40,
        .warpSize = 32,
        .regsPerBlock = 1 << 16,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 1024,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {0x7fffffff, 0xffff, 0xffff},
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = shared_memory_limit(),
        .sharedMemPerMultiprocessor = shared_memory_limit(),
    };
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    struct cudaDeviceProp card;
    cudaGetDeviceProperties(&card, device);
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: *value = card.major; break;
        case cudaDevAttrComputeCapabilityMinor: *value = card.minor; break;
        case cudaDevAttrMultiProcessorCount: *value = card.multiProcessorCount; break;
        case cudaDevAttrWarpSize: *value = card.warpSize; break;
        case cudaDevAttrMaxThreadsPerBlock: *value = card.maxThreadsPerBlock; break;
        case cudaDevAttrMaxThreadsPerMultiProcessor: *value = card.maxThreadsPerMultiProcessor; break;
        case cudaDevAttrMaxGridDimX: *value = card.maxGridSize[0]; break;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ: *value = card.maxGridSize[1]; break;
        case cudaDevAttrMaxSharedMemoryPerBlock: *value = card.sharedMemPerBlock; break;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin:
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = shared_memory_limit(); break;
        default: *value = 0;
    }
    return cudaSuccess;
}

/* The driver numbers these attributes as the runtime does. */
int cuDeviceGetAttribute(int *value, int attribute, int device) { return cudaDeviceGetAttribute(value, attribute, device); }

#define ANSWERS(function, number) \
    cudaError_t function(int *answer) { return *answer = number, cudaSuccess; }
ANSWERS(cudaGetDevice, 0)
ANSWERS(cudaGetDeviceCount, 1)
ANSWERS(cudaDriverGetVersion, CUDART_VERSION)
ANSWERS(cudaRuntimeGetVersion, CUDART_VERSION)

cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidDevice; }
const char *cudaGetErrorName(cudaError_t error) { return "stand-in"; }
const char *cudaGetErrorString(cudaError_t error) { return "refused by the stand-in"; }

static int succeed(void) { return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *found) {
    if (found) *found = cudaDriverEntryPointSuccess;
    return *function = succeed, cudaSuccess;
}

/* Memory. Device addresses are the first half of one mapping, which is unreadable. Their bytes lie in the second half. */

static char *device_memory;
static size_t allocated;

static int is_on_device(const void *address) {
    return device_memory && (size_t)((const char *)address - device_memory) < DEVICE_BYTES;
}

static void *bytes_of(const void *address) { return (char *)address + (is_on_device(address) ? DEVICE_BYTES : 0); }

cudaError_t cudaMalloc(void **address, size_t size) {
    if (!device_memory) {
        device_memory = mmap(NULL, 2 * DEVICE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (device_memory == MAP_FAILED || mprotect(device_memory + DEVICE_BYTES, DEVICE_BYTES, PROT_READ | PROT_WRITE)) abort();
    }
    if (size > DEVICE_BYTES - allocated) return cudaErrorMemoryAllocation;
    *address = device_memory + allocated;
    allocated += (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void **address, size_t size, cudaMemPool_t pool, cudaStream_t stream) {
    return cudaMalloc(address, size);
}

cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) {
    *total = DEVICE_BYTES;
    *unused = DEVICE_BYTES - allocated;
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **address, size_t size) {
    return posix_memalign(address, ALIGNMENT, size) ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) { return cudaMallocHost(address, size); }
cudaError_t cudaFreeHost(void *address) { return free(address), cudaSuccess; }

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
    if (is_on_device(source)) {
        *(is_on_device(target) ? &stand_in_activity.within_device : &stand_in_activity.to_host) += size;
    } else if (is_on_device(target)) {
        stand_in_activity.to_device += size;
    }
    memmove(bytes_of(target), bytes_of(source), size);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return cudaMemcpy(target, source, size, kind);
}

/* Streams and events. All work is done at once, so they need only be distinct from null. */

#define CREATES(function, type, ...) \
    cudaError_t function(type *handle, ##__VA_ARGS__) { return *handle = malloc(1), cudaSuccess; }
CREATES(cudaStreamCreate, cudaStream_t)
CREATES(cudaStreamCreateWithFlags, cudaStream_t, unsigned flags)
CREATES(cudaStreamCreateWithPriority, cudaStream_t, unsigned flags, int priority)
CREATES(cudaEventCreate, cudaEvent_t)
CREATES(cudaEventCreateWithFlags, cudaEvent_t, unsigned flags)
CREATES(cublasCreate_v2, void *)
CREATES(cublasLtCreate, void *)
CREATES(cudnnCreate, void *)

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) { return *milliseconds = 1, cudaSuccess; }
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) { return function(data), cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

/* Kernels. The provider registers each one's name under the address of a host function, and launches it by that address. */

static struct {
    const void *address;
    const char *name;
} kernels[MOST_KERNELS];
static size_t kernel_count;

void *__cudaRegisterFatBinary(void *binary) { return binary; }
int __cudaGetKernel(const void **kernel, const void *address) { return *kernel = address, cudaSuccess; }

void __cudaRegisterFunction(void *binary, const void *address, char *symbol, const char *name) {
    if (kernel_count == MOST_KERNELS) abort();
    kernels[kernel_count].address = address;
    kernels[kernel_count++].name = name;
}

int __cudaLaunchKernel(const void *address) {
    size_t found = 0;
    while (found < kernel_count && kernels[found].address != address) found++;
    stand_in_activity.launched[stand_in_activity.launches++ % MOST_LAUNCHES] = found < kernel_count ? kernels[found].name : "";
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *address, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) {
    return __cudaLaunchKernel(address);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *address, void **arguments) {
    return __cudaLaunchKernel(address);
}

cudaError_t cudaFuncSetAttribute(const void *address, enum cudaFuncAttribute attribute, int value) {
    int is_too_much = attribute == cudaFuncAttributeMaxDynamicSharedMemorySize && value > shared_memory_limit();
    return is_too_much ? cudaErrorInvalidValue : cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *address) {
    *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = capability(), .binaryVersion = capability()};
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *address, int threads, size_t shared, unsigned flags) {
    return *blocks = 1, cudaSuccess;
}

/* cuDNN. The provider asks where each weight of an LSTM lies, and what room the layer needs. Each weight gets one value. */

int cudnnGetRNNWeightParams(void *handle, void *rnn, int layer, size_t size, void *weights, int gate, void *matrix_descriptor,
                            void **matrix, void *bias_descriptor, void **bias) {
    return *matrix = *bias = weights, 0;
}

int cudnnGetTensorNdDescriptor(void *descriptor, int most_axes, int *type, int *axes, int *sizes, int *strides) {
    for (*axes = 0; *axes < most_axes; ++*axes) sizes[*axes] = strides[*axes] = 1;
    return 0;
}

int cudnnGetRNNTempSpaceSizes(void *handle, void *rnn, int mode, void *input, size_t *work, size_t *reserve) {
    return *work = *reserve = 0;
}

int cudnnDropoutGetStatesSize(void *handle, size_t *size) { return *size = 0; }
int cudnnGetReductionIndicesSize(void *handle, void *reduction, void *input, void *output, size_t *size) { return *size = 0; }
int cudnnGetReductionWorkspaceSize(void *handle, void *reduction, void *input, void *output, size_t *size) { return *size = 0; }
