// Generates for any number of requests, on a thread of its own. All methods may be called from any thread.
#pragma once

#include <memory>

#include "engine/options.h"
#include "engine/request.h"
#include "models/model.h"

namespace gatefuse::engine {

// The device, and the file if reads_file(), must outlive it.
class Engine {
 public:
  // Refuses what the constructor would refuse before it loads weights, and allocates nothing.
  static Setup plan(const models::Model& model, const Device& device, const Options& options);

  Engine(const models::Model& model, Device& device, const Options& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();  // stops all requests; no other call may be under way

  const models::Model& model() const;
  const Setup& setup() const;
  bool reads_file() const;  // or else all weights were uploaded

  // Throws, with the cause, for a request that has bad settings or can never fit.
  RequestId submit(Request request);
  // Waits up to `seconds` for tokens or the ending, and gives at most `most_tokens`. The ending comes with
  // the last of the tokens, and the id is unknown from then on.
  Update poll(RequestId id, double seconds = 0, size_t most_tokens = SIZE_MAX);
  // For one thread that serves many requests: waits up to `seconds`, and gives those that have had tokens or
  // their ending since the last call.
  std::vector<RequestId> wait_for_news(double seconds);
  // Its work stops within a step, and the id is unknown from now on. A poll that is waiting gets
  // Ending::cancelled. An unknown id is no error.
  void cancel(RequestId id);

  Statistics statistics() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace gatefuse::engine
