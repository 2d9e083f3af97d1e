// GEMMs compute nothing. With NOGPU_TFLOPS set they keep the device busy for as long as they would take.
#include "nogpu.h"

#include <cublasLt.h>

using namespace nogpu;

namespace {
constexpr auto OK = CUBLAS_STATUS_SUCCESS;
struct Layout { double rows, columns; };

cublasStatus_t gemm(double multiply_adds) {
  static double flops = setting("NOGPU_SPEEDUP", 0) * 200e12;
  if (flops) enqueue_seconds(2 * multiply_adds / flops);
  return OK;
}
}  // namespace

API cublasStatus_t cublasCreate_v2(cublasHandle_t* out) { *out = (cublasHandle_t) new char; return OK; }
API cublasStatus_t cublasGemmEx(cublasHandle_t, cublasOperation_t, cublasOperation_t, int m, int n, int k, const void*, const void*, cudaDataType, int,
                                const void*, cudaDataType, int, const void*, void*, cudaDataType, int, cublasComputeType_t, cublasGemmAlgo_t) {
  return gemm(1. * m * n * k);
}
API cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t, cublasOperation_t, cublasOperation_t, int m, int n, int k, const void*, const void*,
                                              cudaDataType, int, long long, const void*, cudaDataType, int, long long, const void*, void*,
                                              cudaDataType, int, long long, int batch, cublasComputeType_t, cublasGemmAlgo_t) {
  return gemm(1. * m * n * k * batch);
}
API cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* out, cudaDataType, uint64_t rows, uint64_t columns, int64_t) {
  *out = (cublasLtMatrixLayout_t) new Layout{double(rows), double(columns)};
  return OK;
}
API cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { delete (Layout*)layout; return OK; }
API cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                                  cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, int,
                                                  cublasLtMatmulHeuristicResult_t results[], int* count) {
  results[0] = {};
  *count = 1;
  return OK;
}
API cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void*, cublasLtMatrixLayout_t a, const void*,
                                  cublasLtMatrixLayout_t, const void*, const void*, cublasLtMatrixLayout_t, void*, cublasLtMatrixLayout_t d,
                                  const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t) {
  return gemm(((Layout*)a)->rows * ((Layout*)a)->columns * ((Layout*)d)->columns);
}
