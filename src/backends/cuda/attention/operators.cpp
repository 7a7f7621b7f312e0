// Chooses the attention kernels. The host knows the shapes, but not a cache's lengths.
#include "backends/cuda/operators.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <utility>

#include "backends/cuda/attention/stages.h"

namespace gatefuse::cuda {

namespace attention {
namespace {

// From this many queries on, a sequence is worth tiles of its own for each head.
constexpr int long_queries = 32;
// With more sequences, a list is cheaper than every block's own search.
constexpr int most_searched_sequences = 63;
// Keys that one block gets through in about the time that splitting them would add.
constexpr int short_keys = 1024;
constexpr int long_keys = 16384;
constexpr int fewest_narrow_granules = 5;  // of a split

Heads heads_of(const Tensor& tensor) {
  // Any stride will do for an axis of one entry, and bulk copies accept this one.
  const auto stride = [&](int axis) { return tensor.shape[axis] > 1 ? tensor.strides[axis] : 16; };
  const uintptr_t address_bits = reinterpret_cast<uintptr_t>(tensor.data) | stride(0) | stride(1) | stride(2);
  return {static_cast<char*>(tensor.data),
          stride(0),
          stride(1),
          stride(2),
          tensor.type,
          static_cast<int16_t>(tensor.columns()),
          address_bits % 16 == 0 && tensor.columns() % 8 == 0};
}

// Whether a Q8_0 cache can go through PackedRows, in pieces of `size` values, as a dense one can. Each
// piece must fit in packed_stride together with its skew.
bool lands_packed(const Heads& heads, int size) {
  const uintptr_t row_bits = reinterpret_cast<uintptr_t>(heads.data) | heads.token_stride | heads.head_stride;
  return heads.type == Type::q8_0 && heads.size % size == 0 && row_bits % (size / 16) == 0 &&
         heads.batch_stride % 16 == 0;
}

// Any of the operators, with the queries and out as [batch, token, head, size].
class Call {
 public:
  Call(Launcher& launcher, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
       const AttentionOptions& options, const Tensor& latent_q = {})
      : launcher_(launcher),
        q_(q),
        k_(k),
        v_(v),
        size_(padded_size(static_cast<int>(std::max(k.columns(), v.columns())))),
        latent_(static_cast<bool>(latent_q)),
        large_(latent_ || size_ > 256),
        // Other queries would lose too much as BF16, while F16 holds BF16 keys exactly.
        operands_(!large_ && q.type == Type::bf16 && k.type == Type::bf16 ? Type::bf16 : Type::f16),
        invariant_(options.batch_invariant) {
    if (q.shape[1] * q.shape[2] > INT32_MAX - 1024 || q.shape[0] * q.shape[1] > INT32_MAX / 2)
      fail(Status::unsupported, "cuda: the tensors are too large for one call");
    const double scale = options.scale_for(q.columns() + (latent_ ? v.columns() : 0)) * std::numbers::log2e;
    problem = {.q = heads_of(q),
               .k = heads_of(k),
               .v = heads_of(v),
               .out = heads_of(out),
               .partial_size = round_up(static_cast<int>(v.columns()), 8),
               .kv_heads = static_cast<int>(k.shape[2]),
               .group = static_cast<int>(q.shape[2] / k.shape[2]),
               // Below 1e-20, no score within range changes a weight.
               .scale = static_cast<float>(std::clamp<double>(std::abs(scale), 1e-20, FLT_MAX)),
               .query_sign = scale < 0 ? -1.0F : 1.0F,
               .sequences = {.count = static_cast<int>(q.shape[0]),
                             .tokens = static_cast<int>(q.shape[1]),
                             .capacity = static_cast<int>(k.shape[1]),
                             .slot_count = static_cast<int>(k.shape[0]),
                             .table = PageTable::of(k, {}),
                             .window = static_cast<int>(k.shape[1])}};
    if (latent_) latent_q_ = heads_of(latent_q);
    const int packed_size = large_ ? 64 : size_;
    packed_ = lands_packed(problem.k, packed_size) && lands_packed(problem.v, packed_size);
  }

  const char* queue() {
    reserve_workspace();
    if (invariant_) {
      const Partition fixed{.fixed_splits = true};
      if (large_) queue_large(LargeForm::narrow, fixed);
      if (!large_) queue_general(Form::medium, fixed);
      return "invariant";
    }
    const Sequences& sequences = problem.sequences;
    // The sequences that differ in length the most are a prompt and single tokens that decode beside it.
    const bool mixed = sequences.cached && sequences.count > 1;
    const int longest = mixed ? sequences.tokens - (sequences.count - 1) : sequences.tokens;
    if (large_) return choose_large(mixed, longest);
    if (suits_slim()) {
      queue_slim();
      return "slim";
    }
    if (longest < long_queries) {
      const bool narrow = mixed || sequences.tokens * problem.group <= (has_room_for_half_tiles() ? 64 : 32);
      queue_general(narrow ? Form::narrow : Form::medium, {});
      return narrow ? "narrow" : "medium";
    }
    if (!mixed) return queue_long({});
    queue_general(Form::narrow, {.most_queries = long_queries - 1});
    return queue_long({.fewest_queries = long_queries});
  }

