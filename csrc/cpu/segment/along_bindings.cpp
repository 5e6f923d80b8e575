// The CPU's part of the bindings along a dimension.
#include "common/segment/along_bindings.h"

#include "cpu/segment/along.h"
#include "cpu/segment/kernels.h"
#include "cpu/tensors.h"

namespace tfops::cpu {
namespace {

class Along {
 public:
  static constexpr auto allocate = cpu::allocate;
  static constexpr auto contiguous = cpu::contiguous;

  explicit Along(const segment::AlongLayout& layout) : layout_(layout), call_(layout.call) {}

  int64_t highest_id() { return bounds().highest; }

  void check_ids() {
    const int64_t count = call_.id_count();
    if (call_.may_drop || count == 0) return;
    if (!bounds().has_negative && bounds().highest < call_.size) return;
    const auto is_outside = [&](int64_t id) { return id < 0 || id >= call_.size; };
    const int64_t at = std::find_if(call_.ids, call_.ids + count - 1, is_outside) - call_.ids;
    fail<std::out_of_range>(call_.op, ": index has ", call_.ids[at], " at position ",
                            at / call_.groups % call_.length, " of dimension ", layout_.dim,
                            ", but must be at least 0 and less than ", call_.size);
  }

  void linear(segment::Linear kind, const Tensor& out) {
    const bool takes = kind == segment::Linear::kTake;
    if (suits_rows() && !(takes && layout_.is_integer)) {
      check_ids();
      by_rows(takes ? TFOPS_ACTIVE_KERNEL(segment_spread) : TFOPS_ACTIVE_KERNEL(segment_reduce),
              out);
    } else if (!(takes ? TFOPS_ACTIVE_KERNEL(take_along) : TFOPS_ACTIVE_KERNEL(add_along))(call_)) {
      check_ids();
    }
  }

  void extremum(bool largest, int64_t* winners) {
    if (!TFOPS_ACTIVE_KERNEL(extremum_along)(call_, largest, winners)) check_ids();
  }

 private:
  const IdBounds& bounds() {
    if (!bounds_) bounds_ = TFOPS_ACTIVE_KERNEL(id_bounds)(call_.ids, layout_.held_ids);
    return *bounds_;
  }

  // The kernels of rows drop a negative id, but refuse one that is too large.
  bool suits_rows() {
    constexpr int64_t kFewSlabs = 8, kLargeSlab = 1 << 18, kWorthAPlan = 1 << 11;
    if (call_.length * call_.width < kWorthAPlan) return false;
    const bool is_large = call_.slabs < kFewSlabs && call_.length * call_.width >= kLargeSlab;
    return call_.groups == 1 && (call_.slabs == 1 || is_large) && call_.size > 0 &&
           bounds().highest < call_.size;
  }

  void by_rows(void (*kernel)(SegmentCall), const Tensor& out) const {
    const auto slab_bytes = [&](const Tensor& x) {
      return x.numel() / call_.slabs * x.element_size();
    };
    for (int64_t slab = 0; slab < call_.slabs; ++slab) {
      kernel({.op = call_.op,
              .reduction = call_.is_mean ? Reduction::kMean : Reduction::kSum,
              .dtype = call_.dtype,
              .ids = {call_.ids_of(slab), 1, true, call_.length, call_.size},
              .width = call_.width,
              .whole_width = call_.width,
              .values = {static_cast<const char*>(call_.in) + slab * slab_bytes(layout_.src),
                         call_.width},
              .out = static_cast<char*>(call_.out) + slab * slab_bytes(out)});
    }
  }

  const segment::AlongLayout& layout_;
  const AlongCall& call_;
  std::optional<IdBounds> bounds_;
};

// Returns the last of a line of offsets.
int64_t checked_offsets(const Text& op, const int64_t* offsets, int64_t count, int64_t limit) {
  int64_t before = 0;
  for (int64_t at = 0; at < count; before = offsets[at++]) {
    if (offsets[at] < 0 || offsets[at] > limit) {
      fail<std::out_of_range>(op, ": indptr has ", offsets[at], " at position ", at,
                              ", but must be from 0 to ", limit);
    }
    if (offsets[at] < before) {
      fail(op, ": indptr has ", offsets[at], " at position ", at, ", after ", before,
           ", but must not decrease");
    }
  }
  return before;
}

Tensor run_ids(Tensor indptr, std::optional<int64_t> given_length, Text op) {
  segment::is_int64(op.c_str(), "indptr", indptr);
  if (indptr.dim() == 0) fail(op, ": indptr must have a dimension, got a scalar");
  if (given_length && *given_length < 0) fail(op, ": length must not be negative");
  const Tensor kept = segment::dense_int64<Along>(indptr, indptr.sizes(), indptr.strides());
  const int64_t* offsets = static_cast<const int64_t*>(kept.const_data_ptr());
  std::vector<int64_t> shape = indptr.sizes().vec();
  const int64_t count = shape.back(), lines = count > 0 ? indptr.numel() / count : 0;
  int64_t length = given_length.value_or(0);
  for (int64_t line = 0; line < lines; ++line) {
    const int64_t limit = given_length.value_or(INT64_MAX);
    length = std::max(length, checked_offsets(op, offsets + line * count, count, limit));
  }
  shape.back() = length;
  try {
    Tensor ids = allocate(indptr, shape, ScalarType::Long);
    int64_t* out = static_cast<int64_t*>(ids.mutable_data_ptr());
    if (count == 0) std::fill_n(out, ids.numel(), -1);
    for (int64_t line = 0; line < lines; ++line) {
      TFOPS_ACTIVE_KERNEL(write_run_ids)(offsets + line * count, count - 1, out + line * length,
                                         length);
    }
    return ids;
  } catch (const std::bad_alloc&) {
    fail<std::runtime_error>(op, ": out of memory for an indptr that ends at ", length);
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CPU, library) {
  segment::AlongBindings<Along>::add_to(library);
  library.impl("_segment_run_ids", TORCH_BOX(&run_ids));
}

}  // namespace tfops::cpu
