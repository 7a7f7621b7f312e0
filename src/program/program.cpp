#include "program/program.h"

#include <algorithm>

#include "device/arena.h"

namespace gatefuse::program {

Tensor Program::value(int64_t rows, int64_t columns, Type type) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): there may be no memory
  const Tensor tensor = Tensor::dense(reinterpret_cast<void*>(start_ + used_), type, {rows, columns});
  used_ += round_up(static_cast<size_t>(tensor.bytes()), Arena::alignment);
  peak_ = std::max(peak_, used_);
  return tensor;
}

void Program::add_on_host(const MoeLayer& layer) {
  for (auto earlier = segments_.rbegin(); earlier != segments_.rend(); ++earlier) {
    std::optional<MoeLayer>& last = earlier->on_host;
    if (!last) continue;
    if (last->x.shape[0] == layer.x.shape[0]) last->next_index = layer.index;
    break;
  }
  segments_.back().on_host = layer;
  segments_.emplace_back();
}

void Program::add_on_host(Lookup lookup) {
  segments_.back().lookup = std::move(lookup);
  segments_.emplace_back();
}

std::vector<Operation> Program::operations() const {
  std::vector<Operation> all;
  for (const auto& [operations, on_host, lookup] : segments_) {
    all.insert(all.end(), operations.begin(), operations.end());
    if (on_host) all.emplace_back(*on_host);
  }
  return all;
}

}  // namespace gatefuse::program
