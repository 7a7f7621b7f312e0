// The launches before and after the narrow kernel. In both, a warp takes one span of one token.

#include "backends/cuda/matmul/narrow/arguments.h"
#include "backends/cuda/moe/normed_input.cuh"

namespace gatefuse::cuda {

namespace {

constexpr int warps = 4;
// Few registers let these blocks wait beside one of the narrow kernel.
constexpr int resident_blocks = 8;

using LaneRuns = float4[2];

// Of a lane's run of four values. Its two runs are in groups whose operands are neighbours.
__device__ __forceinline__ int column_of(int span, int run) {
  const int lane = threadIdx.x % 32;
  return span * span_values + lane / 4 * 32 + lane % 4 * 4 + run * formats::group_values;
}

__device__ __forceinline__ void store_rounded(const RoundedSpans& out, int token, int span,
                                              const LaneRuns& values) {
  const int lane = threadIdx.x % 32;
  const Range range = Range::of(warp_peak(raise_peak(raise_peak(0, values[0]), values[1])));
  const float4 first = values[0] * range.factor();
  const float4 second = values[1] * range.factor();
  const uint2 pieces[2] = {{pack_halves(first.x, first.z), pack_halves(second.x, second.z)},
                           {pack_halves(first.y, first.w), pack_halves(second.y, second.w)}};
  const int quarter = lane / 4 % 4;
  char* start = out.data + int64_t{span} * RoundedSpans::span_bytes(out.width);
  char* row = start + (quarter * out.width + token) * quarter_bytes + lane / 16 * 8;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    *reinterpret_cast<uint2*>(row + 16 * ((lane % 4 * 2 + i) ^ token % 8)) = pieces[i];
    const float2 low = unpack_halves(pieces[i].x);
    const float2 high = unpack_halves(pieces[i].y);
    sum += (low.x + low.y) + (high.x + high.y);
  }
  if (lane == 0)
    reinterpret_cast<float*>(start + RoundedSpans::scales_offset(out.width))[token] = range.inverse();

  // Two lanes of the kernel share each minimum. One multiplies it by the half, and one by what that drops.
  sum += __shfl_xor_sync(all_lanes, sum, 1);
  const float mean = (sum + __shfl_xor_sync(all_lanes, sum, 2)) * (1.0F / 32);
  const float part = lane % 2 == 0 ? mean : mean - __half2float(__float2half_rn(mean));
  const int j = lane / 16 * 2 + lane % 2;
  auto* means = reinterpret_cast<half*>(start + RoundedSpans::means_offset(out.width));
  if (lane % 4 < 2)
    means[token / 8 * 128 + quarter % 2 * 64 + token % 8 * 8 + 2 * j + quarter / 2] = __float2half_rn(part);
}

__global__ __launch_bounds__(32 * warps, resident_blocks) void round_spans_kernel(
    const __grid_constant__ RoundSpansArguments arguments, uint64_t* clock) {
  const NormedInput& input = arguments.input;
  const int span = blockIdx.x;
  const int token = blockIdx.y * warps + threadIdx.x / 32;
  if (arguments.releases_early) release_next_kernel();
  touch_arguments(arguments);
  if (input.norm_weight.data != nullptr && blockIdx.y == 0) {
    prefetch_row(input.norm_weight, input.norm_weight.data, span * span_values, (span + 1) * span_values,
                 threadIdx.x, blockDim.x);
  }
  await_previous_kernel(clock);
  LaneRuns values = {};
  if (token < arguments.tokens) {
    float squares = 0;
    load_weighted(input, input.x.row(token), values, squares, [&](int run) { return column_of(span, run); });
    squares = warp_sum(squares);
    if (threadIdx.x % 32 == 0) arguments.squares[token * gridDim.x + span] = squares;
  }
  store_rounded(arguments.out, token, span, values);
}

// The parts that hold a lane's sums.
class LaneParts {
 public:
  LaneParts() = default;
  __device__ __forceinline__ LaneParts(const FinishPanelsArguments& arguments, const NarrowShare& share,
                                       int token, uint32_t row) {
    const uint32_t spans = divide_up(arguments.columns, span_values);
    const uint32_t panel = row / NarrowTile::panel_rows;
    const uint32_t block = share.block_of(panel * spans);
    count_ = panel * spans < share.units ? share.block_of(panel * spans + spans - 1) + 1 - block : 0;
    first_ = share.sums +
             (int64_t{block + panel} * arguments.tokens + token - panel) * NarrowTile::panel_rows + row;
  }

  __device__ __forceinline__ int count() const { return count_; }
  __device__ __forceinline__ float4 load(int part, int stride, int run) const {
    const float* from = first_ + part * stride + run * formats::group_values;
    return part < count_ ? __ldcg(reinterpret_cast<const float4*>(from)) : float4{};
  }

