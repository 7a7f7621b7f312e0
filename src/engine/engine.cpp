#include "engine/engine.h"

#include <thread>

#include "engine/draft_setup.h"
#include "engine/worker.h"

namespace gatefuse::engine {
namespace {

void check(const Request& request, const models::Model& model, int context) {
  const Checker checker("request", Scrutiny::shapes);
  const int64_t length = std::ssize(request.prompt);
  checker.require(length != 0, "prompt", "expected at least one token, got none");
  checker.require(length <= context, "prompt", "it has ", length, " tokens, and the context holds ", context,
                  "; shorten it, or load the model with a larger context");
  check_tokens(checker, "prompt", request.prompt, model.vocabulary());
  check_tokens(checker, "end_tokens", request.end_tokens, model.vocabulary());
  request.sampling.check(checker, model.vocabulary());
  const auto require_within = [&](const char* name, int64_t value, int64_t most) {
    checker.require(value >= 0 && value <= most, name, "expected 0 to ", most, ", got ", value);
  };
  require_within("max_tokens", request.max_tokens.value_or(0), INT32_MAX);
  require_within("top_log_probabilities", request.top_log_probabilities.value_or(0), most_top_tokens);
  require_within("logit_rows", request.logit_rows, length);
  require_within("most_unread", request.most_unread, INT32_MAX);
  for (const int point : request.resume_points) require_within("resume_points", point, length);
}

}  // namespace

struct Engine::Parts {
  Parts(Prepared prepared, Device& device, const Options& options)
      : runner(std::move(prepared.model), device, std::move(prepared.setup), options.progress) {}

  Runner runner;
  Mailbox mailbox;
  Worker worker{runner, mailbox};
  std::thread thread{[this] { worker.run(); }};
};

Setup Engine::plan(const models::Model& model, const Device& device, const Options& options) {
  return prepare_with_drafts(model, device, options).setup;
}

Engine::Engine(const models::Model& model, Device& device, const Options& options)
    : parts_(std::make_unique<Parts>(prepare_with_drafts(model, device, options), device, options)) {}

Engine::~Engine() {
  parts_->mailbox.close();
  parts_->thread.join();
}

const models::Model& Engine::model() const { return parts_->runner.model(); }
const Setup& Engine::setup() const { return parts_->runner.setup(); }
bool Engine::reads_file() const { return parts_->runner.reads_file(); }

RequestId Engine::submit(Request request) {
  check(request, model(), setup().context);
  return parts_->mailbox.submit(std::move(request));
}

Update Engine::poll(RequestId id, double seconds, size_t most_tokens) {
  return parts_->mailbox.poll(id, seconds, most_tokens);
}

std::vector<RequestId> Engine::wait_for_news(double seconds) {
  return parts_->mailbox.wait_for_news(seconds);
}
void Engine::cancel(RequestId id) { parts_->mailbox.cancel(id); }
Statistics Engine::statistics() const { return parts_->mailbox.statistics(); }

}  // namespace gatefuse::engine
