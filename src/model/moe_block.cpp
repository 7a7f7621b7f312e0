#include "model/moe_block.h"

#include <algorithm>

namespace gatefuse::model {
namespace {

std::vector<Tensor*> views_of(MoeBlock& block) {
  MoeWeights& weights = block.weights;
  GateUp& pair = weights.experts.gate_up;
  SharedExpert& shared = weights.shared;
  std::vector views{&weights.router,
                    &weights.router_bias,
                    &weights.routing.bias,
                    &pair.gate,
                    &pair.up,
                    &pair.gate_bias,
                    &pair.up_bias,
                    &weights.experts.down,
                    &weights.experts.down_bias,
                    &shared.gate,
                    &shared.up,
                    &shared.down,
                    &shared.router,
                    &block.norm_weight};
  std::erase_if(views, [](const Tensor* view) { return view->empty(); });
  return views;
}

const std::byte* begin_of(const Tensor* view) { return view->at() + extent(*view).begin; }
const std::byte* end_of(const Tensor* view) { return view->at() + extent(*view).end; }

}  // namespace

size_t MoeBlock::bytes() const {
  MoeBlock copy = *this;
  size_t sum = 0;
  for (const Tensor* view : views_of(copy)) sum += view->bytes();
  return sum;
}

PlacedBlock place(const MoeBlock& block, Device& device) {
  PlacedBlock placed{block};
  if (device.info().host_memory) return placed;
  constexpr std::less<> before;
  std::vector<Tensor*> views = views_of(placed);
  std::sort(views.begin(), views.end(),
            [&](auto* first, auto* second) { return before(begin_of(first), begin_of(second)); });
  // Views that interleave, as the halves of a merged bank do, share one upload.
  for (size_t first = 0, next = 1; first < views.size(); first = next++) {
    const std::byte* begin = begin_of(views[first]);
    const std::byte* end = end_of(views[first]);
    for (; next < views.size() && before(begin_of(views[next]), end); ++next) {
      end = std::max(end, end_of(views[next]), before);
    }
    auto* copy = static_cast<std::byte*>(placed.memory.emplace_back(device.allocate(end - begin)).get());
    device.upload(copy, begin, end - begin, nullptr);
    for (Tensor* view : std::span(views).subspan(first, next - first))
      view->data = copy + (view->at() - begin);
  }
  return placed;
}

}  // namespace gatefuse::model
