#include "whole_model/generated.h"

#include "base/error.h"
#include "whole_model/model_writer.h"

namespace gatefuse::cli {
namespace {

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
  tokens.back() = "<|endoftext|>";  // an answer that is held to a schema must be able to end
  writer.set("tokenizer.ggml.eos_token_id", static_cast<uint32_t>(vocabulary - 1));
  writer.set("tokenizer.ggml.model", "gpt2");
  writer.set("tokenizer.ggml.pre", "qwen2");
  writer.set("tokenizer.ggml.tokens", tokens);
  writer.set("tokenizer.ggml.merges", std::vector{space + " w"});
}

}  // namespace

gguf::Writer generated_model(const ModelShape& shape, int64_t layers, bool drafts) {
  if (layers == 0) layers = shape.layers;
  if (layers > shape.layers) {
    fail(Status::invalid_argument, "--layers: expected at most the ", shape.layers, " of ", shape.name,
         ", got ", layers);
  }
  gguf::Writer writer;
  writer.set("general.architecture", shape.architecture);
  writer.set("general.name", join_text(shape.name, " with random weights"));
  const bool has_head = drafts && shape.can_draft;
  ModelWriter model(writer, shape, layers, has_head);
  if (has_head) model.set_sizes({{"nextn_predict_layers", 1}});
  model.set_sizes({{"block_count", layers + (has_head ? 1 : 0)},
                   {"context_length", shape.context},
                   {"vocab_size", shape.vocabulary},
                   {"embedding_length", shape.hidden}});
  model.set("attention.layer_norm_rms_epsilon", 1e-6F);
  model.set("rope.freq_base", 1e6F);
  model.ends();
  shape.write(model);
  add_vocabulary(writer, shape.vocabulary);
  return writer;
}

}  // namespace gatefuse::cli
