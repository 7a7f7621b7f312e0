// A block takes one token and holds its updated row in registers, from the sum of squares to the output. Of a
// row too long for that, each span is computed twice.

#include "backends/cuda/block_sum.cuh"
#include "backends/cuda/rows/forms.cuh"

namespace gatefuse::cuda {

namespace {

constexpr int most_threads = 1024;

// `multiplier` is the gate or the layer scale. Tables that do not depend on the token have stride 0.
struct NormArguments {
  View x, y, bias, multiplier, weight, scale, shift, out, rows;
  int table_rows;
  bool gated;
  int tokens;
  int lead;  // how many tokens ahead a block prefetches
  float inverse_columns, eps, out_scale;
};

template <int quads, bool aligned>
struct Span {
  int first;  // this thread's first column
  Quad held[quads];
  QuadRow<aligned> row;

  __device__ __forceinline__ int column(int i) const { return first + 4 * i * blockDim.x; }
  template <Use use>
  __device__ __forceinline__ void fetch(const View& view, int index, bool exists = true) {
    row = quad_row<aligned>(view, index);
    if (!exists) row.columns = 0;
#pragma unroll
    for (int i = 0; i < quads; ++i) held[i] = row.template fetch<use>(column(i));
  }
  __device__ __forceinline__ float4 operator[](int i) const { return row.widen(held[i]); }
};

__device__ __forceinline__ void prefetch_row(const View& view, int index) {
  const int64_t offset = 128 * threadIdx.x;
  if (offset < int64_t{view.columns} * value_bytes(view.type)) prefetch_to_l2(view.row(index) + offset);
}

template <Form form, int quads, int bound, int least>
__global__ __launch_bounds__(bound,
                             least) void residual_norm_kernel(const __grid_constant__ NormArguments arguments,
                                                              uint64_t* clock) {
  constexpr bool aligned = form != Form::unaligned;
  using Values = Span<quads, aligned>;
  const int token = blockIdx.x;
  const uint32_t columns = arguments.x.columns;
  const uint32_t span = 4 * quads * blockDim.x;
  if constexpr (form == Form::few) prefetch_row(arguments.weight, 0);
  await_previous_kernel(clock);
  if (form == Form::many && arguments.lead != 0 && arguments.lead < arguments.tokens - token) {
    prefetch_row(arguments.x, token + arguments.lead);
    prefetch_row(arguments.y, token + arguments.lead);
  }
  const int64_t id =
      arguments.rows.data != nullptr ? load_id(arguments.rows.data, arguments.rows.type, token) : 0;
  const bool exists = id >= 0 && id < arguments.table_rows;
  const int row = exists ? id : 0;

  float4 values[quads];
  const auto own_first = [&](uint32_t start) { return static_cast<int>(start + 4 * threadIdx.x); };
  const auto update = [&](uint32_t start) {
    Values x{own_first(start)}, y = x, side = x;
    x.template fetch<Use::once>(arguments.x, token);
    if (arguments.y.data == nullptr) {
#pragma unroll
      for (int i = 0; i < quads; ++i) values[i] = x[i];
      return;
    }
    y.template fetch<Use::once>(arguments.y, token);
    if (arguments.bias.data != nullptr) {
      side.template fetch<Use::often>(arguments.bias, 0);
#pragma unroll
      for (int i = 0; i < quads; ++i) values[i] = plus(y[i], side[i]);
    } else {
#pragma unroll
      for (int i = 0; i < quads; ++i) values[i] = y[i];
    }
    const bool is_missing = arguments.gated && !exists;
    if (arguments.multiplier.data != nullptr && !is_missing) {
      side.template fetch<Use::often>(arguments.multiplier, row);
#pragma unroll
      for (int i = 0; i < quads; ++i) values[i] = multiply_add(values[i], side[i], x[i]);
    } else {
#pragma unroll
      for (int i = 0; i < quads; ++i) values[i] = add_scaled(x[i], values[i], is_missing ? NAN : 1.0F);
    }
  };
  const auto write = [&](const View& view, uint32_t start) {
    const Values place{own_first(start)};
#pragma unroll
    for (int i = 0; i < quads; ++i) quad_row<aligned>(view, token).write(place.column(i), values[i]);
  };

  // Backwards, so that the first span stays in the registers.
  const bool normalizes = arguments.out.data != nullptr;
  float squares = 0;
  for (uint32_t start = columns <= span ? 0 : (columns - 1) / span * span;; start -= span) {
    update(start);
    if (arguments.y.data != nullptr && (start == 0 || !normalizes)) write(arguments.x, start);
#pragma unroll
    for (int i = 0; i < quads; ++i) squares = add_dot(squares, values[i], values[i]);
    if (start == 0) break;
  }
  if (!normalizes) return;

  Values weight{own_first(0)};
  weight.template fetch<Use::often>(arguments.weight, 0);
  const float inverse =
      inverse_rms(block_sums_and_peak({squares, 0, 0}).x, arguments.inverse_columns, arguments.eps);
  const bool modulated = arguments.scale.data != nullptr || arguments.shift.data != nullptr;
  const float factor = modulated && !exists ? NAN : inverse * arguments.out_scale;
  for (uint32_t start = 0;;) {
    Values table{own_first(start)};
#pragma unroll
    for (int i = 0; i < quads; ++i) values[i] = values[i] * factor;
    if (arguments.weight.data != nullptr) {
#pragma unroll
      for (int i = 0; i < quads; ++i) values[i] = values[i] * weight[i];
    }
    if (arguments.scale.data != nullptr && exists) {
      table.template fetch<Use::often>(arguments.scale, row);
#pragma unroll
      for (int i = 0; i < quads; ++i) values[i] = multiply_add(values[i], table[i], values[i]);
    }
    if (arguments.shift.data != nullptr && exists) {
      table.template fetch<Use::often>(arguments.shift, row);
#pragma unroll
      for (int i = 0; i < quads; ++i) values[i] = add_scaled(values[i], table[i], arguments.out_scale);
    }
    write(arguments.out, start);
    start += span;
    if (start >= columns) break;
    update(start);
    if (arguments.y.data != nullptr) write(arguments.x, start);
    weight.first = own_first(start);
    weight.template fetch<Use::often>(arguments.weight, 0);
  }
}

}  // namespace

const char* queue(Launcher& launcher, const ResidualNorm& operation) {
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
      .lead = tune("LEAD", 0),
      .inverse_columns = 1.0F / static_cast<float>(columns),
      .eps = operation.eps,
      .out_scale = operation.out_scale};
  const bool aligned = all_aligned({arguments.x, arguments.y, arguments.bias, arguments.multiplier,
                                    arguments.weight, arguments.scale, arguments.shift, arguments.out});
  return with_form(launcher.gpu(), tokens * columns, aligned, [&](auto tag) {
    constexpr Form form = tag;
    const auto go = [&](auto kernel, int quads) {
      const int threads = std::min<int64_t>(round_up(divide_up(columns, 4 * quads), 32), most_threads);
      launcher.launch(kernel,
                      {.blocks = blocks_of(tokens),
                       .threads = threads,
                       .wants_cache = form == Form::many && tune("CACHE", 1)},
                      arguments);
    };
    if constexpr (form == Form::many) {
      if (tune("V", 0) == 1) return go(residual_norm_kernel<form, 4, 352, 3>, 4);
      if (tune("V", 0) == 2) return go(residual_norm_kernel<form, 2, 672, 2>, 2);
    }
    go(residual_norm_kernel<form, 3, most_threads, 1>, 3);
  });
}

}  // namespace gatefuse::cuda
