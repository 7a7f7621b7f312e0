// All that the callers' threads and the engine's thread share.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <set>

#include "engine/request.h"

namespace gatefuse::engine {

// What the engine reads and writes about a request in mid-step, without the lock.
struct Signals {
  std::atomic<bool> cancelled = false;
  std::atomic<int> unread_tokens = 0;
  std::atomic<int> cached_tokens = 0;
  std::atomic<int> read_tokens = 0;
};

struct Submission {
  RequestId id;
  Request request;
  std::shared_ptr<Signals> signals;
};

struct News {
  RequestId id;
  Update update;
};

class Mailbox {
 public:
  // For the callers. Engine says what they do.
  RequestId submit(Request request);
  Update poll(RequestId id, double seconds, size_t most_tokens);
  std::vector<RequestId> wait_for_news(double seconds);
  void cancel(RequestId id);
  Statistics statistics() const;
  void close();  // cancels all

  // For the engine's thread.
  struct Mail {
    std::vector<Submission> submitted;
    std::vector<RequestId> cancelled;
    bool is_closed = false;
  };
  // An engine that is idle waits here until there may be something to do.
  Mail collect(bool waits);
  void deliver(std::vector<News> news, const Statistics& statistics);

 private:
  struct Inbox {
    std::shared_ptr<Signals> signals;
    bool pauses = false;
    std::deque<Token> tokens;
    Update last;  // the one with the ending
    DraftCounts drafts;
  };

  void stir();

  mutable std::mutex mutex_;
  std::condition_variable for_engine_;
  std::condition_variable for_callers_;
  RequestId last_id_ = 0;
  Mail mail_;
  bool is_stirred_ = false;
  std::map<RequestId, Inbox> inboxes_;
  std::set<RequestId> with_news_;
  Statistics statistics_;
  int collected_ = 0;  // requests that the statistics do not count yet
};

}  // namespace gatefuse::engine
