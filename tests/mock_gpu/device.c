/* A mock of the CUDA runtime, driver, cuBLAS and NCCL: memory is host memory, and kernels do nothing. See launch.py. */
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <library_types.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static long handles = 0x1000;
static __thread int device;
#define HANDLE ((void *)__sync_add_and_fetch(&handles, 16))
static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static int sm(void) { return setting("MOCK_GPU_SM", 90); }

/* One line for each call that orders streams, multiplies matrices or communicates, between mock_log(path) and mock_log(0). */
static FILE *logged;
void mock_log(const char *path) { if (logged) fclose(logged); logged = path ? fopen(path, "w") : 0; }
#define LOG(...) do { if (logged) fprintf(logged, __VA_ARGS__); } while (0)
static int launched(void *stream) { LOG("kernel %p\n", stream); return 0; }

static int attribute(int which) {
  switch (which) {
  case 1: case 2: case 3: return 1024;
  case 4: return 64;
  case 5: return 0x7fffffff;
  case 6: case 7: return 65535;
  case 8: return 49152;
  case 10: return 32;
  case 12: case 82: return 65536;
  case 13: case 36: return 1980000;
  case 16: return 132;
  case 37: return 5120;
  case 38: return 50 << 20;
  case 39: return 2048;
  case 75: return sm() / 10;
  case 76: return sm() % 10;
  case 81: return 233472;
  case 97: return 232448;
  case 106: return 32;
  }
  return 0;
}
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *p, int d) {
  memset(p, 0, sizeof *p);
  strcpy(p->name, "Mock GPU");
  p->totalGlobalMem = 80ul << 30, p->major = sm() / 10, p->minor = sm() % 10, p->multiProcessorCount = 132;
  p->warpSize = 32, p->maxThreadsPerBlock = 1024, p->maxThreadsPerMultiProcessor = 2048, p->l2CacheSize = 50 << 20;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536, p->maxBlocksPerMultiProcessor = 32, p->memoryBusWidth = 5120;
  p->sharedMemPerBlock = 49152, p->sharedMemPerBlockOptin = 232448, p->sharedMemPerMultiprocessor = 233472;
  for (int i = 0; i < 3; i++) p->maxThreadsDim[i] = attribute(2 + i), p->maxGridSize[i] = attribute(5 + i);
  return 0;
}
cudaError_t cudaDeviceGetAttribute(int *v, enum cudaDeviceAttr a, int d) { *v = attribute(a); return 0; }
cudaError_t cudaGetDeviceCount(int *n) { *n = setting("MOCK_GPU_COUNT", 8); return 0; }
cudaError_t cudaGetDevice(int *d) { *d = device; return 0; }
cudaError_t cudaSetDevice(int d) { device = d; return 0; }
cudaError_t cudaDriverGetVersion(int *v) { *v = CUDA_VERSION; return 0; }
cudaError_t cudaRuntimeGetVersion(int *v) { *v = CUDA_VERSION; return 0; }
const char *cudaGetErrorString(cudaError_t e) { return "mock GPU error"; }
const char *cudaGetErrorName(cudaError_t e) { return "mock GPU error"; }

/* Pages are never touched, so a model of any size fits. Only small copies are carried out. */
cudaError_t cudaMalloc(void **p, size_t n) {
  *p = mmap(0, n + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *p == MAP_FAILED ? cudaErrorMemoryAllocation : 0;
}
cudaError_t cudaHostAlloc(void **p, size_t n, unsigned flags) { return cudaMalloc(p, n); }
cudaError_t cudaMemGetInfo(size_t *left, size_t *all) { *left = *all = 80ul << 30; return 0; }
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t n, enum cudaMemcpyKind kind, cudaStream_t s) {
  if (n <= 1 << (kind == cudaMemcpyDeviceToDevice ? 16 : 20)) memmove(to, from, n);
  return launched(s);
}
cudaError_t cudaMemcpy(void *to, const void *from, size_t n, enum cudaMemcpyKind kind) { return cudaMemcpyAsync(to, from, n, kind, 0); }
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *a, const void *p) { memset(a, 0, sizeof *a); return 0; }

cudaError_t cudaDeviceGetStreamPriorityRange(int *low, int *high) { *low = 0, *high = -5; return 0; }
/* While calls are logged, a collective on a side stream runs until something waits for it. From torch 2.15 on, a
   collective that has already ended gets no wait. */
struct CUstream_st { long collectives, ended; };
struct CUevent_st { cudaStream_t stream; long collectives; };
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *s, unsigned f) { *s = calloc(1, sizeof **s); return 0; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *s, unsigned f, int p) { return cudaStreamCreateWithFlags(s, f); }
/* While a thread records a CUDA graph, all its streams take part. A wait for the device then fails, as on a real one. */
static __thread long capture;
cudaError_t cudaStreamBeginCapture(cudaStream_t s, enum cudaStreamCaptureMode mode) {
  LOG("capture %p\n", s);
  capture = (long)HANDLE;
  return 0;
}
cudaError_t cudaStreamEndCapture(cudaStream_t s, cudaGraph_t *g) { *g = (void *)capture, capture = 0; return 0; }
cudaError_t cudaStreamIsCapturing(cudaStream_t s, enum cudaStreamCaptureStatus *status) { *status = !!capture; return 0; }
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, enum cudaStreamCaptureStatus *status, unsigned long long *id,
    cudaGraph_t *g, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges, size_t *n) {
  if (id) *id = capture;
  if (g) *g = (void *)capture;
  if (n) *n = 0;
  return cudaStreamIsCapturing(s, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t g, cudaGraphNode_t *nodes, size_t *n) { *n = 1; return 0; }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *run, cudaGraph_t g, unsigned long long flags) { *run = HANDLE; return 0; }
