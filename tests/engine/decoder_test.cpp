// Sequences, chunks, saved states and placement.
#include "gatefuse/model.h"
#include "support/decoder_helpers.h"
#include "support/file_helpers.h"

namespace gatefuse::engine {
namespace {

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

TEST_F(Decoding, APromptsLastAttentionHasOnlyTheWantedQueries) {
  Decoder decoder(plain_.model, *cpu_, {.context = 256});
  const auto queries_for = [&](int outputs) {
    std::vector<int64_t> queries;
    for (const Operation& operation : decoder.runner().operations({256, 1, outputs})) {
      if (const auto* attention = std::get_if<CachedAttention>(&operation))
        queries.push_back(attention->q.shape[0]);
    }
    return queries;
  };
  std::vector<int64_t> expected = queries_for(256);
  expected.back() = 3;
  EXPECT_EQ(queries_for(3), expected);
  expected.pop_back();
  EXPECT_EQ(queries_for(0), expected);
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
  // Also far back past a window.
  const Loaded windowed("gpt-oss");
  Decoder decoder(windowed.model, *cpu_, {.arithmetic = invariant, .page_tokens = 16});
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
  expect_error(Status::unsupported, "format 1 or 2, got 0", [&] { decoder.restore(1, changed(4)); });
  expect_error(Status::bad_file, "has the type 3", [&] { decoder.restore(1, changed(32)); });
  expect_error(Status::bad_file, "checksum", [&] { decoder.restore(1, changed(state.size() - 1)); });
  expect_error(Status::bad_file, "bytes, got 100", [&] { decoder.restore(1, std::span(state).first(100)); });
  EXPECT_EQ(feed(decoder, std::span(ids_).subspan(30), 1), rest);

  const Loaded other(TinyLanguageModel("qwen35moe"), 2);
  expect_error(Status::invalid_argument, "other weights",
               [&] { Decoder(other.model, *cpu_, {}).restore(0, state); });
  expect_error(Status::invalid_argument, "context's 20 tokens, got 30",
               [&] { Decoder(recurrent_.model, *cpu_, {.context = 20}).restore(0, state); });
}

TEST_F(Decoding, AStateNamesItsModel) {
  Decoder decoder(plain_.model, *cpu_, {});
  feed(decoder, ids_);
  const std::vector<std::byte> state = saved(decoder);
  const auto expect_refusal = [&](const models::Model& other) {
    expect_error(Status::invalid_argument, "other weights or settings",
                 [&] { Decoder(other, *cpu_, {}).restore(0, state); });
  };
  for (const auto& [key, value] :
       std::initializer_list<std::pair<const char*, gguf::OwnedValue>>{{"rope.freq_base", 5e5F},
                                                                       {"rope.scaling.type", "yarn"},
                                                                       {"rope.scaling.factor", 4.0F},
                                                                       {"expert_used_count", 3U}}) {
    TinyLanguageModel tiny("qwen3moe");
    tiny.set(key, value);
    expect_refusal(Loaded(tiny).model);
  }
  const gguf::TensorInfo& bank = *plain_.file.find_tensor("blk.1.ffn_up_exps.weight");
  const Tensor view = plain_.file.view(bank);
  for (int64_t expert = 1; expert < view.shape[0]; ++expert) {
    std::vector<std::byte> bytes = plain_.bytes;
    std::fill_n(&bytes[bank.offset + expert * view.strides[0]], view.strides[0], std::byte{});
    expect_refusal(models::read_model(gguf::File(bytes, "changed")));
  }

  TinyLanguageModel renamed("qwen3moe");
  renamed.keys.emplace("general.name", "another name");
  const Loaded same(renamed);
  Decoder other(same.model, *cpu_, {.page_tokens = 16});
  other.restore(0, state);
  EXPECT_EQ(saved(other), state);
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

TEST_F(Decoding, InvariantExpertsMoveToACacheAndNoFurther) {
  Decoder whole(recurrent_.model, *cpu_, {.arithmetic = invariant});
  const Logits expected = feed(whole, ids_);
  size_t budget = SIZE_MAX;
  for (const int slots : {0, 7, 6, 5, 4}) {
    RemoteDevice remote;
    Decoder decoder(recurrent_.model, remote, {.device_budget = budget, .arithmetic = invariant});
    EXPECT_EQ(decoder.setup().placement.host_layers, 0);
    EXPECT_EQ(decoder.setup().cache_slots(), slots);
    EXPECT_EQ(remote.allocated, decoder.setup().device_bytes());
    EXPECT_LE(remote.allocated, budget);
    feed(decoder, std::span(ids_).first(89));
    EXPECT_EQ(feed(decoder, std::span(ids_).last(1)), rows_from(expected, 89));
    EXPECT_TRUE(slots != 0 || remote.blocks == 4) << remote.blocks;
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
  expect_error(Status::out_of_memory, "context of 16777216 tokens; sequences: 4096",
               [&] { Decoder(plain_.model, *cpu_, {.context = 1 << 24, .sequences = 4096}); });
}

TEST_F(Decoding, OtherExpertsMoveToTheCpuWhereNoCacheFits) {
  // With so many threads, no step is long enough to bring a layer over.
  Options options{.device_budget = SIZE_MAX, .threads = 16, .arithmetic = {Precision::exact}};
  Decoder whole(recurrent_.model, *cpu_, options);
  const Logits expected = feed(whole, ids_);
  for (const auto& [host_layers, slots] : {std::pair(0, 0), {0, 7}, {0, 6}, {0, 5}, {0, 4}, {1, 0}, {2, 0}}) {
    RemoteDevice remote;
    Decoder decoder(recurrent_.model, remote, options);
    EXPECT_EQ(decoder.setup().placement.host_layers, host_layers);
    EXPECT_EQ(decoder.setup().cache_slots(), slots);
    EXPECT_EQ(remote.allocated, decoder.setup().device_bytes());
    EXPECT_LE(remote.allocated, options.device_budget);
    feed(decoder, std::span(ids_).first(89));
    EXPECT_LT(typical_error(feed(decoder, std::span(ids_).last(1)), rows_from(expected, 89)), 1e-5);
    EXPECT_TRUE(slots != 0 || remote.blocks == 2 * (2 - host_layers)) << remote.blocks;
    options.device_budget = remote.allocated - 1;

    remote.lost = true;
    expect_error(Status::device_error, "lost", [&] { feed(decoder, text_of(2)); });
    EXPECT_EQ(decoder.length(0), 0);
  }
  RemoteDevice remote;
  expect_error(Status::out_of_memory, "has room for", [&] { Decoder(recurrent_.model, remote, options); });
}

TEST_F(Decoding, LongPassesBringTheHostsExpertsOverIfThereIsRoom) {
  Options options{.host_layers = 2, .threads = 2, .arithmetic = {Precision::exact}};
  Decoder whole(plain_.model, *cpu_, options);
  const Logits expected = feed(whole, ids_);
  for (const bool has_room : {true, false}) {
    RemoteDevice remote;
    Decoder decoder(plain_.model, remote, options);
    EXPECT_EQ(remote.allocated, decoder.setup().device_bytes());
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
  refused(Status::unsupported, "qwen4exp, got 'mamba'",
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
  refused(Status::unsupported, "a soft cap",
          [](TinyModel& tiny) { tiny.set("final_logit_softcapping", 30.0F); });
  for (const auto& entry : TinyLanguageModel("qwen35moe").tensors) {
    const std::string& name = entry.first;
    if (name != "output.weight")
      refused(Status::bad_file, (name + "' is missing").c_str(),
              [&](TinyModel& tiny) { tiny.tensors.erase(name); });
  }
}

Logits exact_logits(const Loaded& loaded) {
  const std::unique_ptr<Device> cpu = open_device("cpu");
  Decoder decoder(loaded.model, *cpu, {.arithmetic = {Precision::exact}});
  return feed(decoder, text_of(12));
}

TEST(ModelFiles, MayHoldTheWeightsOfKAndVWhereACacheIsShared) {
  TinyLanguageModel tiny("gemma4");
  for (const char* name : {"attn_k.weight", "attn_k_norm.weight"})
    tiny.tensors[join_text("blk.1.", name)] = tiny.tensors.at(join_text("blk.0.", name));
  Loaded loaded(tiny);
  const Logits expected = exact_logits(loaded);
  const gguf::TensorInfo* unused = loaded.file.find_tensor("blk.1.attn_k.weight");
  ASSERT_NE(unused, nullptr);
  std::fill_n(&loaded.bytes[unused->offset], loaded.file.view(*unused).bytes(), std::byte{0xFF});
  EXPECT_EQ(exact_logits(loaded), expected);
}

TEST(ModelFiles, MustShareACacheThatFits) {
  TinyLanguageModel tiny("gemma4");
  tiny.set("attention.head_count_kv", std::vector<int32_t>{2, 1});
  expect_error(Status::bad_file, "layer 1 to have the heads of layer 0", [&] { const Loaded loaded(tiny); });
  tiny.set("attention.sliding_window_pattern", 2U);
  expect_error(Status::bad_file, "leaves layer 1 no cache of its kind", [&] { const Loaded loaded(tiny); });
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
}  // namespace gatefuse::engine
