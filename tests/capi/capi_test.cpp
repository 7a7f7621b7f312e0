// Handles, errors, structs of other sizes, and GGUF files, through the C API and its wrapper.
#include <cstring>
#include <thread>

#include "backends/devices.h"
#include "gatefuse/gatefuse.hpp"
#include "models/moe_layers.h"
#include "models/registry.h"
#include "support/file_helpers.h"
#include "support/tiny_model.h"
#include "synthetic/weights.h"

namespace gatefuse {
namespace {

void expect_status(gf_status got, gf_status expected, const std::string& words) {
  EXPECT_EQ(got, expected) << words;
  EXPECT_PRED_FORMAT2(testing::IsSubstring, words, gf_last_error());
}

// Programs that were built against the first release depend on these.
static_assert(sizeof(gf_tensor) == 80 && sizeof(gf_value) == 48 && sizeof(gf_operator) == 8);
static_assert(offsetof(gf_linear, bias) == 256 && offsetof(gf_route, selection_bias) == 272);
static_assert(offsetof(gf_expert_matmul, bias) == 336 && offsetof(gf_expert_gate_up, alpha) == 592);
static_assert(offsetof(gf_moe_experts, first_expert) == 836 &&
              offsetof(gf_moe_layer, chosen_weights) == 1432);
static_assert(GF_UNSUPPORTED == static_cast<int>(Status::unsupported) &&
              GF_INTERNAL_ERROR == static_cast<int>(Status::internal));

class CApi : public testing::Test {
 protected:
  CApi() {
    call_.x = gf::dense(x_.data(), GF_F32, {2, 2});
    call_.weight = gf::dense(weight_.data(), GF_F32, {1, 2});
    call_.bias = gf::dense(&bias_, GF_F32, {1});
    call_.out = gf::dense(out_.data(), GF_F32, {2, 1});
  }
  gf_status run(const gf_operator& call) { return gf_run(device_.get(), &call, nullptr); }

