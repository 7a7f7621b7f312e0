#include "state/layout.h"

#include <algorithm>

namespace gatefuse::state {

PartId Layout::add(PoolKind kind, std::vector<int64_t> shape) {
  const auto pool = static_cast<size_t>(std::ranges::find(pools, kind) - pools.begin());
  if (pool == pools.size()) pools.push_back(kind);
  parts.push_back({pool, std::move(shape)});
  return {parts.size() - 1};
}

RotationId Layout::add(Rotation rotation) {
  const auto index = static_cast<size_t>(std::ranges::find(rotations, rotation) - rotations.begin());
  if (index == rotations.size()) rotations.push_back(std::move(rotation));
  return {index};
}

bool Layout::is_recurrent() const { return std::ranges::any_of(pools, &PoolKind::is_recurrent); }

Tensor shape_of(const Layout& layout, const Part& part, const Sizes& sizes) {
  const bool is_recurrent = layout.pools[part.pool].is_recurrent;
  std::vector<int64_t> shape{sizes.items[part.pool]};
  if (!is_recurrent) shape.push_back(sizes.page_tokens);
  shape.insert(shape.end(), part.shape.begin(), part.shape.end());
  return Tensor::dense(nullptr, is_recurrent ? Type::f32 : sizes.kv_type, shape);
}

}  // namespace gatefuse::state
