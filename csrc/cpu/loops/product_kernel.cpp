// A matrix product for the few rows of a recurrent step.
//
// A *panel* is a strip of y, two vectors wide. It is *packed*, or copied without gaps, to stay in
// the L1 cache. A *tile* is the result of a few rows of x for one panel, and stays in registers.
// Each element is summed in order of depth, so the threads do not change its bits.
#include "cpu/loops/kernels.h"
#include "cpu/simd.h"

namespace tfops::cpu::TFOPS_ISA {
namespace {

constexpr int kLanes = kMaxLanes<float>, kPanelWidth = 2 * kLanes, kTileRows = 6;
constexpr int kFewRows = 3 * kTileRows;  // for which packing does not repay
constexpr int64_t kPanelDepth = 16384 / sizeof(float) / kPanelWidth;

using Floats = Vector<float, kLanes>;
using Quad = Vector<float, 4>;

// Alone among our kernels, this one fuses its multiply-adds, as the BLAS that it stands in for
// does.
#ifdef __AVX2__
#define TFOPS_FUSES __attribute__((target("fma")))
#else
#define TFOPS_FUSES
#endif

TFOPS_FUSES TFOPS_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sum);
#else
  return a * b + sum;
#endif
}

// Copies a 4 x 4 block whose columns are contiguous.
TFOPS_INLINE void transpose_block(const float* in, int64_t stride, float* panel) {
  const Quad a = load<float, 4>(in), b = load<float, 4>(in + stride),
             c = load<float, 4>(in + 2 * stride), d = load<float, 4>(in + 3 * stride);
  const auto low = [](Quad p, Quad q) { return __builtin_shufflevector(p, q, 0, 4, 1, 5); };
  const auto high = [](Quad p, Quad q) { return __builtin_shufflevector(p, q, 2, 6, 3, 7); };
  store<4>(panel, low(low(a, c), low(b, d)));
  store<4>(panel + kPanelWidth, high(low(a, c), low(b, d)));
  store<4>(panel + 2 * kPanelWidth, low(high(a, c), high(b, d)));
  store<4>(panel + 3 * kPanelWidth, high(high(a, c), high(b, d)));
}

// Columns past `width` are zeros.
void pack(const Matrix y, int64_t depth, int64_t width, float* panel) {
  int64_t k = 0;
  if (width == kPanelWidth && y.column_stride == 1) {
    for (; k < depth; ++k) std::memcpy(panel + k * kPanelWidth, y.at(k, 0), 2 * sizeof(Floats));
  } else if (width == kPanelWidth && y.row_stride == 1) {
    k = depth / 4 * 4;
    for (int column = 0; column < kPanelWidth; column += 4) {
      for (int64_t row = 0; row < k; row += 4) {
        transpose_block(y.at(0, column) + row, y.column_stride, panel + row * kPanelWidth + column);
      }
    }
  }
  std::fill(panel + k * kPanelWidth, panel + depth * kPanelWidth, 0.0f);
  for (; k < depth; ++k) {
    for (int64_t column = 0; column < width; ++column) {
      panel[k * kPanelWidth + column] = *y.at(k, column);
    }
  }
}

// Writes min(rows, kRows) whole rows of a tile, or with `continues` adds to them.
template <int kRows = kTileRows>
TFOPS_FUSES void multiply_tile(const Matrix x, int64_t rows, int64_t depth, const Matrix panel,
                               float* out, int64_t stride, bool continues) {
  if constexpr (kRows > 1) {
    if (rows < kRows)
      return multiply_tile<kRows - 1>(x, rows, depth, panel, out, stride, continues);
  }
  Floats sums[2 * kRows];
  const auto place = [=](int sum) { return out + sum / 2 * stride + sum % 2 * kLanes; };
  TFOPS_UNROLL
  for (int sum = 0; sum < 2 * kRows; ++sum) {
    sums[sum] = continues ? load<float, kLanes>(place(sum)) : Floats{};
  }
  for (int64_t k = 0; k < depth; ++k) {
    const Floats left = load<float, kLanes>(panel.at(k, 0)),
                 right = load<float, kLanes>(panel.at(k, 0) + kLanes);
    TFOPS_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats factor = splat<kLanes>(*x.at(row, k));
      sums[2 * row] = multiply_add(factor, left, sums[2 * row]);
      sums[2 * row + 1] = multiply_add(factor, right, sums[2 * row + 1]);
    }
  }
  TFOPS_UNROLL
  for (int sum = 0; sum < 2 * kRows; ++sum) store<kLanes>(place(sum), sums[sum]);
}

}  // namespace

void multiply(const ProductCall& call, Range own_rows, Range columns) {
  alignas(64) float packed[kPanelDepth * kPanelWidth], edge[kTileRows * kPanelWidth] = {};
  for (int64_t column = columns.begin; column < columns.end; column += kPanelWidth) {
    const int64_t width = std::min<int64_t>(columns.end - column, kPanelWidth);
    for (int64_t k = 0; k < call.depth; k += kPanelDepth) {
      const int64_t depth = std::min(call.depth - k, kPanelDepth);
      Matrix panel = call.y.from(k, column);
      if (own_rows.size() > kFewRows || width < kPanelWidth || panel.column_stride != 1) {
        pack(panel, depth, width, packed);
        panel = {packed, kPanelWidth, 1};
      }
      for (int64_t row = own_rows.begin; row < own_rows.end; row += kTileRows) {
        const Matrix x = call.x.from(row, k);
        const int64_t rows = std::min<int64_t>(own_rows.end - row, kTileRows);
        float* out = call.out + row * call.columns + column;
        if (width == kPanelWidth) {
          multiply_tile(x, rows, depth, panel, out, call.columns, k > 0);
          continue;
        }
        for (int64_t i = 0; k > 0 && i < rows; ++i) {
          std::copy_n(out + i * call.columns, width, edge + i * kPanelWidth);
        }
        multiply_tile(x, rows, depth, panel, edge, kPanelWidth, k > 0);
        for (int64_t i = 0; i < rows; ++i) {
          std::copy_n(edge + i * kPanelWidth, width, out + i * call.columns);
        }
      }
    }
  }
}

}  // namespace tfops::cpu::TFOPS_ISA
