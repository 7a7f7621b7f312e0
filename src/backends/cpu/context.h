// What an operator runs with. Planning runs the same code without a team, up to where it would compute.
#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "backends/cpu/kernel_set.h"
#include "base/thread_pool.h"
#include "device/arena.h"
#include "device/device.h"

namespace gatefuse::cpu {

struct Context {
  const KernelSet& kernels;
  int threads;
  Arena arena;
  Team* team = nullptr;
  std::vector<StageTime>* stages = nullptr;  // only while profiling
  std::chrono::steady_clock::time_point stage_start;
  const char* kernel_name = "rows";

  bool planning() const { return team == nullptr; }

  void end_stage(const char* name) {
    if (stages == nullptr) return;
    const auto now = std::chrono::steady_clock::now();
    add_stage_time(*stages, name, std::chrono::duration<double>(now - stage_start).count());
    stage_start = now;
  }

  // Calls body(row) for each row, on as many threads as rows of that many values are worth.
  template <class Body>
  void for_rows(int64_t rows, int64_t values, const Body& body) const {
    constexpr int64_t values_worth_sharing = 8192;
    const int64_t shortest = divide_up(values_worth_sharing, std::max<int64_t>(values, 1));
    team->for_ranges(rows, shortest, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) body(row);
    });
  }

  // Between columns [first, first + count) of one of a tensor's rows and floats.
  void load(const Tensor& tensor, const std::byte* row, int64_t first, int64_t count, float* values) const {
    kernels.format(tensor.type)->decode(row, first, count, values);
  }
  void store(const Tensor& tensor, std::byte* row, int64_t first, int64_t count, const float* values) const {
    kernels.store(values, count, tensor.type, row, first);
  }
  // The same columns where they lie, if they are f32, and otherwise loaded into the buffer.
  const float* view(const Tensor& tensor, const std::byte* row, int64_t first, int count,
                    float* buffer) const {
    if (tensor.type == Type::f32) return reinterpret_cast<const float*>(row) + first;
    load(tensor, row, first, count, buffer);
    return buffer;
  }
  float load_one(const Tensor& tensor, const std::byte* row, int64_t column) const {
    float value = 0;
    load(tensor, row, column, 1, &value);
    return value;
  }
};

// Calls body(first, count) for each piece of a row.
template <class Body>
void for_pieces(int64_t columns, const Body& body) {
  for (int64_t first = 0; first < columns; first += piece_values) {
    body(first, static_cast<int>(std::min<int64_t>(piece_values, columns - first)));
  }
}

inline int64_t id_at(const Tensor& ids, const std::byte* row, int64_t column) {
  return ids.type == Type::i32 ? reinterpret_cast<const int32_t*>(row)[column]
                               : reinterpret_cast<const int64_t*>(row)[column];
}

}  // namespace gatefuse::cpu
