// A sequence's state as bytes. docs/models.md defines the format, which later releases must still read.
#include <cstring>

#include "decoder/checksum.h"
#include "decoder/decoder.h"

namespace gatefuse::decoder {
namespace {

constexpr std::array<char, 4> state_magic{'G', 'F', 'S', 'Q'};
constexpr uint32_t state_version = 1;

struct Header {
  std::array<char, 4> magic = state_magic;
  uint32_t version = state_version;
  uint64_t fingerprint = 0;
  uint64_t length = 0;
  uint64_t sum = 0;  // of what follows, starting from the length
};

size_t bytes_of(const std::vector<Tensor>& views) {
  size_t bytes = sizeof(Header);
  for (const Tensor& view : views) bytes += view.bytes();
  return bytes;
}

}  // namespace

std::vector<Tensor> Decoder::state_views(int sequence, int64_t length) const {
  std::vector<Tensor> views;
  for (size_t layer = 0; length != 0 && layer < model().layers.size(); ++layer) {
    const bool is_cache = std::holds_alternative<AttentionMixer>(model().layers[layer].mixer);
    for (const Tensor& state : runner_.states()[layer]) {
      const Tensor own = state.select(0, sequence);
      views.push_back(is_cache ? own.slice(0, 0, length) : own);
    }
  }
  return views;
}

size_t Decoder::saved_bytes(int sequence) const { return bytes_of(state_views(sequence, length(sequence))); }

void Decoder::save(int sequence, std::span<std::byte> bytes) {
  const size_t needed = saved_bytes(sequence);
  if (bytes.size() < needed)
    fail(Status::invalid_argument, "state: expected room for ", needed, " bytes, got ", bytes.size());
  size_t offset = sizeof(Header);
  for (const Tensor& view : state_views(sequence, length(sequence))) {
    runner_.download(&bytes[offset], view);
    offset += view.bytes();
  }
  Header header{.fingerprint = model().fingerprint, .length = static_cast<uint64_t>(length(sequence))};
  header.sum = checksum(bytes.first(needed).subspan(sizeof(Header)), header.length);
  std::memcpy(bytes.data(), &header, sizeof(header));
}

void Decoder::restore(int sequence, std::span<const std::byte> bytes) {
  length(sequence);
  Header header{.magic = {}};
  if (bytes.size() >= sizeof(header)) std::memcpy(&header, bytes.data(), sizeof(header));
  if (header.magic != state_magic)
    fail(Status::bad_file, "state: these ", bytes.size(), " bytes are no saved sequence");
  if (header.version != state_version)
    fail(Status::unsupported, "state: expected format ", state_version, ", got ", header.version);
  if (header.fingerprint != model().fingerprint)
    fail(Status::invalid_argument,
         "state: it was saved from a model with other weights; feed the text again");
  if (header.length > static_cast<uint64_t>(capacity_.context)) {
    fail(Status::invalid_argument, "state: expected at most the context's ", capacity_.context,
         " tokens, got ", header.length, "; load the model with a larger context");
  }
  const std::vector<Tensor> views = state_views(sequence, static_cast<int64_t>(header.length));
  if (bytes.size() != bytes_of(views))
    fail(Status::bad_file, "state: expected ", bytes_of(views), " bytes, got ", bytes.size());
  if (checksum(bytes.subspan(sizeof(Header)), header.length) != header.sum)
    fail(Status::bad_file, "state: it is damaged, since its checksum does not match; feed the text again");

  lengths_[sequence] = 0;
  size_t offset = sizeof(Header);
  for (const Tensor& view : views) {
    runner_.upload(view, &bytes[offset]);
    offset += view.bytes();
  }
  lengths_[sequence] = static_cast<int>(header.length);
}

}  // namespace gatefuse::decoder
