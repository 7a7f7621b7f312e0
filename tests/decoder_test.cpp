// Sequences, chunks, saved states and placement. tests/package compares the logits with transformers' own.
#include "decoder/decoder.h"

#include <algorithm>
#include <cmath>

#include "decoder/architectures.h"
#include "devices/devices.h"
#include "file_helpers.h"
#include "gatefuse/model.h"
#include "needed_device.h"
#include "tiny_language_model.h"

namespace gatefuse::decoder {
namespace {

using Ids = std::vector<int32_t>;
using Logits = std::vector<float>;
constexpr int64_t vocabulary = TinyLanguageModel::vocabulary;
constexpr Arithmetic invariant{Precision::exact, true};

Ids text_of(int count, uint64_t seed = 3) {
  synthetic::Random random(seed);
  Ids ids(count);
  for (int32_t& id : ids) id = static_cast<int32_t>(random.below(vocabulary));
  return ids;
}

Logits feed(Decoder& decoder, std::span<const int32_t> ids, int sequence = 0) {
  Logits logits(ids.size() * vocabulary);
  const Feed one{sequence, ids, static_cast<int>(ids.size()), logits.data()};
  decoder.step({&one, 1});
  return logits;
}

Logits rows_from(const Logits& logits, int first) {
  return {logits.begin() + first * vocabulary, logits.end()};
}

// A near tie between experts may spoil a few tokens, so this is the error that three quarters stay below.
double typical_error(const Logits& got, const Logits& expected) {
  std::vector<double> errors;
  for (size_t first = 0; first < expected.size(); first += vocabulary) {
    double differences = 0;
    double squares = 0;
    for (size_t i = first; i < first + vocabulary; ++i) {
      differences += std::pow(got.at(i) - expected[i], 2);
      squares += std::pow(expected[i], 2);
    }
    errors.push_back(std::isfinite(differences) ? std::sqrt(differences / squares) : INFINITY);
  }
  std::ranges::sort(errors);
  return errors[errors.size() * 3 / 4];
}

struct Loaded {
  explicit Loaded(const TinyLanguageModel& tiny, uint64_t seed = 1)
      : bytes(tiny.seeded(seed).to_bytes()), file(bytes, "tiny"), model(read_model(file)) {}
  explicit Loaded(const std::string& architecture) : Loaded(TinyLanguageModel(architecture)) {}

  std::vector<std::byte> bytes;
  gguf::File file;
  Model model;
};

std::vector<std::byte> saved(Decoder& decoder, int sequence = 0) {
  std::vector<std::byte> state(decoder.saved_bytes(sequence));
  decoder.save(sequence, state);
  return state;
}

// The CPU's kernels, on memory that weights must be copied to.
class RemoteDevice final : public Device {
 public:
  RemoteDevice() { info_.host_memory = false; }
  const DeviceInfo& info() const override { return info_; }
  Handle allocate(size_t bytes) override {
    allocated += bytes;
    return Device::allocate(bytes);
  }
  void download(void* host_memory, const void* device_memory, size_t bytes, void* stream) override {
    if (downloads_left-- == 0) fail(Status::device_error, "lost");
    Device::download(host_memory, device_memory, bytes, stream);
  }

  size_t allocated = 0;
  int downloads_left = INT32_MAX;
  int blocks = 0;
  bool lost = false;

 protected:
  Plan plan_checked(const Operation& operation) const override { return cpu_->plan(operation); }
  void run_checked(const Operation& operation, const Execution& execution) override {
    if (lost) fail(Status::device_error, "lost");
    if (std::holds_alternative<MoeLayer>(operation)) ++blocks;
    cpu_->run(operation, execution);
  }

 private:
  std::unique_ptr<Device> cpu_ = open_device("cpu");
  DeviceInfo info_ = cpu_->info();
};

class Architectures : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    const std::string& name = std::get<0>(GetParam());
    NEEDS_DEVICE(name);
    device_ = open_device(name);
  }

