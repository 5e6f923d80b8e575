#include "common/segment_bindings.h"
#include "cuda/segment/kernels.h"

namespace tfops::cuda {
namespace {

struct Cuda {
  static constexpr auto allocate = tfops::allocate;
  static constexpr auto check_ids = cuda::check_ids;
  static constexpr auto reduce = segment_reduce;
  static constexpr auto spread = segment_spread;
  static constexpr auto reduce_jvp = segment_reduce_jvp;
  static constexpr auto reduce_vjp = segment_reduce_vjp;
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CUDA, library) { SegmentBindings<Cuda>::add_to(library); }

}  // namespace tfops::cuda
