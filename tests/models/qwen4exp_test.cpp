// What only qwen4exp has. tests/peers compares its logits with transformers' own.
#include "support/decoder_helpers.h"
#include "support/file_helpers.h"

namespace gatefuse::engine {
namespace {

constexpr const char* table = "per_layer_token_embd.weight";
const Options exact{.arithmetic = {Precision::exact}};

Logits logits_of(const Loaded& loaded, const Ids& ids, const Options& options = exact) {
  const std::unique_ptr<Device> cpu = open_device("cpu");
  Decoder decoder(loaded.model, *cpu, options);
  return feed(decoder, ids);
}

TEST(Qwen4Exp, AttendsDenselyOnlyWhileAllBlocksFitTheBudget) {
  TinyLanguageModel tiny("qwen4exp");
  const Loaded sparse(tiny);
  tiny.set("attention.compress_ratios", std::vector<int32_t>{0, 0});
  const Ids ids = text_of(20);
  const Logits dense = logits_of(Loaded(tiny), ids);
  const Logits chosen = logits_of(sparse, ids, {.arithmetic = invariant});
  EXPECT_LT(typical_error(Logits(chosen.begin(), chosen.end() - vocabulary),
                          Logits(dense.begin(), dense.end() - vocabulary)),
            1e-3);
  EXPECT_GT(typical_error(rows_from(chosen, 19), rows_from(dense, 19)), 1e-2);
  EXPECT_LT(typical_error(rows_from(logits_of(sparse, ids), 19), rows_from(chosen, 19)), 1e-3);

  const std::unique_ptr<Device> cpu = open_device("cpu");
  Decoder decoder(sparse.model, *cpu, exact);
  const auto is_sparse = [](const Operation& call) { return std::holds_alternative<SparseAttention>(call); };
  EXPECT_EQ(std::ranges::count_if(decoder.runner().operations({1, 1, 1, 19}), is_sparse), 0);
  EXPECT_EQ(std::ranges::count_if(decoder.runner().operations({1, 1, 1, 20}), is_sparse), 1);
}

TEST(Qwen4Exp, ItsTableTakesNoMemoryOfTheDevice) {
  const auto allocated = [](int64_t rows) {
    TinyLanguageModel tiny("qwen4exp");
    tiny.tensors[table].shape[0] = rows;
    const Loaded loaded(tiny);
    RemoteDevice remote;
    const Decoder decoder(loaded.model, remote, {});
    EXPECT_TRUE(decoder.reads_file());
    return std::pair(remote.allocated, decoder.setup().device_bytes());
  };
  EXPECT_EQ(allocated(256), allocated(4096));
}

TEST(Qwen4Exp, ItsTableMayHaveAScale) {
  TinyLanguageModel tiny("qwen4exp");
  tiny.tensors[table].type = Type::f32;
  tiny.tensors["per_layer_token_embd.scale"] = {Type::f32, {1}};
  Loaded loaded(tiny);
  const auto floats = [&](const char* name) {
    const gguf::TensorInfo& tensor = *loaded.file.find_tensor(name);
    return std::span(reinterpret_cast<float*>(&loaded.bytes[tensor.offset]), *tensor.bytes / sizeof(float));
  };
  const Logits scaled = logits_of(loaded, text_of(12));
  const float scale = std::exchange(floats("per_layer_token_embd.scale").front(), 1.0F);
  for (float& value : floats(table)) value *= scale;
  loaded.model = models::read_model(loaded.file);
  EXPECT_EQ(logits_of(loaded, text_of(12)), scaled);
}

TEST(Qwen4Exp, FilesAreRefusedWithTheCause) {
  const auto refused = [](Status status, const std::string& key, const gguf::OwnedValue& value) {
    TinyLanguageModel tiny("qwen4exp");
    tiny.set(key, value);
    expect_error(status, "key 'qwen4exp." + key + "'", [&] { const Loaded loaded(tiny); });
  };
  refused(Status::unsupported, "hyper_connection.sinkhorn_iterations", 20U);
  refused(Status::unsupported, "attention.indexer.block_size", 4U);
  refused(Status::unsupported, "ple.dilation", 2U);
  refused(Status::unsupported, "ple.layers", std::vector<int32_t>{0, 1});
  refused(Status::unsupported, "residual_scale", 0.5F);
  refused(Status::unsupported, "logit_scale", 2.0F);
  refused(Status::bad_file, "hyper_connection.count", 1U);
  refused(Status::bad_file, "attention.compress_ratios", std::vector<int32_t>{0, 16});
  refused(Status::bad_file, "attention.indexer.top_k", 18U);
  refused(Status::bad_file, "attention.indexer.key_length", 48U);
  refused(Status::bad_file, "ple.layers", std::vector<int32_t>{2});
  refused(Status::bad_file, "ple.layer_multipliers", std::vector<uint64_t>{3, 5});
  refused(Status::bad_file, "ple.head_offsets", std::vector<int32_t>{0, 53, -1, 173});
  for (const uint64_t size : {uint64_t{0}, uint64_t{84}, UINT64_MAX})
    refused(Status::bad_file, "ple.head_vocab_sizes", std::vector<uint64_t>{53, 59, 61, size});

  for (const char* name : {"output_norm.weight", "blk.0.attn_norm.weight", "blk.1.ple_norm_key.weight"}) {
    TinyLanguageModel tiny("qwen4exp");
    tiny.tensors[name] = {Type::f32, {TinyModel::hidden}};
    expect_error(Status::unsupported, name, [&] { const Loaded loaded(tiny); });
  }
}

}  // namespace
}  // namespace gatefuse::engine
