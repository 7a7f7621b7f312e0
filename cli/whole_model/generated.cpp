#include "whole_model/generated.h"

#include <cmath>
#include <map>

#include "base/error.h"
#include "progress.h"
#include "synthetic/weights.h"
#include "whole_model/walk.h"

namespace gatefuse::cli {
namespace {

constexpr int64_t attention_interval = 4;  // where the other layers have the delta rule
constexpr int64_t convolution_width = 4;
// Layers add little to a token, so tokens stay unlike each other and spread over the experts.
constexpr float output_gain = 0.1F;

// Draws runs of rows from small pools, which is much quicker than making every block.
class RowSource {
 public:
  void produce(Type type, int64_t rows, int64_t columns, float deviation, const gguf::Sink& sink) {
    constexpr int64_t pool_rows = 4096;
    constexpr int64_t run_rows = 256;
    HostTensor& pool = pools_[{type, columns, deviation}];
    if (!pool) pool = synthetic::weights(type, {pool_rows, columns}, random_, deviation);
    const int64_t block_bytes = type_info(type).block_bytes;
    const int64_t row_bytes = pool.view().row_bytes();
    for (int64_t first = 0; first < rows; first += run_rows) {
      const int64_t start = random_.below((pool_rows - run_rows) * row_bytes / block_bytes) * block_bytes;
      sink({pool.data() + start, static_cast<size_t>(std::min(run_rows, rows - first) * row_bytes)});
    }
  }

 private:
  std::map<std::tuple<Type, int64_t, float>, HostTensor> pools_;
  synthetic::Random random_{1};
};

// Byte-level BPE spells the bytes that are not printable as the characters from 256 on.
std::vector<std::string> byte_tokens() {
  std::vector<std::string> tokens;
  for (int byte = 0, next = 256; byte < 256; ++byte) {
    const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    const int code = printable ? byte : next++;
    tokens.push_back(
        code < 128 ? std::string{static_cast<char>(code)}
                   : std::string{static_cast<char>(0xC0 | code >> 6), static_cast<char>(0x80 | (code & 63))});
  }
  return tokens;
}

// Made-up words, so that a text front end has something to print.
void add_vocabulary(gguf::Writer& writer, int64_t vocabulary) {
  std::vector<std::string> tokens = byte_tokens();
  const std::string space = tokens[' '];
  tokens.push_back(space + "w");
  while (std::ssize(tokens) < vocabulary) tokens.push_back(join_text(space, "w", tokens.size()));
  writer.set("tokenizer.ggml.model", "gpt2");
  writer.set("tokenizer.ggml.pre", "qwen2");
  writer.set("tokenizer.ggml.tokens", tokens);
  writer.set("tokenizer.ggml.merges", std::vector{space + " w"});
}

void add_keys(gguf::Writer& writer, const ModelShape& shape, int64_t layers) {
  const auto set = [&](const char* key, gguf::OwnedValue value) {
    writer.set(join_text(shape.architecture, ".", key), std::move(value));
  };
  const auto set_sizes = [&](std::initializer_list<std::pair<const char*, int64_t>> sizes) {
    for (const auto& [key, size] : sizes) {
      if (size != 0) set(key, static_cast<uint32_t>(size));
    }
  };
  writer.set("general.architecture", shape.architecture);
  writer.set("general.name", join_text(shape.name, " with random weights"));
  const auto& [attention, delta, feed_forward] = std::tie(shape.attention, shape.delta, shape.feed_forward);
  set_sizes({{"block_count", layers},
             {"context_length", shape.context},
             {"vocab_size", shape.vocabulary},
             {"embedding_length", shape.hidden},
             {"feed_forward_length", feed_forward.size},
             {"expert_feed_forward_length", feed_forward.experts != 0 ? feed_forward.size : 0},
             {"expert_shared_feed_forward_length", feed_forward.shared_size},
             {"expert_count", feed_forward.experts},
             {"expert_used_count", feed_forward.top_k},
             {"attention.head_count", attention.heads},
             {"attention.head_count_kv", attention.kv_heads},
             {"attention.key_length", attention.size},
             {"attention.value_length", attention.size},
             {"attention.sliding_window", attention.window},
             {"rope.dimension_count", attention.rotated}});
  set("attention.layer_norm_rms_epsilon", 1e-6F);
  set("rope.freq_base", 1e6F);
  if (delta.heads == 0) return;
  set_sizes({{"full_attention_interval", attention_interval},
             {"ssm.conv_kernel", convolution_width},
             {"ssm.state_size", delta.size},
             {"ssm.group_count", delta.key_heads},
             {"ssm.time_step_rank", delta.heads},
             {"ssm.inner_size", delta.heads * delta.size}});
  set("rope.dimension_sections", std::vector<int32_t>{11, 11, 10, 0});
}

class TensorMaker {
 public:
  TensorMaker(gguf::Writer& writer, const ModelShape& shape, int64_t layers)
      : writer_(writer), shape_(shape), layers_(layers) {}

  void ends() {
    const Type type = shape_.type_of("token_embd", 0);
    const int64_t hidden = shape_.hidden;
    const int64_t other_rows = shape_.vocabulary - walk_rows;
    writer_.add_tensor("token_embd.weight", type, std::array{shape_.vocabulary, hidden},
                       [=, source = source_](const gguf::Sink& sink) {
                         write_walk(type, hidden, sink);
                         source->produce(type, other_rows, hidden, walk_deviation, sink);
                       });
    norm("output_norm", hidden);
    matrix("output", {shape_.vocabulary, hidden});
  }

