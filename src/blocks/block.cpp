#include "blocks/block.h"

namespace gatefuse::blocks {

Projection Layer::projection(const std::string& name, int64_t rows, int64_t columns) {
  const Tensor weight = reader.packed(name + ".weight", {rows, columns});
  return {weight, reader.floats(name + ".bias", {weight.shape[0]}, weights::Need::optional),
          reader.scales(name)};
}

weights::Id<Tensor> Layer::floats(const std::string& name, Checker::Shape shape) {
  return weights.add(reader.floats(name, shape, weights::Need::required));
}

void Layer::require_head_size(const char* key, int64_t size, int step, int most) const {
  if (size <= 0 || size % step != 0 || size > most) {
    reader.refuse_key(key, join_text(": expected heads whose size is a multiple of ", step, " up to ", most,
                                     ", got ", size));
  }
}

void Layer::require_groups(const char* key, int64_t groups, int64_t heads) const {
  if (heads % groups != 0)
    reader.refuse_key(key, join_text(": expected a divisor of the ", heads, " heads, got ", groups));
}

Type head_type_for(const DeviceInfo& device, const Arithmetic& arithmetic, int tokens) {
  const bool may_round = arithmetic.precision == Precision::fast && !arithmetic.batch_invariant;
  return may_round && !device.host_memory && tokens >= fewest_tokens_in_halves ? Type::f16 : Type::f32;
}

}  // namespace gatefuse::blocks
