#include "gatefuse/model.h"

#include "capi/boundary.h"
#include "capi/device.h"
#include "capi/gguf.h"
#include "capi/model_options.h"
#include "engine/decoder.h"
#include "models/registry.h"

using namespace gatefuse;
using namespace gatefuse::capi;

struct gf_model {
  gf_model(std::shared_ptr<const gguf::File> source, std::shared_ptr<Device> owner,
           const engine::Options& options)
      : file(std::move(source)),
        device(std::move(owner)),
        decoder(models::read_model(*file), *device, options) {
    if (!decoder.reads_file()) file.reset();
  }

  std::shared_ptr<const gguf::File> file;  // null if all weights were uploaded
  std::shared_ptr<Device> device;
  engine::Decoder decoder;
  mutable std::mutex turn;
};

namespace {

engine::Feed feed_of(const gf_feed& given) {
  if (given.count < 0) fail(Status::invalid_argument, "count: expected a count of tokens, got ", given.count);
  if (given.count != 0) required(given.tokens, "tokens");
  return {given.sequence,
          {given.tokens, static_cast<size_t>(given.count)},
          given.logit_rows,
          given.logits,
          {given.temperature, given.top_k, given.top_p != 0 ? given.top_p : 1, given.min_p, given.seed},
          given.sampled};
}

template <class Model, class Body>
gf_status in_turn(Model* model, const Body& body) {
  return guard([&] {
    const std::lock_guard lock(required(model, "model").turn);
    body(model->decoder);
  });
}

}  // namespace

gf_status gf_model_open(const gf_gguf* file, gf_device* device, const gf_model_options* options,
                        gf_model** model) {
  return guard([&] {
    required(model, "model") = nullptr;
    const engine::Options own = options_of(options, required(device, "device"));
    if (own.cache_tokens != 0) {
      fail(Status::invalid_argument,
           "cache_tokens: expected 0, since a gf_model reserves the context of each ", "sequence, got ",
           own.cache_tokens);
    }
    *model = new gf_model(required(file, "file").file, required(device, "device").device, own);
  });
}

void gf_model_close(gf_model* model) { delete model; }

gf_status gf_model_describe(const gf_model* model, gf_model_info* info) {
  return guard([&] {
    const engine::Decoder& own = required(model, "model").decoder;
    describe(own.model(), own.setup(), info);
  });
}

gf_status gf_model_step(gf_model* model, const gf_feed* feeds, size_t count) {
  return in_turn(model, [&](engine::Decoder& decoder) {
    std::vector<engine::Feed> own;
    for (size_t index = 0; index < count; ++index) {
      // The caller's header decides how far apart the feeds are.
      const size_t size = checked_size(required(feeds, "feeds").size, "feeds");
      const auto given =
          read_sized<gf_feed>(reinterpret_cast<const std::byte*>(feeds) + index * size, size, "feeds");
      if (given.size != size)
        fail(Status::invalid_argument, "feeds: expected the size ", size, " in each, got ", given.size);
      own.push_back(feed_of(given));
    }
    decoder.step(own);
  });
}

gf_status gf_model_length(const gf_model* model, int32_t sequence, int32_t* length) {
  return in_turn(
      model, [&](const engine::Decoder& decoder) { required(length, "length") = decoder.length(sequence); });
}

gf_status gf_model_truncate(gf_model* model, int32_t sequence, int32_t length) {
  return in_turn(model, [&](engine::Decoder& decoder) { decoder.truncate(sequence, length); });
}

gf_status gf_model_save(gf_model* model, int32_t sequence, void* state, size_t capacity, size_t* bytes) {
  return in_turn(model, [&](engine::Decoder& decoder) {
    required(bytes, "bytes") = decoder.saved_bytes(sequence);
    if (state != nullptr) decoder.save(sequence, {static_cast<std::byte*>(state), capacity});
  });
}

gf_status gf_model_restore(gf_model* model, int32_t sequence, const void* state, size_t bytes) {
  return in_turn(model, [&](engine::Decoder& decoder) {
    decoder.restore(sequence, {&required(static_cast<const std::byte*>(state), "state"), bytes});
  });
}
