#include "whole_model/walk.h"

#include <algorithm>
#include <cmath>

#include "base/half.h"
#include "synthetic/random.h"

namespace gatefuse::cli {
namespace {

// A row is the sum of these Gaussian AR(1) processes: a topic, a phrase and the token itself.
struct Process {
  float variance;
  float correlation;  // between neighbouring rows
};
constexpr auto processes = std::to_array<Process>({{0.6F, 0.995F}, {0.15F, 0.7F}, {0.25F, 0}});

using Bytes = std::vector<uint8_t>;

void put_half(Bytes& bytes, float value) {
  const uint16_t bits = float_to_half(value);
  bytes.insert(bytes.end(), {static_cast<uint8_t>(bits), static_cast<uint8_t>(bits >> 8)});
}

// The values' deviation is known, so all blocks have one grid of even steps around zero.
int code_of(float value, float step, int levels) {
  return static_cast<int>(std::clamp(value / step + static_cast<float>(levels) / 2, 0.0F, levels - 1.0F));
}

void put_q8_0(Bytes& bytes, const float* values) {
  constexpr float step = 1.0F / 32;
  put_half(bytes, walk_deviation * step);
  for (int i = 0; i < 32; ++i) bytes.push_back(static_cast<uint8_t>(code_of(values[i], step, 255) - 127));
}

void put_q4_k(Bytes& bytes, const float* values) {
  constexpr float step = 1.0F / 3;
  put_half(bytes, walk_deviation * step);
  put_half(bytes, walk_deviation * step * 7.5F);
  // Every group's two multipliers are 1.
  bytes.insert(bytes.end(), 8, 0x01);
  bytes.insert(bytes.end(), 4, 0x11);
  for (int i = 0; i < 128; ++i) {
    const float* low = values + i + (i & ~31);
    bytes.push_back(static_cast<uint8_t>(code_of(low[0], step, 16) | code_of(low[32], step, 16) << 4));
  }
}

}  // namespace

void write_walk(Type type, int64_t columns, const gguf::Sink& sink) {
  if (type != Type::q4_k && type != Type::q8_0) fail(Status::internal, "the walk cannot be stored as ", type);
  synthetic::Random random(3);
  std::array<std::vector<float>, processes.size()> states;
  states.fill(std::vector<float>(columns));
  Bytes bytes;
  for (int64_t row = 0; row < walk_rows; ++row) {
    std::vector<float> sums(columns);
    for (size_t index = 0; index < processes.size(); ++index) {
      const float kept = row == 0 ? 0 : processes[index].correlation;
      const float fresh = std::sqrt(processes[index].variance * (1 - kept * kept));
      for (int64_t column = 0; column < columns; ++column) {
        float& state = states[index][column];
        state = kept * state + fresh * random.gaussian();
        sums[column] += state;
      }
    }
    for (int64_t first = 0; first < columns; first += type_info(type).block_values)
      (type == Type::q4_k ? put_q4_k : put_q8_0)(bytes, &sums[first]);
  }
  sink(std::as_bytes(std::span(bytes)));
}

}  // namespace gatefuse::cli
