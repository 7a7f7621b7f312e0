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

  void add_companion(size_t free) {
    auto companion = std::make_unique<DescribedDevice>();
    companion->free = free;
    device_.companions.push_back(std::move(companion));
  }

  Loaded loaded_{in_one_format()};
  models::Model& model_ = loaded_.model;
  DescribedDevice device_;
};

TEST_F(LargeSetups, ACacheTakesWhatIsLeftOfTheCapEvenIfTheHostIsTooSmall) {
  model_.weights.feed_forwards.resize(2000, model_.weights.feed_forwards.front());
  const engine::Setup setup = Engine::plan(model_, device_, {.gpu_budget = 12 * gigabyte});
  EXPECT_GT(setup.placement.cached_file_bytes(), host_memory_bytes());
  EXPECT_EQ(setup.placement.host_layers, 0);
  EXPECT_TRUE(setup.device_bytes() <= 12 * gigabyte && setup.device_bytes() > 11.8 * gigabyte) << setup.text;
  EXPECT_NE(setup.text.find(" of 16000 experts"), std::string::npos) << setup.text;
  EXPECT_EQ(setup.sequences, 16);
}

TEST_F(LargeSetups, ACountOfLayersRulesTheCacheOut) {
  model_.weights.feed_forwards.resize(4);
  const weights::Placement placement = place({.host_layers = 1, .gpu_budget = 12 * gigabyte});
  EXPECT_EQ(std::tuple(placement.host_layers, placement.cached_file_bytes()), std::tuple(1, 0));
  expect_error(Status::out_of_memory, "how many experts stay",
               [&] { place({.host_layers = 1, .gpu_budget = 2 * gigabyte}); });
}

TEST_F(LargeSetups, GpusShareTheLayersByTheirFreeMemory) {
  device_.free = 10 * gigabyte;
  add_companion(30 * gigabyte);
  add_companion(10 * gigabyte);
  add_companion(0);
  const weights::Placement placement = place({.gpu_budget = 100 * gigabyte});
  EXPECT_NEAR(placement.companions[0].end_layer, 60, 1);
  EXPECT_NEAR(placement.companions[1].end_layer, 80, 1);
  EXPECT_TRUE(placement.companions[2].is_empty());
  for (const auto& [share, free] :
       {std::pair(placement.companions[0], 30), {placement.companions[1], 10}, {placement.own, 10}})
    EXPECT_TRUE(share.cache && share.bytes() < free * gigabyte && share.bytes() > (free - 1) * gigabyte)
        << share.bytes();
  model_.weights.feed_forwards.resize(40);
  EXPECT_EQ(place({.gpu_budget = 100 * gigabyte}).cached_file_bytes(), 0);
}

}  // namespace
}  // namespace gatefuse::engine
