#include "blocks/ngram_embedding.h"

#include <climits>
#include <cmath>

#include "blocks/projections.h"
#include "ops/sample_rules.h"

namespace gatefuse::blocks {
namespace {

constexpr const char* table_name = "per_layer_token_embd";

std::vector<uint64_t> read_list(const weights::Reader& keys, const char* name, uint64_t count) {
  const gguf::Value* stored = keys.find(name);
  if (stored == nullptr) keys.refuse_key(name, " is missing");
  std::vector<uint64_t> list;
  for (const gguf::Value& element : stored->elements(0, count)) {
    if (const auto number = element.unsigned_integer()) list.push_back(*number);
  }
  if (list.size() != count)
    keys.refuse_key(name, join_text(": expected ", count, " integers from 0 on, got ", summary(*stored)));
  return list;
}

// Each length of n-gram from 2 on has several heads, and each head has a range of the table to itself.
class Hashes {
 public:
  Hashes(const weights::Reader& keys, int64_t table_rows)
      : longest_(keys.integer("ple.ngram_size", 2, widest_convolution)),
        heads_of_each_(keys.integer("ple.heads_per_ngram", 1, INT16_MAX)),
        end_token_(keys.integer("ple.eos_token_id", 0, INT_MAX)),
        multipliers_(read_list(keys, "ple.layer_multipliers", longest_)),
        offsets_(read_list(keys, "ple.head_offsets", heads())),
        sizes_(read_list(keys, "ple.head_vocab_sizes", heads())) {
    const auto rows = static_cast<uint64_t>(table_rows);
    for (int head = 0; head < heads(); ++head) {
      if (sizes_[head] != 0 && sizes_[head] <= rows && offsets_[head] <= rows - sizes_[head]) continue;
      keys.refuse_key("ple.head_vocab_sizes",
                      join_text(": expected ranges within the table's ", rows, " rows, got ", sizes_[head],
                                " from row ", offsets_[head], " on"));
    }
  }

  int longest() const { return longest_; }
  int heads() const { return (longest_ - 1) * heads_of_each_; }

  // From the marks of a token and those before it. An earlier end token stands for all before it, and for the
  // places before the sequence.
  void find_rows(std::span<const float> marks, std::span<int64_t> rows) const {
    const auto token_at = [&](int back) { return std::llround(marks[back]) - 1; };
    uint64_t hash = token_at(0) * multipliers_[0];
    bool has_ended = false;
    for (int back = 1, head = 0; back < longest_; ++back) {
      has_ended = has_ended || token_at(back) < 0 || token_at(back) == end_token_;
      hash ^= (has_ended ? end_token_ : token_at(back)) * multipliers_[back];
      for (; head < back * heads_of_each_; ++head)
        rows[head] = static_cast<int64_t>(offsets_[head] + hash % sizes_[head]);
    }
  }

 private:
  int longest_;
  int heads_of_each_;
  int end_token_;
  std::vector<uint64_t> multipliers_;
  std::vector<uint64_t> offsets_;
  std::vector<uint64_t> sizes_;
};

// The latest tokens of each token's sequence. Only the device knows a token that the step before has drawn.
// So each has a mark, its id plus 1 as a float, and a convolution delays column j by j tokens. Its state then
// goes into checkpoints and saved states like any other.
class LatestTokens {
 public:
  LatestTokens(Layer& whole, int64_t count)
      : count_(count), past_(whole.state.add_recurrent({count - 1, count})) {
    const int64_t vocabulary =
        whole.reader.packed("token_embd.weight", {Checker::any, whole.hidden_size}).shape[0];
    if (vocabulary > sampling::largest_vocabulary) {
      fail(Status::unsupported, whole.reader.file().label(),
           ": tensor 'token_embd.weight': expected at most ", sampling::largest_vocabulary, " tokens, got ",
           vocabulary);
    }
    const Tensor marks = whole.weights.allocate(Type::f32, std::array{vocabulary, count});
    for (int64_t id = 0; id < vocabulary; ++id)
      std::fill_n(reinterpret_cast<float*>(marks.at(id)), count, static_cast<float>(id + 1));
    const Tensor delays = whole.weights.allocate(Type::f32, std::array{count, count});
    for (int64_t column = 0; column < count; ++column)
      reinterpret_cast<float*>(delays.at(column))[count - 1 - column] = 1;
    marks_ = whole.weights.add(marks);
    delays_ = whole.weights.add(delays);
  }

  Tensor emit(const Pass& pass) const {
    const Indices& indices = pass.indices;
    const Tensor own = pass.program.value(indices.ids.shape[0], count_);
    const Tensor latest = pass.program.value(indices.ids.shape[0], count_);
    pass.program.add(GatherRows{pass.weights[marks_], indices.ids, own});
    pass.program.add(CausalConv{own, pass.weights[delays_], pass.state[past_], indices.recurrent(), latest});
    return latest;
  }

