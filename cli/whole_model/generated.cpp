#include "whole_model/generated.h"

#include <cmath>
#include <map>

#include "chain/shapes.h"
#include "progress.h"
#include "synthetic/weights.h"

namespace gatefuse::cli {
namespace {

constexpr int64_t all_layers = 48;
constexpr int64_t vocabulary = 151936;
constexpr int64_t heads = 32;
constexpr int64_t kv_heads = 4;
constexpr int64_t head_size = 128;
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
void add_vocabulary(gguf::Writer& writer) {
  std::vector<std::string> tokens = byte_tokens();
  const std::string space = tokens[' '];
  tokens.push_back(space + "w");
  while (std::ssize(tokens) < vocabulary) tokens.push_back(join_text(space, "w", tokens.size()));
  writer.set("tokenizer.ggml.model", "gpt2");
  writer.set("tokenizer.ggml.pre", "qwen2");
  writer.set("tokenizer.ggml.tokens", tokens);
  writer.set("tokenizer.ggml.merges", std::vector{space + " w"});
}

}  // namespace

gguf::Writer generated_model(int64_t layers) {
  if (layers == 0) layers = all_layers;
  const Shape& shape = find_shape(generated_shape);
  const int64_t hidden = shape.hidden;
  gguf::Writer writer;
  writer.set("general.architecture", "qwen3moe");
  writer.set("general.name", join_text(generated_shape, " with random weights"));
  add_vocabulary(writer);

  for (const auto& [key, value] :
       std::initializer_list<std::pair<const char*, int64_t>>{{"block_count", layers},
                                                              {"context_length", 40960},
                                                              {"vocab_size", vocabulary},
                                                              {"embedding_length", hidden},
                                                              {"feed_forward_length", 6144},
                                                              {"expert_feed_forward_length", shape.ffn},
                                                              {"expert_count", shape.experts},
                                                              {"expert_used_count", shape.routing.top_k},
                                                              {"attention.head_count", heads},
                                                              {"attention.head_count_kv", kv_heads},
                                                              {"attention.key_length", head_size},
                                                              {"attention.value_length", head_size}}) {
    writer.set(join_text("qwen3moe.", key), static_cast<uint32_t>(value));
  }
  writer.set("qwen3moe.attention.layer_norm_rms_epsilon", 1e-6F);
  writer.set("qwen3moe.rope.freq_base", 1e6F);

  const auto source = std::make_shared<RowSource>();
  std::string prefix;
  int64_t layer = 0;
  const auto matrix = [&](const char* name, Type type, std::initializer_list<int64_t> sizes, float gain = 1) {
    const Tensor view = Tensor::dense(nullptr, type, sizes);
    const float deviation = gain / std::sqrt(static_cast<float>(view.columns()));
    writer.add_tensor(join_text(prefix, name, ".weight"), type, sizes, [=](const gguf::Sink& sink) {
      show_progress("generating the model", layer, layers);
      source->produce(type, view.rows(), view.columns(), deviation, sink);
    });
  };
  const auto norm = [&](const char* name, int64_t size) {
    writer.add_tensor(join_text(prefix, name, ".weight"), Type::f32, std::array{size},
                      [=](const gguf::Sink& sink) {
                        const std::vector<float> ones(size, 1);
                        sink(std::as_bytes(std::span(ones)));
                      });
  };
  matrix("token_embd", Type::q4_k, {vocabulary, hidden}, std::sqrt(static_cast<float>(hidden)));
  norm("output_norm", hidden);
  matrix("output", Type::q6_k, {vocabulary, hidden});
  for (; layer < layers; ++layer) {
    prefix = join_text("blk.", layer, ".");
    const Type wider = shape.down_type(layer, shape.ffn);
    norm("attn_norm", hidden);
    matrix("attn_q", Type::q4_k, {heads * head_size, hidden});
    matrix("attn_k", Type::q4_k, {kv_heads * head_size, hidden});
    matrix("attn_v", wider, {kv_heads * head_size, hidden});
    norm("attn_q_norm", head_size);
    norm("attn_k_norm", head_size);
    matrix("attn_output", Type::q4_k, {hidden, heads * head_size}, output_gain);
    norm("ffn_norm", hidden);
    matrix("ffn_gate_inp", Type::f32, {shape.experts, hidden});
    matrix("ffn_gate_exps", shape.gate_up_type(), {shape.experts, shape.ffn, hidden});
    matrix("ffn_up_exps", shape.gate_up_type(), {shape.experts, shape.ffn, hidden});
    matrix("ffn_down_exps", wider, {shape.experts, hidden, shape.ffn}, output_gain);
  }
  return writer;
}

}  // namespace gatefuse::cli
