// Activations in the forms that the matmuls read.
#pragma once

#include <array>

#include "backends/cpu/schedule.h"
#include "ops/linear.h"

namespace gatefuse::cpu {

// Readers share rows only if they also would with fewer tokens, which the workspace must serve too.
struct ReaderKind {
  std::array<const Encoding*, 3> encodings{};  // from the fewest tokens to the most
  const Schedule* chooser = nullptr;           // null if they are all the same

  bool operator==(const ReaderKind&) const = default;
};

struct EncodedRows {
  ReaderKind readers;
  const Encoding* encoding = nullptr;
  std::byte* data = nullptr;
  int64_t stride = 0;
  bool by_slot = false;  // a row for each position in the schedule, and not for each token
};

// One side of a matmul, with the other.
struct Bank {
  Tensor weight;                  // [E, N, K]
  Tensor bias;                    // optional [E, N]
  const float* scales = nullptr;  // optional [E]
  const Unpacker* unpacker = nullptr;
  const Matmul* kernel = nullptr;
  EncodedRows inputs;
};

// One array of activations, encoded once for each encoding that its readers need.
class Inputs {
 public:
  enum class Rows { by_token, by_slot };

  Inputs(int64_t rows, int64_t columns, Rows kind) : rows_(rows), columns_(columns), kind_(kind) {}

  // Adds a reader. The projection may be a bank, with one more axis.
  Bank feed(Context& context, const Schedule& schedule, const Projection& projection, Arithmetic arithmetic);

  void encode_piece(int64_t row, int64_t first, int count, const float* values) const;

  // All rows, from an x that has a row for each token or for each slot.
  void encode(const Context& context, const Tensor& x, const Schedule& schedule) const;

 private:
  void encode_row(const Context& context, int64_t row, const Tensor& x, const std::byte* source) const;

  int64_t rows_;
  int64_t columns_;
  Rows kind_;
  std::array<EncodedRows, 6> forms_{};  // gate, up and router, of the routed and of the shared experts
  size_t form_count_ = 0;
};

}  // namespace gatefuse::cpu
