// The operators of a transformer block that work on one token at a time.
#include <cstring>

#include "backends/cpu/operators.h"
#include "backends/cpu/row_kernels.h"

namespace gatefuse::cpu {
namespace {

Row row_of(const Tensor& tensor, int64_t index = 0) {
  return tensor ? Row{tensor.at(index), tensor.type, tensor.strides[0]} : Row{};
}

// One of an output's `rows` rows. It bypasses the cache if the output is too large to stay there.
Row output_row(Row row, int64_t rows, int64_t columns) {
  constexpr int64_t fewest_bytes = int64_t{32} << 20;
  constexpr int64_t shortest_row = 4096;  // each ends with a fence
  const int64_t bytes = row.data != nullptr ? row_bytes(row.type, columns) : 0;
  row.bypasses_cache = bytes >= shortest_row && rows * bytes >= fewest_bytes &&
                       reinterpret_cast<uintptr_t>(row.data) % 64 == 0;
  return row;
}

// An output that replaces an input is in the cache already.
Row output_row(const Tensor& out, int64_t index, const Tensor& first_input, const Tensor& second_input) {
  const Row row = row_of(out, index);
  if (!out || out.data == first_input.data || out.data == second_input.data) return row;
  return output_row(row, out.shape[0], out.columns());
}

bool is_within(int64_t index, int64_t count) { return index >= 0 && index < count; }

void read_angles(const Tensor& table, int64_t position, float* values) {
  const int64_t pairs = table.shape[1];
  const int64_t stride = QkNormRope::pair_stride(table);
  if (!is_within(position, table.shape[0])) return std::fill(values, values + pairs, NAN);
  const std::byte* row = table.at(position);
  for (int64_t pair = 0; pair < pairs; ++pair) std::memcpy(values + pair, row + pair * stride, sizeof(float));
}

void append(const Context& context, const Tensor& values, int64_t token, const Tensor& cache, int64_t page,
            int64_t place) {
  // Heads that follow each other on both sides are one row.
  const bool joined = values.strides[1] == values.row_bytes() && cache.strides[2] == cache.row_bytes();
  const int64_t step = joined ? values.shape[1] : 1;
  for (int64_t head = 0; head < values.shape[1]; head += step) {
    const Row from{values.at(token, head), values.type, values.strides[0]};
    const Row to{cache.at(page, place, head), cache.type, cache.strides[1]};
    const int64_t columns = step * values.columns();
    if (cache.type == Type::q8_0) {
      context.kernels.rows->round_to_q8_0(from, to.data, columns);
    } else {
      context.kernels.rows->copy(from, output_row(to, values.shape[0], columns), columns);
    }
  }
}

}  // namespace

void execute(Context& context, const ResidualNorm& operation) {
  if (context.planning()) return;
  const Tensor& x = operation.x;
  context.for_rows(x.rows(), x.columns(), [&](int64_t token) {
    const int64_t row = operation.rows ? id_at(operation.rows, operation.rows.at(), token) : 0;
    const bool exists = is_within(row, operation.table_rows());
    const auto table_row = [&](const Tensor& table) { return exists ? row_of(table, row) : Row{}; };
    const bool gated = operation.y && operation.uses_gate();
    const bool modulated = operation.scale || operation.shift;
    context.kernels.rows->residual_norm(
        {.x = row_of(x, token),
         .y = row_of(operation.y, token),
         .bias = row_of(operation.bias),
         .multiplier = gated ? table_row(operation.gate) : row_of(operation.layer_scale),
         .weight = row_of(operation.weight),
         .scale = table_row(operation.scale),
         .shift = table_row(operation.shift),
         .out = output_row(operation.out, token, x, operation.y),
         .columns = x.columns(),
         .eps = operation.eps,
         .y_scale = gated && !exists ? NAN : 1,
         .out_scale = modulated && !exists ? NAN : operation.out_scale,
         .centered = operation.centered});
  });
}

void execute(Context& context, const QkNormRope& operation) {
  if (context.planning()) return;
  const auto parts = operation.parts();
  const Tensor& q = parts[0].heads;
  const Tensor& positions = operation.positions;
  const int64_t tokens = q.shape[1];
  const int64_t all_heads = q.shape[2] + parts[1].heads.shape[2] + parts[2].heads.shape[2];
  context.for_rows(q.shape[0] * tokens, all_heads * q.columns(), [&](int64_t index) {
    const int64_t sequence = index / tokens;
    const int64_t token = index % tokens;
    float cos[largest_rotary_head / 2];
    float sin[largest_rotary_head / 2];
    if (operation.pairs() != 0) {
      const int64_t position =
          positions ? id_at(positions, positions.at(positions.rank == 2 ? sequence : 0), token) : token;
      read_angles(operation.cos, position, cos);
      read_angles(operation.sin, position, sin);
    }
    for (const QkNormRope::Part& part : parts) {
      const Tensor& heads = part.heads;
      if (heads.shape[2] == 0) continue;
      context.kernels.rows->prepare_heads({.heads = {heads.at(sequence, token), heads.type, heads.strides[1]},
                                           .bias = row_of(part.bias),
                                           .weight = row_of(part.weight),
                                           .count = heads.shape[2],
                                           .stride = heads.strides[2],
                                           .bias_stride = part.bias.strides[0],
                                           .size = static_cast<int>(heads.columns()),
                                           .cos = cos,
                                           .sin = sin,
                                           .pairs = part.pairs,
                                           .interleaved = operation.interleaved,
                                           .norm = part.norm,
                                           .eps = operation.eps,
                                           .bias_scale = operation.bias_scale,
                                           .scale = part.scale});
    }
  });
}

void execute(Context& context, const GatedActivation& operation) {
  if (context.planning()) return;
  const Tensor& out = operation.out;
  const bool in_place = out.data == operation.gate.data || out.data == operation.up.data;
  context.for_rows(out.rows(), out.columns(), [&](int64_t index) {
    const auto row = [&](const Tensor& tensor) {
      return Row{tensor.row(index), tensor.type, tensor.strides[tensor.rank - 2]};
    };
    context.kernels.rows->activate(
        operation.activation,
        {row(operation.gate), row(operation.up), row_of(operation.gate_bias), row_of(operation.up_bias),
         in_place ? row(out) : output_row(row(out), out.rows(), out.columns()), out.columns(),
         operation.out_scale});
  });
}

void execute(Context& context, const Hadamard& operation) {
  if (context.planning()) return;
  const Tensor x = operation.pieces();
  context.for_rows(x.shape[0], operation.columns(), [&](int64_t token) {
    context.kernels.rows->hadamard({.x = row_of(x, token),
                                    .signs = row_of(operation.signs),
                                    .out = row_of(operation.out, token),
                                    .columns = operation.columns(),
                                    .piece_size = x.columns(),
                                    .inner = x.shape[2],
                                    .outer_stride = x.strides[1],
                                    .inner_stride = x.strides[2],
                                    .block_size = operation.block_size,
                                    .scale = operation.scale(),
                                    .inverse = operation.inverse});
  });
}

void execute(Context& context, const SplitQkv& operation) {
  if (context.planning()) return;
  const auto copies = operation.copies();
  context.for_rows(operation.qkv.rows(), operation.qkv.columns(), [&](int64_t token) {
    for (const auto& [from, to] : copies) {
      if (to.columns() != 0)
        context.kernels.rows->copy(row_of(from, token),
                                   output_row(row_of(to, token), to.shape[0], to.columns()), to.columns());
    }
  });
}

void execute(Context& context, const KvAppend& operation) {
  if (context.planning()) return;
  const Tensor& k = operation.k;
  const Tensor& table = operation.page_table;
  const CacheShape shape = cache_shape(operation.k_cache, table);
  const int64_t page_tokens = operation.k_cache.shape[1];
  context.for_rows(k.shape[0], 2 * k.shape[1] * k.columns(), [&](int64_t token) {
    const int64_t slot = id_at(operation.slots, operation.slots.at(), token);
    const int64_t position = id_at(operation.positions, operation.positions.at(), token);
    if (!is_within(slot, shape.slots) || !is_within(position, shape.capacity)) return;
    const int64_t page = table ? id_at(table, table.at(slot), position / page_tokens) : slot;
    if (!is_within(page, operation.k_cache.shape[0])) return;
    append(context, k, token, operation.k_cache, page, position % page_tokens);
    append(context, operation.v, token, operation.v_cache, page, position % page_tokens);
  });
}

}  // namespace gatefuse::cpu
