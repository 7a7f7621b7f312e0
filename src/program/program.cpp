#include "program/program.h"

#include <algorithm>

#include "device/arena.h"

namespace gatefuse::program {

Tensor Program::value(int64_t rows, int64_t columns, Type type) {
  Tensor tensor = Tensor::dense(nullptr, type, {rows, columns});
  used_ += round_up(static_cast<size_t>(tensor.bytes()), Arena::alignment);
  peak_ = std::max(peak_, used_);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): there may be no memory
  tensor.data = reinterpret_cast<void*>(end_ - used_);
  return tensor;
}

void Program::add(const Operation& operation) {
  segments_.back().operations.push_back(operation);
  used_at_.push_back(used_);
}

void Program::add_on_host(const MoeLayer& layer) {
  for (auto earlier = segments_.rbegin(); earlier != segments_.rend(); ++earlier) {
    std::optional<MoeLayer>& last = earlier->on_host;
    if (!last) continue;
    if (last->x.shape[0] == layer.x.shape[0]) last->next_index = layer.index;
    break;
  }
  segments_.back().on_host = layer;
  used_at_.push_back(used_);
  segments_.emplace_back();
}

void Program::add_on_host(Lookup lookup) {
  segments_.back().lookup = std::move(lookup);
  segments_.emplace_back();
}

std::vector<Segment> Program::take_segments() {
  used_at_.clear();
  return std::exchange(segments_, std::vector<Segment>(1));
}

size_t Program::scratch_bytes(const std::function<size_t(const Operation&)>& workspace_of) const {
  size_t bytes = peak_;
  auto used = used_at_.begin();
  for (const Operation& operation : operations()) bytes = std::max(bytes, *used++ + workspace_of(operation));
  return bytes;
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