 private:
  int64_t count_;
  state::PartId past_;
  weights::Id<Tensor> marks_;
  weights::Id<Tensor> delays_;
};

Tensor read_table(Layer& whole) {
  const int64_t size = whole.reader.integer("embedding_length_per_layer_input", 1, INT16_MAX);
  return whole.reader.packed(join_text(table_name, ".weight"), {Checker::any, size});
}

float read_table_scale(Layer& whole) {
  const Tensor scale = whole.reader.scales(table_name);
  return scale && whole.reader.file().has_data() ? *static_cast<const float*>(scale.data) : 1;
}

// The embedding gives one value and a key for each stream. A stream takes the value as far as it agrees with
// its key, and also a convolution of what it took, whose taps lie an n-gram apart.
class NgramEmbedding final : public Block {
 public:
  NgramEmbedding(Layer& whole, Layer& layer, const Streams& streams, weights::Id<Tensor> next_norm)
      : streams_(streams),
        table_(read_table(whole)),
        table_scale_(read_table_scale(whole)),
        hashes_(whole.reader, table_.shape[0]),
        latest_(whole, hashes_.longest()),
        width_(layer.reader.integer("ple.conv_kernel", 2, widest_convolution)),
        inputs_(layer, {layer.projection("ple_key", streams.width(), columns()),
                        layer.projection("ple_value", layer.hidden_size, columns())}),
        key_norm_(streams.read_norm(layer, "ple_norm_key")),
        taken_norm_(streams.read_norm(layer, "ple_norm_conv")),
        next_norm_(next_norm),
        taps_(layer.floats("ple_conv1d.weight", {streams.width(), width_})),
        past_(layer.state.add_recurrent({(width_ - 1) * hashes_.longest(), streams.width()})) {
    whole.weights.host_tables.push_back({table_, hashes_.heads()});
  }

  void emit(const Pass& pass, const Tensor& x) const override {
    const Indices& indices = pass.indices;
    const Tensor embedded = pass.program.value(x.shape[0], columns());
    pass.program.add_on_host(
        program::Lookup{table_, table_scale_, latest_.emit(pass), embedded,
                        [this](auto marks, auto rows) { hashes_.find_rows(marks, rows); }});
    const Tensor panel = inputs_.emit(pass, embedded);
    const Tensor keys = panel.slice(1, 0, streams_.width());
    StreamNorm key_norm = streams_.norm(pass, keys, key_norm_, keys);
    key_norm.out_scale = static_cast<float>(streams_.count());  // by which the queries were divided
    pass.program.add(key_norm);

    const Tensor taken = pass.program.value(x.shape[0], streams_.width());
    const Tensor normalized = streams_.normalized(x);
    StreamNorm take = streams_.norm(pass, taken, taken_norm_, normalized);
    take.y = panel.slice(1, keys.columns(), take.x.columns());
    take.query = take.out;
    take.key = key_norm.out;
    take.overwrite = true;
    pass.program.add(take);

    const Tensor& convolved = keys;  // which have served
    pass.program.add(CausalConv{.x = normalized,
                                .weight = pass.weights[taps_],
                                .state = pass.state[past_],
                                .sequences = indices.recurrent(),
                                .out = convolved,
                                .silu = true,
                                .dilation = hashes_.longest()});
    for (const Tensor& update : {taken, convolved})
      pass.program.add(ResidualNorm{.x = streams_.raw(x), .y = update});
    pass.program.add(streams_.hand_on(pass, x, next_norm_));
  }

  bool has_state() const override { return true; }

 private:
  int64_t columns() const { return hashes_.heads() * table_.columns(); }

  Streams streams_;
  Tensor table_;
  float table_scale_;
  Hashes hashes_;
  LatestTokens latest_;
  int64_t width_;
  InputProjections inputs_;
  weights::Id<Tensor> key_norm_;
  weights::Id<Tensor> taken_norm_;
  weights::Id<Tensor> next_norm_;
  weights::Id<Tensor> taps_;
  state::PartId past_;
};

}  // namespace

std::optional<int> ngram_layer(const weights::Reader& keys, int layers) {
  constexpr const char* name = "ple.layers";
  const gguf::Value* list = keys.find(name);
  if (list == nullptr || (list->type() == gguf::ValueType::array && list->size() == 0)) return {};
  // A file has room for only one set of hashes.
  if (list->size() > 1) weights::refuse_variant(keys.file(), keys.key(name), "n-grams in several layers");
  return keys.integer(name, 0, layers - 1);
}

BlockPointer ngram_embedding(Layer& whole, Layer& layer, const Streams& streams,
                             weights::Id<Tensor> next_norm) {
  return std::make_shared<NgramEmbedding>(whole, layer, streams, next_norm);
}

}  // namespace gatefuse::blocks