  Problem problem;
  View gate;  // until a launch has applied it

 private:
  int multiprocessors() const { return launcher_.gpu().multiprocessors; }

  // As many blocks as run at once, for each key head.
  int split_target(Form form) const {
    if (large_) return (invariant_ ? 2 : 1) * multiprocessors() / problem.kv_heads;
    const auto fitting = launcher_.gpu().shared_bytes / tile_shape(form, size_).shared_bytes(size_);
    const int blocks = invariant_ ? 6 : std::clamp(static_cast<int>(fitting), 2, 3);
    return blocks * multiprocessors() / problem.kv_heads;
  }

  // The most tiles that any lengths give.
  int64_t most_tiles(const Partition& partition) const {
    const Sequences& sequences = problem.sequences;
    const int64_t tokens = sequences.tokens;
    const auto tiles_of = [&](int64_t queries) {
      return divide_up(queries * partition.group, partition.tile_rows);
    };
    if (!sequences.cached) return sequences.count * tiles_of(tokens);
    const int64_t count = std::min(int64_t{sequences.count} + 1, tokens / partition.fewest_queries);
    return std::min({(tokens * partition.group + count * (partition.tile_rows - 1)) / partition.tile_rows,
                     tokens * tiles_of(1), count * tiles_of(partition.most_queries)});
  }

  // Enough for every way that these shapes, or fewer tokens, may take. The passes run in turn and share it.
  void reserve_workspace() {
    Arena& arena = launcher_.arena();
    const auto tiles = [&](int rows) { return most_tiles({.group = problem.group, .tile_rows = rows}); };
    const int narrow_rows =
        large_ ? large_shape(LargeForm::narrow, latent_).rows() : tile_shape(Form::narrow, size_).rows();
    const int medium_rows =
        large_ ? large_shape(invariant_ ? LargeForm::narrow : LargeForm::wide, latent_).rows()
               : tile_shape(Form::medium, size_).rows();
    int64_t rows =
        std::max(split_target(Form::narrow) * narrow_rows, split_target(Form::medium) * medium_rows);
    if (invariant_) rows += tiles(medium_rows) * medium_rows;
    if (!invariant_ && problem.sequences.capacity <= (size_ < 256 ? 64 : 32)) rows = 0;  // one tile of keys
    partials_ = arena.take<float>(rows * problem.kv_heads * problem.partial_size);
    summaries_ = arena.take<float2>(rows * problem.kv_heads);
    list_ = arena.take<Item>(tiles(narrow_rows) + split_target(Form::narrow) + split_target(Form::medium));
    split_list_ = arena.take<Item>(std::max(split_target(Form::narrow), split_target(Form::medium)));
    counters_ = arena.take<int>(2);
    if (invariant_ || problem.sequences.tokens < long_queries) return;
    const auto reserve_copy = [&](const Tensor& tensor) {
      const auto& shape = tensor.shape;
      return tensor.type == operands_ && shape[3] % 8 == 0
                 ? Tensor{}
                 : arena.take(operands_, {shape[0], shape[1], shape[2], round_up(shape[3], 8)});
    };
    if (!large_) q_copy_ = reserve_copy(q_);
    if (problem.sequences.cached) return;  // most of a cache may be unused
    k_copy_ = reserve_copy(k_);
    v_copy_ = reserve_copy(v_);
  }

  // Completes the partition with up to `target` splits, and returns the most items that it gives.
  int64_t split(Partition& partition, int target) const {
    const Sequences& sequences = problem.sequences;
    partition.group = problem.group;
    const int64_t tiles = most_tiles(partition);
    // A window need not start where a granule does, and a sequence's queries each have their own.
    const int64_t reach = std::min<int64_t>(sequences.capacity, int64_t{sequences.window} + sequences.tokens);
    const int64_t most_granules = divide_up(reach, partition.granule);
    const bool fills_the_gpu = !sequences.cached && 2 * tiles > target;
    const bool splits = !fills_the_gpu && most_granules > (invariant_ ? 1 : partition.fewest_granules);
    partition.target = splits ? target : 0;
    return std::min(tiles + partition.target, tiles * (most_granules + 1));
  }