cudaError_t cudaGraphLaunch(cudaGraphExec_t run, cudaStream_t s) { LOG("replay %p\n", s); return 0; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *e, unsigned f) { *e = calloc(1, sizeof **e); return 0; }
cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t s) {
  LOG("record %p %p\n", s, e);
  *e = (struct CUevent_st){s, s ? s->collectives : 0};
  return 0;
}
static int is_running(cudaEvent_t e) { return e->stream && e->collectives > e->stream->ended; }
cudaError_t cudaEventQuery(cudaEvent_t e) { return logged && is_running(e) ? cudaErrorNotReady : 0; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t s, unsigned f) { return cudaEventRecord(e, s); }
cudaError_t cudaStreamWaitEvent(cudaStream_t s, cudaEvent_t e, unsigned f) {
  LOG("wait %p %p\n", s, e);
  if (is_running(e)) e->stream->ended = e->collectives;
  return 0;
}
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t a, cudaEvent_t b) { *ms = 10; return 0; }
cudaError_t cudaStreamSynchronize(cudaStream_t s) { LOG("sync %p\n", s); return capture ? cudaErrorStreamCaptureUnsupported : 0; }
cudaError_t cudaEventSynchronize(cudaEvent_t e) { return cudaStreamSynchronize(0); }
cudaError_t cudaDeviceSynchronize(void) { return cudaStreamSynchronize(0); }

static __thread void *pushed;
void **__cudaRegisterFatBinary(void *code) { return calloc(1, 64); }
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *s) { pushed = s; return 0; }
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **s) { *s = pushed; return 0; }
int __cudaLaunchKernel(void *f, dim3 grid, dim3 block, void **args, size_t shared, void *s) { return launched(s); }
cudaError_t cudaLaunchKernel(const void *f, dim3 grid, dim3 block, void **args, size_t shared, cudaStream_t s) { return launched(s); }
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *a, const void *f) {
  memset(a, 0, sizeof *a);
  a->maxThreadsPerBlock = 1024, a->ptxVersion = a->binaryVersion = sm(), a->numRegs = 32;
  return 0;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *n, const void *f, int b, size_t s, unsigned g) { *n = 2; return 0; }
static int nothing(void) { return 0; }
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **f, unsigned v, unsigned long long flags, enum cudaDriverEntryPointQueryResult *found) {
  if (!(*f = dlsym(RTLD_DEFAULT, name))) *f = nothing;
  if (found) *found = cudaDriverEntryPointSuccess;
  return 0;
}

CUresult cuDriverGetVersion(int *v) { *v = CUDA_VERSION; return 0; }
CUresult cuDeviceGet(CUdevice *d, int i) { *d = i; return 0; }
CUresult cuDeviceGetCount(int *n) { return (int)cudaGetDeviceCount(n); }
CUresult cuDeviceGetAttribute(int *v, CUdevice_attribute a, CUdevice d) { *v = attribute(a); return 0; }
CUresult cuCtxGetCurrent(CUcontext *c) { *c = (void *)8; return 0; }
CUresult cuCtxGetDevice(CUdevice *d) { *d = device; return 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice d, unsigned *flags, int *active) { *flags = 0, *active = 1; return 0; }
CUresult cuModuleLoad(CUmodule *m, const char *path) { *m = HANDLE; return 0; }
CUresult cuModuleLoadData(CUmodule *m, const void *code) { *m = HANDLE; return 0; }
CUresult cuModuleGetFunction(CUfunction *f, CUmodule m, const char *name) { *f = HANDLE; return 0; }
CUresult cuFuncGetAttribute(int *v, CUfunction_attribute a, CUfunction f) { *v = a == 0 ? 1024 : a == 4 ? 32 : 0; return 0; }
CUresult cuPointerGetAttribute(void *v, CUpointer_attribute a, CUdeviceptr p) { *(CUdeviceptr *)v = p; return 0; }
CUresult cuLaunchKernel(CUfunction f, unsigned a, unsigned b, unsigned c, unsigned x, unsigned y, unsigned z, unsigned shared,
    CUstream s, void **args, void **extra) { return launched(s); }
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **args, void **extra) { return launched(c->hStream); }

