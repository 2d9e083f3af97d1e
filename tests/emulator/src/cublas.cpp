// GEMMs compute nothing, but keep the device busy for as long as they would take.
#include "nogpu.h"

#include <cublasLt.h>
#include <cublas_v2.h>

#include <cmath>

using namespace nogpu;

struct cublasContext {
  cublasMath_t mode;
};

namespace {
constexpr auto OK = CUBLAS_STATUS_SUCCESS;
constexpr double TILE = 128;
struct Layout {
  cudaDataType type;
  double rows, columns;
};

cublasStatus_t gemm(double m, double n, double k, double batch, cudaDataType type, bool tf32) {
  bool wide = type == CUDA_R_32F;
  double rate = !wide ? pace::HALF_GEMM : tf32 ? pace::TF32_GEMM : pace::FLOAT_GEMM;
  // The result is computed in whole tiles and whole waves, so a thin or small product leaves much of the card idle.
  double waves = ceil(ceil(m / TILE) * ceil(n / TILE) * batch / MULTIPROCESSORS);
  enqueue_seconds(pace::kernel(2 * waves * MULTIPROCESSORS * TILE * TILE * k, rate,
                               (m * k + k * n + m * n) * batch * (wide ? 4 : 2)));
  return OK;
}
bool allows_tf32(cublasHandle_t handle) { return handle->mode == CUBLAS_TF32_TENSOR_OP_MATH; }
}  // namespace

API cublasStatus_t cublasCreate_v2(cublasHandle_t* out) { return *out = new cublasContext{}, OK; }
API cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) { return handle->mode = mode, OK; }
API cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* mode) { return *mode = handle->mode, OK; }

API cublasStatus_t cublasSgemm_v2(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m, int n, int k,
                                  const float*, const float*, int, const float*, int, const float*, float*, int) {
  return gemm(m, n, k, 1, CUDA_R_32F, allows_tf32(handle));
}
API cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m, int n,
                                             int k, const float*, const float*, int, long long, const float*, int,
                                             long long, const float*, float*, int, long long, int batch) {
  return gemm(m, n, k, batch, CUDA_R_32F, allows_tf32(handle));
}
API cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m, int n, int k,
                                const void*, const void*, cudaDataType type, int, const void*, cudaDataType, int,
                                const void*, void*, cudaDataType, int, cublasComputeType_t, cublasGemmAlgo_t) {
  return gemm(m, n, k, 1, type, allows_tf32(handle));
}
API cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m, int n,
                                              int k, const void*, const void*, cudaDataType type, int, long long,
                                              const void*, cudaDataType, int, long long, const void*, void*,
                                              cudaDataType, int, long long, int batch, cublasComputeType_t,
                                              cublasGemmAlgo_t) {
  return gemm(m, n, k, batch, type, allows_tf32(handle));
}

// The compute type is all that is needed of a product's description, so it serves as the handle.
API cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* out, cublasComputeType_t compute, cudaDataType) {
  return *out = cublasLtMatmulDesc_t(compute), OK;
}
API cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* out, cudaDataType type, uint64_t rows,
                                              uint64_t columns, int64_t) {
  *out = (cublasLtMatrixLayout_t) new Layout{type, double(rows), double(columns)};
  return OK;
}
API cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  delete (Layout*)layout;
  return OK;
}
API cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                                  cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                                  cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, int,
                                                  cublasLtMatmulHeuristicResult_t results[], int* count) {
  results[0] = {};
  *count = 1;
  return OK;
}
API cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t compute, const void*, const void*,
                                  cublasLtMatrixLayout_t left, const void*, cublasLtMatrixLayout_t, const void*,
                                  const void*, cublasLtMatrixLayout_t, void*, cublasLtMatrixLayout_t result,
                                  const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t) {
  auto a = *(Layout*)left, d = *(Layout*)result;
  return gemm(d.rows, d.columns, a.rows * a.columns / d.rows, 1, a.type,
              compute == cublasLtMatmulDesc_t(CUBLAS_COMPUTE_32F_FAST_TF32));
}
