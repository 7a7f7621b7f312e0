#include <cmath>

#include "formats/formats.h"
#include "models/moe_layers.h"
#include "models/registry.h"
#include "support/file_helpers.h"
#include "support/tiny_model.h"
#include "synthetic/weights.h"

namespace gatefuse::models {
namespace {

struct Opened {
  explicit Opened(const TinyModel& model) : bytes(model.writer(fill).to_bytes()) {}
  static void fill(const Tensor& view) {
    synthetic::Random random(view.bytes());
    if (formats::is_decodable(view.type)) synthetic::fill_weights(view, random, 1);
  }
  const void* data(const std::string& name) const {
    const gguf::TensorInfo* tensor = file.find_tensor(name);
    return tensor != nullptr ? tensor->data : nullptr;
  }

  std::vector<std::byte> bytes;
  gguf::File file{bytes, "f"};
};

void expect_refusal(const TinyModel& model, Status status, const std::string& words,
                    std::optional<int> layer = {}) {
  expect_error(status, words, [&] { load_moe_block(Opened(model).file, layer); });
}

std::string rule_of(const TinyModel& model) {
  const MoeWeights weights = load_moe_block(Opened(model).file).weights;
  const Routing& routing = weights.routing;
  return join_text(
      routing.score == Score::sigmoid ? "sigmoid" : "softmax", routing.normalize ? " normalized" : "",
      routing.groups > 1 ? join_text(" ", routing.top_groups, "/", routing.groups) : "",
      routing.scale != 1 ? join_text(" x", routing.scale) : "",
      weights.experts.gate_up.activation.kind == ActivationKind::swiglu_clamped ? " clamped" : "");
}

TEST(Model, EachArchitectureHasItsRule) {
  const std::map<std::string, std::string> rules{{"qwen3moe", "softmax normalized"},
                                                 {"qwen3vlmoe", "softmax normalized"},
                                                 {"qwen35moe", "softmax normalized"},
                                                 {"qwen3next", "softmax normalized"},
                                                 {"qwen2moe", "softmax"},
                                                 {"lfm2moe", "sigmoid normalized"},
                                                 {"llama", "softmax normalized"},
                                                 {"olmoe", "softmax"},
                                                 {"granitemoe", "softmax normalized"},
                                                 {"gpt-oss", "softmax normalized clamped"},
                                                 {"deepseek2", "softmax"},
                                                 {"glm4moe", "sigmoid"}};
  EXPECT_EQ(architectures(Use::experts).size(), rules.size());
  for (const auto& [name, rule] : rules) EXPECT_EQ(rule_of(TinyModel(name)), rule) << name;
}

TEST(Model, EachTensorIsUsedAsMappedInItsRole) {
  for (const Architecture* architecture : architectures(Use::experts)) {
    const Opened opened(TinyModel(architecture->name, 2));
    const weights::MoeBlock block = load_moe_block(opened.file, 1);
    const MoeWeights& weights = block.weights;
    const GateUp& pair = weights.experts.gate_up;
    const std::map<std::string, Tensor> roles{
        {"ffn_gate_inp.weight", weights.router},
        {"ffn_gate_inp.bias", weights.router_bias},
        {"exp_probs_b.bias", weights.routing.bias},
        {"ffn_gate_exps.weight", pair.gate},
        {"ffn_up_exps.weight", pair.up},
        {"ffn_gate_exps.bias", pair.gate_bias},
        {"ffn_up_exps.bias", pair.up_bias},
        {"ffn_down_exps.weight", weights.experts.down},
        {"ffn_down_exps.bias", weights.experts.down_bias},
        {"ffn_gate_shexp.weight", weights.shared.gate},
        {"ffn_up_shexp.weight", weights.shared.up},
        {"ffn_down_shexp.weight", weights.shared.down},
        {"ffn_gate_inp_shexp.weight", weights.shared.router},
        {join_text(architecture->experts.value().norm, ".weight"), block.norm_weight}};
    for (const auto& [name, view] : roles) {
      EXPECT_EQ(view.data, opened.data("blk.1." + name)) << architecture->name << " " << name;
    }
    EXPECT_EQ(weights.routing.top_k, 2);
    EXPECT_EQ(block.eps, 1e-5F);
    EXPECT_EQ(block.residual_scale, 1);
  }
}

TEST(Model, ReadsTheRuleThatAFileStores) {
  TinyModel model("deepseek2");
  model.set("expert_gating_func", 2U);
  model.set("expert_weights_norm", true);
  model.set("expert_weights_scale", 2.5F);
  model.set("expert_group_count", 4U);
  model.set("expert_group_used_count", 2U);
  EXPECT_EQ(rule_of(model), "sigmoid normalized 2/4 x2.5");
  model.set("expert_group_count", 3U);
  expect_refusal(model, Status::bad_file, "f: layer 0: groups: expected a divisor of the 8 experts");

  TinyModel glm("glm4moe");
  glm.set("expert_gating_func", 1U);
  glm.set("expert_weights_scale", 0.F);
  EXPECT_EQ(rule_of(glm), "softmax");

  TinyModel flash("deepseek2");
  flash.set("block_count", 47U);
  flash.tensors["token_embd.weight"] = {Type::f32, {154880, 0}};
  EXPECT_EQ(rule_of(flash), "sigmoid");
}

TEST(Model, ReadsTheResidualMultiplierAndCountsByLayer) {
  TinyModel model("granitemoe", 2);
  model.set("residual_scale", 0.22F);
  model.set("expert_used_count", std::vector{2U, 3U});
  const weights::MoeBlock block = load_moe_block(Opened(model).file, 1);
  EXPECT_EQ(block.residual_scale, 0.22F);
  EXPECT_EQ(block.weights.routing.top_k, 3);
}

TEST(Model, TakesAxesOfSizeOneEitherWay) {
  TinyModel model("qwen2moe");
  model.tensors["blk.0.ffn_gate_inp_shexp.weight"].shape = {1, TinyModel::hidden};
  EXPECT_EQ(to_text(load_moe_block(Opened(model).file).weights.shared.router), "F32 [64]");
}

TEST(Model, LeavesOutDenseAndPredictingLayers) {
  TinyModel model("glm4moe", 12);
  model.set("leading_dense_block_count", 1U);
  model.set("nextn_predict_layers", 1U);
  std::erase_if(model.tensors, [](const auto& tensor) { return tensor.first.starts_with("blk.3."); });
  const Opened opened(model);
  EXPECT_EQ(moe_layers(opened.file), (std::vector{1, 2, 4, 5, 6, 7, 8, 9, 10}));
  EXPECT_EQ(load_moe_block(opened.file).weights.router.data, opened.data("blk.1.ffn_gate_inp.weight"));
  for (const int layer : {-1, 0, 3, 11, 12}) {
    expect_refusal(model, Status::invalid_argument, join_text("MoE layers, 1 to 2, 4 to 10, got ", layer),
                   layer);
  }
  expect_refusal(TinyModel("llama", 0), Status::invalid_argument, "has no MoE layer");
}

TEST(Model, NamesTheTensorThatIsWrong) {
  for (const char* architecture : {"gpt-oss", "qwen35moe"}) {
    for (const auto& [name, layout] : TinyModel(architecture).tensors) {
      TinyModel model(architecture);
      model.tensors[name] = {Type::q8_k, {256}};
      expect_refusal(model, Status::unsupported, "'" + name + "': expected one of");
      expect_refusal(model, Status::unsupported, "got Q8_K");
      model.tensors[name] = {layout.type, {3, 32}};
      expect_refusal(model, Status::bad_file, "'" + name + "': expected shape");
      model.tensors.erase(name);
      expect_refusal(model, Status::bad_file, "'" + name + "' is missing");
    }
  }
  TinyModel scaled("qwen3moe");
  scaled.tensors["blk.0.ffn_gate_inp.scale"] = {Type::f32, {8}};
  expect_refusal(scaled, Status::unsupported, "'blk.0.ffn_gate_inp.scale' belongs to a variant");
}

TEST(Model, NamesTheKeyThatIsWrong) {
  const std::vector<std::pair<std::string, gguf::OwnedValue>> cases{{"expert_used_count", 0U},
                                                                    {"expert_used_count", 9U},
                                                                    {"expert_count", 5000U},
                                                                    {"embedding_length", "64"},
                                                                    {"attention.layer_norm_rms_epsilon", NAN},
                                                                    {"nextn_predict_layers", 2U},
                                                                    {"expert_gating_func", 3U}};
  for (const auto& [key, value] : cases) {
    TinyModel model("deepseek2");
    model.set(key, value);
    expect_refusal(model, Status::bad_file, "key 'deepseek2." + key + "': expected");
  }
  TinyModel model("olmoe");
  model.keys.erase("olmoe.expert_used_count");
  expect_refusal(model, Status::bad_file, "'olmoe.expert_used_count' is missing");
  expect_refusal(TinyModel("new\amoe"), Status::unsupported, "qwen3vlmoe, got 'new\\x07moe'");
}

class CountingDevice : public Device {
 public:
  explicit CountingDevice(bool host_memory) : info_{.host_memory = host_memory} {}
  const DeviceInfo& info() const override { return info_; }
  void upload(void* to, const void* from, size_t bytes, void* stream) override {
    uploaded += bytes;
    Device::upload(to, from, bytes, stream);
  }