 private:
  const float* first_;
  int count_;
};

__device__ __forceinline__ float early_norm_factor(const FinishPanelsArguments& arguments, int token) {
  if (arguments.squares == nullptr) return 1;
  const int spans = divide_up(arguments.columns, span_values);
  float squares = 0;
#pragma unroll 1
  for (int span = threadIdx.x % 32; span < spans; span += 32)
    squares += __ldcg(arguments.squares + token * spans + span);
  return rsqrtf(warp_sum(squares) / arguments.columns + arguments.eps);
}

// The kernel before writes only the sums. So this one lets the next start before it waits.
template <int sides>
__global__ __launch_bounds__(32 * warps, resident_blocks) void finish_panels_kernel(
    const __grid_constant__ FinishPanelsArguments arguments, uint64_t* clock) {
  release_next_kernel();
  touch_arguments(arguments);
  int index = 0;
#pragma unroll
  for (int i = 1; i < (sides == 1 ? NarrowTile::most_matrices : 1); ++i)
    index += arguments.products[i].first_span <= blockIdx.x ? 1 : 0;
  const FinishPanelsArguments::Product& product = arguments.products[index];
  const Epilogue& epilogue = product.epilogue;
  const int span = blockIdx.x - product.first_span;
  const int token = blockIdx.y * warps + threadIdx.x / 32;
  const int real_token = min(token, arguments.tokens - 1);
  const auto load_runs = [&](const View& view, int row, LaneRuns& values) {
    load_fours(view, values, [&](int run) { return Place{view.row(row), column_of(span, run)}; });
  };
  LaneParts parts[sides];
  float factors[sides];
  const float norm_factor = early_norm_factor(arguments, real_token);
#pragma unroll
  for (int side = 0; side < sides; ++side) {
    parts[side] = LaneParts(arguments, product.sides[side], real_token, column_of(span, 0));
    factors[side] = norm_factor * epilogue.scales.of(side, 0);
  }
  await_previous_kernel(clock);

  constexpr int batch = sides == 1 ? 3 : 2;  // of parts, whose loads are under way together
  LaneRuns residual = {};
  if (sides == 1 && arguments.residual.data != nullptr) load_runs(arguments.residual, real_token, residual);
  LaneRuns sums[sides] = {};
  const int stride = arguments.tokens * NarrowTile::panel_rows;
#pragma unroll 1
  for (int done = 0; done < max(parts[0].count(), parts[sides - 1].count()); done += batch) {
    float4 values[2 * sides * batch];
#pragma unroll
    for (int i = 0; i < 2 * sides * batch; ++i)
      values[i] = parts[i / 2 % sides].load(done + i / (2 * sides), stride, i % 2);
#pragma unroll
    for (int i = 0; i < 2 * sides * batch; ++i)
      sums[i / 2 % sides][i % 2] = add_scaled(sums[i / 2 % sides][i % 2], values[i], 1.0F);
  }
#pragma unroll
  for (int side = 0; side < sides; ++side) {
    LaneRuns biases = {};
    if (epilogue.biases[side].data != nullptr) load_runs(epilogue.biases[side], 0, biases);
#pragma unroll
    for (int run = 0; run < 2; ++run)
      sums[side][run] = add_scaled(biases[run], sums[side][run], factors[side]);
  }

  if constexpr (sides == 2) {
    with_activation(epilogue.activation, [&](auto activate) {
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const float4 gate = sums[0][run];
        const float4 up = sums[1][run];
        const int left = epilogue.out.columns - column_of(span, run);
        sums[0][run] = left <= 0 ? float4{}
                                 : float4{activate(gate.x, up.x), activate(gate.y, up.y),
                                          activate(gate.z, up.z), activate(gate.w, up.w)};
      }
    });
    store_rounded(arguments.next, token, span, sums[0]);
  } else if (token < arguments.tokens) {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      store_four(epilogue.out, epilogue.out.row(token), column_of(span, run),
                 add_scaled(residual[run], sums[0][run], arguments.scale));
    }
  }
}

}  // namespace

void launch_round_spans(Launcher& launcher, const RoundSpansArguments& arguments) {
  const int spans = divide_up(arguments.input.x.columns, span_values);
  launcher.launch(round_spans_kernel, {blocks_of(spans, arguments.out.width / warps), 32 * warps}, arguments);
}

void launch_finish_panels(Launcher& launcher, const FinishPanelsArguments& arguments, int result_spans) {
  const bool gated = arguments.next.data != nullptr;
  const int tokens = gated ? arguments.next.width : arguments.tokens;
  launcher.launch(gated ? finish_panels_kernel<2> : finish_panels_kernel<1>,
                  {blocks_of(result_spans, divide_up(tokens, warps)), 32 * warps}, arguments);
}

}  // namespace gatefuse::cuda