  void layer(int64_t index) {
    layer_ = index;
    prefix_ = join_text("blk.", index, ".");
    norm("attn_norm", shape_.hidden);
    if (shape_.delta.heads != 0 && (index + 1) % attention_interval != 0) {
      delta();
    } else {
      attention();
    }
    norm(shape_.feed_forward.norm, shape_.hidden);
    feed_forward();
  }

 private:
  void attention() {
    const ModelShape::Attention& own = shape_.attention;
    const int64_t values = own.heads * own.size;
    projection("attn_q", {own.gated ? 2 * values : values, shape_.hidden});
    projection("attn_k", {own.kv_heads * own.size, shape_.hidden});
    projection("attn_v", {own.kv_heads * own.size, shape_.hidden});
    if (own.sinks) {
      floats("attn_sinks.weight", {own.heads}, 0, 1);
    } else {
      norm("attn_q_norm", own.size);
      norm("attn_k_norm", own.size);
    }
    projection("attn_output", {shape_.hidden, values}, output_gain);
  }

  void delta() {
    const ModelShape::Delta& own = shape_.delta;
    const int64_t values = own.heads * own.size;
    const int64_t channels = 2 * own.key_heads * own.size + values;
    matrix("attn_qkv", {channels, shape_.hidden});
    matrix("attn_gate", {values, shape_.hidden});
    matrix("ssm_alpha", {own.heads, shape_.hidden});
    matrix("ssm_beta", {own.heads, shape_.hidden});
    floats("ssm_conv1d.weight", {channels, convolution_width}, 0, 0.5F);
    // Heads then remember from a few tokens to a thousand.
    floats("ssm_dt.bias", {own.heads}, -4, 1.5F);
    floats("ssm_a", {own.heads}, -1, 0.1F);
    norm("ssm_norm", own.size);
    matrix("ssm_out", {shape_.hidden, values}, output_gain);
  }

  void feed_forward() {
    const ModelShape::FeedForward& own = shape_.feed_forward;
    const int64_t hidden = shape_.hidden;
    if (own.experts == 0) return dense("", own.size);
    projection("ffn_gate_inp", {own.experts, hidden});
    projection("ffn_gate_exps", {own.experts, own.size, hidden});
    projection("ffn_up_exps", {own.experts, own.size, hidden});
    projection("ffn_down_exps", {own.experts, hidden, own.size}, output_gain);
    if (own.shared_size == 0) return;
    floats("ffn_gate_inp_shexp.weight", {hidden}, 0, 1 / std::sqrt(static_cast<float>(hidden)));
    dense("_shexp", own.shared_size);
  }

  void dense(const std::string& suffix, int64_t size) {
    matrix("ffn_gate" + suffix, {size, shape_.hidden});
    matrix("ffn_up" + suffix, {size, shape_.hidden});
    matrix("ffn_down" + suffix, {shape_.hidden, size}, output_gain);
  }

  void projection(const std::string& name, const std::vector<int64_t>& sizes, float gain = 1) {
    matrix(name, sizes, gain);
    if (shape_.biases) floats(name + ".bias", {sizes.begin(), sizes.end() - 1}, 0, 0.1F * gain);
  }

  void matrix(const std::string& name, const std::vector<int64_t>& sizes, float gain = 1) {
    const Tensor view = Tensor::dense(nullptr, shape_.type_of(name, layer_), sizes);
    const float deviation = gain / std::sqrt(static_cast<float>(view.columns()));
    writer_.add_tensor(prefix_ + name + ".weight", view.type, sizes,
                       [=, source = source_, layer = layer_, layers = layers_](const gguf::Sink& sink) {
                         show_progress("generating the model", layer, layers);
                         source->produce(view.type, view.rows(), view.columns(), deviation, sink);
                       });
  }

  void norm(const std::string& name, int64_t size) { floats(name + ".weight", {size}, 1, 0); }

  void floats(const std::string& name, const std::vector<int64_t>& sizes, float mean, float deviation) {
    const HostTensor values(Type::f32, sizes);
    synthetic::fill_gaussian(values.view(), random_, deviation, mean);
    writer_.add_tensor(prefix_ + name, Type::f32, sizes, [values](const gguf::Sink& sink) {
      sink({values.data(), values.bytes()});
    });
  }

  gguf::Writer& writer_;
  const ModelShape& shape_;
  int64_t layers_;
  int64_t layer_ = 0;
  std::string prefix_;
  std::shared_ptr<RowSource> source_ = std::make_shared<RowSource>();
  synthetic::Random random_{2};
};

}  // namespace

gguf::Writer generated_model(const ModelShape& shape, int64_t layers) {
  if (layers == 0) layers = shape.layers;
  if (layers > shape.layers) {
    fail(Status::invalid_argument, "--layers: expected at most the ", shape.layers, " of ", shape.name,
         ", got ", layers);
  }
  gguf::Writer writer;
  add_keys(writer, shape, layers);
  add_vocabulary(writer, shape.vocabulary);
  TensorMaker maker(writer, shape, layers);
  maker.ends();
  for (int64_t layer = 0; layer < layers; ++layer) maker.layer(layer);
  return writer;
}

}  // namespace gatefuse::cli
