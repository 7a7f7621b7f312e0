#include "base/temporary_name.h"

#include <unistd.h>

#include <array>
#include <climits>
#include <csignal>

#include "base/handler_list.h"

namespace gatefuse {

struct TemporaryName {
  std::atomic<pid_t> owner = 0;  // the child of a fork leaves its parent's files alone
  std::array<char, PATH_MAX> path{};
};

namespace {

HandlerList<TemporaryName> names;

void remove_and_end(int number) {
  for (const auto* name = names.first(); name != nullptr; name = name->next) {
    if (name->owner == getpid()) unlink(name->path.data());
  }
  std::signal(number, SIG_DFL);
  std::raise(number);
}

}  // namespace

std::unique_ptr<TemporaryName, ForgetName> remove_if_interrupted(const std::string& path) {
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE, SIGXCPU, SIGXFSZ}) {
    struct sigaction action {};
    if (sigaction(number, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    action.sa_handler = remove_and_end;
    sigaction(number, &action, nullptr);
  }
  if (path.size() >= PATH_MAX) return nullptr;  // no file can be made by that name
  std::unique_ptr<TemporaryName, ForgetName> name(&names.take());
  name->path.at(path.copy(name->path.data(), path.size())) = '\0';
  name->owner = getpid();
  return name;
}

void ForgetName::operator()(TemporaryName* name) const {
  name->owner = 0;
  static_cast<HandlerList<TemporaryName>::Node*>(name)->taken = false;
}

}  // namespace gatefuse
