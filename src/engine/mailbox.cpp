#include "engine/mailbox.h"

#include <algorithm>
#include <utility>

namespace gatefuse::engine {
namespace {

// Longer waits would overflow the clock.
std::chrono::duration<double> as_wait(double seconds) {
  constexpr double year = 3e7;
  return std::chrono::duration<double>(seconds > 0 ? std::min(seconds, year) : 0);
}

}  // namespace

void Mailbox::stir() {
  is_stirred_ = true;
  for_engine_.notify_one();
}

RequestId Mailbox::submit(Request request) {
  auto signals = std::make_shared<Signals>();
  const std::lock_guard lock(mutex_);
  const RequestId id = ++last_id_;
  inboxes_[id] = {signals, request.most_unread != 0};
  mail_.submitted.push_back({id, std::move(request), std::move(signals)});
  stir();
  return id;
}

Update Mailbox::poll(RequestId id, double seconds, size_t most_tokens) {
  std::unique_lock lock(mutex_);
  if (!inboxes_.contains(id))
    fail(Status::invalid_argument, "request: expected one that has neither ended nor been cancelled, got ",
         id);
  const auto has_news = [&] {
    const auto entry = inboxes_.find(id);
    return entry == inboxes_.end() || !entry->second.tokens.empty() ||
           entry->second.last.ending != Ending::none;
  };
  if (seconds > 0) for_callers_.wait_for(lock, as_wait(seconds), has_news);
  const auto entry = inboxes_.find(id);
  if (entry == inboxes_.end()) return {.ending = Ending::cancelled};

  Inbox& inbox = entry->second;
  const auto end = inbox.tokens.begin() + std::min(most_tokens, inbox.tokens.size());
  Update update = end == inbox.tokens.end() ? std::exchange(inbox.last, {}) : Update{};
  update.tokens.assign(std::move_iterator(inbox.tokens.begin()), std::move_iterator(end));
  inbox.tokens.erase(inbox.tokens.begin(), end);
  inbox.signals->unread_tokens = static_cast<int>(inbox.tokens.size());
  update.cached_tokens = inbox.signals->cached_tokens;
  update.read_tokens = inbox.signals->read_tokens;
  update.drafts = inbox.drafts;
  if (inbox.pauses && !update.tokens.empty()) stir();
  if (update.ending != Ending::none) {
    inboxes_.erase(entry);
    with_news_.erase(id);
  }
  return update;
}

std::vector<RequestId> Mailbox::wait_for_news(double seconds) {
  std::unique_lock lock(mutex_);
  if (seconds > 0) for_callers_.wait_for(lock, as_wait(seconds), [&] { return !with_news_.empty(); });
  const std::set<RequestId> ids = std::exchange(with_news_, {});
  return {ids.begin(), ids.end()};
}

void Mailbox::cancel(RequestId id) {
  const std::lock_guard lock(mutex_);
  const auto entry = inboxes_.find(id);
  if (entry == inboxes_.end()) return;
  entry->second.signals->cancelled = true;
  inboxes_.erase(entry);
  with_news_.erase(id);
  mail_.cancelled.push_back(id);
  stir();
  for_callers_.notify_all();
}

Statistics Mailbox::statistics() const {
  const std::lock_guard lock(mutex_);
  Statistics statistics = statistics_;
  statistics.waiting += collected_ + static_cast<int>(mail_.submitted.size());
  return statistics;
}

void Mailbox::close() {
  const std::lock_guard lock(mutex_);
  for (const auto& [id, inbox] : inboxes_) inbox.signals->cancelled = true;
  mail_.is_closed = true;
  stir();
}

Mailbox::Mail Mailbox::collect(bool waits) {
  std::unique_lock lock(mutex_);
  if (waits) for_engine_.wait(lock, [&] { return is_stirred_; });
  is_stirred_ = false;
  collected_ += static_cast<int>(mail_.submitted.size());
  return std::exchange(mail_, {});
}

void Mailbox::deliver(std::vector<News> news, const Statistics& statistics) {
  {
    const std::lock_guard lock(mutex_);
    statistics_ = statistics;
    collected_ = 0;
    for (auto& [id, update] : news) {
      const auto entry = inboxes_.find(id);
      if (entry == inboxes_.end()) continue;
      Inbox& inbox = entry->second;
      for (Token& token : std::exchange(update.tokens, {})) inbox.tokens.push_back(std::move(token));
      inbox.signals->unread_tokens = static_cast<int>(inbox.tokens.size());
      inbox.drafts = update.drafts;
      inbox.last = std::move(update);
      with_news_.insert(id);
    }
  }
  if (!news.empty()) for_callers_.notify_all();
}

}  // namespace gatefuse::engine