  Loaded loaded_{std::get<1>(GetParam())};
  std::unique_ptr<Device> device_;
};

TEST_P(Architectures, StepsAndPrefillMatchTheReference) {
  const Ids ids = text_of(40);
  const std::unique_ptr<Device> reference = open_device("reference");
  Decoder oracle(loaded_.model, *reference, {});
  const Logits expected = feed(oracle, ids);
  Decoder decoder(loaded_.model, *device_, {.arithmetic = {Precision::exact}});
  EXPECT_LT(typical_error(feed(decoder, ids), expected), 1e-2);
  decoder.truncate(0, 0);
  Logits stepped;
  for (const int32_t& id : ids) std::ranges::copy(feed(decoder, {&id, 1}), std::back_inserter(stepped));
  EXPECT_LT(typical_error(stepped, expected), 1e-2);

  // A state moves between devices.
  decoder.restore(0, saved(oracle));
  EXPECT_LT(typical_error(feed(decoder, text_of(8, 5)), feed(oracle, text_of(8, 5))), 1e-2);
}

TEST_P(Architectures, ExpertsOnTheHostMatchThoseOnTheDevice) {
  const Ids ids = text_of(42);
  Decoder whole(loaded_.model, *device_, {.arithmetic = {Precision::exact}});
  const Logits expected = feed(whole, ids);
  // A device that works in host memory has nothing to split.
  RemoteDevice remote;
  Device& device = device_->info().host_memory ? remote : *device_;
  for (const int host_layers : {1, 2}) {
    Decoder split(loaded_.model, device,
                  {.host_layers = host_layers, .threads = 2, .arithmetic = {Precision::exact}});
    ASSERT_EQ(split.placement().host_layers, host_layers);
    feed(split, std::span(ids).first(40));
    remote.blocks = 0;
    EXPECT_LT(typical_error(feed(split, std::span(ids).last(2)), rows_from(expected, 40)), 1e-2);
    EXPECT_EQ(remote.blocks, &device == &remote ? 2 - host_layers : 0);
  }
}

// Rounding to integers, routing and taking a maximum could each turn NaN into a number.
TEST_P(Architectures, NaNInAnyTensorIsAnError) {
  TinyLanguageModel tiny(std::get<1>(GetParam()));
  for (auto& [name, layout] : tiny.tensors) {
    if (layout.type == Type::mxfp4) layout.type = Type::q8_0;  // MXFP4 has no NaN
  }
  const Loaded whole(tiny);
  const Ids ids = text_of(40);
  for (const gguf::TensorInfo& tensor : whole.file.tensors()) {
    SCOPED_TRACE(tensor.name);
    // The first block of one row of each matrix, or of every token's embedding. All ones are NaN in each
    // format.
    std::vector<std::byte> bytes = whole.bytes;
    const Tensor view = whole.file.view(tensor);
    const int64_t step = tensor.name == "token_embd.weight" || view.rank == 1 ? 1 : view.shape[view.rank - 2];
    for (int64_t row = 0; row < view.rows(); row += step)
      std::fill_n(&bytes[tensor.offset + row * view.row_bytes()], type_info(view.type).block_bytes,
                  std::byte{0xFF});
    const gguf::File file(bytes, "damaged");
    for (const size_t count : {1, 40}) {
      expect_error(Status::bad_file, "damaged", [&] {
        Decoder decoder(read_model(file), *device_, {});
        feed(decoder, std::span(ids).first(count));
      });
    }
  }
}

