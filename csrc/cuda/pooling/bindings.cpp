#include "common/pooling/bindings.h"
#include "cuda/pooling/kernels.h"

namespace tfops::cuda {
namespace {

struct Cuda {
  static constexpr auto allocate = tfops::allocate;
  static constexpr auto max = pool_max;
  static constexpr auto find = pool_find;
  static constexpr auto locate = pool_locate;
  static constexpr auto gather = pool_gather;
  static constexpr auto scatter = pool_scatter;
  static constexpr auto average = pool_average;
  static constexpr auto spread = pool_spread;
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CUDA, library) { PoolingBindings<Cuda>::add_to(library); }

}  // namespace tfops::cuda
