#include "weights/visits.h"

#include <cstring>

#include "device/arena.h"

namespace gatefuse::weights {
namespace {

// A driver stages mapped memory with one thread, which cannot keep the bus busy.
constexpr int most_copiers = 8;
constexpr size_t piece_bytes = size_t{4} << 20;

std::vector<Transfer> lay_out(MoeBlock& block, Arena& room) {
  return relocate(block, [&](size_t bytes) { return room.take<std::byte>(static_cast<int64_t>(bytes)); });
}

}  // namespace

// A thread multiplies a weight by about three tokens in the time that a bus of 20 GB/s takes to carry it.
int64_t fewest_visit_tokens(const MoeBlock& block, int threads) {
  constexpr int64_t tokens_a_thread = 3;
  return divide_up(tokens_a_thread * threads * block.weights.experts.count(), block.weights.routing.top_k);
}

size_t visit_bytes(const MoeBlock& block) {
  MoeBlock copy = block;
  Arena room;
  lay_out(copy, room);
  return room.bytes();
}

Visits::Visits(Device& device, size_t bytes, int threads)
    : device_(device),
      room_(device.allocate(bytes)),
      copiers_(std::min(threads, most_copiers)),
      staging_(device.allocate_staging(copiers_.threads() * piece_bytes)) {}

MoeBlock Visits::bring(MoeBlock block, void* stream) {
  Arena room(room_.get());
  std::vector<Transfer> pieces;
  for (const auto& [to, from, bytes] : lay_out(block, room)) {
    for (size_t done = 0; done < bytes; done += piece_bytes)
      pieces.push_back({to + done, from + done, std::min(piece_bytes, bytes - done)});
  }
  std::atomic<size_t> next = 0;
  std::vector<std::exception_ptr> errors(copiers_.threads());
  Team(copiers_).for_ranges(copiers_.threads(), 1, [&](int64_t copier, int64_t /*end*/) {
    std::byte* staged = static_cast<std::byte*>(staging_.get()) + copier * piece_bytes;
    try {
      for (size_t index = next++; index < pieces.size(); index = next++) {
        const Transfer& piece = pieces[index];
        std::memcpy(staged, piece.from, piece.bytes);
        device_.upload(piece.to, staged, piece.bytes, stream);
      }
    } catch (...) {
      errors[copier] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
  return block;
}

}  // namespace gatefuse::weights