TEST_P(Architectures, NeighboursAndChunksChangeNoBit) {
  constexpr int sequences = 3;
  Decoder alone(loaded_.model, *device_, {.arithmetic = invariant});
  Decoder together(loaded_.model, *device_,
                   {.sequences = sequences, .chunk_tokens = 7, .arithmetic = invariant});
  std::array<Ids, sequences> texts;
  std::array<Logits, sequences> got;
  const auto finish = [&](int sequence) {
    alone.truncate(0, 0);
    EXPECT_EQ(got.at(sequence), feed(alone, texts.at(sequence)));
    together.truncate(sequence, 0);
    got.at(sequence).clear();
    texts.at(sequence).clear();
  };
  synthetic::Random random(11);
  for (int round = 0; round < 9; ++round) {
    std::vector<Feed> feeds;
    for (int sequence = sequences - 1; sequence >= 0; --sequence) {
      const int count = round % 3 == 1 ? 1 : static_cast<int>(random.below(10));
      std::ranges::copy(text_of(count, random.bits()), std::back_inserter(texts.at(sequence)));
      Logits& logits = got.at(sequence);
      logits.resize(logits.size() + count * vocabulary);
      feeds.push_back({sequence, std::span(texts.at(sequence)).last(count), count,
                       std::span(logits).last(count * vocabulary).data()});
    }
    together.step(feeds);
    if (round == 4) finish(1);
  }
  for (int sequence = 0; sequence < sequences; ++sequence) finish(sequence);
}

std::string case_name(const testing::TestParamInfo<Architectures::ParamType>& info) {
  std::string name = std::get<0>(info.param) + "_" + std::get<1>(info.param);
  std::erase(name, '-');
  return name;
}

INSTANTIATE_TEST_SUITE_P(Decoder, Architectures,
                         testing::Combine(testing::Values("cpu", "cuda"),
                                          testing::Values("gpt-oss", "granitemoe", "llama", "qwen2moe",
                                                          "qwen3", "qwen35moe", "qwen3moe")),
                         case_name);
// A software device takes long to compile its pipelines, and this one has both kinds of layer.
INSTANTIATE_TEST_SUITE_P(Vulkan, Architectures, testing::Values(std::tuple("vulkan", "qwen35moe")),
                         case_name);

// Only whole models use the fused forms of Linear, and the tiny ones have no rows that a kernel would cut up.
TEST(FusedLinear, MatchesItsSteps_cuda) {
  NEEDS_DEVICE("cuda");
  const std::unique_ptr<Device> gpu = open_device("cuda");
  const std::unique_ptr<Device> reference = open_device("reference");
  std::vector<Handle> memory;
  const auto run = [&](Device& device, const Operation& operation) {
    const size_t bytes = device.plan(operation).workspace_bytes;
    device.run(operation, {nullptr, memory.emplace_back(device.allocate(bytes)).get(), bytes});
  };
  const auto upload = [&](const HostTensor& host) {
    Tensor copy = host.view();
    copy.data = memory.emplace_back(gpu->allocate(host.bytes())).get();
    gpu->upload(copy.data, host.data(), host.bytes(), nullptr);
    return copy;
  };
  synthetic::Random random(5);
  for (const auto& [tokens, columns] : {std::pair{1, 2048}, {1, 9472}, {3, 4352}, {11, 4096}, {70, 512}}) {
    const HostTensor x = synthetic::gaussian(Type::f32, {tokens, columns}, random, 3);
    const HostTensor weight = synthetic::weights(Type::q6_k, {vocabulary + 4, columns}, random, 0.02F);
    const HostTensor norm = synthetic::gaussian(Type::f32, {columns}, random, 0.2F, 1);
    const HostTensor residual = synthetic::gaussian(Type::f32, {tokens, vocabulary + 4}, random);
    for (const bool norms : {true, false}) {
      const HostTensor input = HostTensor::copy_of(x.view());
      const HostTensor product = HostTensor::copy_of(residual.view());
      if (norms)
        run(*reference, ResidualNorm{.x = x.view(), .out = input.view(), .weight = norm.view(), .eps = 0.5F});
      run(*reference, Linear{input.view(), weight.view(), {}, product.view()});
      Logits expected(product.data<float>(), product.data<float>() + tokens * (vocabulary + 4));
      for (size_t i = 0; i < expected.size() && !norms; ++i)
        expected[i] = residual.data<float>()[i] + expected[i] / 4;

      const Tensor out = upload(residual);
      const Linear::Fusion fusion =
          norms ? Linear::Fusion{.norm_weight = upload(norm), .eps = 0.5F, .settled = true}
                : Linear::Fusion{.residual = out, .scale = 0.25F, .settled = true};
      run(*gpu, Linear{upload(x), upload(weight), {}, out, {Precision::exact}, fusion});
      Logits got(expected.size());
      gpu->download(got.data(), out.data, out.bytes(), nullptr);
      for (size_t i = 0; i < got.size(); ++i)
        ASSERT_NEAR(got[i], expected[i], 0.01) << tokens << " x " << columns;
    }
  }
}

