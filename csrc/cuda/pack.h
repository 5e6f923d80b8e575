// Adjacent elements that one thread moves in one access, of up to 16 bytes.
#pragma once

#include <algorithm>
#include <cstring>

#include "common/dtypes.h"

namespace tfops::cuda {

constexpr size_t kAccessBytes = 16;

template <class T, int kSize>
struct alignas(std::min(kAccessBytes, sizeof(T) * kSize)) Pack {
  T elements[kSize];

  __device__ __forceinline__ T& operator[](int index) { return elements[index]; }
  __device__ __forceinline__ const T& operator[](int index) const { return elements[index]; }
};

// The pack of element(0), element(1) and so on.
template <class T, int kSize, class Element>
__device__ __forceinline__ Pack<T, kSize> make_pack(const Element& element) {
  Pack<T, kSize> pack;
#pragma unroll
  for (int index = 0; index < kSize; ++index) pack[index] = element(index);
  return pack;
}

template <int kSize, class T>
__device__ __forceinline__ Pack<T, kSize> load(const T* address) {
  return *reinterpret_cast<const Pack<T, kSize>*>(address);
}

// The compiler splits some plain assignments into a store for each element, but never __stwb.
template <int kSize, class T>
__device__ __forceinline__ void store(T* address, const Pack<T, kSize>& pack) {
  if constexpr (kSize > 1 && (sizeof(pack) == 8 || sizeof(pack) == 16)) {
    std::conditional_t<sizeof(pack) == 8, uint2, uint4> bits;
    memcpy(&bits, &pack, sizeof(pack));
    __stwb(reinterpret_cast<decltype(bits)*>(address), bits);
  } else {
    *reinterpret_cast<Pack<T, kSize>*>(address) = pack;
  }
}

// Calls visit.template operator()<kSize>() with the largest size for which fits(size) holds, to
// read T and compute in Value. Each size is a kernel to compile, so few are tried.
template <class T, class Value, class Fits, class Visit>
void visit_pack_size(const Fits& fits, const Visit& visit) {
  constexpr int kLargest = std::min({kAccessBytes / sizeof(T), 32 / sizeof(Value), size_t{8}});
  if constexpr (kLargest > 1) {
    if (fits(kLargest)) return visit.template operator()<kLargest>();
  }
  if constexpr (kLargest > 4 && kIsHalf<T>) {
    if (fits(4)) return visit.template operator()<4>();
  }
  visit.template operator()<1>();
}

}  // namespace tfops::cuda
