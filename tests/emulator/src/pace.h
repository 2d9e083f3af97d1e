// How fast an A100-SXM4-80GB works: each figure is its data sheet's, times the share that kernels reach.
#pragma once
#include <algorithm>

namespace nogpu::pace {

// Floating-point operations a second
constexpr double HALF_GEMM = 312e12 * 0.82;
constexpr double TF32_GEMM = 156e12 * 0.75;
constexpr double FLOAT_GEMM = 19.5e12 * 0.95;
constexpr double FLASH_ATTENTION = 312e12 * 0.55;
constexpr double EFFICIENT_ATTENTION = 312e12 * 0.3;

// Bytes a second
constexpr double MEMORY = 2039e9 * 0.6;  // over all kernels, broadcasts, casts and reductions among them
constexpr double NVLINK = 300e9 * 0.5;
constexpr double PINNED_COPY = 32e9 * 0.75;  // PCIe 4.0 x16
constexpr double PAGEABLE_COPY = 32e9 * 0.3;

// Seconds, however little the work
constexpr double LAUNCH = 4e-6;
constexpr double COLLECTIVE = 20e-6;

inline double traffic(double bytes) { return LAUNCH + bytes / MEMORY; }
// A kernel is bound by its arithmetic or by its memory traffic, whichever is slower.
inline double kernel(double flops, double rate, double bytes) {
  return std::max(LAUNCH + flops / rate, traffic(bytes));
}

}  // namespace nogpu::pace