class Decoding : public testing::Test {
 protected:
  std::unique_ptr<Device> cpu_ = open_device("cpu");
  Loaded plain_{"qwen3moe"};
  Loaded recurrent_{"qwen35moe"};
  Ids ids_ = text_of(90);
};

TEST_F(Decoding, GivesOnlyTheLogitsAskedFor) {
  Decoder decoder(plain_.model, *cpu_, {.arithmetic = invariant});
  const Logits all = feed(decoder, ids_);
  for (const int rows : {0, 1, 70}) {
    decoder.truncate(0, 0);
    Logits logits(rows * vocabulary);
    int32_t sampled = -1;
    const Feed one{.tokens = ids_, .logit_rows = rows, .logits = logits.data(), .sampled = &sampled};
    decoder.step({&one, 1});
    EXPECT_EQ(logits, rows_from(all, 90 - rows));
    const Logits last = rows_from(all, 89);
    EXPECT_EQ(sampled, std::ranges::max_element(last) - last.begin());
  }
}

TEST_F(Decoding, LogitsArriveInPartsAndAnyPartMayFail) {
  constexpr int sequences = 7;
  RemoteDevice remote;
  Decoder decoder(plain_.model, remote, {.sequences = sequences, .threads = 4, .arithmetic = invariant});
  Decoder alone(plain_.model, *cpu_, {.arithmetic = invariant});
  Logits logits(sequences * vocabulary);
  Logits expected;
  std::vector<Feed> feeds;
  for (int i = 0; i < sequences; ++i) {
    feeds.push_back({i, std::span(ids_).subspan(i, 1), 1, logits.data() + i * vocabulary});
    alone.truncate(0, 0);
    std::ranges::copy(feed(alone, feeds.back().tokens), std::back_inserter(expected));
  }
  for (const int downloads : {0, 1, 3}) {
    remote.downloads_left = downloads;
    expect_error(Status::device_error, "lost", [&] { decoder.step(feeds); });
    EXPECT_EQ(decoder.length(sequences - 1), 0);
  }
  std::ranges::fill(logits, 0.0F);
  decoder.step(feeds);
  EXPECT_EQ(logits, expected);
}

TEST_F(Decoding, TruncatesACacheButNoRecurrentState) {
  Decoder decoder(plain_.model, *cpu_, {.arithmetic = invariant});
  const Logits all = feed(decoder, ids_);
  decoder.truncate(0, 30);
  feed(decoder, text_of(50, 9));
  decoder.truncate(0, 30);
  EXPECT_EQ(feed(decoder, std::span(ids_).subspan(30)), rows_from(all, 30));
  expect_error(Status::invalid_argument, "the sequence's 90, got 91", [&] { decoder.truncate(0, 91); });

  Decoder recurrent(recurrent_.model, *cpu_, {});
  feed(recurrent, ids_);
  expect_error(Status::unsupported, "restore a saved state", [&] { recurrent.truncate(0, 30); });
  EXPECT_EQ(recurrent.length(0), 90);
}

