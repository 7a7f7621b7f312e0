#include "attention/workload.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "backends/reference/operators.h"
#include "base/portable.h"
#include "conformance/cases/attention_setting.h"
#include "formats/q8_0.h"
#include "synthetic/random.h"

namespace gatefuse::cli {
namespace {

// Each row is a random stretch of a pool, which is far quicker to make than fresh values.
HostTensor gaussian_heads(Type type, std::initializer_list<int64_t> shape, synthetic::Random& random) {
  constexpr int64_t pool_values = 1 << 20;
  constexpr int64_t block_values = formats::Q8_0::block_values;
  const bool is_packed = type == Type::q8_0;
  const HostTensor values =
      synthetic::gaussian(is_packed ? Type::f32 : type, {pool_values + max_head_size}, random);
  const HostTensor pool = is_packed ? HostTensor(type, {pool_values + max_head_size}) : values;
  if (is_packed) reference::store(reference::load(values.view()), pool.view());
  HostTensor heads(type, shape);
  const int64_t bytes = heads.view().row_bytes();
  const int64_t step = is_packed ? block_values : 1;
  const int64_t step_bytes = row_bytes(type, step);
  for (size_t offset = 0; offset < heads.bytes(); offset += bytes)
    std::memcpy(heads.data() + offset, pool.data() + random.below(pool_values / step) * step_bytes, bytes);
  return heads;
}

// Gives each sequence its pages, which lie all over the pool if there is a page table.
HostTensor make_table(const AttentionShape& shape, int64_t pages_each, synthetic::Random& random) {
  std::vector<int32_t> pages(shape.sequences * pages_each);
  std::iota(pages.begin(), pages.end(), 0);
  for (int64_t last = std::ssize(pages) - 1; last > 0 && shape.page_tokens != 0; --last)
    std::swap(pages[last], pages[random.below(last + 1)]);
  const int64_t width = std::max(pages_each, shape.table_width);
  const HostTensor table(Type::i32, {shape.sequences, width});
  std::fill_n(table.data<int32_t>(), shape.sequences * width, -1);
  for (int64_t sequence = 0; sequence < shape.sequences; ++sequence)
    std::copy_n(pages.begin() + sequence * pages_each, pages_each, table.data<int32_t>() + sequence * width);
  return table;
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
  const int64_t page_tokens = shape.page_tokens != 0 ? shape.page_tokens : shape.keys;
  const int64_t pages_each = divide_up(shape.keys, page_tokens);
  const int64_t pages = shape.sequences * pages_each;
  const Tensor q_shape =
      Tensor::dense(nullptr, shape.query_type, {shape.sequences, shape.queries, shape.heads, shape.size});
  const Tensor floats =
      Tensor::dense(nullptr, Type::f16, {shape.sequences, shape.keys, shape.kv_heads, shape.size});
  device.plan(Attention{q_shape, floats, floats, q_shape});  // refuses bad shapes before any allocation
  const Tensor k_shape = Tensor::dense(nullptr, shape.type, {pages, page_tokens, shape.kv_heads, shape.size});
  const int64_t bytes = 2 * (q_shape.bytes() + k_shape.bytes());
  if (device.info().memory_bytes != 0 && static_cast<size_t>(bytes) > device.info().memory_bytes) {
    fail(Status::out_of_memory, "the tensors take ", bytes, " bytes, and ", device.info().name, " has ",
         device.info().memory_bytes, "; give fewer --sequences, or shorter ones with --tokens or --depth");
  }

  synthetic::Random random(1);
  q_ = gaussian_heads(shape.query_type, {shape.sequences, shape.queries, shape.heads, shape.size}, random);
  k_ = gaussian_heads(shape.type, {pages, page_tokens, shape.kv_heads, shape.size}, random);
  v_ = gaussian_heads(shape.type, {pages, page_tokens, shape.kv_heads, shape.size}, random);
  table_ = make_table(shape, pages_each, random);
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
                       .options = options,
                       .settled = shape.settled};
  if (shape.page_tokens != 0) call.page_table = place(table_);
  constexpr int64_t most_layers = 1024;
  constexpr int64_t most_bytes = int64_t{1} << 30;
  const int64_t wanted = 1 + static_cast<int64_t>(4 * device.info().cache_bytes / shape.key_bytes());
  const int64_t layers = std::min({wanted, most_layers, divide_up(most_bytes, k_shape.bytes())});
  const Tensor keys = place(k_, layers);
  const Tensor values = place(v_, layers);
  for (int64_t index = 0; index < std::max(layers, fewest_calls); ++index) {
    call.k_cache = keys.slice(0, index % layers * pages, pages);
    call.v_cache = values.slice(0, index % layers * pages, pages);
    calls_.emplace_back(call);
  }
}

HostTensor AttentionWorkload::seen_by(const HostTensor& cache, int64_t sequence, int64_t query,
                                      int64_t head) const {
  const auto [first, count] = visible_keys(shape_, query);
  const Tensor pool = cache.view();
  const auto* pages = reinterpret_cast<const int32_t*>(table_.view().at(sequence));
  const int64_t kv_head = head / (shape_.heads / shape_.kv_heads);
  const HostTensor rows(shape_.type, {1, count, 1, shape_.size});
  for (int64_t key = first; key < first + count; ++key) {
    std::memcpy(rows.data() + (key - first) * pool.row_bytes(),
                pool.at(pages[key / pool.shape[1]], key % pool.shape[1], kv_head), pool.row_bytes());
  }
  return rows;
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
    const HostTensor keys = seen_by(k_, sequence, query, head);
    const HostTensor values = seen_by(v_, sequence, query, head);
    const Tensor q = q_.view().slice(0, sequence, 1).slice(1, query, 1).slice(2, head, 1);
    const HostTensor got(out_.type, {1, shape_.size});
    device_.download(got.data(), out_.at(sequence, query, head), got.bytes(), nullptr);
    verdict.merge(
        conformance::compare(join_text("out at ", sequence, ", ", query, ", ", head, " ").c_str(), got.view(),
                             reference::evaluate(Attention{q, keys.view(), values.view()}),
                             conformance::Heads{.kv = shape_.type, .q = shape_.query_type}.tolerance()));
  }
  return verdict;
}

}  // namespace gatefuse::cli
