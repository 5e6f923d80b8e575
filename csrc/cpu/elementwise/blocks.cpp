// Threads take ranges of the output, and go through them in blocks. Where an operand's part of a
// block is not adjacent in memory, it is gathered in the L1 cache, so that one loop serves any
// strides, and an operand that vmap repeats is never copied whole.
#include <bit>

#include "cpu/elementwise/kernels.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace tfops::cpu {
namespace {

constexpr int64_t kBlockBytes = 8 << 10;

template <size_t kBytes>
class Reader {
 public:
  using Element =
      std::tuple_element_t<std::countr_zero(kBytes), std::tuple<uint8_t, uint16_t, uint32_t,
                                                                uint64_t, std::array<uint64_t, 2>>>;
  static constexpr int64_t kBlock = kBlockBytes / kBytes;

  explicit Reader(const Operand& operand) : operand_(operand) {}

  // The elements that belong to the output's from `start`.
  const Element* read(int64_t start, int64_t count) {
    const auto [size, stride] = operand_.dims[0];
    const Element* data = static_cast<const Element*>(operand_.data);
    const int64_t column = start % size;
    if (stride == 1 && column + count <= size) return data + operand_.offset(start);

    const auto [rows, row_stride] = operand_.rank > 1 ? operand_.dims[1] : Operand::Dim{1, 0};
    int64_t done = std::min(size - column, count);
    copy_rows(data + operand_.offset(start), 1, 0, done, buffer_);
    // Finding a row takes divisions, so take together all that are evenly spaced.
    while (done < count) {
      const int64_t width = std::min(size, count - done), row = (start + done) / size % rows;
      const int64_t taken = std::min((count - done) / width, rows - row);
      copy_rows(data + operand_.offset(start + done), taken, row_stride, width, buffer_ + done);
      done += taken * width;
    }
    return buffer_;
  }

 private:
  void copy_rows(const Element* source, int64_t rows, int64_t row_stride, int64_t width,
                 Element* target) const {
    const int64_t stride = operand_.dims[0].stride, distinct = row_stride == 0 ? 1 : rows;
    if (width * kBytes < kCacheLine / 2) {  // the longer loop goes inside
      for (int64_t column = 0; column < width; ++column) {
        for (int64_t row = 0; row < distinct; ++row) {
          target[row * width + column] = source[row * row_stride + column * stride];
        }
      }
    } else {
      for (int64_t row = 0; row < distinct; ++row) {
        copy_row(source + row * row_stride, stride, width, target + row * width);
      }
    }
    for (int64_t done = distinct * width; done < rows * width; done *= 2) {
      std::copy_n(target, std::min(done, rows * width - done), target + done);
    }
  }

  static void copy_row(const Element* source, int64_t stride, int64_t count, Element* target) {
    if (stride == 0) {
      std::fill_n(target, count, *source);
    } else if (stride == 1) {
      std::copy_n(source, count, target);
    } else {
      for (int64_t index = 0; index < count; ++index) target[index] = source[index * stride];
    }
  }

  const Operand& operand_;
  alignas(kCacheLine) Element buffer_[kBlock];
};

template <size_t kBytes>
void run_blocks(const GradCall& call, GradLoop loop) {
  constexpr int64_t kBlock = Reader<kBytes>::kBlock;
  const bool is_aligned = reinterpret_cast<uintptr_t>(call.out) % kCacheLine == 0;
  const bool streams = is_aligned && 3 * call.count * kBytes > kUsableCache;
  run_ranges(ceil_div(call.count, kBlock), kStreamingCost * 3 * kBlockBytes, [&](Range blocks) {
    Reader<kBytes> point(call.point), grad(call.grad);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const int64_t start = block * kBlock, count = std::min(kBlock, call.count - start);
      loop(static_cast<std::byte*>(call.out) + start * kBytes, point.read(start, count),
           grad.read(start, count), count, call.alpha, streams);
    }
  });
}

}  // namespace

void elementwise_gradient(const GradCall& call) {
  const GradLoop loop = TFOPS_ACTIVE_KERNEL(gradient_loop)(call.dtype, call.function);
  visit_dtype(call.dtype, call.op, [&]<class T>() { run_blocks<sizeof(T)>(call, loop); });
}

}  // namespace tfops::cpu
