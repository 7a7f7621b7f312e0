// A block takes one token and holds its updated row in registers, from the sum of squares to the output. Of a
// row too long for that, each span is computed twice.

#include "backends/cuda/rows/normed_residual.cuh"

namespace gatefuse::cuda {

namespace {

constexpr int most_threads = 1024;
constexpr int quads = 4;  // that a thread holds

// `multiplier` is the gate or the layer scale. Tables that do not depend on the token have stride 0.
struct NormArguments {
  View x, y, bias, multiplier, weight, scale, shift, out, rows;
  int table_rows;
  bool gated;
  int tokens;
  int lead;  // how many tokens ahead a block prefetches
  float inverse_columns, eps, out_scale;
  bool centered;  // only in the kernels for long rows
};

// A thread's quads of a span. Those past the end read the row's last again, and count for nothing.
struct Columns {
  uint32_t firsts[quads];
  bool exist[quads];

  __device__ __forceinline__ Columns(uint32_t start, uint32_t count) {
#pragma unroll
    for (int i = 0; i < quads; ++i) {
      const uint32_t column = start + 4 * (threadIdx.x + i * blockDim.x);
      exist[i] = column < count;
      firsts[i] = min(column, (count - 1) & ~3U);
    }
  }
};

template <Form form, bool long_rows>
__global__ __launch_bounds__(most_threads,
                             1) void residual_norm_kernel(const __grid_constant__ NormArguments arguments,
                                                          uint64_t* clock) {
  constexpr bool aligned = form != Form::unaligned;
  const int token = blockIdx.x;
  const uint32_t count = arguments.x.columns;
  const uint32_t span = 4 * quads * blockDim.x;
  if constexpr (form == Form::few) {
    // A norm alone is short, so the matmul that follows loads its weights while the one before still runs.
    if (arguments.y.data == nullptr) release_next_kernel();
    prefetch_row(arguments.weight, 0);
  }
  await_previous_kernel(clock);
  if (form == Form::many && arguments.lead < arguments.tokens - token) {
    prefetch_row(arguments.x, token + arguments.lead);
    prefetch_row(arguments.y, token + arguments.lead);
  }

  // Backwards, so that the first span stays in the registers.
  uint32_t start = !long_rows ? 0 : (count - 1) / span * span;
  Columns columns(start, count);
  float4 values[quads];
  int row = 0;  // of the tables, or -1
  const auto fetch = [&](const View& view, Quad(&held)[quads]) {
    for_quads<quads, aligned>(view, token, [&](auto from, int i) {
      held[i] = from.template fetch_within<Use::once>(columns.firsts[i]);
    });
  };
  const auto apply = [&](const View& table, int index, auto change) {
    if (table.data == nullptr || index < 0) return;
    for_quads<quads, aligned>(table, index, [&](auto from, int i) {
      values[i] = change(values[i], from.widen(from.template fetch_within<Use::often>(columns.firsts[i])));
    });
  };
  const auto write = [&](const View& view) {
    for_quads<quads, aligned>(view, token, [&](auto to, int i) {
      if (columns.exist[i]) to.put_within(columns.firsts[i], to.narrow(values[i]));
    });
  };
  const auto update = [&] {
    Quad x[quads];
    Quad y[quads];
    fetch(arguments.x, x);
    if (arguments.y.data != nullptr) fetch(arguments.y, y);
    if (arguments.rows.data != nullptr) {
      const int64_t id = load_id(arguments.rows.data, arguments.rows.type, token);
      row = id >= 0 && id < arguments.table_rows ? id : -1;
    }
    if (arguments.y.data == nullptr) {
      for_quads<quads, aligned>(arguments.x, 0, [&](auto from, int i) { values[i] = from.widen(x[i]); });
      return;
    }
    for_quads<quads, aligned>(arguments.y, 0, [&](auto from, int i) { values[i] = from.widen(y[i]); });
    apply(arguments.bias, 0, [](float4 value, float4 bias) { return plus(value, bias); });
    apply(arguments.multiplier, arguments.gated ? row : 0,
          [](float4 value, float4 factor) { return times(value, factor); });
    const float factor = arguments.gated && row < 0 ? NAN : 1.0F;
    for_quads<quads, aligned>(arguments.x, 0, [&](auto from, int i) {
      values[i] = add_scaled(from.widen(x[i]), values[i], factor);
    });
  };

  const bool normalizes = arguments.out.data != nullptr;
  __shared__ float of_warps[32];
  // The mean takes a pass of its own, since a large one would cancel the squares.
  float mean = 0;
  if (long_rows && arguments.centered) {
    for (uint32_t first = 0; first <= start; first += span) {
      columns = {first, count};
      update();
#pragma unroll
      for (int i = 0; i < quads; ++i) {
        if (columns.exist[i]) mean = add_dot(mean, values[i], {1, 1, 1, 1});
      }
    }
    mean = warp_sum(mean);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = mean;
    __syncthreads();
    mean = warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? of_warps[threadIdx.x % 32] : 0.0F) *
           arguments.inverse_columns;
    __syncthreads();
  }
  const auto center = [&] {
#pragma unroll
    for (int i = 0; i < quads; ++i) {
      const auto less = [&](uint32_t place) { return columns.firsts[i] + place < count ? -mean : 0.0F; };
      values[i] = plus(values[i], {-mean, less(1), less(2), less(3)});
    }
  };

