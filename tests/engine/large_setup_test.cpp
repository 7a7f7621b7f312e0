// Where the layers of a model go that is larger than its GPU.
#include "base/host.h"
#include "engine/engine.h"
#include "support/decoder_helpers.h"
#include "support/described_device.h"
#include "support/file_helpers.h"

namespace gatefuse::engine {
namespace {

// Experts of a real size, which nothing reads.
class LargeSetups : public testing::Test {
 protected:
  static constexpr size_t gigabyte = 1'000'000'000;

  LargeSetups() {
    std::vector<weights::MoeBlock>& blocks = model_.weights.feed_forwards;
    Experts& experts = blocks.front().weights.experts;
    const int64_t ffn = gigabyte / TinyModel::experts / 3 / TinyModel::hidden / sizeof(float);
    experts.gate_up.gate = experts.gate_up.up =
        Tensor::dense(nullptr, Type::f32, {TinyModel::experts, ffn, TinyModel::hidden});
    experts.down = Tensor::dense(nullptr, Type::f32, {TinyModel::experts, TinyModel::hidden, ffn});
    blocks.assign(100, weights::MoeBlock(blocks.front()));
  }

  static TinyLanguageModel in_one_format() {
    TinyLanguageModel tiny("qwen3moe");
    for (auto& [name, layout] : tiny.tensors) layout.type = is_float(layout.type) ? layout.type : Type::q8_0;
    return tiny;
  }

  weights::Placement place(const Options& options) const {
    return Decoder::plan(model_, device_, options).placement;
  }

  Loaded loaded_{in_one_format()};
  models::Model& model_ = loaded_.model;
  DescribedDevice device_;
};

TEST_F(LargeSetups, ACacheTakesWhatIsLeftOfTheCapEvenIfTheHostIsTooSmall) {
  model_.weights.feed_forwards.resize(2000, model_.weights.feed_forwards.front());
  const engine::Setup setup = Engine::plan(model_, device_, {.gpu_budget = 12 * gigabyte});
  EXPECT_GT(setup.cached_file_bytes(), host_memory_bytes());
  EXPECT_EQ(setup.placement.host_layers, 0);
  EXPECT_TRUE(setup.device_bytes() <= 12 * gigabyte && setup.device_bytes() > 11.8 * gigabyte) << setup.text;
  EXPECT_NE(setup.text.find(" of 16000 experts"), std::string::npos) << setup.text;
  EXPECT_EQ(setup.sequences, 16);
}

TEST_F(LargeSetups, ACountOfLayersRulesTheCacheOut) {
  model_.weights.feed_forwards.resize(4);
  const weights::Placement placement = place({.host_layers = 1, .gpu_budget = 12 * gigabyte});
  EXPECT_EQ(std::tuple(placement.host_layers, placement.cache.file_bytes), std::tuple(1, 0));
  expect_error(Status::out_of_memory, "how many experts stay",
               [&] { place({.host_layers = 1, .gpu_budget = 2 * gigabyte}); });
}

}  // namespace
}  // namespace gatefuse::engine
