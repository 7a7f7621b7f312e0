// A file that appears whole or not at all.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "base/temporary_name.h"

namespace gatefuse {

// Writes beside the target and renames on commit(), so a failure or Ctrl-C leaves everything as it was.
// Links are followed, permissions are kept, and a write-protected file is refused. Pipes, devices and open
// descriptors such as /dev/stdout cannot be replaced, and are written directly.
// Every failure throws Status::io_error. Open it before long work, to learn early of a bad path.
class OutputFile {
 public:
  explicit OutputFile(std::string path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();  // discards what was not committed

  void write(std::span<const std::byte> bytes);
  void write(const void* data, size_t bytes) { write({static_cast<const std::byte*>(data), bytes}); }
  void commit();

  bool is_standard_output() const;

 private:
  void open_temporary();
  void discard();
  [[noreturn]] void give_up();

  std::string path_;       // as given
  std::string target_;     // the file to replace; empty when writing directly
  std::string temporary_;  // empty until the first write
  std::unique_ptr<TemporaryName, ForgetName> removal_;
  int descriptor_ = -1;
  bool closed_ = false;
};

}  // namespace gatefuse