  float squares = 0;
  for (;; columns = {start -= span, count}) {
    update();
    if (arguments.y.data != nullptr && (start == 0 || !normalizes)) write(arguments.x);
    if (long_rows && arguments.centered) center();
#pragma unroll
    for (int i = 0; i < quads; ++i) {
      if (columns.exist[i]) squares = add_dot(squares, values[i], values[i]);
    }
    if (!long_rows || start == 0) break;
  }
  if (!normalizes) return;

  // These need not wait for the sum.
  const auto weigh = [&] {
    apply(arguments.weight, 0, [](float4 value, float4 weight) { return times(value, weight); });
    apply(arguments.scale, row, [](float4 value, float4 scale) { return multiply_add(value, scale, value); });
  };
  squares = warp_sum(squares);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = squares;
  weigh();
  __syncthreads();
  squares = warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? of_warps[threadIdx.x % 32] : 0.0F);
  const bool modulated = arguments.scale.data != nullptr || arguments.shift.data != nullptr;
  const float factor = modulated && row < 0 ? NAN
                                            : inverse_rms(squares, arguments.inverse_columns, arguments.eps) *
                                                  arguments.out_scale;
  for (;;) {
#pragma unroll
    for (int i = 0; i < quads; ++i) values[i] = values[i] * factor;
    apply(arguments.shift, row,
          [&](float4 value, float4 shift) { return add_scaled(value, shift, arguments.out_scale); });
    write(arguments.out);
    start += span;
    if (!long_rows || start >= count) break;
    columns = {start, count};
    update();
    if (arguments.y.data != nullptr) write(arguments.x);
    if (long_rows && arguments.centered) center();
    weigh();
  }
}

}  // namespace

const char* queue(Launcher& launcher, const ResidualNorm& operation) {
  if (operation.is_fused()) return queue_normed_residual(launcher, operation);
  const int64_t tokens = operation.x.shape[0];
  const int64_t columns = operation.x.columns();
  if (columns > 1 << 30)
    fail(Status::unsupported, "residual_norm: x: expected rows of 2^30 values at most on CUDA, got ",
         columns);
  NormArguments arguments{
      .x = view_of(operation.x),
      .y = view_of(operation.y),
      .bias = view_of(operation.bias),
      .multiplier = view_of(operation.uses_gate() ? operation.gate : operation.layer_scale),
      .weight = view_of(operation.weight),
      .scale = view_of(operation.scale),
      .shift = view_of(operation.shift),
      .out = view_of(operation.out),
      .rows = view_of(operation.rows),
      .table_rows = static_cast<int>(operation.table_rows()),
      .gated = operation.uses_gate(),
      .tokens = static_cast<int>(tokens),
      .lead = 2 * launcher.gpu().multiprocessors,
      .inverse_columns = 1.0F / static_cast<float>(columns),
      .eps = operation.eps,
      .out_scale = operation.out_scale,
      .centered = operation.centered && operation.out};
  const bool aligned = all_aligned({arguments.x, arguments.y, arguments.bias, arguments.multiplier,
                                    arguments.weight, arguments.scale, arguments.shift, arguments.out});
  const int64_t threads = round_up(divide_up(columns, 4 * quads), 32);
  return with_form(launcher.gpu(), tokens * columns, aligned, [&](auto tag) {
    constexpr Form form = tag;
    const auto launch = [&](auto kernel, bool wants_cache) {
      launcher.launch(kernel,
                      {.blocks = blocks_of(tokens),
                       .threads = static_cast<int>(std::min<int64_t>(threads, most_threads)),
                       .wants_cache = wants_cache},
                      arguments);
    };
    if constexpr (form == Form::unaligned) {
      launch(residual_norm_kernel<form, true>, false);
    } else if (threads > most_threads || arguments.centered) {
      launch(residual_norm_kernel<Form::many, true>, true);
    } else {
      launch(residual_norm_kernel<form, false>, form == Form::many);
    }
  });
}

}  // namespace gatefuse::cuda
