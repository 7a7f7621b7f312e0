#include "state/saved_state.h"

#include <cstring>
#include <numeric>

#include "backends/devices.h"
#include "state/checksum.h"

namespace gatefuse::state {
namespace {

constexpr std::array<char, 4> state_magic{'G', 'F', 'S', 'Q'};
constexpr uint32_t current_version = 2;

struct Header {
  std::array<char, 4> magic = state_magic;
  uint32_t version = current_version;
  uint64_t fingerprint = 0;
  uint64_t length = 0;
  uint64_t sum = 0;  // of what follows it, starting from the length
  // Version 1 ends here, and is always F16.
  int64_t kv_type = static_cast<int64_t>(Type::f16);
};
constexpr size_t first_header_bytes = offsetof(Header, kv_type);

// A part of one sequence, as it is saved.
Tensor saved_shape(const Layout& layout, const Part& part, int64_t length, Type kv_type) {
  if (layout.pools[part.pool].is_recurrent) return Tensor::dense(nullptr, Type::f32, part.shape);
  return Tensor::dense(nullptr, kv_type, {length, part.shape[0], part.shape[1]});
}

size_t body_bytes(const Layout& layout, int64_t length, Type kv_type) {
  size_t bytes = 0;
  for (const Part& part : layout.parts)
    bytes += length == 0 ? 0 : saved_shape(layout, part, length, kv_type).bytes();
  return bytes;
}

bool can_hold(const Layout& layout, int64_t kv_type) {
  const auto suits_blocks = [&](const Part& part) {
    return layout.pools[part.pool].is_recurrent || part.shape[1] % type_info(Type::q8_0).block_values == 0;
  };
  return kv_type == static_cast<int64_t>(Type::f16) ||
         (kv_type == static_cast<int64_t>(Type::q8_0) && std::ranges::all_of(layout.parts, suits_blocks));
}

// Calls copy(address on the device, offset, bytes) for each run of neighbouring items.
template <class Copier>
void for_runs(const Tensor& part, std::span<const int32_t> items, int64_t bytes, const Copier& copy) {
  for (int64_t first = 0, next = 1; first < std::ssize(items); first = next++) {
    while (next < std::ssize(items) && items[next] == items[next - 1] + 1) ++next;
    const int64_t offset = first * part.strides[0];
    copy(part.at(items[first]), offset, std::min(next * part.strides[0], bytes) - offset);
  }
}

// Rounds [length, heads, size] as a cache of the other type would.
std::vector<std::byte> converted(const Tensor& saved, Type type, Device& cpu) {
  const auto run = [&](const Operation& operation) {
    std::vector<std::byte> workspace(cpu.plan(operation).workspace_bytes);
    cpu.run(operation, {nullptr, workspace.data(), workspace.size()});
  };
  const auto [length, heads, size, unused] = saved.shape;
  std::vector<float> values(length * heads * size);
  const Tensor decoded = Tensor::dense(values.data(), Type::f32, {length, heads, size});
  run(Dequantize{saved, decoded});

  // The operator fills two caches, of which one is wanted.
  const int64_t bytes = length * heads * row_bytes(type, size);
  std::vector<std::byte> caches(2 * bytes);
  const Tensor both = Tensor::dense(caches.data(), type, {2, length, heads, size});
  const std::vector<int32_t> slots(length);
  std::vector<int32_t> positions(length);
  std::iota(positions.begin(), positions.end(), 0);
  run(KvAppend{both.slice(0, 0, 1), both.slice(0, 1, 1), decoded, decoded,
               Tensor::dense(slots.data(), Type::i32, {length}),
               Tensor::dense(positions.data(), Type::i32, {length})});
  caches.resize(bytes);
  return caches;
}

}  // namespace

size_t SavedStates::bytes(int slot) const {
  return sizeof(Header) + body_bytes(layout, sequences.length(slot), sizes.kv_type);
}

void SavedStates::save(int slot, std::span<std::byte> bytes) const {
  const size_t needed = this->bytes(slot);
  if (bytes.size() < needed)
    fail(Status::invalid_argument, "state: expected room for ", needed, " bytes, got ", bytes.size());
  const int length = sequences.length(slot);
  std::byte* next = bytes.data() + sizeof(Header);
  for (size_t index = 0; length != 0 && index < layout.parts.size(); ++index) {
    const Part& part = layout.parts[index];
    const int64_t size = saved_shape(layout, part, length, sizes.kv_type).bytes();
    const PlacedPart& source = parts[index];
    for_runs(source.memory, sequences.items(slot, part.pool), size,
             [&](const void* from, int64_t offset, int64_t count) {
               source.device->download(next + offset, from, count, source.stream);
             });
    next += size;
  }
  Header header{.fingerprint = fingerprints.current,
                .length = static_cast<uint64_t>(length),
                .kv_type = static_cast<int64_t>(sizes.kv_type)};
  std::memcpy(bytes.data(), &header, sizeof(header));
  header.sum = checksum(bytes.first(needed).subspan(first_header_bytes), header.length);
  std::memcpy(bytes.data(), &header, sizeof(header));
}

void SavedStates::restore(int slot, std::span<const std::byte> bytes) {
  Header header{.magic = {}};
  if (bytes.size() >= first_header_bytes)
    std::memcpy(static_cast<void*>(&header), bytes.data(), first_header_bytes);
  if (header.magic != state_magic)
    fail(Status::bad_file, "state: these ", bytes.size(), " bytes are no saved sequence");
  if (header.version != 1 && header.version != current_version)
    fail(Status::unsupported, "state: expected format 1 or ", current_version, ", got ", header.version);
  const size_t header_bytes = header.version == 1 ? first_header_bytes : sizeof(Header);
  std::memcpy(static_cast<void*>(&header), bytes.data(), std::min(header_bytes, bytes.size()));
  if (header.fingerprint != (header.version == 1 ? fingerprints.first_version : fingerprints.current))
    fail(Status::invalid_argument,
         "state: it was saved from a model with other weights or settings; feed the text again");
  if (header.length > static_cast<uint64_t>(sizes.context)) {
    fail(Status::invalid_argument, "state: expected at most the context's ", sizes.context, " tokens, got ",
         header.length, "; load the model with a larger context");
  }
  if (!can_hold(layout, header.kv_type))
    fail(Status::bad_file, "state: it is damaged, since its cache has the type ", header.kv_type,
         "; feed the text again");
  const auto length = static_cast<int>(header.length);
  const auto kv_type = static_cast<Type>(header.kv_type);
  if (const size_t expected = header_bytes + body_bytes(layout, length, kv_type); bytes.size() != expected)
    fail(Status::bad_file, "state: expected ", expected, " bytes, got ", bytes.size());
  if (checksum(bytes.subspan(first_header_bytes), header.length) != header.sum)
    fail(Status::bad_file, "state: it is damaged, since its checksum does not match; feed the text again");

  const std::unique_ptr<Device> cpu = kv_type != sizes.kv_type ? open_device("cpu", {1}) : nullptr;
  sequences.truncate(slot, 0);
  if (!sequences.grow(slot, length)) fail(Status::internal, "state: the cache has no room for it");
  try {
    const std::byte* next = bytes.data() + header_bytes;
    for (size_t index = 0; length != 0 && index < layout.parts.size(); ++index) {
      const Part& part = layout.parts[index];
      const PlacedPart& target = parts[index];
      Tensor saved = saved_shape(layout, part, length, kv_type);
      // A copy, since the caller's bytes may lie at any alignment.
      std::vector<std::byte> own(next, next + saved.bytes());
      next += own.size();
      saved.data = own.data();
      if (saved.type != target.memory.type) own = converted(saved, target.memory.type, *cpu);
      for_runs(target.memory, sequences.items(slot, part.pool), std::ssize(own),
               [&](void* to, int64_t offset, int64_t count) {
                 target.device->upload(to, &own[offset], count, target.stream);
               });
    }
  } catch (...) {
    sequences.truncate(slot, 0);
    throw;
  }
}

}  // namespace gatefuse::state
