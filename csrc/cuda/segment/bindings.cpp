#include "common/segment/bindings.h"
#include "common/segment/formula_bindings.h"
#include "common/segment/gather_bindings.h"
#include "common/segment/softmax_bindings.h"
#include "cuda/segment/along_bindings.h"
#include "cuda/segment/grouping_bindings.h"
#include "cuda/segment/kernels.h"
#include "cuda/segment/offset_bindings.h"

namespace tfops::cuda {
namespace {

struct Cuda {
  static constexpr auto allocate = tfops::allocate;
  static constexpr auto contiguous = tfops::contiguous;
  static constexpr auto check_ids = cuda::check_ids;
  static constexpr auto reduce = segment_reduce;
  static constexpr auto spread = segment_spread;
  static constexpr auto reduce_jvp = segment_reduce_jvp;
  static constexpr auto reduce_vjp = segment_reduce_vjp;
  static constexpr auto winners = segment_winners;
  static constexpr auto logsumexp = segment_logsumexp;
  static constexpr auto softmax = segment_softmax;
  static constexpr auto softmax_vjp = segment_softmax_vjp;
  static constexpr auto weighted_reduce = segment_weighted_reduce;
  static constexpr auto dot = segment_dot;
  static constexpr auto formula = segment_formula;
  static constexpr auto gather_winners = segment_gather_winners;
  static constexpr auto sorted_ends = cuda::sorted_ends;
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CUDA, library) {
  segment::UnsortedBindings<Cuda>::add_to(library);
  segment::GatherBindings<Cuda>::add_to(library);
  segment::SoftmaxBindings<Cuda>::add_to(library);
  segment::FormulaBindings<Cuda>::add_to(library);
  segment::AlongBindings<Along>::add_to(library);
  library.impl("_scatter_add_runs", TORCH_BOX(&add_runs<Cuda>));
  library.impl("_scatter_softmax", TORCH_BOX(&index_softmax<Cuda>));
  library.impl("_segment_distinct", TORCH_BOX(&distinct));
  library.impl("_segment_sorted_ends", TORCH_BOX(&sorted_ends));
  library.impl("_segment_group", TORCH_BOX(&group));
  library.impl("_segment_sorted_lookup", TORCH_BOX(&segment::GatherBindings<Cuda>::sorted_lookup));
  library.impl("_segment_sparse_lookup", TORCH_BOX(&segment::GatherBindings<Cuda>::sparse_lookup));
  library.impl("_segment_run_ids", TORCH_BOX(&run_ids));
  library.impl("_embedding_bags", TORCH_BOX(&bags));
}

}  // namespace tfops::cuda
