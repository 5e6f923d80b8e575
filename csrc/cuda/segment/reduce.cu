// The reductions.
#include "cuda/segment/kernels.h"
#include "cuda/segment/reduce.h"

namespace tfops::cuda {
namespace {

template <class Reducer, class In, class Out>
void reduce(Queue& queue, Groups& groups, const SegmentCall& call) {
  reduce_unsorted<Reducer>(queue, call, groups, make_terms(Unchanged{}, ByRow<In>{call.values}),
                           IntoResult<Reducer, In, Out>(call));
}

}  // namespace

void segment_reduce_by(Queue& queue, Groups& groups, SegmentCall call) {
  visit_reducer(call, [&]<class Reducer, class In, class Out>() {
    reduce<Reducer, In, Out>(queue, groups, call);
  });
}

void segment_reduce(SegmentCall call) {
  visit_reducer(call, [&]<class Reducer, class In, class Out>() {
    Queue queue(call.op, call.device_index);
    Groups groups{};
    if (call.gather.is_used || call.grouping.ends || !suits_atomics<Reducer>(call)) {
      if (call.ids.rows <= TFOPS_MOST_SMALL_ROWS) {
        queue.expect_scratch(small_groups_bytes(call) +
                             most_node_elements(call) * sizeof(typename Reducer::Value));
      }
      groups = group_values(queue, call, sizeof(In));
    }
    reduce<Reducer, In, Out>(queue, groups, call);
  });
}

void segment_add_runs(SegmentCall call) {
  Queue queue(call.op, call.device_index);
  Groups groups{.ends = {call.grouping.ends, true}, .form = Groups::kOffsets};
  segment_reduce_by(queue, groups, call);
}

}  // namespace tfops::cuda
