// The operators that make one pass over their rows.
#include <algorithm>
#include <bit>

#include "backends/vulkan/operators.h"
#include "backends/vulkan/paging.h"

namespace gatefuse::vulkan {
namespace {

int64_t quads_of(const Tensor& tensor) { return divide_up(tensor.columns(), int64_t{4}); }

// How many threads of a workgroup share one row of this many pieces.
uint32_t lanes_for(int64_t pieces, uint32_t threads) {
  return std::bit_ceil(static_cast<uint32_t>(std::min<int64_t>(pieces, threads)));
}

void queue_decode(Launcher& launcher, const Tensor& packed, const Tensor& ids, const Tensor& out) {
  constexpr uint32_t threads = 64;
  const Tensor weight = with_rank(packed, 4);
  const int64_t runs = divide_up<int64_t>(out.columns(), run_values);
  const uint32_t lanes = lanes_for(runs, threads);
  const DecodeArguments arguments{.weight = launcher.view(weight),
                                  .ids = launcher.view(ids),
                                  .result = launcher.view(with_rank(out, 4)),
                                  .codebook = launcher.codebook_of(weight.type),
                                  .middle = narrow(weight.shape[1]),
                                  .inner = narrow(weight.shape[2]),
                                  .rows = narrow(out.rows()),
                                  .row_bytes = narrow(weight.row_bytes()),
                                  .lanes = lanes,
                                  .row_blocks = narrow(divide_up<int64_t>(runs, lanes))};
  Kernel kernel = make_kernel("decode", threads);
  set_format(kernel, weight);
  launcher.launch(kernel, arguments, divide_up<int64_t>(out.rows(), threads / lanes) * arguments.row_blocks,
                  threads * run_values * value_work);
}

template <class Call>
CachePlaces places_of(const Launcher& launcher, const Call& call) {
  if (!call.k_cache) return {};
  return {launcher.view(call.slots), launcher.view(call.positions),
          paging_of(launcher, call.k_cache, call.page_table)};
}

// `from` is [T, inner, columns].
void queue_copy(Launcher& launcher, const Tensor& from, const Tensor& to, const CachePlaces& places = {}) {
  constexpr uint32_t threads = 128;
  const bool to_blocks = to.type == Type::q8_0;
  const int thread_values = to_blocks ? type_info(to.type).block_values : 4;
  const int64_t pieces = from.shape[1] * divide_up(from.columns(), thread_values);
  const CopyArguments arguments{.from = launcher.view(from),
                                .to = launcher.view(to),
                                .places = places,
                                .inner = narrow(from.shape[1]),
                                .row_blocks = divide_up(narrow(pieces), threads)};
  Kernel kernel = make_kernel("copy", threads, {to_blocks});
  kernel.constants[plain_constant] = to.type == Type::f16 && alignment_of(to) >= 8 &&
                                     is_plain({arguments.from}, {places.slots, places.positions});
  launcher.launch(kernel, arguments, from.shape[0] * arguments.row_blocks,
                  threads * thread_values * value_work);
}

const char* queue_normed_residual(Launcher& launcher, const ResidualNorm& call) {
  const ResidualNorm::Fusion& fusion = call.fusion;
  const NormedResidualArguments arguments{.x = launcher.view(call.x),
                                          .y = launcher.view(call.y),
                                          .y_weight = launcher.view(fusion.y_weight),
                                          .other = launcher.view(fusion.other),
                                          .other_weight = launcher.view(fusion.other_weight),
                                          .sum_weight = launcher.view(fusion.sum_weight),
                                          .x_scale = launcher.view(fusion.x_scale),
                                          .eps = call.eps,
                                          .y_scale = fusion.y_scale};
  const uint32_t threads = launcher.threads_for(quads_of(call.x) / 2, 512);
  launcher.launch(make_kernel("normed_residual", threads, {divide_up(narrow(quads_of(call.x)), threads)}),
                  arguments, call.x.rows(), 6 * value_work * arguments.x.columns);
  return "normed_residual";
}

// The usual call of a model, in one launch. Returns false for any other.
bool queue_plain_rope(Launcher& launcher, const QkNormRope& call) {
  constexpr uint32_t threads = 128;
  const auto has_half_quads = [](const Tensor& heads) {
    return heads.type == Type::f16 && alignment_of(heads) >= 8 && heads.columns() % 4 == 0;
  };
  if (!call.is_fused() || call.q.rank != 3 || call.q_bias || call.k_bias || call.changes_v() ||
      call.cos.rank != 2 || call.sin.rank != 2 || !has_half_quads(call.k_cache) ||
      !has_half_quads(call.v_cache) || call.v.columns() != call.q.columns() || quads_of(call.q) > threads)
    return false;
  const View q_weight = launcher.view(call.norm ? call.q_weight : Tensor{});
  const View k_weight = launcher.view(call.norm ? call.k_weight : Tensor{});
  const PlainRopeArguments arguments{
      .tokens = narrow(call.q.shape[0]),
      .q_heads = narrow(call.q.shape[1]),
      .k_heads = narrow(call.k.shape[1]),
      .token_heads = narrow(call.q.shape[1] + call.k.shape[1] + call.v.shape[1]),
      .table_rows = narrow(call.cos.shape[0]),
      .pairs = narrow(call.pairs()),
      .normalized = call.norm,
      .eps = call.eps,
      .q_scale = call.q_scale,
      .q_weight = q_weight.data,
      .k_weight = k_weight.data,
      .q = launcher.view(call.q),
      .k = launcher.view(call.k),
      .v = launcher.view(call.v),
      .cosines = launcher.view(call.cos),
      .sines = launcher.view(call.sin),
      .places = places_of(launcher, call),
      .k_cache = launcher.view(call.k_cache),
      .v_cache = launcher.view(call.v_cache)};
  const bool in_halves = has_half_quads(call.q) && has_half_quads(call.k) && has_half_quads(call.v);
  if (call.cos.empty() || !(in_halves || is_plain({arguments.q, arguments.k, arguments.v}, {})) ||
      !is_plain({q_weight, k_weight, arguments.cosines, arguments.sines},
                {arguments.places.slots, arguments.places.positions}))
    return false;
  const uint32_t lanes = lanes_for(std::max<int64_t>(quads_of(call.q), 4), threads);
  Kernel kernel = make_kernel("rope_plain", threads, {0, lanes, call.interleaved, in_halves});
  kernel.constants[plain_constant] = 1;
  launcher.launch(kernel, arguments,
                  divide_up<int64_t>(narrow(call.q.shape[0] * arguments.token_heads), threads / lanes),
                  threads * 8 * value_work);
  return true;
}

}  // namespace

const char* queue(Launcher& launcher, const Dequantize& call) {
  queue_decode(launcher, call.weight, {}, call.out);
  return "decode";
}

const char* queue(Launcher& launcher, const GatherRows& call) {
  queue_decode(launcher, call.weight, call.ids, call.out);
  return "decode";
}

const char* queue(Launcher& launcher, const SplitQkv& call) {
  for (const auto& [from, to] : call.copies()) {
    queue_copy(launcher, from.repeat(1, 1), to.repeat(1, 1));
    launcher.alongside();
  }
  return "copy";
}

const char* queue(Launcher& launcher, const KvAppend& call) {
  const CachePlaces places = places_of(launcher, call);
  queue_copy(launcher, call.k, call.k_cache, places);
  launcher.alongside();
  queue_copy(launcher, call.v, call.v_cache, places);
  return "copy";
}

const char* queue(Launcher& launcher, const GatedActivation& call) {
  constexpr uint32_t threads = 128;
  const GatedArguments arguments{.gate = launcher.view(call.gate),
                                 .up = launcher.view(call.up),
                                 .gate_bias = launcher.view(call.gate_bias),
                                 .up_bias = launcher.view(call.up_bias),
                                 .result = launcher.view(call.out),
                                 .gating = gating_of(call.activation),
                                 .inner = narrow(call.out.rank == 3 ? call.out.shape[1] : 1),
                                 .row_blocks = divide_up(narrow(quads_of(call.out)), threads),
                                 .scale = call.out_scale};
  launcher.launch(make_kernel("gated", threads), arguments, call.out.rows() * arguments.row_blocks,
                  threads * 8 * value_work);
  return "gated";
}

const char* queue(Launcher& launcher, const Hadamard& call) {
  const Tensor x = call.pieces();
  const HadamardArguments arguments{.x = launcher.view(x),
                                    .signs = launcher.view(call.signs),
                                    .result = launcher.view(call.out),
                                    .inner = narrow(x.shape[2]),
                                    .total_quads = narrow(x.shape[0] * quads_of(call.out)),
                                    .inverse = call.inverse,
                                    .scale = call.scale()};
  const uint32_t block_quads = narrow(call.block_size / 4);
  const uint32_t group_quads = std::max(block_quads, 256U);
  Kernel kernel = make_kernel("hadamard", launcher.threads_for(group_quads, 256), {group_quads, block_quads});
  kernel.constants[plain_constant] = is_plain({arguments.x, arguments.signs, arguments.result}, {});
  launcher.launch(kernel, arguments, divide_up(arguments.total_quads, group_quads),
                  group_quads * 12 * value_work);
  return "butterflies";
}

const char* queue(Launcher& launcher, const ResidualNorm& call) {
  if (call.is_fused()) return queue_normed_residual(launcher, call);
  const NormArguments arguments{.x = launcher.view(call.x),
                                .y = launcher.view(call.y),
                                .result = launcher.view(call.out),
                                .weight = launcher.view(call.weight),
                                .rows = launcher.view(call.rows),
                                .multiplier = launcher.view(call.uses_gate() ? call.gate : call.layer_scale),
                                .scale = launcher.view(call.scale),
                                .shift = launcher.view(call.shift),
                                .bias = launcher.view(call.bias),
                                .gated = call.uses_gate(),
                                .table_rows = narrow(call.table_rows()),
                                .eps = call.eps,
                                .out_scale = call.out_scale};
  const uint32_t threads = launcher.threads_for(quads_of(call.x) / 2, 512);
  const uint32_t kept_quads = std::min(threads * 4, launcher.capabilities.shared_bytes / 32);
  launcher.launch(make_kernel("norm", threads, {kept_quads, call.centered}), arguments, call.x.rows(),
                  4 * value_work * arguments.x.columns);
  return "norm";
}

const char* queue(Launcher& launcher, const QkNormRope& call) {
  constexpr uint32_t threads = 128;
  static_assert(largest_rotary_head <= threads * 8);
  if (queue_plain_rope(launcher, call)) return "rope";
  const auto table = [&](const Tensor& tensor) {
    View view = launcher.view(tensor);
    view.stride1 = QkNormRope::pair_stride(tensor);
    return view;
  };
  const CachePlaces places = places_of(launcher, call);
  const auto queue_part = [&](const QkNormRope::Part& part, const Tensor& cache) {
    const Tensor& heads = part.heads;
    const uint32_t lanes = lanes_for(divide_up<int64_t>(heads.columns(), 8), threads);
    const RopeArguments arguments{.heads = launcher.view(heads),
                                  .bias = launcher.view(part.bias),
                                  .weight = launcher.view(part.weight),
                                  .cosines = table(call.cos),
                                  .sines = table(call.sin),
                                  .positions = launcher.view(call.positions),
                                  .cache = launcher.view(cache),
                                  .places = places,
                                  .tokens = narrow(heads.shape[1]),
                                  .count = narrow(heads.shape[2]),
                                  .total = narrow(heads.rows()),
                                  .lanes = lanes,
                                  .table_rows = narrow(call.cos.shape[0]),
                                  .pairs = narrow(part.pairs),
                                  .interleaved = call.interleaved,
                                  .normalized = part.norm,
                                  .eps = call.eps,
                                  .bias_scale = call.bias_scale,
                                  .scale = part.scale};
    Kernel kernel = make_kernel("rope", threads, {cache.type == Type::q8_0});
    kernel.constants[plain_constant] =
        is_plain({arguments.heads, arguments.bias, arguments.weight}, {arguments.positions, places.slots}) &&
        (!cache || cache.type == Type::q8_0 || (cache.type == Type::f16 && alignment_of(cache) >= 8));
    launcher.launch(kernel, arguments, divide_up(arguments.total, threads / lanes),
                    threads * 16 * value_work);
    launcher.alongside();
  };
  const auto [q, k, v] = call.parts();
  queue_part(q, {});
  queue_part(k, call.k_cache);
  if (call.changes_v()) {
    queue_part(v, call.v_cache);
  } else if (call.is_fused()) {
    queue_copy(launcher, call.v, call.v_cache, places);
  }
  return "rope";
}

}  // namespace gatefuse::vulkan
