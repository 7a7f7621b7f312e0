// The name of an unfinished file, which must not outlive the process.
#pragma once

#include <memory>
#include <string>

namespace gatefuse {

struct TemporaryName;
struct ForgetName {
  void operator()(TemporaryName* name) const;
};

// Until the result is released, a signal that ends the process, such as that of Ctrl-C, first removes the
// file. Signals that the program handles or ignores stay its own.
std::unique_ptr<TemporaryName, ForgetName> remove_if_interrupted(const std::string& path);

}  // namespace gatefuse
