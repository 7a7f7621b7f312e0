#include "gatefuse/engine.h"

#include <deque>
#include <map>

#include "capi/boundary.h"
#include "capi/device.h"
#include "capi/gguf.h"
#include "capi/model_options.h"
#include "capi/request.h"
#include "engine/engine.h"
#include "models/registry.h"

using namespace gatefuse;
using namespace gatefuse::capi;

static_assert(GF_ENDING_END_TOKEN == static_cast<int>(engine::Ending::end_token) &&
              GF_ENDING_MAX_TOKENS == static_cast<int>(engine::Ending::max_tokens) &&
              GF_ENDING_CONTEXT == static_cast<int>(engine::Ending::context) &&
              GF_ENDING_CANCELLED == static_cast<int>(engine::Ending::cancelled) &&
              GF_ENDING_FAILED == static_cast<int>(engine::Ending::failed));

struct gf_engine {
  gf_engine(std::shared_ptr<const gguf::File> source, std::shared_ptr<Device> owner,
            const engine::Options& options)
      : file(std::move(source)),
        device(std::move(owner)),
        engine(models::read_model(*file), *device, options) {
    if (!engine.reads_file()) file.reset();
  }

  gf_request_id submit(const gf_request& given) {
    if (given.mask == nullptr) return engine.submit(request_of(given, nullptr));
    const auto mask = std::make_shared<MaskCall>(given);
    engine::Request request = request_of(given, mask);
    // Another thread could learn of the request, and end it, before its mask is listed.
    const std::lock_guard lock(mutex);
    return masks.emplace(engine.submit(std::move(request)), mask).first->first;
  }

  // Of a request that has ended.
  void forget(gf_request_id id) {
    const std::lock_guard lock(mutex);
    std::erase(untold, id);
    if (const auto listed = masks.extract(id)) listed.mapped()->revoke();
  }

  size_t wait(double seconds, std::span<gf_request_id> ids) {
    std::unique_lock lock(mutex);
    if (untold.empty()) {
      lock.unlock();
      const std::vector<gf_request_id> news = engine.wait_for_news(seconds);
      lock.lock();
      untold.insert(untold.end(), news.begin(), news.end());
    }
    const size_t count = std::min(ids.size(), untold.size());
    std::copy_n(untold.begin(), count, ids.begin());
    untold.erase(untold.begin(), untold.begin() + static_cast<ptrdiff_t>(count));
    return count;
  }

  std::shared_ptr<const gguf::File> file;  // null if all weights were uploaded
  std::shared_ptr<Device> device;
  engine::Engine engine;

  std::mutex mutex;  // for what follows
  std::map<gf_request_id, std::shared_ptr<MaskCall>> masks;
  std::deque<gf_request_id> untold;  // news that the caller had no room for
};

namespace {

double checked_wait(double seconds) {
  if (!(seconds >= 0)) fail(Status::invalid_argument, "seconds: expected a number from 0 on, got ", seconds);
  return seconds;
}

gf_token token_of(const engine::Token& token) {
  gf_token own{token.id, token.log_probability};
  for (const auto [id, log_probability] : token.likeliest)
    own.likeliest[own.likeliest_count++] = {id, log_probability};
  return own;
}

}  // namespace

gf_status gf_engine_open(const gf_gguf* file, gf_device* device, const gf_model_options* options,
                         gf_engine** engine) {
  return guard([&] {
    required(engine, "engine") = nullptr;
    *engine = new gf_engine(required(file, "file").file, required(device, "device").device,
                            options_of(options, required(device, "device")));
  });
}

void gf_engine_close(gf_engine* engine) { delete engine; }

gf_status gf_engine_describe(const gf_engine* engine, gf_model_info* info) {
  return guard([&] {
    const engine::Engine& own = required(engine, "engine").engine;
    describe(own.model(), own.setup(), info);
  });
}

gf_status gf_engine_submit(gf_engine* engine, const gf_request* request, gf_request_id* id) {
  return guard([&] {
    required(id, "id") = 0;
    const auto given = read_sized<gf_request>(request, required(request, "request").size, "request");
    *id = required(engine, "engine").submit(given);
  });
}

gf_status gf_engine_cancel(gf_engine* engine, gf_request_id id) {
  return guard([&] {
    required(engine, "engine").engine.cancel(id);
    engine->forget(id);
  });
}

gf_status gf_engine_poll(gf_engine* engine, gf_request_id id, double seconds, gf_token* tokens,
                         size_t capacity, gf_update* update) {
  return guard([&] {
    // All is checked first, since tokens that were taken cannot be put back.
    const auto size = static_cast<uint32_t>(checked_size(required(update, "update").size, "update"));
    if (capacity != 0) required(tokens, "tokens");
    const engine::Update news = required(engine, "engine").engine.poll(id, checked_wait(seconds), capacity);
    std::ranges::transform(news.tokens, tokens, token_of);
    const auto status = static_cast<gf_status>(news.status);
    write_sized(update,
                {size, static_cast<int32_t>(news.tokens.size()), news.cached_tokens, news.read_tokens,
                 static_cast<gf_ending>(news.ending), status, news.drafts.rounds, news.drafts.drafted_tokens,
                 news.drafts.accepted_tokens},
                size, "update");
    if (news.ending != engine::Ending::none) engine->forget(id);
    if (news.ending == engine::Ending::failed) report(status, news.error.c_str());
  });
}

gf_status gf_engine_wait(gf_engine* engine, double seconds, gf_request_id* ids, size_t capacity,
                         size_t* count) {
  return guard([&] {
    required(count, "count") = 0;
    if (capacity == 0) fail(Status::invalid_argument, "capacity: expected room for an id, got 0");
    *count = required(engine, "engine").wait(checked_wait(seconds), {&required(ids, "ids"), capacity});
  });
}

gf_status gf_engine_statistics(const gf_engine* engine, gf_statistics* statistics) {
  return guard([&] {
    const engine::Statistics own = required(engine, "engine").engine.statistics();
    const uint64_t size = required(statistics, "statistics").size;
    write_sized(statistics,
                {size, own.running, own.waiting, own.pages, own.used_pages, own.cached_pages, own.steps,
                 own.replayed_steps, own.preemptions, own.prompt_tokens, own.cached_tokens,
                 own.generated_tokens, own.expert_hits, own.experts_copied, own.experts_on_cpu,
                 own.drafts.rounds, own.drafts.drafted_tokens, own.drafts.accepted_tokens},
                size, "statistics");
  });
}
