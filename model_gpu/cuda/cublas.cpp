// cuBLAS: matrix products, timed by a roofline. Its header needs the CUDA compiler's, so the functions are
// declared here, less the trailing parameters that the model doesn't read.
#include <library_types.h>

#include <cmath>

#include "machine.h"
#include "missing_twin.h"

using namespace model_gpu;

namespace {

constexpr int kCublasSuccess = 0;
constexpr int kCublasNotInitialized = 1;
constexpr int kCublasAllocFailed = 3;
constexpr int kCublasExecutionFailed = 13;
constexpr int kCublasNotSupported = 15;
// Float32 products don't run on the tensor cores.
constexpr double kFloat32Slowdown = 13;
constexpr double kTileSide = 256;

struct CublasHandle {
  int device_index;
  cudaStream_t stream = nullptr;
};

// An m × k matrix times a k × n one.
struct Product {
  int m;
  int n;
  int k;
  const void* left;
  const void* right;
  cudaDataType type = CUDA_R_32F;
  int batch_size = 1;
};

int multiply(void* handle, const Product& product) {
  if (settings().is_computing) {
    report_missing_twin("a cuBLAS product");
    return kCublasNotSupported;
  }
  bool is_float32 = product.type == CUDA_R_32F;
  double batch_element_bytes = (is_float32 ? 4.0 : 2.0) * product.batch_size;
  double left_bytes = batch_element_bytes * product.m * product.k;
  double right_bytes = batch_element_bytes * product.k * product.n;
  double result_bytes = batch_element_bytes * product.m * product.n;
  double flops = 2.0 * product.batch_size * product.m * product.n * product.k;
  double arithmetic_seconds = flops / settings().flops_per_second * (is_float32 ? kFloat32Slowdown : 1);
  double memory_seconds = (left_bytes + right_bytes + result_bytes) / settings().memory_bytes_per_second;

  LockedMachine machine;
  double seconds = std::max(arithmetic_seconds, memory_seconds);
  // Each tile of the result reads its own rows and columns, and what comes over a link isn't cached.
  seconds += machine->use_in_place(product.left, left_bytes * std::ceil(product.n / kTileSide));
  seconds += machine->use_in_place(product.right, right_bytes * std::ceil(product.m / kTileSide));
  cudaError_t error = machine->launch(static_cast<CublasHandle*>(handle)->stream, seconds);
  return error ? kCublasExecutionFailed : kCublasSuccess;
}

}  // namespace

extern "C" {

int cublasCreate_v2(void** handle) {
  static const char library = 0;
  LockedMachine machine;
  Device& device = machine->use_device();
  // The real one calls `cudaMalloc`.
  if (machine->captures.check_unsafe_call()) return kCublasNotInitialized;
  if (!device.load(&library, settings().library_bytes)) return kCublasAllocFailed;
  if (!device.take(settings().handle_bytes)) return kCublasAllocFailed;
  *handle = new CublasHandle{current_device_index};
  return kCublasSuccess;
}

int cublasDestroy_v2(void* handle) {
  int device_index = static_cast<CublasHandle*>(handle)->device_index;
  LockedMachine()->devices[device_index].free_bytes += settings().handle_bytes;
  delete static_cast<CublasHandle*>(handle);
  return kCublasSuccess;
}

int cublasSetStream_v2(void* handle, cudaStream_t stream) {
  static_cast<CublasHandle*>(handle)->stream = stream;
  return kCublasSuccess;
}

int cublasSetWorkspace_v2() { return kCublasSuccess; }
int cublasSetMathMode() { return kCublasSuccess; }
int cublasGetMathMode() { return kCublasSuccess; }
int cublasSetPointerMode_v2() { return kCublasSuccess; }
int cublasGetPointerMode_v2() { return kCublasSuccess; }

int cublasSgemv_v2(void* handle, int /*trans*/, int m, int n, void* /*alpha*/, void* a, int /*lda*/,
                   void* x) {
  return multiply(handle, {m, 1, n, a, x});
}

int cublasSgemm_v2(void* handle, int /*transa*/, int /*transb*/, int m, int n, int k, void* /*alpha*/,
                   void* a, int /*lda*/, void* b) {
  return multiply(handle, {m, n, k, a, b});
}

int cublasGemmEx(void* handle, int /*transa*/, int /*transb*/, int m, int n, int k, void* /*alpha*/, void* a,
                 cudaDataType a_type, int /*lda*/, void* b) {
  return multiply(handle, {m, n, k, a, b, a_type});
}

int cublasSgemmStridedBatched(void* handle, int /*transa*/, int /*transb*/, int m, int n, int k,
                              void* /*alpha*/, void* a, int /*lda*/, long long /*a_stride*/, void* b,
                              int /*ldb*/, long long /*b_stride*/, void* /*beta*/, void* /*c*/, int /*ldc*/,
                              long long /*c_stride*/, int batch_size) {
  return multiply(handle, {m, n, k, a, b, CUDA_R_32F, batch_size});
}

int cublasGemmStridedBatchedEx(void* handle, int /*transa*/, int /*transb*/, int m, int n, int k,
                               void* /*alpha*/, void* a, cudaDataType a_type, int /*lda*/,
                               long long /*a_stride*/, void* b, cudaDataType /*b_type*/, int /*ldb*/,
                               long long /*b_stride*/, void* /*beta*/, void* /*c*/, cudaDataType /*c_type*/,
                               int /*ldc*/, long long /*c_stride*/, int batch_size) {
  return multiply(handle, {m, n, k, a, b, a_type, batch_size});
}
}
