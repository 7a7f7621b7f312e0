// Saved states hold these values, so the rule of a version never changes.
#include "state/checksum.h"
#include "state/saved_state.h"

namespace gatefuse::state {
namespace {

constexpr uint64_t sample_bytes = 256;

uint64_t checksum_of(std::string_view name) { return checksum(std::as_bytes(std::span(name))); }

// Reading all weights would take seconds. Training, merging or quantizing changes all of a matrix that it
// touches, so the start and the end of each will do, and each expert counts as a matrix.
uint64_t add_samples(const gguf::TensorInfo& tensor, uint64_t sum) {
  const std::span<const int64_t> shape = tensor.shape();
  const uint64_t matrices = shape.size() > 2 ? std::max<int64_t>(shape[0], 1) : 1;
  const uint64_t matrix_bytes = tensor.bytes.value_or(0) / matrices;
  const uint64_t size = shape.size() == 1 ? matrix_bytes : std::min(matrix_bytes, sample_bytes);
  for (uint64_t matrix = 0; size != 0 && matrix < matrices; ++matrix) {
    const std::span bytes(tensor.data + matrix * matrix_bytes, matrix_bytes);
    sum = checksum(bytes.last(size), checksum(bytes.first(size), sum));
  }
  return checksum(std::as_bytes(shape), sum + static_cast<uint64_t>(tensor.type));
}

}  // namespace

// Sums, so that the order of the tensors and keys does not matter.
Fingerprints::Fingerprints(const gguf::File& file) {
  for (const gguf::TensorInfo& tensor : file.tensors()) {
    const uint64_t name = checksum_of(tensor.name);
    first_version += checksum({tensor.data, std::min(tensor.bytes.value_or(0), sample_bytes)}, name);
    current += add_samples(tensor, name);
  }
  for (const std::string_view key :
       file.keys_with(join_text(file.text("general.architecture").value_or(""), ".")))
    current += checksum(file.find_value(key)->bytes(), checksum_of(key));
}

}  // namespace gatefuse::state
