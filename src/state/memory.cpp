#include "state/memory.h"

#include <algorithm>
#include <cmath>

#include "base/portable.h"

namespace gatefuse::state {
namespace {

constexpr int angles_at_once = 64;

std::vector<float> angles_of(const Rotation& rotation, int first, int end) {
  const size_t pairs = rotation.frequencies.size();
  std::vector<float> table(2 * pairs * (end - first));
  for (int position = first; position < end; ++position) {
    float* row = &table[2 * pairs * (position - first)];
    for (size_t pair = 0; pair < pairs; ++pair) {
      const double angle = position * rotation.frequencies[pair];
      row[pair] = static_cast<float>(rotation.magnitude * std::cos(angle));
      row[pairs + pair] = static_cast<float>(rotation.magnitude * std::sin(angle));
    }
  }
  return table;
}

}  // namespace

Memory::Memory(const Layout& layout, const Sizes& sizes, const Allocate& allocate, std::set<size_t> elsewhere)
    : layout_(layout), context_(sizes.context), elsewhere_(std::move(elsewhere)) {
  const auto placed = [&](Tensor tensor) {
    tensor.data = allocate(tensor.bytes());
    return tensor;
  };
  for (const Part& part : layout.parts) {
    const Tensor shape = shape_of(layout, part, sizes);
    parts_.push_back(holds({parts_.size()}) ? placed(shape) : shape);
  }
  const Tensor table =
      Tensor::dense(nullptr, Type::i32, {sizes.sequences, divide_up(sizes.context, sizes.page_tokens)});
  for (const PoolKind& pool : layout.pools) tables_.push_back(pool.is_recurrent ? Tensor{} : placed(table));
  for (const Rotation& rotation : layout.rotations)
    angles_.push_back(
        placed(Tensor::dense(nullptr, Type::f32, {sizes.context, 2, std::ssize(rotation.frequencies)})));
  counters_ = placed(Tensor::dense(nullptr, Type::i32, {sizes.sequences * layout.counters}));
}

Tensor Memory::page_table(PartId id, int tokens) const {
  const int64_t pages = divide_up(int64_t{std::min(tokens, context_)}, parts_[id.index].shape[1]);
  return tables_[layout_.parts[id.index].pool].slice(1, 0, pages);
}

void Memory::apply(const Changes& changes, Device& device, void* stream, program::Uploads& uploads) {
  for (const auto& [pool, to, from] : changes.copies) {
    std::vector<Copy> copies;
    for (size_t index = 0; index < parts_.size(); ++index) {
      const Tensor& part = parts_[index];
      if (layout_.parts[index].pool == pool && holds({index}))
        copies.push_back({part.at(to), part.at(from), static_cast<size_t>(part.strides[0])});
    }
    device.queue_copies(Direction::within, copies, stream);
  }
  for (const auto& [pool, slot, first, pages] : changes.tables)
    uploads.add(tables_[pool].at(slot) + first * sizeof(int32_t), pages);
  extend_angles(changes.longest, uploads);
}

void Memory::extend_angles(int length, program::Uploads& uploads) {
  if (length <= known_angles_) return;
  const int end = std::min(round_up(length, angles_at_once), context_);
  for (size_t index = 0; index < angles_.size(); ++index)
    uploads.add(angles_[index].at(known_angles_), angles_of(layout_.rotations[index], known_angles_, end));
  known_angles_ = end;
}

}  // namespace gatefuse::state