  using Pair = std::array<float, 2>;
  gf::Device device_{"reference"};
  std::array<float, 4> x_{1, 2, 3, 4};
  Pair weight_{10, 1}, out_{};
  float bias_ = 100;
  gf_linear call_ = GF_LINEAR_INIT;
};

TEST_F(CApi, TheCpuRunsOnTheCallersOwnPool) {
  int calls = 0;
  const auto run_in_turn = [](void* user, int32_t threads, void (*task)(void*), void* argument) {
    for (int32_t thread = 0; thread < threads; ++thread, ++*static_cast<int*>(user)) task(argument);
  };
  const gf_device_options options{sizeof(options), 5, nullptr, run_in_turn, &calls};
  gf_device* device = nullptr;
  ASSERT_EQ(gf_device_open("cpu", &options, &device), GF_OK) << gf_last_error();
  constexpr int64_t rows = 1000;
  std::vector<float> weight(2 * rows, 1);
  std::vector<float> out(rows);
  call_.x = gf::dense(x_.data(), GF_F32, {1, 2});
  call_.weight = gf::dense(weight.data(), GF_F32, {rows, 2});
  call_.bias = {};
  call_.out = gf::dense(out.data(), GF_F32, {1, rows});
  std::vector<std::byte> workspace(1 << 16);
  const gf_execution execution{sizeof(execution), nullptr, workspace.data(), workspace.size()};
  EXPECT_EQ(gf_run(device, &call_.op, &execution), GF_OK) << gf_last_error();
  gf_device_close(device);
  EXPECT_EQ(out, std::vector<float>(rows, 3));
  EXPECT_EQ(calls, 5);
}

TEST_F(CApi, AnOlderStructLacksOnlyItsLaterFields) {
  ASSERT_EQ(run(call_.op), GF_OK) << gf_last_error();
  EXPECT_EQ(out_, (Pair{112, 134}));
  call_.op.size = offsetof(gf_linear, bias);
  std::vector<uint64_t> older(call_.op.size / 8);  // of just that size, for the sanitizers
  std::memcpy(older.data(), &call_, call_.op.size);
  ASSERT_EQ(run(*reinterpret_cast<const gf_operator*>(older.data())), GF_OK);
  EXPECT_EQ(out_, (Pair{12, 34}));

  gf_plan plan{offsetof(gf_plan, kernel), 99, "untouched"};
  ASSERT_EQ(gf_query(device_.get(), &call_.op, &plan), GF_OK);
  EXPECT_EQ(plan.workspace_bytes, 0);
  EXPECT_STREQ(plan.kernel, "untouched");
}

TEST_F(CApi, ANewerStructServesUntilANewFieldIsSet) {
  struct {
    gf_linear known;
    int64_t added;
  } newer{call_, 0};
  newer.known.op.size = sizeof(newer);
  EXPECT_EQ(run(newer.known.op), GF_OK);
  newer.added = 1;
  expect_status(run(newer.known.op), GF_UNSUPPORTED, "linear: a field is set that gatefuse");
  call_.op.kind = 1000;
  expect_status(run(call_.op), GF_UNSUPPORTED, "no operator of kind 1000");
}

TEST_F(CApi, ZeroedOptionsAreTheDefaultsButACallNeedsItsStart) {
  gf_device_options options{};
  EXPECT_GE(gf::Device("cpu", options).info().threads, 1);
  options.threads = 3;
  EXPECT_EQ(gf::Device("cpu", options).info().threads, 3);
  call_.op.size = 0;
  expect_status(run(call_.op), GF_INVALID_ARGUMENT, "linear: expected its struct's size");
  expect_status(run({}), GF_INVALID_ARGUMENT, "expected a kind");
}

TEST_F(CApi, ReadsStrides) {
  call_.x.strides[1] = 4;
  ASSERT_EQ(run(call_.op), GF_OK);
  EXPECT_EQ(out_, (Pair{112, 112}));
  call_.x = {&x_[2], GF_F32, 2, {2, 2}, {-8, 0}};
  ASSERT_EQ(run(call_.op), GF_OK);
  EXPECT_EQ(out_, (Pair{134, 112}));
}

TEST_F(CApi, NamesTheTensorThatIsWrong) {
  const std::vector<std::pair<gf_tensor, std::string>> cases{
      {{x_.data(), GF_F32, 2, {2, 2}, {4, 8}}, "a contiguous last axis"},
      {{x_.data(), GF_F32, 0, {2, 2}}, "a rank"},
      {{x_.data(), GF_F32, 9}, "1 to 4 axes"},
      {{x_.data(), GF_F32, -1}, "1 to 4 axes"},
      {{x_.data(), 99, 2, {2, 2}}, "F32, F16 or BF16, got type 99"},
      {{x_.data(), GF_F32, 2, {INT64_MAX, 2}}, "sizes from 0"},
      {{nullptr, GF_F32, 2, {2, 2}}, "data, got a null pointer"}};
  for (const auto& [tensor, words] : cases) {
    call_.x = tensor;
    expect_status(run(call_.op), GF_INVALID_ARGUMENT, "linear: x: expected " + words);
  }
}

TEST_F(CApi, AnswersWhatIsSupportedWithoutAddresses) {
  call_.x = gf::dense(nullptr, GF_F32, {2, 256});
  call_.weight = gf::dense(nullptr, GF_Q4_K, {1, 256});
  EXPECT_TRUE(device_.supports(call_));
  call_.weight.type = GF_Q8_K;
  EXPECT_FALSE(device_.supports(call_));
  call_.weight.rank = 1;
  EXPECT_THROW(device_.supports(call_), gf::Error);
}

TEST_F(CApi, RefusesNullAndKeepsEachThreadsMessage) {
  expect_status(gf_run(nullptr, &call_.op, nullptr), GF_INVALID_ARGUMENT, "device: expected a pointer");
  std::thread([&] {
    EXPECT_STREQ(gf_last_error(), "");
    expect_status(gf_query(device_.get(), nullptr, nullptr), GF_INVALID_ARGUMENT, "call: expected a pointer");
  }).join();
  EXPECT_STREQ(gf_last_error(), "device: expected a pointer, got null");
  gf_device* device = device_.get();
  expect_status(gf_device_open("abacus", nullptr, &device), GF_INVALID_ARGUMENT, "got 'abacus'");
  EXPECT_EQ(device, nullptr);
  gf_gguf* file = nullptr;
  expect_status(gf_gguf_open(nullptr, &file), GF_INVALID_ARGUMENT, "path");
  gf_device_close(nullptr);
  gf_gguf_close(nullptr);
  gf_weights_close(nullptr);
}

TEST_F(CApi, EveryListedDeviceHoldsMemory) {
  EXPECT_GE(gf::Device::list().size(), 2);
  for (const std::string& name : gf::Device::list()) {
    const gf::Device device(name);
    const gf::Resource memory = device.allocate(sizeof(Pair));
    const gf::Resource stream = device.create_stream();
    out_ = {};
    device.upload(memory.get(), weight_.data(), sizeof(Pair), stream.get());
    device.download(out_.data(), memory.get(), sizeof(Pair), stream.get());
    device.synchronize(stream.get());
    EXPECT_EQ(out_, weight_) << name;
    expect_status(gf_memory_free(device.get(), &bias_), GF_INVALID_ARGUMENT,
                  "memory: expected what this device made");
    void* too_much = nullptr;
    EXPECT_EQ(gf_memory_allocate(device.get(), size_t{1} << 60, &too_much), GF_OUT_OF_MEMORY);
  }
}

TEST_F(CApi, ARecordingRunsOnlyWhenReplayed) {
  const auto replay = device_.record({&call_.op}, nullptr, 0);
  EXPECT_EQ(out_, Pair{});
  bias_ = 200;
  replay();
  EXPECT_EQ(out_, (Pair{212, 234}));

  call_.out.shape[0] = 1;
  const gf_operator* calls = &call_.op;
  gf_recording* recording = nullptr;
  expect_status(gf_record(device_.get(), &calls, 1, nullptr, &recording), GF_INVALID_ARGUMENT, "linear: out");
  expect_status(gf_record(device_.get(), nullptr, 1, nullptr, &recording), GF_INVALID_ARGUMENT, "calls");
  expect_status(gf_replay(recording), GF_INVALID_ARGUMENT, "recording");
}

TEST_F(CApi, KnowsTypesAndItsVersion) {
  EXPECT_EQ(gf_version(), join_text(GF_VERSION_MAJOR, ".", GF_VERSION_MINOR, ".", GF_VERSION_PATCH));
  EXPECT_STREQ(gf_type_name(GF_Q6_K), "Q6_K");
  EXPECT_EQ(gf_type_name(-1), nullptr);
  EXPECT_EQ(gf_row_bytes(GF_Q4_K, 512), 288);
  EXPECT_EQ(gf_row_bytes(GF_Q4_K, 288), -1);
}

TEST_F(CApi, ReadsKeysAndTensors) {
  const Scratch folder;
  TinyModel model("llama", 3);
  model.set("words", std::vector<std::string>{"a", "bc", "d"});
  model.set("flag", true);
  model.writer().write(folder / "f");
  const gf::Gguf file(folder / "f");
  EXPECT_EQ(gf_gguf_key_count(file.get()), std::ssize(model.keys));
  EXPECT_EQ(gf_gguf_tensor_count(file.get()), 15);
  EXPECT_EQ(file.value("llama.expert_count").value().integer, 8);
  EXPECT_EQ(file.value("llama.flag").value().integer, 1);
  EXPECT_EQ(file.value("llama.attention.layer_norm_rms_epsilon").value().number, 1e-5F);
  EXPECT_FALSE(file.value("absent") || file.tensor("absent"));
  EXPECT_EQ(file.moe_layers(), (std::vector{0, 1, 2}));

  const gf_value words = file.value("llama.words").value();
  gf_value word{};
  ASSERT_EQ(gf_gguf_elements(&words, 1, 1, &word), GF_OK);
  EXPECT_EQ(std::string(word.bytes.data, word.bytes.length), "bc");
  expect_status(gf_gguf_elements(&words, 3, 1, &word), GF_INVALID_ARGUMENT, "a range of the 3 elements");

  const gf_tensor down = file.tensor("blk.2.ffn_down_exps.weight").value();
  EXPECT_EQ(down.type, GF_Q5_0);
  EXPECT_EQ(shape_text(down.shape), "[8, 64, 32, 0]");
  EXPECT_EQ(shape_text(down.strides), "[1408, 22, 22, 0]");
  expect_status(gf_gguf_tensor(file.get(), 15, nullptr, nullptr), GF_INVALID_ARGUMENT,
                "one of the 15 tensors");

  gf_moe_layer older = GF_MOE_LAYER_INIT;
  gf_weights* weights = nullptr;
  older.op.size = offsetof(gf_moe_layer, norm_weight);
  expect_status(gf_gguf_load_moe(file.get(), 0, GF_LOAD_BLOCK, device_.get(), &older, &weights),
                GF_UNSUPPORTED, "needs fields");
  older.op.size = offsetof(gf_moe_layer, chosen_ids);
  older.chosen_ids.rank = 77;
  EXPECT_EQ(gf_gguf_load_moe(file.get(), 0, GF_LOAD_BLOCK, device_.get(), &older, &weights), GF_OK);
  EXPECT_EQ(older.chosen_ids.rank, 77);
  gf_weights_close(weights);
}

TEST_F(CApi, ALoadedLayerOutlivesItsFileAndGivesTheLibrarysOwnResult) {
  const Scratch folder;
  synthetic::Random random(3);
  const HostTensor x = synthetic::gaussian(Type::f32, {5, TinyModel::hidden}, random, 0.01F);
  const HostTensor expected(Type::f32, {5, TinyModel::hidden});
  for (const models::Architecture* architecture : models::architectures(models::Use::experts)) {
    TinyModel model(architecture->name);
    model.set("residual_scale", 0.25F);
    model.set("attention.layer_norm_rms_epsilon", 0.F);
    model.set("expert_weights_scale", 2.5F);
    model.set("expert_group_count", architecture->experts.value().routing_in_file ? 4U : 1U);
    model.set("expert_group_used_count", 2U);
    if (architecture->experts.value().shared == blocks::Shared::gated) model.merge_banks();
    model.writer([&](const Tensor& view) { synthetic::fill_weights(view, random, 0.2F); })
        .write(folder / "f");
    const gguf::File file(folder / "f");
    const weights::MoeBlock own = models::load_moe_block(file);
    for (const uint32_t flags : {0U, uint32_t{GF_LOAD_BLOCK}}) {
      open_device("reference")
          ->run(flags != 0 ? own.block(x.view(), expected.view()) : own.layer(x.view(), expected.view()), {});
      gf::MoeLayer layer = gf::Gguf(folder / "f").load_moe(device_, GF_FIRST_MOE_LAYER, flags);
      const HostTensor out = HostTensor::copy_of(x.view());
      layer.x = layer.out = gf::dense(out.data(), GF_F32, {5, TinyModel::hidden});
      device_.run(layer, nullptr, 0);
      EXPECT_EQ(std::memcmp(out.data(), expected.data(), out.bytes()), 0)
          << architecture->name << " " << flags;
    }
  }
}

}  // namespace
}  // namespace gatefuse