  uint64_t uploaded = 0;

 private:
  Plan plan_checked(const Operation& /*operation*/) const override { return {}; }
  void run_checked(const Operation& /*operation*/, const Execution& /*execution*/) override {}

  DeviceInfo info_;
};

TEST(Model, UploadsEachTensorOnceAndNoneToTheHost) {
  for (const Architecture* architecture : architectures(Use::experts)) {
    TinyModel model(architecture->name);
    model.merge_banks();
    const Opened opened(model);
    const weights::MoeBlock block = load_moe_block(opened.file);
    const auto* merged = static_cast<const std::byte*>(opened.data("blk.0.ffn_gate_up_exps.weight"));
    const GateUp& mapped = block.weights.experts.gate_up;
    EXPECT_EQ(mapped.gate.at(1), merged + 64L * 68);
    EXPECT_EQ(mapped.up.at(1), merged + 96L * 68);

    CountingDevice host(true);
    EXPECT_EQ(place(block, host).weights.experts.gate_up.gate.data, merged);
    EXPECT_EQ(host.uploaded, 0);

    CountingDevice other(false);
    const weights::PlacedBlock placed = place(block, other);
    uint64_t all = 0;
    for (const gguf::TensorInfo& tensor : opened.file.tensors()) all += tensor.bytes.value();
    EXPECT_EQ(other.uploaded, all);
    EXPECT_EQ(placed.memory.size(), opened.file.tensors().size());
    const Tensor& up = placed.weights.experts.gate_up.up;
    EXPECT_NE(up.data, mapped.up.data);
    EXPECT_EQ(as_text({up.at(7, 31), 68}), as_text({mapped.up.at(7, 31), 68}));
  }
}

}  // namespace
}  // namespace gatefuse::models