TEST_F(Decoding, AStoppedStepLeavesTheSequencesConsistent) {
  for (const Loaded* loaded : {&plain_, &recurrent_}) {
    Decoder decoder(loaded->model, *cpu_, {.chunk_tokens = 40, .arithmetic = invariant});
    const Logits all = feed(decoder, ids_);
    const Feed rest{0, std::span(ids_).subspan(30)};
    for (const double stop : {1.0, 45.0, 60.0}) {
      decoder.truncate(0, 0);
      feed(decoder, std::span(ids_).first(30));
      double last = 0;
      expect_error(Status::internal, "stopped", [&] {
        decoder.step({&rest, 1}, [&](double done, int64_t total) {
          EXPECT_EQ(total, 60);
          EXPECT_TRUE(done >= last && done < last + 10) << done << " after " << last;
          last = done;
          if (done >= stop) fail(Status::internal, "stopped");
        });
      });
      const int held = decoder.is_recurrent() ? 0 : 30;
      ASSERT_EQ(decoder.length(0), held);
      EXPECT_EQ(feed(decoder, std::span(ids_).subspan(held)), rows_from(all, held));
    }
  }
}

TEST_F(Decoding, ReportingChangesNoBit) {
  for (const Loaded* loaded : {&plain_, &recurrent_}) {
    Decoder decoder(loaded->model, *cpu_, {});
    const Logits expected = feed(decoder, ids_);
    decoder.truncate(0, 0);
    Logits logits(expected.size());
    const Feed all{0, ids_, 90, logits.data()};
    decoder.step({&all, 1}, [](double /*done*/, int64_t /*total*/) {});
    EXPECT_EQ(logits, expected);
  }
}

TEST_F(Decoding, SaysWhatWouldMakeTheModelFit) {
  RemoteDevice remote;
  const size_t whole = placement_of(plain_.model, remote, {.context = 256}).device_bytes();
  for (const auto& [words, options] : std::initializer_list<std::pair<const char*, Options>>{
           {"; choose a smaller context, or", {.context = 1 << 20, .device_budget = whole}},
           {"or fewer sequences", {.sequences = 4096, .device_budget = whole}},
           {"how many experts stay", {.context = 256, .host_layers = 0, .device_budget = whole - 1}},
           {"; take a smaller quantization", {.device_budget = 1}}}) {
    expect_error(Status::out_of_memory, words,
                 [&, &options = options] { placement_of(plain_.model, remote, options); });
  }
}

TEST_F(Decoding, RestoresWholeStatesOnly) {
  Decoder decoder(recurrent_.model, *cpu_, {.sequences = 2, .arithmetic = invariant});
  const Feed start{0, std::span(ids_).first(30)};
  decoder.step({&start, 1});
  const std::vector<std::byte> state = saved(decoder);
  const Logits rest = feed(decoder, std::span(ids_).subspan(30));
  decoder.restore(1, state);

  const auto changed = [&](size_t offset) {
    std::vector<std::byte> copy = state;
    copy.at(offset) ^= std::byte{2};
    return copy;
  };
  expect_error(Status::bad_file, "no saved sequence", [&] { decoder.restore(1, changed(0)); });
  expect_error(Status::unsupported, "format 1, got 3", [&] { decoder.restore(1, changed(4)); });
  expect_error(Status::bad_file, "checksum", [&] { decoder.restore(1, changed(state.size() - 1)); });
  expect_error(Status::bad_file, "bytes, got 100", [&] { decoder.restore(1, std::span(state).first(100)); });
  EXPECT_EQ(feed(decoder, std::span(ids_).subspan(30), 1), rest);

  const Loaded other(TinyLanguageModel("qwen35moe"), 2);
  expect_error(Status::invalid_argument, "other weights",
               [&] { Decoder(other.model, *cpu_, {}).restore(0, state); });
  expect_error(Status::invalid_argument, "context's 20 tokens, got 30",
               [&] { Decoder(recurrent_.model, *cpu_, {.context = 20}).restore(0, state); });
}

