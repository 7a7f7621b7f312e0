#include "engine/logit_reader.h"

#include <algorithm>

#include "base/far_copy.h"

namespace gatefuse::engine {

// The rows come in parts, so that the host copies one while the next is on the bus.
void LogitReader::read(std::span<const Output> outputs) {
  if (std::ranges::all_of(outputs, [](const Output& output) { return output.logits == nullptr; })) return;
  const bool is_remote = !device_.info().host_memory;
  if (is_remote && !staging_) staging_ = device_.allocate_staging(logits_.bytes());
  Tensor landed = logits_;
  if (is_remote) landed.data = staging_.get();

  const int64_t rows = std::ssize(outputs);
  const int64_t part = divide_up(rows, int64_t{4});
  // One row fits in the cache, where its reader will want it.
  const bool is_far = is_remote && rows > 1;
  const Event computed = is_far ? device_.mark(stream_) : Event();
  std::vector<Event> arrivals;
  for (int64_t first = 0; first < rows; first += part) {
    const Copy copy{landed.at(first), logits_.at(first),
                    static_cast<size_t>(std::min(part, rows - first) * logits_.row_bytes())};
    if (is_remote) device_.queue_copies(Direction::download, {&copy, 1}, stream_);
    arrivals.push_back(device_.mark(stream_));
  }
  // A part has fewer rows than there are threads, so they share out pieces of rows.
  constexpr int64_t piece_values = 16384;
  const int64_t row_pieces = divide_up(landed.columns(), piece_values);
  Team team(copiers_);
  if (is_far) {
    computed();
    copiers_.rouse();  // They wake while the first part is on the bus.
  }
  for (int64_t first = 0; first < rows; first += part) {
    arrivals[first / part]();
    team.for_ranges(std::min(part, rows - first) * row_pieces, 1, [&](int64_t begin, int64_t end) {
      for (int64_t piece = begin; piece < end; ++piece) {
        const int64_t row = first + piece / row_pieces;
        const int64_t column = piece % row_pieces * piece_values;
        if (outputs[row].logits == nullptr) continue;
        const std::span piece_logits(reinterpret_cast<const float*>(landed.at(row)) + column,
                                     std::min(piece_values, landed.columns() - column));
        if (is_far) {
          copy_far(piece_logits, outputs[row].logits + column);
        } else {
          std::ranges::copy(piece_logits, outputs[row].logits + column);
        }
      }
    });
  }
}

}  // namespace gatefuse::engine
