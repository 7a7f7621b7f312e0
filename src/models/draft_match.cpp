#include "models/draft_match.h"

#include <cmath>

#include "backends/reference/matrix.h"
#include "base/text.h"
#include "weights/reader.h"

namespace gatefuse::models {
namespace {

// The models of one family pad their tables to different sizes.
constexpr int64_t most_padding = 256;
// Tuning a model moves its final norm by much less, and two models differ by much more.
constexpr double largest_norm_difference = 0.05;

std::optional<int64_t> rows_of_embedding(const gguf::File& file) {
  const gguf::TensorInfo* embedding = file.find_tensor("token_embd.weight");
  return embedding != nullptr ? std::optional(embedding->sizes[0]) : std::nullopt;
}

// Empty if the file has none.
reference::Matrix final_norm(const gguf::File& file, int64_t size) {
  const Tensor norm = weights::Reader(file, "").floats("output_norm.weight", {size}, weights::Need::optional);
  return reference::load(file.has_data() ? norm : Tensor{});
}

[[noreturn]] void refuse_head(const gguf::File& model, const gguf::File& head, const std::string& cause) {
  fail(Status::invalid_argument, "draft: ", head.label(), " is the head of another model than ",
       model.label(), ": ", cause, "; take the head that was published with the model");
}

}  // namespace

void require_same_vocabulary(const gguf::File& model, const gguf::File& drafter) {
  const auto refuse = [&](const auto&... cause) {
    fail(Status::invalid_argument, "draft: ", drafter.label(), " has another vocabulary than ", model.label(),
         ": ", cause..., "; take a smaller model of the same family");
  };
  const gguf::Value* expected = model.find_value("tokenizer.ggml.tokens");
  const gguf::Value* tokens = drafter.find_value("tokenizer.ggml.tokens");
  const bool has_texts = expected != nullptr && tokens != nullptr;
  const int64_t expected_rows = rows_of_embedding(model).value_or(0);
  const int64_t rows = rows_of_embedding(drafter).value_or(expected_rows);
  if (std::abs(rows - expected_rows) > (has_texts ? most_padding : 0))
    refuse("expected ", expected_rows, " tokens, got ", rows);
  if (!has_texts) return;
  const std::vector<gguf::Value> theirs = expected->elements();
  const std::vector<gguf::Value> own = tokens->elements();
  for (size_t id = 0; id < std::min(theirs.size(), own.size()); ++id) {
    if (own[id].text() != theirs[id].text())
      refuse("expected token ", id, " to be ", summary(theirs[id]), ", got ", summary(own[id]));
  }
}

void require_head_of(const gguf::File& model, const gguf::File& head) {
  const auto refuse = [&](const auto&... cause) { refuse_head(model, head, join_text(cause...)); };
  const std::string_view architecture = model.text("general.architecture").value_or("");
  if (const std::string_view own = head.text("general.architecture").value_or(""); own != architecture)
    refuse("expected the architecture ", in_quotes(architecture), ", got ", in_quotes(own));
  const auto number = [&](const gguf::File& file, const char* name) {
    return weights::Reader(file, architecture).integer(name, 0, INT32_MAX, 0);
  };
  const auto layers = [&](const gguf::File& file) {
    return number(file, "block_count") - number(file, "nextn_predict_layers");
  };
  if (layers(head) != layers(model))
    refuse("expected it to follow ", layers(model), " layers, got ", layers(head));
  for (const char* name : {"embedding_length", "expert_count", "hyper_connection.count"}) {
    if (number(head, name) != number(model, name))
      refuse("expected ", name, " to be ", number(model, name), ", got ", number(head, name));
  }

  // The converter copies the model's final norm into the head's file, and no quantization changes it.
  const int64_t size = number(model, "embedding_length");
  const reference::Matrix expected = final_norm(model, size);
  const reference::Matrix copy = final_norm(head, size);
  if (expected.rows() == 0 || copy.rows() == 0) return;
  double differences = 0;
  double squares = 0;
  for (int64_t index = 0; index < size; ++index) {
    differences += std::pow(copy[0][index].value - expected[0][index].value, 2);
    squares += std::pow(expected[0][index].value, 2);
  }
  if (std::sqrt(differences) > largest_norm_difference * std::sqrt(squares))
    refuse("its copy of 'output_norm.weight' differs from the model's");
}

void require_assistant_of(const gguf::File& model, const gguf::File& assistant) {
  if (const std::string_view architecture = model.text("general.architecture").value_or("");
      architecture != "gemma4")
    refuse_head(model, assistant, join_text("it serves 'gemma4', and not ", in_quotes(architecture)));
  const int64_t expected = model.integer("gemma4.embedding_length").value_or(0);
  if (const int64_t width = assistant.integer("gemma4-assistant.embedding_length_out").value_or(0);
      width != expected)
    refuse_head(model, assistant,
                join_text("expected embedding_length_out to be ", expected, ", got ", width));
}

}  // namespace gatefuse::models