/* A product's line ends with the bytes, up to 16, that divide every operand's address, leading size and stride. */
struct matrix { int type; uint64_t rows, columns; int64_t stride; };
static uint64_t offsets(const void *data, struct matrix m) {
  return (uint64_t)data | (m.rows | m.stride) * (m.type == CUDA_R_64F ? 8 : m.type == CUDA_R_32F ? 4 : 2);
}
static int product(void *s, const void *a, struct matrix A, const void *b, struct matrix B, const void *c, struct matrix C) {
  uint64_t all = offsets(a, A) | offsets(b, B) | offsets(c, C) | 16;
  LOG("product %p %lu %lu %lu %lu\n", s, C.rows, C.columns, A.rows * A.columns / C.rows, all & -all);
  return 0;
}
static __thread void *blas_stream;
int cublasCreate_v2(void **h) { *h = HANDLE; return 0; }
int cublasSetStream_v2(void *h, void *s) { blas_stream = s; return 0; }
int cublasGemmEx(void *h, int ta, int tb, int m, int n, int k, void *alpha, void *a, int a_type, int lda, void *b, int b_type,
    int ldb, void *beta, void *c, int c_type, int ldc) {
  struct matrix A = {a_type, ta ? k : m, ta ? m : k, lda}, B = {b_type, tb ? n : k, tb ? k : n, ldb}, C = {c_type, m, n, ldc};
  return product(blas_stream, a, A, b, B, c, C);
}
int cublasSgemm_v2(void *h, int ta, int tb, int m, int n, int k, void *alpha, void *a, int lda, void *b, int ldb, void *beta, void *c, int ldc) {
  return cublasGemmEx(h, ta, tb, m, n, k, alpha, a, CUDA_R_32F, lda, b, CUDA_R_32F, ldb, beta, c, CUDA_R_32F, ldc);
}
int cublasGemmStridedBatchedEx(void *h, int ta, int tb, int m, int n, int k, void *alpha, void *a, int a_type, int lda, long long a_step,
    void *b, int b_type, int ldb, long long b_step, void *beta, void *c, int c_type, int ldc) {
  return cublasGemmEx(h, ta, tb, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc);
}
int cublasLtMatmulAlgoGetHeuristic(void *h, void *op, void *a, void *b, void *c, void *d, void *wish, int most, void *found, int *n) { *n = 1; return 0; }
int cublasLtMatrixLayoutCreate(struct matrix **m, int type, uint64_t rows, uint64_t columns, int64_t stride) {
  *(*m = malloc(sizeof **m)) = (struct matrix){type, rows, columns, stride};
  return 0;
}
int cublasLtMatrixLayoutDestroy(struct matrix *m) { free(m); return 0; }
int cublasLtMatmul(void *h, void *op, void *alpha, void *a, struct matrix *A, void *b, struct matrix *B, void *beta, void *c,
    struct matrix *C, void *d, struct matrix *D, void *algorithm, void *workspace, size_t bytes, void *s) {
  return product(s, a, *A, b, *B, d, *D);
}

static int width(int type) { return (int[]){1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}[type]; }
static int collective(const char *name, size_t n, int type, cudaStream_t s) {
  LOG("%s %p %zu\n", name, s, n * width(type));
  if (s && logged) s->collectives++;
  return 0;
}
struct communicator { int ranks, rank; };
struct identifier { char bytes[128]; };
static int opened(struct communicator **comm, struct communicator own) {
  *(*comm = malloc(sizeof own)) = own;
  LOG("communicator %p\n", *comm);
  return 0;
}
int ncclGetVersion(int *v) { *v = 23007; return 0; }
int ncclCommInitRankConfig(struct communicator **comm, int ranks, struct identifier id, int rank) {
  return opened(comm, (struct communicator){ranks, rank});
}
/* No peer says which color it has. So a part has its parent's size, unless rehearsal.py gives another. */
int ncclCommSplit(struct communicator *parent, int color, int key, struct communicator **comm) {
  return opened(comm, (struct communicator){setting("MOCK_GPU_PART", parent->ranks), key});
}
int ncclCommCount(struct communicator *comm, int *ranks) { *ranks = comm->ranks; return 0; }
int ncclCommUserRank(struct communicator *comm, int *rank) { *rank = comm->rank; return 0; }
int ncclCommGetAsyncError(void *comm, int *error) { *error = 0; return 0; }
int ncclAllGather(void *in, void *out, size_t n, int type, void *comm, void *s) { return collective("all_gather", n, type, s); }
int ncclAllReduce(void *in, void *out, size_t n, int type, int op, void *comm, void *s) { return collective("all_reduce", n, type, s); }
int ncclReduceScatter(void *in, void *out, size_t n, int type, int op, void *comm, void *s) { return collective("reduce_scatter", n, type, s); }
int ncclAlltoAll(void *in, void *out, size_t n, int type, void *comm, void *s) { return collective("all_to_all", n, type, s); }
/* An all-to-all of unequal parts is a group with a message to each rank. The one to the first rank stands for them all. */
static __thread int exchanging;
int ncclGroupEnd(void) { return exchanging = 0; }
int ncclSend(void *in, size_t n, int type, int peer, void *comm, void *s) {
  if (exchanging) return 0;
  exchanging = !peer;
  return collective(peer ? "send" : "all_to_all", n, type, s);
}
int nvmlDeviceGetComputeRunningProcesses(void *d, unsigned *n) { *n = 0; return 0; }