TEST_F(Decoding, RefusedStepsChangeNothing) {
  Decoder decoder(plain_.model, *cpu_, {.sequences = 2});
  int32_t sampled = 0;
  const Ids long_text = text_of(97);
  const Ids outside{1, vocabulary};
  for (const auto& [words, bad] : std::initializer_list<std::pair<const char*, Feed>>{
           {"0 twice", {0, ids_}},
           {"expected 0 to 1, got 2", {2, ids_}},
           {"the context 96, got 97", {1, long_text}},
           {"ids from 0 to 299, got 300", {1, outside}},
           {"logit_rows", {1, ids_, 91}},
           {"logits: expected a pointer", {1, ids_, 1}},
           {"at least one", {.sequence = 1, .sampled = &sampled}},
           {"top_p", {.sequence = 1, .tokens = ids_, .sampling = {.top_p = 2}, .sampled = &sampled}}}) {
    const std::array feeds{Feed{0, ids_}, bad};
    expect_error(Status::invalid_argument, words, [&] { decoder.step(feeds); });
    EXPECT_EQ(decoder.length(0) + decoder.length(1), 0);
  }
}

TEST_F(Decoding, ExpertsMoveToTheCpuUntilTheRestFits) {
  Decoder whole(recurrent_.model, *cpu_, {.arithmetic = invariant});
  const Logits expected = feed(whole, ids_);
  size_t budget = SIZE_MAX;
  for (const int host_layers : {0, 1, 2}) {
    RemoteDevice remote;
    Decoder decoder(recurrent_.model, remote, {.device_budget = budget, .arithmetic = invariant});
    EXPECT_EQ(decoder.placement().host_layers, host_layers);
    EXPECT_EQ(remote.allocated, decoder.placement().device_bytes());
    feed(decoder, std::span(ids_).first(89));
    EXPECT_EQ(feed(decoder, std::span(ids_).last(1)), rows_from(expected, 89));
    EXPECT_EQ(remote.blocks, 2 * (2 - host_layers));
    budget = remote.allocated - 1;

    remote.lost = true;
    expect_error(Status::device_error, "lost", [&] { feed(decoder, text_of(2)); });
    EXPECT_EQ(decoder.length(0), 0);
  }
  RemoteDevice remote;
  expect_error(Status::out_of_memory, "MB on cpu, which has room for", [&] {
    Decoder(recurrent_.model, remote, {.device_budget = budget, .arithmetic = invariant});
  });
  EXPECT_EQ(remote.allocated, 0);
  expect_error(Status::out_of_memory, "context 16777216, sequences 4096",
               [&] { Decoder(plain_.model, *cpu_, {.context = 1 << 24, .sequences = 4096}); });
}

TEST_F(Decoding, LongPassesBringTheHostsExpertsOverIfThereIsRoom) {
  Options options{.host_layers = 2, .threads = 2, .arithmetic = {Precision::exact}};
  Decoder whole(plain_.model, *cpu_, options);
  const Logits expected = feed(whole, ids_);
  for (const bool has_room : {true, false}) {
    RemoteDevice remote;
    Decoder decoder(plain_.model, remote, options);
    EXPECT_EQ(remote.allocated, decoder.placement().device_bytes());
    feed(decoder, std::span(ids_).first(88));
    EXPECT_LT(typical_error(feed(decoder, std::span(ids_).last(2)), rows_from(expected, 88)), 1e-5);
    EXPECT_EQ(remote.blocks, has_room ? 2 : 0);
    options.device_budget = remote.allocated - 1;
  }
}