  void merge(Pass pass, int64_t items) {
    const Partition& partition = pass.partition;
    if (partition.target <= 1) return;
    const bool has_all_rows = partition.fewest_queries == 1 && partition.most_queries == INT32_MAX;
    const bool gates = has_all_rows && gate.vectors && problem.out.aligned;
    if (gates) return launch_merge(launcher_, pass, items, std::exchange(gate, {}));
    if (pass.split_list != nullptr) {
      pass.list = pass.split_list;
      items = std::min<int64_t>(items, partition.target);
    }
    launch_merge(launcher_, pass, items, {});
  }

  // With more tokens, the narrow form's bandwidth counts for more.
  bool suits_slim() const {
    const auto is_plain = [](const Heads& heads) {
      return heads.type == Type::f16 && heads.aligned && std::in_range<uint32_t>(heads.token_stride);
    };
    const Sequences& sequences = problem.sequences;
    return sequences.cached && sequences.tokens <= 4 && sequences.count <= most_searched_sequences &&
           size_ <= 128 && problem.k.size == size_ && problem.v.size == size_ && is_plain(problem.k) &&
           is_plain(problem.v) && problem.q.aligned && problem.query_sign > 0;
  }

  // Two blocks on each multiprocessor. A third starts too late to fetch anything early, and pays only on long
  // caches.
  void queue_slim() {
    Partition partition{.tile_rows = SlimTile::rows, .granule = SlimTile::keys};
    const int blocks = problem.sequences.window > long_keys ? 3 : 2;
    const int target = blocks * multiprocessors() / problem.kv_heads;
    const int64_t items = split(partition, std::max(target - 1, 0));
    const Pass pass{problem, partition, nullptr, partials_, summaries_};
    launch_slim(launcher_, pass, items);
    merge(pass, items);
  }

  // With its list of items, if it needs one.
  Pass begin_pass(const Partition& partition, int64_t items) {
    Pass pass{problem, partition, nullptr, partials_, summaries_};
    if (problem.sequences.cached && problem.sequences.count > most_searched_sequences) {
      pass.list = list_;
      if (!invariant_) pass.split_list = split_list_;
      launch_listing(launcher_, pass, items, nullptr);
    }
    return pass;
  }

  // A narrow block's few warps take long over each row's start and end. While the GPU has blocks to spare,
  // the several queries of one sequence therefore go in more tiles.
  bool has_room_for_half_tiles() const {
    const Sequences& sequences = problem.sequences;
    if (!sequences.cached || sequences.count != 1 || sequences.tokens == 1) return false;
    const TileShape shape = tile_shape(Form::narrow, size_, packed_);
    const int64_t tiles = divide_up(int64_t{sequences.tokens} * problem.group, shape.rows() / 2);
    return tiles * divide_up(int64_t{sequences.window}, fewest_narrow_granules * shape.keys) <=
           split_target(Form::narrow);
  }

  void queue_general(Form form, Partition partition) {
    const TileShape shape = tile_shape(form, size_, packed_);
    partition.tile_rows = shape.rows();
    partition.granule = partition.fixed_splits ? fixed_granule : shape.keys;
    if (form == Form::narrow) {
      partition.fewest_granules = fewest_narrow_granules;
      if (has_room_for_half_tiles()) partition.tile_rows /= 2;
      partition.crowded_granules = 64;
    }
    const int64_t items = split(partition, form == Form::wide ? 0 : split_target(form));
    const Pass pass = begin_pass(partition, items);
    const auto launch = packed_                  ? launch_general<Type::q8_0>
                        : operands_ == Type::f16 ? launch_general<Type::f16>
                                                 : launch_general<Type::bf16>;
    launch(launcher_, pass, form, items);
    merge(pass, items);
  }

  const char* queue_large(LargeForm form, Partition partition) {
    const LargeShape shape = large_shape(form, latent_);
    partition.tile_rows = shape.rows();
    partition.granule = partition.fixed_splits ? fixed_granule : shape.keys;
    partition.fewest_granules = 128 / shape.keys + 1;
    const int target = split_target(Form::medium);
    // One sequence that fills the GPU needs no launch of the merge.
    const bool fills_the_gpu =
        !invariant_ && problem.sequences.count == 1 && q_.shape[1] * problem.group / shape.rows() >= target;
    const int64_t items = split(partition, fills_the_gpu ? 0 : target);
    const Pass pass = begin_pass(partition, items);
    (latent_ ? launch_large<true> : launch_large<false>)(launcher_, {pass, latent_q_, packed_}, form, items);
    merge(pass, items);
    return form == LargeForm::narrow ? "large, narrow"
           : form == LargeForm::wide ? "large, wide"
                                     : "large, wgmma";
  }

