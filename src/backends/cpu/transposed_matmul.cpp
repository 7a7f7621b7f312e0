// An item of work is one piece of an expert's columns, through all of its rows, for many slots at once. So
// each sum runs in one order, and decoding costs little beside the products.
#include <atomic>
#include <cstring>

#include "backends/cpu/operators.h"
#include "backends/cpu/row_kernels.h"
#include "backends/cpu/schedule.h"

namespace gatefuse::cpu {
namespace {

static_assert(TransposedPanel::most_columns == piece_values);

// Joins an expert's batches as far as a panel holds them.
std::span<const Batch> join_batches(const Schedule& schedule, Batch* joined) {
  size_t count = 0;
  for (const Batch& batch : schedule.batches()) {
    if (count != 0 && joined[count - 1].expert == batch.expert &&
        joined[count - 1].count + batch.count <= TransposedPanel::most_slots) {
      joined[count - 1].count += batch.count;
    } else {
      joined[count++] = batch;
    }
  }
  return {joined, count};
}

void multiply_piece(const Context& context, const TransposedMatmul& call, const Schedule& schedule,
                    const Batch& batch, int64_t first_column, TransposedPanel& panel) {
  const Tensor matrix = call.bank().select(0, batch.expert);
  const auto columns = static_cast<int>(std::min<int64_t>(piece_values, matrix.columns() - first_column));
  const int64_t offset = row_bytes(matrix.type, first_column);
  const int64_t bytes = row_bytes(matrix.type, columns);
  std::memset(panel.sums, 0, round_up(batch.count, TransposedPanel::slot_step) * sizeof(panel.sums[0]));
  for (int64_t first = 0; first < matrix.rows(); first += TransposedPanel::most_rows) {
    const auto rows = static_cast<int>(std::min<int64_t>(TransposedPanel::most_rows, matrix.rows() - first));
    for (int row = 0; row < rows; ++row) {
      // The hardware does not foresee such short runs.
      const std::byte* upcoming = matrix.at(std::min(first + row + 8, matrix.rows() - 1)) + offset;
      for (int64_t line = 0; line < bytes; line += 64) __builtin_prefetch(upcoming + line);
      context.load(matrix, matrix.at(first + row), first_column, columns, panel.weights[row]);
    }
    for (int i = 0; i < batch.count; ++i) {
      const int64_t slot = schedule.slot(batch.first + i);
      const std::byte* input = call.x.row(call.x.rank == 3 ? slot : slot / call.top_k());
      context.load(call.x, input, first, rows, panel.inputs[i]);
    }
    context.kernels.rows->multiply_transposed(panel, batch.count, rows, columns);
  }
  const float scale = call.weight_scale ? static_cast<const float*>(call.weight_scale.data)[batch.expert] : 1;
  for (int i = 0; i < batch.count; ++i) {
    for (int column = 0; column < columns; ++column) panel.sums[i][column] *= scale;
    context.store(call.out, call.out.row(schedule.slot(batch.first + i)), first_column, columns,
                  panel.sums[i]);
  }
}

}  // namespace

void execute(Context& context, const TransposedMatmul& operation) {
  const Tensor& ids = operation.ids;
  const Tensor& out = operation.out;
  const int64_t tokens = operation.x.shape[0];
  const int64_t experts = operation.bank().shape[0];
  Schedule schedule = ids ? Schedule(context, tokens, ids.shape[1], experts) : Schedule(context, tokens);
  auto* joined = context.arena.take<Batch>(experts + out.rows() / most_batch_slots);
  auto* panels = context.arena.take<TransposedPanel>(context.threads);
  context.kernel_name = "f32 panels";
  if (context.planning()) return;
  if (ids) schedule.sort(ids);
  if (schedule.filled_slots() != out.rows()) {
    context.for_rows(out.rows(), out.columns(),
                     [&](int64_t slot) { std::memset(out.row(slot), 0, out.row_bytes()); });
  }
  const std::span<const Batch> batches = join_batches(schedule, joined);
  const int64_t pieces = divide_up(out.columns(), piece_values);
  const int64_t items = std::ssize(batches) * pieces;
  std::atomic<int64_t> next = 0;
  context.team->for_ranges(std::min<int64_t>(context.threads, items), 1, [&](int64_t own, int64_t /*end*/) {
    // The kernel also reads the padding, where a subnormal number would slow it down.
    std::memset(panels + own, 0, offsetof(TransposedPanel, sums));
    for (int64_t item = next++; item < items; item = next++) {
      multiply_piece(context, operation, schedule, batches[item / pieces], item % pieces * piece_values,
                     panels[own]);
    }
  });
}

}  // namespace gatefuse::cpu
