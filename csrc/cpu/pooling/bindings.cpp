#include "common/pooling/bindings.h"
#include "cpu/pooling/kernels.h"
#include "cpu/tensors.h"

namespace tfops::cpu {
namespace {

struct Cpu {
  static constexpr auto allocate = cpu::allocate;
  static void max(const PoolCall& call) { TFOPS_ACTIVE_KERNEL(pool_max)(call); }
  static void find(const PoolCall& call) { TFOPS_ACTIVE_KERNEL(pool_find)(call); }
  static void locate(const PoolCall& call) { TFOPS_ACTIVE_KERNEL(pool_locate)(call); }
  static void gather(const PoolCall& call) { TFOPS_ACTIVE_KERNEL(pool_gather)(call); }
  static void scatter(const PoolCall& call) { TFOPS_ACTIVE_KERNEL(pool_scatter)(call); }
  static void average(const PoolCall& call) { TFOPS_ACTIVE_KERNEL(pool_average)(call); }
  static void spread(const PoolCall& call) { TFOPS_ACTIVE_KERNEL(pool_spread)(call); }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tfops, CPU, library) { PoolingBindings<Cpu>::add_to(library); }

}  // namespace tfops::cpu
