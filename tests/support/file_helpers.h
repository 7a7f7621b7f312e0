// For tests that make files and expect errors.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <span>
#include <sstream>

#include "base/error.h"

namespace gatefuse {

// A folder that is removed with all that it holds.
class Scratch {
 public:
  Scratch() {
    if (mkdtemp(path_.data()) == nullptr) fail(Status::io_error, "cannot make ", path_);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::string operator/(const std::string& name) const { return path_ + "/" + name; }
  int64_t entries() const { return std::distance(std::filesystem::directory_iterator(path_), {}); }

  std::string write(const std::string& name, const std::string& contents) const {
    std::ofstream(*this / name, std::ios::binary) << contents;
    return *this / name;
  }
  std::string read(const std::string& name) const {
    std::ostringstream contents;
    contents << std::ifstream(*this / name, std::ios::binary).rdbuf();
    return contents.str();
  }

 private:
  std::string path_ = testing::TempDir() + "gatefuse-XXXXXX";
};

inline std::string as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline void expect_error(Status status, const std::string& words, const std::function<void()>& action) {
  try {
    action();
    ADD_FAILURE() << "expected an error with: " << words;
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), status) << error.what();
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, error.what());
  }
}

}  // namespace gatefuse