  const char* choose_large(bool mixed, int longest) {
    convert_inputs();
    const bool copies = packed_ || (problem.k.has_pieces() && problem.v.has_pieces());
    const bool hopper =
        launcher_.gpu().warpgroups && copies && problem.q.aligned && (!latent_ || latent_q_.aligned);
    const LargeForm wide = hopper ? LargeForm::warpgroups : LargeForm::wide;
    const int64_t rows = int64_t{mixed ? 1 : longest} * problem.group;
    const LargeForm form = rows <= large_shape(LargeForm::narrow, latent_).rows() ? LargeForm::narrow : wide;
    if (form == wide || longest < long_queries || !mixed) return queue_large(form, {});
    queue_large(form, {.most_queries = long_queries - 1});
    return queue_large(wide, {.fewest_queries = long_queries});
  }

  void convert_inputs() {
    const auto convert = [&](Heads& heads, const Tensor& copy) {
      if (!copy) return;
      launch_conversion(launcher_, heads, copy);
      heads = heads_of(copy);
    };
    convert(problem.q, q_copy_);
    convert(problem.k, k_copy_);
    convert(problem.v, v_copy_);
  }

  const char* queue_long(Partition partition) {
    convert_inputs();
    const Sequences& sequences = problem.sequences;
    const int64_t large_tiles = q_.shape[0] * q_.shape[2] * divide_up(q_.shape[1], 128);
    const bool copies_keys =
        problem.k.type == operands_ && suits_bulk_copies(problem.k) && suits_bulk_copies(problem.v);
    const bool hopper = launcher_.gpu().warpgroups && (copies_keys || packed_) && problem.query_sign > 0 &&
                        !k_.empty() && suits_bulk_copies(problem.q);
    if (large_tiles * (hopper ? 3 : 1) < multiprocessors() && sequences.window > short_keys) {
      queue_general(Form::medium, partition);
      return "medium";
    }
    if (!hopper) {
      queue_general(Form::wide, partition);
      return "wide";
    }
    partition.tile_rows = warpgroup_shape(size_, packed_).rows();
    partition.granule = fixed_granule;
    Pass listing{problem, partition, list_};
    if (!sequences.cached) listing.problem.sequences.count = 1;  // all batches are cut alike
    const int64_t items = most_tiles(partition) / q_.shape[0];
    launch_listing(launcher_, listing, items, counters_);
    launch_hopper(launcher_, {problem, partition, list_}, items, counters_);
    return "wgmma";
  }

  Launcher& launcher_;
  Tensor q_, k_, v_;
  int size_;
  bool latent_;
  bool large_;
  Heads latent_q_;
  Type operands_;
  bool invariant_;
  bool packed_ = false;
  float* partials_ = nullptr;
  float2* summaries_ = nullptr;
  Item* list_ = nullptr;
  Item* split_list_ = nullptr;
  int* counters_ = nullptr;
  Tensor q_copy_, k_copy_, v_copy_;  // rounded to the operands' type
};

template <class Cached>
Sequences sequences_of(const Cached& operation, const Tensor& cache) {
  const CacheShape shape = cache_shape(cache, operation.page_table);
  return {.cached = true,
          .starts = static_cast<const int*>(operation.query_starts.data),
          .lengths = static_cast<const int*>(operation.key_lengths.data),
          .slots = static_cast<const int*>(operation.slots.data),
          .count = static_cast<int>(operation.slots.shape[0]),
          .tokens = static_cast<int>(operation.q.shape[0]),
          .capacity = static_cast<int>(shape.capacity),
          .slot_count = static_cast<int>(shape.slots),
          .table = PageTable::of(cache, operation.page_table),
          .causal = true,
          .window = static_cast<int>(shape.capacity),
          .settled = operation.settled};
}

}  // namespace
}  // namespace attention

const char* queue(Launcher& launcher, const Attention& operation) {
  attention::Call call(launcher, operation.q, operation.k, operation.v, operation.out, operation.options);
  call.problem.sequences.causal = operation.causal;
  call.problem.out_scale = operation.out_scale;
  return call.queue();
}

const char* queue(Launcher& launcher, const CachedAttention& operation) {
  attention::Call call(launcher, operation.q.repeat(0, 1), operation.k_cache, operation.v_cache,
                       operation.out.repeat(0, 1), operation.options);
  call.problem.sinks = view_of(operation.sinks);
  attention::Sequences& sequences = call.problem.sequences;
  sequences = attention::sequences_of(operation, operation.k_cache);
  if (operation.window > 0 && operation.window < sequences.window)
    sequences.window = static_cast<int>(operation.window);
  call.gate = view_of(operation.gate);
  const char* kernel = call.queue();
  if (call.gate.columns != 0) attention::launch_gate(launcher, call.problem, call.gate);
  return kernel;
}

const char* queue(Launcher& launcher, const LatentAttention& operation) {
  attention::Call call(launcher, operation.q_rotary.repeat(0, 1), operation.rotary_keys(),
                       operation.latents(), operation.out.repeat(0, 1), operation.options,
                       operation.q.repeat(0, 1));
  call.problem.sequences = attention::sequences_of(operation, operation.cache);
  return call.queue();
}

}  // namespace gatefuse::cuda