TEST(ModelFiles, AreRefusedWithTheCause) {
  const auto refused = [](Status status, const char* words, const std::function<void(TinyModel&)>& edit) {
    TinyLanguageModel tiny("qwen35moe");
    edit(tiny);
    expect_error(status, words, [&] { const Loaded loaded(tiny); });
  };
  refused(Status::unsupported, "qwen3moe, got 'mamba'",
          [](TinyModel& tiny) { tiny.keys.insert_or_assign("general.architecture", "mamba"); });
  refused(Status::unsupported, "linear or yarn, got 'longrope'",
          [](TinyModel& tiny) { tiny.set("rope.scaling.type", "longrope"); });
  refused(Status::bad_file, "'blk.1.attn_k.weight': expected shape [64, 64], got [32, 64]",
          [](TinyModel& tiny) { tiny.tensors["blk.1.attn_k.weight"].shape[0] = 32; });
  refused(Status::bad_file, "divisor of the 4 heads, got 3",
          [](TinyModel& tiny) { tiny.set("attention.head_count_kv", 3U); });
  refused(Status::bad_file, "ssm.state_size", [](TinyModel& tiny) { tiny.set("ssm.state_size", 24U); });
  refused(Status::unsupported, "'blk.1.attn_sinks.weight' belongs to a variant", [](TinyModel& tiny) {
    tiny.tensors["blk.1.attn_sinks.weight"] = {Type::f32, {4}};
  });
  for (const auto& entry : TinyLanguageModel("qwen35moe").tensors) {
    const std::string& name = entry.first;
    if (name != "output.weight")
      refused(Status::bad_file, (name + "' is missing").c_str(),
              [&](TinyModel& tiny) { tiny.tensors.erase(name); });
  }
}

TEST_F(Decoding, ThroughTheCApi) {
  const Scratch scratch;
  gf_gguf* file = nullptr;
  gf_device* device = nullptr;
  gf_model* model = nullptr;
  ASSERT_EQ(gf_gguf_open(scratch.write("tiny.gguf", as_text(plain_.bytes)).c_str(), &file), GF_OK);
  ASSERT_EQ(gf_device_open("cpu", nullptr, &device), GF_OK);
  auto options = GF_INIT(gf_model_options);
  options.sequences = 2;
  options.progress = [](void*, size_t, size_t) { return 1; };
  EXPECT_EQ(gf_model_open(file, device, &options, &model), GF_INVALID_ARGUMENT);
  options.progress = nullptr;
  ASSERT_EQ(gf_model_open(file, device, &options, &model), GF_OK);
  gf_gguf_close(file);
  gf_device_close(device);
  auto info = GF_INIT(gf_model_info);
  ASSERT_EQ(gf_model_describe(model, &info), GF_OK);
  EXPECT_EQ(std::tuple(info.vocabulary, info.context, info.sequences), std::tuple(300, 96, 2));
  EXPECT_STREQ(info.architecture, "qwen3moe");

  // As a later header would declare them.
  struct Grown {
    gf_feed feed;
    int64_t added;
  };
  Logits logits(vocabulary);
  int32_t sampled = -1;
  std::array<Grown, 2> feeds{Grown{{sizeof(Grown), 1, ids_.data(), 3}},
                             Grown{{sizeof(Grown), 0, ids_.data(), 90, 1, logits.data(), &sampled, 1, 1}}};
  ASSERT_EQ(gf_model_step(model, &feeds[0].feed, 2), GF_OK) << gf_last_error();
  Decoder decoder(plain_.model, *cpu_, {});
  EXPECT_LT(typical_error(logits, rows_from(feed(decoder, ids_), 89)), 1e-2);
  EXPECT_EQ(sampled, std::ranges::max_element(logits) - logits.begin());
  feeds[1].added = 1;
  EXPECT_EQ(gf_model_step(model, &feeds[0].feed, 2), GF_UNSUPPORTED);

  size_t bytes = 0;
  int32_t length = 0;
  ASSERT_EQ(gf_model_truncate(model, 1, 2), GF_OK);
  ASSERT_EQ(gf_model_save(model, 1, nullptr, 0, &bytes), GF_OK);
  std::vector<std::byte> state(bytes);
  EXPECT_EQ(gf_model_save(model, 1, state.data(), bytes - 1, &bytes), GF_INVALID_ARGUMENT);
  ASSERT_EQ(gf_model_save(model, 1, state.data(), bytes, &bytes), GF_OK);
  ASSERT_EQ(gf_model_restore(model, 0, state.data(), bytes), GF_OK);
  ASSERT_EQ(gf_model_length(model, 0, &length), GF_OK);
  EXPECT_EQ(length, 2);
  gf_model_close(model);
}

}  // namespace
}  // namespace gatefuse::decoder
