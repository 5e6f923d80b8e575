// A string argument of an op.
#pragma once

#include <torch/csrc/stable/stableivalue_conversions.h>

#include <memory>
#include <string>

namespace tfops {

// Bindings take this, never std::string: before torch 2.14, unboxing one of those leaks a copy.
struct Text : std::string {
  using std::string::string;
};

}  // namespace tfops

template <>
struct torch::stable::detail::ToImpl<tfops::Text> {
  static tfops::Text call(StableIValue value, uint64_t /* build version */, bool /* internal */) {
    const std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> owned(
        to<StringHandle>(value), &torch_delete_string);
    const char* data;
    size_t length;
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(owned.get(), &data));
    TORCH_ERROR_CODE_CHECK(torch_string_length(owned.get(), &length));
    return {data, length};
  }
};
