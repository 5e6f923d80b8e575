// The primitives of formula.h as torch sees them, for any device.
#pragma once

#include "common/segment/formula.h"
#include "common/segment/gather_bindings.h"

namespace tfops::segment {

template <class Device>
class FormulaBindings : GatherBindings<Device> {
 public:
  template <class Library>
  static void add_to(Library& library) {
    library.impl("_segment_formula", TORCH_BOX(&evaluate));
    library.impl("_segment_gather_winners", TORCH_BOX(&winners));
  }

 private:
  using Base = GatherBindings<Device>;
  using Optional = std::optional<Tensor>;

  static Tensor evaluate(Optional index_factor, Optional id_factor, Optional edge_factor,
                         Optional index_term, Optional id_term, Optional edge_term, Optional scale,
                         bool scales_id_term, Text function, double slope, bool by_edge,
                         int64_t heads, int64_t width, int64_t num_segments, Optional indices,
                         Tensor ids, Optional order, Optional ends, Optional /* back_order */,
                         Optional /* back_ends */, Text op) {
    const auto operands = {&index_factor, &index_term,  &id_factor,
                           &id_term,      &edge_factor, &edge_term};
    const auto first = std::ranges::find_if(operands, &Optional::has_value);
    if (first == operands.end()) fail(op, ": a formula needs an operand");
    const Tensor like = ***first;
    SegmentCall call = describe(op.c_str(), Reduction::kSum, "data", like, ids);
    if (call.dtype != ScalarType::Float && call.dtype != ScalarType::Double) {
      fail(op, ": a formula takes float32 or float64, got ", dtype_name(call.dtype));
    }
    set_num_segments(call, num_segments);
    Base::set_grouping(call, order, ends, like);
    Base::check_limit(call, "ids", call.ids.rows);
    Base::check_limit(call, "segments", num_segments);
    if (index_factor || index_term) {
      if (!indices) fail(op, ": an operand that is read by index needs indices");
      Base::set_indices(call, *indices, like);
    }
    if (heads < 0 || width < 0) fail(op, ": sizes must not be negative, got ", heads, ", ", width);
    if (scale && !(scales_id_term ? id_term : index_term)) fail(op, ": a scale needs its term");

    Formula formula{.function = parse_function(function),
                    .slope = slope,
                    .whole = {heads, width},
                    .result = {heads, width},
                    .by_edge = by_edge};
    const auto add = [&](std::vector<FormulaOperand>& list, Optional& tensor, Side side) {
      if (tensor) list.push_back(describe_operand(call, *tensor, side, like, formula.whole));
    };
    if (scales_id_term) add(formula.terms, id_term, Side::kId);
    add(formula.terms, index_term, Side::kIndex);
    if (!scales_id_term) add(formula.terms, id_term, Side::kId);
    add(formula.terms, edge_term, Side::kEdge);
    add(formula.scales, scale, Side::kEdge);
    add(formula.factors, index_factor, Side::kIndex);
    add(formula.factors, id_factor, Side::kId);
    add(formula.factors, edge_factor, Side::kEdge);
    if (formula.terms.empty() != (formula.function == Function::kOne)) {
      fail(op, ": terms and a function need each other");
    }

    return within_memory(call, like, [&] {
      if (double(formula.whole.heads) * formula.whole.width > 0x1p40) throw std::bad_alloc();
      Tensor out = Device::allocate(like, {by_edge ? call.ids.rows : num_segments, heads, width},
                                    call.dtype);
      call.out = out.mutable_data_ptr();
      call.width = call.whole_width = heads * width;
      if (num_segments > 0 && formula.whole.size() > 0) {
        Device::formula(call, formula);
      } else {
        Device::check_ids(call);
        if (out.numel() > 0) torch::stable::zero_(out);
      }
      return out;
    });
  }

  static Tensor winners(Tensor data, Optional weights, Tensor best, Optional indices, Tensor ids,
                        Optional order, Optional ends, Text op) {
    SegmentCall call = describe(op.c_str(), Reduction::kMax, "data", data, ids);
    set_num_segments(call, best.dim() > 0 ? best.size(0) : 0);
    check_like(call.op, "best", best, with_rows(data, call.ids.num_segments), "data", data);
    Base::set_grouping(call, order, ends, data);
    indices ? Base::set_indices(call, *indices, data) : check_row_count(call, "data", data);
    if (weights && Base::weight_dtype(call) != call.dtype) {
      fail(op, ": weights need float32 or float64 data, got ", dtype_name(call.dtype));
    }
    return within_memory(call, data, [&] {
      Base::set_heads(call, weights && weights->dim() == 2 ? weights->size(1) : 1, data);
      if (weights) call.gather.weights = Base::dense_weights(call, weights, data);
      call.values = Base::dense_matrix(data);
      call.result = Base::dense_matrix(best);
      Tensor out = Device::allocate(data, best.sizes(), ScalarType::Long);
      call.out = out.mutable_data_ptr();
      out.numel() > 0 ? Device::gather_winners(call) : Device::check_ids(call);
      return out;
    });
  }

  static Function parse_function(std::string_view name) {
    static constexpr std::array<std::string_view, 5> kNames = {"one", "exp", "half_square",
                                                               "rectifier", "step"};
    const auto found = std::ranges::find(kNames, name);
    if (found == kNames.end()) fail("a formula has no function '", name, "'");
    return static_cast<Function>(found - kNames.begin());
  }

  // Widens `whole` to take in the tensor, which becomes a copy if a head's elements are apart.
  static FormulaOperand describe_operand(const SegmentCall& call, Tensor& tensor, Side side,
                                         const Tensor& like, HeadShape& whole) {
    const int64_t rows = side == Side::kIndex ? call.gather.indices.num_segments
                         : side == Side::kId  ? call.ids.num_segments
                                              : call.ids.rows;
    if (tensor.dim() != 3) {
      fail(call.op, ": an operand must be 3-D, got shape ", shape_text(tensor.sizes()));
    }
    const int64_t heads = tensor.size(1), width = tensor.size(2);
    if (whole.heads == 1) whole.heads = heads;
    if (whole.width == 1) whole.width = width;
    check_like(call.op, "an operand", tensor,
               {rows, heads == 1 ? 1 : whole.heads, width == 1 ? 1 : whole.width}, "data", like);
    if (width > 1 && tensor.stride(2) > 1) tensor = Device::contiguous(tensor);
    return {tensor.const_data_ptr(),
            side,
            rows,
            tensor.stride(0),
            heads == 1 ? 0 : tensor.stride(1),
            width == 1 || tensor.stride(2) == 0};
  }
};

}  // namespace tfops::segment
