// The one exception type. The C API turns it into a status and a message.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace gatefuse {

// The numbers are those of the C API.
enum class Status {
  ok = 0,
  invalid_argument = 1,
  unsupported = 2,  // a valid request that this build or device cannot serve
  out_of_memory = 3,
  device_error = 4,
  io_error = 5,
  bad_file = 6,
  internal = 7,
};

class Error : public std::runtime_error {
 public:
  Error(Status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  Status status() const { return status_; }

 private:
  Status status_;
};

std::string to_text(double value);
inline std::string to_text(std::string_view text) { return std::string(text); }
template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
std::string to_text(Integer value) {
  return std::to_string(value);
}

// Joins strings, numbers and whatever else has a to_text overload.
template <class... Parts>
std::string join_text(const Parts&... parts) {
  std::string text;
  ((text += to_text(parts)), ...);
  return text;
}

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fail(Status status, const Parts&... parts) {
  throw Error(status, join_text(parts...));
}

}  // namespace gatefuse
