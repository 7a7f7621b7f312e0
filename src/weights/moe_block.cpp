#include "weights/moe_block.h"

#include <algorithm>

#include "base/file_watch.h"

namespace gatefuse::weights {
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
                    &pair.gate_scale,
                    &pair.up_scale,
                    &weights.experts.down_scale,
                    &shared.gate_scale,
                    &shared.up_scale,
                    &shared.down_scale,
                    &block.norm_weight};
  MoeFolds& folds = weights.folds;
  for (Fold* fold : {&folds.gate_up, &folds.down, &folds.shared_gate_up, &folds.shared_down})
    views.push_back(&fold->signs);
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

std::vector<Transfer> relocate(MoeBlock& block, const std::function<std::byte*(size_t bytes)>& allocate) {
  constexpr std::less<> before;
  std::vector<Tensor*> views = views_of(block);
  std::sort(views.begin(), views.end(),
            [&](auto* first, auto* second) { return before(begin_of(first), begin_of(second)); });
  std::vector<Transfer> transfers;
  for (size_t first = 0, next = 1; first < views.size(); first = next++) {
    const std::byte* begin = begin_of(views[first]);
    const std::byte* end = end_of(views[first]);
    for (; next < views.size() && before(begin_of(views[next]), end); ++next) {
      end = std::max(end, end_of(views[next]), before);
    }
    std::byte* copy = allocate(end - begin);
    transfers.push_back({copy, begin, static_cast<size_t>(end - begin)});
    for (Tensor* view : std::span(views).subspan(first, next - first))
      view->data = copy + (view->at() - begin);
  }
  return transfers;
}

PlacedBlock place(const MoeBlock& block, Device& device) {
  PlacedBlock placed{block};
  if (device.info().host_memory) return placed;
  const auto allocate = [&](size_t bytes) {
    return static_cast<std::byte*>(placed.memory.emplace_back(device.allocate(bytes)).get());
  };
  for (const auto& [to, from, bytes] : relocate(placed, allocate)) {
    device.upload(to, from, bytes, nullptr);
    check_source(from);
  }
  return placed;
}

}  // namespace gatefuse::weights
