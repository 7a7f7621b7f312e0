#include "attention/workload.h"

#include <algorithm>
#include <cstring>

#include "backends/reference/operators.h"
#include "base/portable.h"
#include "conformance/cases/attention_setting.h"
#include "synthetic/random.h"

namespace gatefuse::cli {
namespace {

// Each row is a random stretch of a pool, which is far quicker to make than fresh values.
HostTensor gaussian_heads(Type type, std::initializer_list<int64_t> shape, synthetic::Random& random) {
  constexpr int64_t pool_values = 1 << 20;
  const HostTensor pool = synthetic::gaussian(type, {pool_values + max_head_size}, random);
  HostTensor heads(type, shape);
  const int64_t bytes = heads.view().row_bytes();
  const int64_t value_bytes = row_bytes(type, 1);
  for (size_t offset = 0; offset < heads.bytes(); offset += bytes)
    std::memcpy(heads.data() + offset, pool.data() + random.below(pool_values) * value_bytes, bytes);
  return heads;
}

// The keys that a query sees, as their first and their count.
std::pair<int64_t, int64_t> visible_keys(const AttentionShape& shape, int64_t query) {
  const int64_t end =
      shape.causal ? std::max<int64_t>(shape.keys - shape.queries + query + 1, 0) : shape.keys;
  const int64_t count = shape.window != 0 ? std::min(end, shape.window) : end;
  return {end - count, count};
}

}  // namespace

double AttentionShape::operations() const {
  double pairs = 0;
  for (int64_t query = 0; query < queries; ++query)
    pairs += static_cast<double>(visible_keys(*this, query).second);
  return 4 * pairs * static_cast<double>(sequences * heads * size);
}

double AttentionShape::key_bytes() const {
  return 2 * static_cast<double>(keys - visible_keys(*this, 0).first) *
         static_cast<double>(sequences * kv_heads * row_bytes(type, size));
}

AttentionWorkload::AttentionWorkload(Device& device, const AttentionShape& shape)
    : device_(device), shape_(shape) {
  const auto view = [&](Type type, int64_t tokens, int64_t heads) {
    return Tensor::dense(nullptr, type, {shape.sequences, tokens, heads, shape.size});
  };
  const Tensor q_shape = view(shape.query_type, shape.queries, shape.heads);
  const Tensor k_shape = view(shape.type, shape.keys, shape.kv_heads);
  device.plan(Attention{q_shape, k_shape, k_shape, q_shape});  // refuses bad shapes before any allocation
  const int64_t bytes = 2 * (q_shape.bytes() + k_shape.bytes());
  if (device.info().memory_bytes != 0 && static_cast<size_t>(bytes) > device.info().memory_bytes) {
    fail(Status::out_of_memory, "the tensors take ", bytes, " bytes, and ", device.info().name, " has ",
         device.info().memory_bytes, "; give fewer --sequences, or shorter ones with --tokens or --depth");
  }

  synthetic::Random random(1);
  q_ = gaussian_heads(shape.query_type, {shape.sequences, shape.queries, shape.heads, shape.size}, random);
  k_ = gaussian_heads(shape.type, {shape.sequences, shape.keys, shape.kv_heads, shape.size}, random);
  v_ = gaussian_heads(shape.type, {shape.sequences, shape.keys, shape.kv_heads, shape.size}, random);
  const Tensor q = place(q_);
  out_ = place(q_);
  const AttentionOptions options{.batch_invariant = shape.batch_invariant};
  // On a GPU, several calls hide the cost of starting a graph.
  const int64_t fewest_calls = device.info().host_memory ? 1 : 10;
  if (!shape.cached) {
    calls_.assign(fewest_calls, Attention{q, place(k_), place(v_), out_, shape.causal, 1, options});
    return;
  }

  const auto indices = [&](int64_t first, int64_t step) {
    const HostTensor array(Type::i32, {shape.sequences});
    for (int64_t i = 0; i < shape.sequences; ++i)
      array.data<int32_t>()[i] = static_cast<int32_t>(first + i * step);
    return place(array);
  };
  const auto flat = [&](const Tensor& tensor) {
    return Tensor::dense(tensor.data, tensor.type,
                         {shape.sequences * shape.queries, shape.heads, shape.size});
  };
  CachedAttention call{.q = flat(q),
                       .query_starts = indices(0, shape.queries),
                       .key_lengths = indices(shape.keys, 0),
                       .slots = indices(0, 1),
                       .out = flat(out_),
                       .window = shape.window,
                       .options = options};
  constexpr int64_t most_layers = 1024;
  constexpr int64_t most_bytes = int64_t{1} << 30;
  const int64_t wanted = 1 + static_cast<int64_t>(4 * device.info().cache_bytes / shape.key_bytes());
  const int64_t layers = std::min({wanted, most_layers, divide_up(most_bytes, k_shape.bytes())});
  const Tensor keys = place(k_, layers);
  const Tensor values = place(v_, layers);
  for (int64_t index = 0; index < std::max(layers, fewest_calls); ++index) {
    call.k_cache = keys.slice(0, index % layers * shape.sequences, shape.sequences);
    call.v_cache = values.slice(0, index % layers * shape.sequences, shape.sequences);
    calls_.emplace_back(call);
  }
}

Tensor AttentionWorkload::place(const HostTensor& content, int64_t copies) {
  memory_.push_back(device_.allocate(content.bytes() * copies));
  Tensor view = content.view();
  view.data = memory_.back().get();
  view.shape[0] *= copies;
  for (int64_t copy = 0; copy < copies; ++copy)
    device_.upload(view.at() + copy * content.bytes(), content.data(), content.bytes(), nullptr);
  return view;
}

void AttentionWorkload::spoil_output() {
  const std::vector<uint8_t> nans(out_.bytes(), 0xFF);
  device_.upload(out_.data, nans.data(), nans.size(), nullptr);
}

conformance::Verdict AttentionWorkload::check(int64_t samples) {
  synthetic::Random random(2);
  conformance::Verdict verdict;
  for (int64_t sample = 0; sample < samples; ++sample) {
    const auto pick = [&](int64_t count) {
      return sample < 2 ? (1 - sample) * (count - 1) : random.below(count);
    };
    const int64_t sequence = pick(shape_.sequences);
    const int64_t query = pick(shape_.queries);
    const int64_t head = pick(shape_.heads);
    const auto keys_of = [&](const HostTensor& all) {
      const auto [first, count] = visible_keys(shape_, query);
      const int64_t kv_head = head / (shape_.heads / shape_.kv_heads);
      return all.view().slice(0, sequence, 1).slice(1, first, count).slice(2, kv_head, 1);
    };
    const Tensor q = q_.view().slice(0, sequence, 1).slice(1, query, 1).slice(2, head, 1);
    const HostTensor got(out_.type, {1, shape_.size});
    device_.download(got.data(), out_.at(sequence, query, head), got.bytes(), nullptr);
    verdict.merge(
        conformance::compare(join_text("out at ", sequence, ", ", query, ", ", head, " ").c_str(), got.view(),
                             reference::evaluate(Attention{q, keys_of(k_), keys_of(v_)}),
                             conformance::Heads{.kv = shape_.type, .q = shape_.query_type}.tolerance()));
  }
  return verdict;
}

}  // namespace gatefuse::cli
