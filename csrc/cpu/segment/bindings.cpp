#include "common/segment/bindings.h"
#include "common/segment/formula_bindings.h"
#include "common/segment/gather_bindings.h"
#include "common/segment/softmax_bindings.h"
#include "common/text.h"
#include "cpu/segment/formula.h"
#include "cpu/segment/grouping.h"
#include "cpu/segment/ids.h"
#include "cpu/segment/kernels.h"
#include "cpu/tensors.h"

namespace tfops::cpu {
namespace {

using segment::is_int64;

Tensor sorted_ends(Tensor ids, std::optional<int64_t> given_count, Text op);

struct Cpu {
  static constexpr auto sorted_ends = cpu::sorted_ends;
  static constexpr auto allocate = cpu::allocate;
  static constexpr auto contiguous = cpu::contiguous;
  static constexpr auto check_ids = cpu::check_ids;
  static void reduce(SegmentCall call) { TFOPS_ACTIVE_KERNEL(segment_reduce)(call); }
  static void spread(SegmentCall call) { TFOPS_ACTIVE_KERNEL(segment_spread)(call); }
  static void reduce_jvp(SegmentCall call) {
    if (call.reduction == Reduction::kProd) return TFOPS_ACTIVE_KERNEL(segment_product_jvp)(call);
    TFOPS_ACTIVE_KERNEL(segment_extremum_jvp)(call);
  }
  static void reduce_vjp(SegmentCall call) {
    if (call.reduction == Reduction::kProd) return TFOPS_ACTIVE_KERNEL(segment_product_vjp)(call);
    TFOPS_ACTIVE_KERNEL(segment_extremum_vjp)(call);
  }
  static void winners(SegmentCall call) { TFOPS_ACTIVE_KERNEL(segment_winners)(call); }
  static void logsumexp(SegmentCall call) { TFOPS_ACTIVE_KERNEL(segment_logsumexp)(call); }
  static void softmax(SegmentCall call) { TFOPS_ACTIVE_KERNEL(segment_softmax)(call); }
  static void softmax_vjp(SegmentCall call) { TFOPS_ACTIVE_KERNEL(segment_softmax_vjp)(call); }
  static void weighted_reduce(SegmentCall call) {
    TFOPS_ACTIVE_KERNEL(segment_weighted_reduce)(call);
  }
  static void dot(SegmentCall call, Matrix other) { TFOPS_ACTIVE_KERNEL(segment_dot)(call, other); }
  static void formula(SegmentCall call, const Formula& formula) {
    TFOPS_ACTIVE_KERNEL(segment_formula)(call, formula);
  }
  static void gather_winners(SegmentCall call) {
    TFOPS_ACTIVE_KERNEL(segment_gather_winners)(call);
  }
};

// The grouping ops take vmap's batch as leading dimensions.
class Members {
 public:
  Members(const std::string& op, const Tensor& ids) : op_(op.c_str()), ids_(ids) {
    is_int64(op_, "segment_ids", ids);
    if (ids.dim() == 0) fail(op_, ": segment_ids must have rows, got a scalar");
    if (ids.dim() > 1) ids_ = torch::stable::contiguous(ids);
    rows_ = ids.size(ids.dim() - 1);
  }

  int64_t rows() const { return rows_; }

  Tensor allocate(int64_t last_size) const {
    if (last_size < 0) fail(op_, ": num_segments must not be negative, got ", last_size);
    std::vector<int64_t> shape = ids_.sizes().vec();
    shape.back() = last_size;
    try {
      return cpu::allocate(ids_, shape, ScalarType::Long);
    } catch (const std::bad_alloc&) {
      fail<std::runtime_error>(op_, ": out of memory for ", last_size, " segments");
    }
  }

  // Calls visit(member, call), with the member's place in the name that errors use.
  template <class Visit>
  void for_each(int64_t num_segments, const Visit& visit) const {
    if (rows_ == 0 && num_segments == 0) return;  // there could be any number of members
    int64_t count = 1;
    for (int64_t dim = 0; dim + 1 < ids_.dim(); ++dim) count *= ids_.size(dim);
    for (int64_t member = 0; member < count; ++member) {
      std::string name;
      if (ids_.dim() > 1) name = op_ + (", batch member " + std::to_string(member));
      SegmentCall call{.op = name.empty() ? op_ : name.c_str(),
                       .ids = of_member(member, num_segments)};
      visit(member, call);
    }
  }

  SegmentIds of_member(int64_t member, int64_t num_segments) const {
    const char* data = static_cast<const char*>(ids_.const_data_ptr());
    return {data + member * rows_ * ids_.element_size(), ids_.stride(ids_.dim() - 1),
            ids_.scalar_type() == ScalarType::Long, rows_, num_segments};
  }

 private:
  const char* op_;
  Tensor ids_;
  int64_t rows_;
};

int64_t* positions_of(const Tensor& tensor) {
  return static_cast<int64_t*>(tensor.mutable_data_ptr());
}

Tensor sorted_ends(Tensor ids, std::optional<int64_t> given_count, Text op) {
  const Members members(op, ids);
  if (!given_count && ids.dim() != 1) fail(op, ": a batch of segment_ids needs num_segments");
  const int64_t count =
      given_count ? *given_count : count_sorted_segments(op.c_str(), members.of_member(0, 0));
  Tensor ends = members.allocate(count);
  members.for_each(count, [&](int64_t member, const SegmentCall& call) {
    write_sorted_ends(call, positions_of(ends) + member * count);
  });
  return ends;
}

std::tuple<Tensor, Tensor> group(Tensor ids, int64_t count, Text op) {
  const Members members(op, ids);
  check_sortable(op.c_str(), members.of_member(0, count));
  Tensor order = members.allocate(members.rows()), ends = members.allocate(count);
  members.for_each(count, [&](int64_t member, const SegmentCall& call) {
    write_grouping(call, positions_of(order) + member * members.rows(),
                   positions_of(ends) + member * count);
  });
  return {order, ends};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CPU, library) {
  segment::UnsortedBindings<Cpu>::add_to(library);
  segment::GatherBindings<Cpu>::add_to(library);
  segment::SoftmaxBindings<Cpu>::add_to(library);
  segment::FormulaBindings<Cpu>::add_to(library);
  library.impl("_segment_sorted_ends", TORCH_BOX(&sorted_ends));
  library.impl("_segment_sorted_lookup", TORCH_BOX(&segment::GatherBindings<Cpu>::sorted_lookup));
  library.impl("_segment_sparse_lookup", TORCH_BOX(&segment::GatherBindings<Cpu>::sparse_lookup));
  library.impl("_segment_group", TORCH_BOX(&group));
}

}  // namespace tfops::cpu
